"""Times latent attention and the indexers at one rank's shapes of published models. Needs a GPU.

python benchmarks/kernels/latent.py
"""

from dataclasses import replace
from typing import Any, Literal

from bench import LAYERS, NUM_BLOCKS, Bench, shard_of

from shardline.models.layer_configs import Indexer, Latent, Rope
from shardline.models.nn.spec import layer_spec
from shardline.models.quantization.formats import Dense
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.trace import selection_width
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.requests import SamplingParams

BASE = replace(shard_of("llama-3.1-8b").config, num_layers=LAYERS, max_positions=163_840, rope=Rope(10_000.0))
DEEPSEEK = replace(BASE, num_heads=16, num_kv_heads=16, head_size=192, latent=Latent(1536, 512, 64, 128))
DENSE = {
    "DeepSeek-V3 at tp 8": DEEPSEEK,
    "GLM-4.7-Flash": replace(BASE, num_heads=20, num_kv_heads=20, head_size=256, latent=Latent(768, 512, 64, 256)),
    "DeepSeek-V3 whole": replace(DEEPSEEK, num_heads=128, num_kv_heads=128),
}
SPARSE = {
    "DeepSeek-V3.2 at tp 8": replace(DEEPSEEK, indexer=Indexer(64, 128, 2048)),
    "Qwen4-35B-A3B": replace(BASE, num_heads=1, num_kv_heads=1, head_size=256, indexer=Indexer(4, 256, 2048, 4)),
}
# Each is a number of requests, with the start and the length of their tokens.
DECODES = [(1, 499, 1), (1, 7999, 1), (1, 99_999, 1), (32, 255, 1), (32, 7999, 1), (256, 1127, 1), (64, 7999, 1)]
GUESSES = [(1, 7999, 4), (1, 99_999, 4), (32, 7999, 4), (256, 1127, 4)]
PREFILLS = [(4, 0, 1024), (1, 4096, 4096), (1, 32_768, 1024)]


class LatentBench(Bench):
    def __init__(self, config: Any, kv_dtype: Literal["fp8"] | None = None) -> None:
        super().__init__(ModelShard.whole(config), kv_dtype)
        self.context.pool = pool = PoolMemory(self.gpu, self.shard, self.context.target.settings, NUM_BLOCKS)
        cells = to_kv_dtype(self.normal(1021, 1024), pool.kv_dtype)  # A prime number of rows, so that few keys tie.
        self.context.stream.write_repeated(pool.address, cells, NUM_BLOCKS * pool.layout.block_bytes // cells[0].nbytes)
        self.cell_bytes = pool.kv_dtype.itemsize
        self.specs: list[Any] = [layer_spec(config, layer).mixer for layer in range(LAYERS)]
        self._values: dict[tuple[str, int], Value] = {}

    def rows(self, name: str, num_tokens: int, width: int) -> Value:
        if (name, num_tokens) not in self._values:
            self._values[name, num_tokens] = value = Value(len(self.tensors), width)
            self.tensors[value] = {"data": self.filled(num_tokens * width, 1.0)}
        return self._values[name, num_tokens]

    def matrix(self, *shape: int) -> Parameter:
        parameter = Parameter(len(self.tensors), shape, Dense("bfloat16"))
        self.tensors[parameter] = {"data": self.filled(shape[0] * shape[-1], shape[-1] ** -0.5)}
        return parameter

    def attention(self, num_tokens: int) -> list[Operation]:
        """It attends to what `selection` last chose."""
        spec, heads = self.specs[0], len(self.shard.heads)
        widths = {"queries": heads * spec.head_size, "latent": spec.kv_rank, "rope key": spec.rope_size}
        inputs = [self.rows(name, num_tokens, width) for name, width in widths.items()]
        selected = spec.indexer and self.rows("selected", num_tokens, selection_width(spec.indexer))
        up_shape = heads * (spec.head_size - spec.rope_size + spec.value_size), spec.kv_rank
        output = self.rows("output", num_tokens, heads * spec.value_size)
        return [
            Operation("latent_attention", (*inputs, self.matrix(*up_shape), each, selected), output)
            for each in self.specs
        ]

    def selection(self, num_tokens: int) -> list[Operation]:
        indexer = self.specs[0].indexer.indexer
        queries = self.rows("index queries", num_tokens, indexer.num_heads * indexer.head_size)
        inputs: list[object] = [queries, self.rows("key", num_tokens, indexer.head_size)]
        if indexer.block_size == 1:
            name, inputs = "select_tokens", [*inputs, self.rows("head weights", num_tokens, indexer.num_heads)]
        else:
            name, inputs = "select_blocks", [*inputs, self.matrix(indexer.head_size), 1e-6]
        selected = self.rows("selected", num_tokens, selection_width(self.specs[0].indexer))
        return [Operation(name, (*inputs, each.indexer), selected) for each in self.specs]

    def seconds(self, layers: list[Operation], num_tokens: int) -> float:
        return self.time([self.bind(each, num_tokens) for each in layers])


def report(name: str, bench: LatentBench, steps: list[tuple[int, int, int]]) -> None:
    """Times are for one layer. Those of attention include the write of the cache and both matmuls with `up`."""
    config = bench.shard.config
    for requests, start, length in steps:
        bench.begin(requests, start, length, SamplingParams())
        size, seen, figures = requests * length, start + (length + 1) / 2, []
        if config.indexer:
            figures.append(f"indexer {bench.seconds(bench.selection(size), size) * 1e6:.1f} us")
            seen = min(seen, config.indexer.budget)
        if latent := config.latent:
            seconds, cells = bench.seconds(bench.attention(size), size), latent.kv_rank + latent.rope_size
            figures.append(f"attention {seconds * 1e6:.1f} us")
            figures.append(
                f"{2 * size * seen * config.num_heads * (cells + latent.kv_rank) / seconds / 1e12:.0f} TFLOP/s"
            )
            if length == 1:
                figures.append(f"{size * seen * cells * bench.cell_bytes / seconds / 1e12:.2f} TB/s")
        print(f"{name}, {requests} x {length} after {start}: {', '.join(figures)}", flush=True)


def main() -> None:
    for name, config in (DENSE | SPARSE).items():
        for kv_dtype in (None, "fp8"):
            bench = LatentBench(config, kv_dtype)
            report(f"{name}, {kv_dtype or 'bf16'} cache", bench, DECODES + GUESSES + PREFILLS)
            bench.gpu.close()


if __name__ == "__main__":
    main()
