"""Times sampling from Llama-3.1-8B's vocabulary. Needs a GPU.

python benchmarks/kernels/sampling.py
"""

from functools import partial

from bench import LAYERS, Bench, shard_of

from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.requests import SamplingParams

SAMPLINGS = {"greedy": SamplingParams(), "temperature with top_p": SamplingParams(temperature=0.8, top_p=0.95)}


def main() -> None:
    bench = Bench(shard_of("llama-3.1-8b"))
    for name, sampling in SAMPLINGS.items():
        for rows in (1, 256, 1024):
            bench.begin(rows, 0, 1, sampling)
            logits = bench.filled(rows * bench.shard.config.vocab_size, 2.0)
            seconds = bench.time([partial(bench.context.shared(Sampler).sample, rows, logits)] * LAYERS)
            print(f"sampling, {name}, {rows} rows: {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main()
