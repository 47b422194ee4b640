"""Times a model's dense operations on TensorRT and on the other rows of the kernel table, at each size of step.

    python benchmarks/kernel_choice.py [MODEL] [--fp8] [--rounds 25]

It needs a GPU, and makes random weights. The sizes that TensorRT keeps belong in MEASURED in cuda/autotune.py.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from comparison.tables import print_table

from shardline.models.hub import open_checkpoint
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.autotune import TIMED_CALLS, time_dense_operations
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.backends.cuda.tensorrt.library import LIBRARY
from shardline.workers.settings import ReplicaSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=str(Path(__file__).with_name("llama-3.1-8b")))
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()

    settings = ReplicaSettings(options.model, "cuda", quantization="fp8" if options.fp8 else "none")
    whole = ModelShard.whole(open_checkpoint(options.model).config)
    shard = replace(whole, layers=whole.layers[: TIMED_CALLS + 1])
    context, programs = LaunchContext(Stream(Gpu(0)), shard, settings), programs_of(settings, Decoder(shard))
    seconds = time_dense_operations(context.gpu, context.target, programs, lambda _: None, options.rounds)
    print(f"{context.gpu.name}, {LIBRARY}")
    print_table(
        ["Tokens", "TensorRT, µs", "Others, µs", "Ratio", "TensorRT keeps it"],
        (
            [
                str(size),
                *(f"{1e6 * each:.0f}" for each in both),
                f"{both.tensorrt / both.others:.3f}",
                "yes" * both.tensorrt_keeps,
            ]
            for size, both in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
