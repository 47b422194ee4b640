"""What it costs in perplexity that prefill over an FP8 cache rounds its queries to FP8, deep in a prompt.

    python benchmarks/fp8_queries.py [--windows 7] [--tokens 8191]

Only heads of 128 on Hopper have their queries rounded, and SmolLM2's heads are of 64. So the model is scored as it is,
and again with zeros that widen its heads to 128, which changes nothing else. Only the second half of a window counts.
"""

import argparse
import json
import math
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from perplexity import prose_of_docs, rise
from safetensors.numpy import save_file

from shardline.cluster.batch import Model
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.reader import tensor_names
from shardline.models.checkpoint.safetensors_file import read_header
from shardline.models.hub import fetch_weights, open_checkpoint
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import ModelShard
from shardline.models.text.tokenizer import Tokenizer


def write_widened(checkpoint: Checkpoint, folder: Path) -> Path:
    """Puts a zero after each dimension of a head, so that RoPE turns the old dimensions as before.

    The queries grow by the root of two, which makes up for the new scale of the scores.
    """
    tensors = {}
    for stored in read_header(checkpoint.folder / "model.safetensors"):
        values, module = stored.read().astype(np.float32), stored.name.split(".")[-2]
        if (axis := {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}.get(module)) is not None:
            values = np.insert(values, np.arange(values.shape[axis]) + 1, 0, axis)
        tensors[stored.name] = values * math.sqrt(2) if module == "q_proj" else values
    shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = checkpoint.read_json("config.json") | {"head_dim": 2 * checkpoint.config.head_size}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def late_losses(folder: Path, windows: list[list[int]]) -> list[float]:
    """Returns each window's mean negative log-probability in its second half."""
    length = len(windows[0])
    with Model(folder, kv_dtype="fp8", max_seq_len=length + 1, progress=False) as model:
        answers = model.complete(windows, max_tokens=0, echo=True, logprobs=0)
    return [-statistics.mean(each["choices"][0]["logprobs"]["token_logprobs"][length // 2 :]) for each in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=8191)
    asked = parser.parse_args()
    names = tensor_names(Decoder(ModelShard.whole(open_checkpoint(asked.target).config)))
    checkpoint = fetch_weights(asked.target, None, names, print)
    token_ids = Tokenizer(checkpoint).encode(prose_of_docs(), add_special_tokens=False)
    starts = np.linspace(0, len(token_ids) - asked.tokens, asked.windows, dtype=int)
    windows = [token_ids[start : start + asked.tokens] for start in starts]
    exact = late_losses(checkpoint.folder, windows)
    with tempfile.TemporaryDirectory() as folder:
        rounded = late_losses(write_widened(checkpoint, Path(folder) / "widened"), windows)
    print(f"perplexity {math.exp(statistics.mean(exact)):.3f}; with rounded queries {rise(exact, rounded)}")


if __name__ == "__main__":
    main()
