"""What quantisation costs in perplexity, from the server's own prompt logprobs.

    python benchmarks/perplexity.py [TARGET] [--text FILE ...] [--windows 16] [--formats [NAME ...]]

By default it measures `quantization: fp8`. A GPU multiplies in FP8, weights and activations. The CPU only rounds the
weights, by way of a bundle. The target is a rise of under 3%.

With --formats, a Llama is padded with zeros to whole groups and quantised to each format. A GPU's kernels for packed
weights are then compared with the same weights dequantised to 16 bits. The targets are a perplexity within 1%, and at
most 5% more GPU memory than the file takes.

The text is by default the prose of docs/, without code and tables. It is cut into windows of 512 tokens, and some are
taken evenly from all over it.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from quantizers import FORMATS, GROUP, Tensors, write_quantized

from shardline.cluster.batch import Model
from shardline.models.arrays import round_up
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.reader import WeightReader, tensor_names
from shardline.models.checkpoint.safetensors_file import read_header
from shardline.models.hub import fetch_weights, open_checkpoint
from shardline.models.nn.decoder import Decoder
from shardline.models.quantization.policy import formats_on_gpu, weight_bytes
from shardline.models.sharding import ModelShard
from shardline.models.text.tokenizer import Tokenizer
from shardline.workers.backends.devices import choose_device

WINDOW = 512
CACHE = {"max_tokens": 8 * WINDOW}


def prose_of_docs() -> str:
    pages = (path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    blocks = (block for page in pages for block in re.sub(r"(?s)```.*?```", "", page).split("\n\n"))
    return "\n\n".join(" ".join(block.split()) for block in blocks if block.strip()[:1] not in ("", "|", "#"))


def cut_windows(token_ids: list[int], count: int) -> list[list[int]]:
    if (available := len(token_ids) // WINDOW) < count:
        sys.exit(f"The text fills only {available} windows of {WINDOW} tokens. Lower --windows.")
    return [token_ids[index * available // count * WINDOW :][:WINDOW] for index in range(count)]


def losses(model_keys: dict[str, Any], windows: list[list[int]], folder: Path) -> list[float]:
    """Each window's mean negative log-probability. Its first token has none."""
    pool = {"max_step_tokens": 256, "max_running": 4}
    topology = folder / "topology.yaml"
    keys = {"name": "scored", "workers": pool, "kv_cache": CACHE, "max_seq_len": 2 * WINDOW, **model_keys}
    topology.write_text(json.dumps({"version": 1, "models": [keys]}))
    with Model(topology, progress=False) as model:
        answers = model.complete(windows, max_tokens=1, echo=True, logprobs=0)
    return [-statistics.mean(answer["choices"][0]["logprobs"]["token_logprobs"][1:WINDOW]) for answer in answers]


