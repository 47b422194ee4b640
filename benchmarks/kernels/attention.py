"""Times one layer's attention, with RoPE and the cache write, at the heads of several models. Needs a GPU.

python benchmarks/kernels/attention.py [MODEL ...]
"""

import sys
from dataclasses import replace
from typing import Literal

from bench import BLOCK_SIZE, LAYERS, NUM_BLOCKS, Bench, shard_of

from shardline.models.layer_configs import Window
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.spec import attention_spec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.requests import SamplingParams
from shardline.workers.settings import SpeculationSettings

HEADS = {
    "llama-3.1-8b": (32, 8, 128, None),
    "gpt-oss": (64, 8, 64, None),
    "gpt-oss-window": (64, 8, 64, 128),
    "qwen3.6-35b": (16, 2, 256, None),
    "gemma-4-26b": (16, 2, 512, None),
    "gemma-4-26b-window": (16, 8, 256, 1024),
}
"""The query heads, the KV heads, their size and the window."""
DECODES = ((1, 400), (1, 8000), (1, 100_000), (32, 256), (1024, 192), (256, 1500))
GUESSES = (0, 1, 3, 7)
"""The decodes are timed again in a replica that speculates, with each of these numbers of guesses."""
PREFILLS = ((32, 0, 128), (4, 0, 2048), (1, 4096, 4096), (1, 32768, 64), (1, 32768, 2048))


class AttentionBench(Bench):
    def __init__(
        self,
        heads: tuple[int, int, int, int | None],
        kv_dtype: Literal["fp8"] | None,
        speculation: SpeculationSettings | None = None,
    ) -> None:
        """The cache holds the same few random blocks, over and over."""
        self._num_heads, self._num_kv_heads, self._head_size, self._window = heads
        sizes = {"num_heads": self._num_heads, "num_kv_heads": self._num_kv_heads, "head_size": self._head_size}
        window = Window(self._window, tuple(range(LAYERS))) if self._window else None
        config = replace(shard_of("llama-3.1-8b").config, num_layers=LAYERS, window=window, **sizes)
        super().__init__(ModelShard.whole(config), kv_dtype, speculation)
        self.context.pool = pool = PoolMemory(self.gpu, self.shard, self.context.target.settings, NUM_BLOCKS)
        self._cells_per_token = 2 * self._num_kv_heads * self._head_size
        blocks = to_kv_dtype(self.normal(16, BLOCK_SIZE * self._cells_per_token), pool.kv_dtype)
        self.context.stream.write_repeated(pool.address, blocks, LAYERS * NUM_BLOCKS)

    def report(self, name: str) -> None:
        for requests, context in DECODES:
            seconds = self._time_step(requests, context - 1, 1)
            cells = requests * self._num_pairs(context - 1, 1) * self._cells_per_token
            rate = cells * self.context.pool.kv_dtype.itemsize / seconds / 1e12
            print(f"{name}, decode, {requests} x {context}: {seconds * 1e6:.1f} us, {rate:.2f} TB/s")
        for requests, start, length in PREFILLS:
            seconds = self._time_step(requests, start, length)
            rate = 4 * requests * self._num_pairs(start, length) * self._num_heads * self._head_size / seconds / 1e12
            print(f"{name}, prefill, {requests} x {length} after {start}: {seconds * 1e6:.1f} us, {rate:.0f} TFLOP/s")

    def report_guesses(self, name: str) -> None:
        for requests, context in DECODES:
            times = (self._time_step(requests, context - 1, 1 + guesses) for guesses in GUESSES)
            figures = ", ".join(f"{seconds * 1e6:.1f}" for seconds in times)
            print(f"{name}, decode with {GUESSES} guesses, {requests} x {context}: {figures} us")

    def _num_pairs(self, start: int, length: int) -> int:
        """Returns how many keys the tokens of one request see between them."""
        return sum(min(context, self._window or context) for context in range(start + 1, start + length + 1))

    def _time_step(self, requests: int, start: int, length: int) -> float:
        self.begin(requests, start, length, SamplingParams())
        num_tokens, width = requests * length, self._num_heads * self._head_size
        qkv, output = (self._random_value(num_tokens, each) for each in (width + self._cells_per_token, width))
        specs = (attention_spec(self.shard.config, layer) for layer in range(LAYERS))
        operations = (Operation("attention", (qkv, spec, AttentionWeights(), None), output) for spec in specs)
        return self.time([self.bind(operation, num_tokens) for operation in operations])

    def _random_value(self, num_tokens: int, width: int) -> Value:
        self.tensors[value := Value(len(self.tensors), width)] = {"data": self.filled(num_tokens * width, 1.0)}
        return value


def main() -> None:
    for name in sys.argv[1:] or HEADS:
        for kv_dtype in (None, "fp8"):
            title, bench = f"{name}, {kv_dtype or 'bf16'} cache", AttentionBench(HEADS[name], kv_dtype)
            bench.report(title)
            bench.gpu.close()
            bench = AttentionBench(HEADS[name], kv_dtype, SpeculationSettings(max(GUESSES)))
            bench.report_guesses(title)
            bench.gpu.close()


if __name__ == "__main__":
    main()
