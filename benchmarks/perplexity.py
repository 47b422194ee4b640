"""What storing a model in FP8 costs in perplexity, from the CPU backend's prompt logprobs.

    python benchmarks/perplexity.py [TARGET] [--text FILE ...] [--windows 16]

The text is by default the prose of docs/, without code and tables. It is cut into windows of 512 tokens, and some are
taken evenly from all over it. The target is a rise of under 3%.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from shardline.cluster.batch import Model
from shardline.models.hub import open_checkpoint
from shardline.models.tokenizer import Tokenizer

WINDOW = 512


def prose_of_docs() -> str:
    pages = (path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    blocks = (block for page in pages for block in re.sub(r"(?s)```.*?```", "", page).split("\n\n"))
    return "\n\n".join(" ".join(block.split()) for block in blocks if block.strip()[:1] not in ("", "|", "#"))


def cut_windows(token_ids: list[int], count: int) -> list[list[int]]:
    if (available := len(token_ids) // WINDOW) < count:
        sys.exit(f"The text fills only {available} windows of {WINDOW} tokens. Lower --windows.")
    return [token_ids[index * available // count * WINDOW :][:WINDOW] for index in range(count)]


def losses(target: str | Path, windows: list[list[int]]) -> list[float]:
    """Each window's mean negative log-probability. Its first token has none."""
    with Model(target, device="cpu", progress=False) as model:
        answers = model.complete(windows, max_tokens=1, echo=True, logprobs=0)
    return [-statistics.mean(answer["choices"][0]["logprobs"]["token_logprobs"][1:WINDOW]) for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()
    if options.windows < 2:
        parser.error("--windows must be 2 or more")

    text = "\n\n".join(path.read_text() for path in options.text) if options.text else prose_of_docs()
    token_ids = Tokenizer(open_checkpoint(options.target)).encode(text, add_special_tokens=False)
    windows = cut_windows(token_ids, options.windows)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "fp8"
        build = ["build", options.target, "-o", str(bundle), "--quantize", "fp8", "--device", "cpu"]
        subprocess.run([sys.executable, "-m", "shardline.cluster.cli", *build], stdout=subprocess.DEVNULL, check=True)
        plain, narrowed = losses(options.target, windows), losses(bundle, windows)
    rises = [after - before for before, after in zip(plain, narrowed, strict=True)]
    print(f"{len(windows) * (WINDOW - 1):,} tokens scored")
    print(f"perplexity as stored {math.exp(statistics.mean(plain)):.3f}")
    print(f"perplexity in FP8    {math.exp(statistics.mean(narrowed)):.3f}")
    error = statistics.stdev(rises) / math.sqrt(len(rises))
    print(f"change {math.expm1(statistics.mean(rises)):+.2%}, with a standard error of {error:.2%} over windows")


if __name__ == "__main__":
    main()