def narrowed(source: str, folder: Path) -> tuple[str, dict[str, Any]]:
    """What goes to FP8 on this machine, and the topology keys for it."""
    if choose_device("auto") == "cuda":
        return "weights and activations", {"checkpoint": source, "quantization": "fp8"}
    build = ["build", source, "-o", str(folder / "fp8"), "--quantize", "fp8", "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "shardline.cluster.cli", *build], stdout=subprocess.DEVNULL, check=True)
    return "weights", {"checkpoint": str(folder / "fp8")}


def rise(before: list[float], after: list[float]) -> str:
    rises = [later - earlier for earlier, later in zip(before, after, strict=True)]
    error = statistics.stdev(rises) / math.sqrt(len(rises))
    return f"{math.expm1(statistics.mean(rises)):+.2%}, with a standard error of {error:.2%} over windows"


def compare_fp8(source: str, windows: list[list[int]], folder: Path) -> None:
    plain = losses({"checkpoint": source}, windows, folder)
    print(f"perplexity {math.exp(statistics.mean(plain)):.3f} over {len(windows) * (WINDOW - 1):,} tokens")
    what, keys = narrowed(source, folder)
    for name, dtype in ((what, "auto"), (f"{what}, and the cache", "fp8")):
        print(f"FP8 {name}: {rise(plain, losses(keys | {'kv_cache': CACHE | {'dtype': dtype}}, windows, folder))}")


def padded(checkpoint: Checkpoint) -> tuple[dict[str, Any], Tensors]:
    """Returns the config and the tensors of the same Llama, with zeros that fill each side of a matrix to whole groups.

    The zeros lower a row's mean square, which the norms' scales and their epsilon make up for.
    """
    old = checkpoint.config
    hidden, inner = round_up(old.hidden_size, GROUP), round_up(old.intermediate_size, GROUP)
    kv_heads = round_up(old.num_kv_heads, GROUP // math.gcd(GROUP, old.head_size))
    heads, share = old.num_heads // old.num_kv_heads * kv_heads, old.hidden_size / hidden
    sizes = {"q": heads * old.head_size, "k": kv_heads * old.head_size, "v": kv_heads * old.head_size}
    shapes = {f"{name}_proj": (size, hidden) for name, size in (sizes | {"gate": inner, "up": inner}).items()}
    shapes |= {"o_proj": (hidden, sizes["q"]), "down_proj": (hidden, inner)}
    tensors = Tensors()
    for stored in (each for file in checkpoint.weight_files().names for each in read_header(checkpoint.folder / file)):
        values = stored.read()
        shape = shapes.get(stored.name.split(".")[-2], (*values.shape[:-1], hidden))
        values = values.astype(np.float32) * math.sqrt(share) if values.ndim == 1 else values
        tensors[stored.name] = np.pad(values, [(0, new - size) for new, size in zip(shape, values.shape, strict=True)])
    changes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": old.head_size}
    changes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return checkpoint.read_json("config.json") | changes | {"rms_norm_eps": old.norm_eps * share}, tensors


def share_of_file(folder: Path) -> float:
    """Returns the size of the weights on a GPU, in proportion to their file."""
    checkpoint = Checkpoint(folder)
    decoder = Decoder(ModelShard.whole(checkpoint.config))
    formats = formats_on_gpu(decoder, "bfloat16", None, WeightReader(checkpoint, decoder).quantized_format)
    return weight_bytes(decoder.shard, formats) / (folder / "model.safetensors").stat().st_size


def measure_packed(
    checkpoint: Checkpoint, name: str, windows: list[list[int]], folder: Path
) -> tuple[list[float], list[float], float]:
    """Prints and returns the losses in 16 bits, those with packed weights, and the weights' share of their file."""
    own = write_quantized(name, checkpoint.folder, *padded(checkpoint), folder / name)
    wide, packed = (losses({"checkpoint": str(own), "quantization": each}, windows, folder) for each in ("none", None))
    print(
        f"{name}: perplexity {math.exp(statistics.mean(wide)):.3f} in 16 bits; packed {rise(wide, packed)}; "
        f"the weights take {(share := share_of_file(own)):.3f} times their file"
    )
    return wide, packed, share


def compare_packed(source: str, names: list[str], windows: list[list[int]], folder: Path) -> None:
    config = open_checkpoint(source).config
    if config.architecture != "LlamaForCausalLM" or choose_device("auto") != "cuda":
        sys.exit("--formats needs a Llama and a GPU.")
    checkpoint = fetch_weights(source, None, tensor_names(Decoder(ModelShard.whole(config))), print)
    for name in names:
        measure_packed(checkpoint, name, windows, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--formats", nargs="*", choices=FORMATS)
    options = parser.parse_args()
    if options.windows < 2:
        parser.error("--windows must be 2 or more")

    text = "\n\n".join(path.read_text() for path in options.text) if options.text else prose_of_docs()
    token_ids = Tokenizer(open_checkpoint(options.target)).encode(text, add_special_tokens=False)
    windows = cut_windows(token_ids, options.windows)
    source = str(Path(options.target).resolve()) if Path(options.target).exists() else options.target
    with tempfile.TemporaryDirectory() as folder:
        if options.formats is None:
            compare_fp8(source, windows, Path(folder))
        else:
            compare_packed(source, options.formats or list(FORMATS), windows, Path(folder))


if __name__ == "__main__":
    main()
