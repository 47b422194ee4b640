"""Sends requests with a picture each, all at once, while a few text streams go on, and prints what both saw.

    python benchmarks/images.py
    python benchmarks/images.py --vllm-command ~/vllm/bin/vllm

The model is Qwen3-VL-8B's shapes with random weights. Every picture is another JPEG, so that no cache helps. The text
streams start first, and should outlast the pictures: their gaps show how long a step with pictures holds others up.
"""

import argparse
import base64
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import orjson
from comparison import loads, vllm_side
from comparison.client import Client
from comparison.server import Server
from PIL import Image
from random_checkpoint import write_tokenizer
from tokenizers import Tokenizer

from shardline.cluster.bench.workload import Workload
from shardline.models.cache_dir import cache_folder

CONTEXT = 8192
API_SERVERS = 4
WARM_UP_PICTURES = 24
"""These are enough to reach each of vLLM's API processes, whose first picture is slow."""
MEMORY_FRACTION = 0.9
PICTURES_DUE = 0.5
"""The text streams have this many seconds to themselves."""
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)
"""vLLM passes a message's parts only to a template that has both of these loops, and else joins them into a string."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=Path, default=Path(__file__).parent / "qwen3-vl-8b", help="a folder with a Qwen's configs")
    add("--requests", type=int, default=64, help="the requests that have a picture")
    add("--side", type=int, default=1024, help="the width and the height of a picture")
    add("--output-tokens", type=int, default=64, help="the length of each answer about a picture")
    add("--streams", type=Workload.parse, default="4x32/400", help="the text streams, as REQUESTSxINPUT/OUTPUT")
    add("--vllm-command", help="shell code that runs vllm, which is then measured in Shardline's place")
    add("--caches", type=Path, default=cache_folder("comparison"), help="for the model, the log and what is compiled")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="Shardline's; cpu is for trying this script")
    add("--timeout", type=float, default=400, help="the seconds that a start may take, or a stream be silent")
    return parser.parse_args()


def write_model(configs: Path, folder: Path) -> int:
    """Adds a tokenizer and a template to the configs. Returns the number of tokens that are text."""
    shutil.copytree(configs, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    write_tokenizer(folder, num_words := config["text_config"]["vocab_size"] - len(MARKERS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(MARKERS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config |= {key: tokenizer.token_to_id(marker) for key, marker in MARKERS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return int(num_words)


def server_command(options: argparse.Namespace, folder: Path) -> list[str]:
    if options.vllm_command:
        own = ["--load-format", "dummy", "--limit-mm-per-prompt.video", "0"]
        common = vllm_side.common_flags(MEMORY_FRACTION, CONTEXT, API_SERVERS)
        return vllm_side.command(options.vllm_command, str(folder), common + own)
    flags = f"--name {loads.MODEL_NAME} --load-format dummy --max-seq-len {CONTEXT} --device {options.device}"
    flags += f" --gpu-memory-utilization {MEMORY_FRACTION}"
    return [sys.executable, "-m", "shardline.cluster.cli", "serve", str(folder), *flags.split()]


def picture_requests(name: str, count: int, options: argparse.Namespace) -> list[loads.Request]:
    """The pictures are blurred noise, whose files are about as large as a photo's."""
    random, requests = loads.generator(name), []
    for _ in range(count):
        noise = Image.fromarray(random.integers(0, 256, (options.side // 8, options.side // 8, 3), np.uint8))
        noise.resize((options.side, options.side)).save(file := BytesIO(), "JPEG", quality=85)
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe the picture."}]
        body = {"model": loads.MODEL_NAME, "messages": [{"role": "user", "content": content}], "temperature": 0}
        body |= {"max_tokens": options.output_tokens, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        requests.append(loads.Request(PICTURES_DUE, options.output_tokens, orjson.dumps(body)))
    return requests


def main() -> None:
    options = parse_options()
    of_pictures, of_text = Client(options.timeout), Client(options.timeout)
    side = "vllm" if options.vllm_command else "shardline"
    # The model's path is a part of the key to what vLLM has compiled, so it stays the same from run to run.
    folder = options.caches.resolve() / options.model.name
    num_words, caches = write_model(options.model, folder), folder.with_name(f"{folder.name}-{side}")
    with ThreadPoolExecutor(1) as background:
        server = Server(server_command(options, folder), caches, Path(f"{caches}.log"), options.timeout)
        try:
            print(f"{side}: first token after {server.await_first_token():.1f} s, with {server.cache_state} caches")
            chat_url = server.url.replace("/completions", "/chat/completions")
            of_pictures.run(chat_url, picture_requests("warm-up", WARM_UP_PICTURES, options))
            requests = picture_requests("pictures", options.requests, options)
            streaming = background.submit(of_text.run, server.url, loads.batch("text", options.streams, num_words))
            pictures, text = of_pictures.run(chat_url, requests), streaming.result()
        except BaseException:
            print(server.log_tail())
            raise
        finally:
            server.stop()
    print(f"{options.requests} pictures in {pictures.seconds:.2f} s: {pictures.requests_per_second:.1f} a second")
    print(f"The text streams took {text.seconds:.2f} s, with gaps of {text.gap_ms} ms")
    print(f"Their longest gap was {text.longest_gap_ms:.0f} ms")
    if kernels := vllm_side.kernels(server.read_log()):
        print(f"vLLM's kernels: {'; '.join(kernels)}")


if __name__ == "__main__":
    main()
