"""Times attention at Llama-3.1-8B's shapes. Needs a GPU.

python benchmarks/kernels/attention.py
"""

from dataclasses import replace

from bench import BLOCK_SIZE, LAYERS, NUM_BLOCKS, Bench, shard_of

from shardline.models.nn.spec import layer_spec
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.requests import SamplingParams

SHARD = shard_of("llama-3.1-8b")
CONFIG = SHARD.config
KV_ELEMENTS_PER_TOKEN = 2 * CONFIG.num_kv_heads * CONFIG.head_size


class AttentionBench(Bench):
    def open_cache(self) -> None:
        """Fills it with the same few random blocks, over and over."""
        shard, settings = replace(self.shard, layers=range(LAYERS)), self.context.target.settings
        self.context.pool = pool = PoolMemory(self.gpu, shard, settings, NUM_BLOCKS)
        blocks = to_kv_dtype(self.normal(16, BLOCK_SIZE * KV_ELEMENTS_PER_TOKEN), pool.kv_dtype)
        self.context.stream.write_repeated(pool.address, blocks, LAYERS * NUM_BLOCKS)
        self.kv_bytes_per_token = KV_ELEMENTS_PER_TOKEN * pool.kv_dtype.itemsize

    def attention(self, requests: int, start: int, length: int) -> float:
        """Returns the seconds for one layer, with RoPE and the cache write."""
        self.begin(requests, start, length, SamplingParams())
        heads = (CONFIG.num_heads + 2 * CONFIG.num_kv_heads, CONFIG.num_heads)
        qkv, output = (self.value(self.normal(requests * length, each * CONFIG.head_size)) for each in heads)
        operations = (Operation("attention", (qkv, layer_spec(CONFIG, layer).mixer), output) for layer in range(LAYERS))
        return self.time([self.bind(operation, requests * length) for operation in operations])


def report_attention(bench: AttentionBench, cache: str) -> None:
    bench.open_cache()
    for requests, context in [(1, 400), (1, 100_000), (32, 256), (1024, 192), (256, 1500)]:
        seconds = bench.attention(requests, context - 1, 1)
        rate = requests * context * bench.kv_bytes_per_token / seconds / 1e12
        print(f"decode attention, {cache}, {requests} x {context}: {seconds * 1e6:.1f} us, {rate:.2f} TB/s")
    for requests, start, length in [(32, 0, 128), (4, 0, 2048), (1, 32768, 2048)]:
        seconds = bench.attention(requests, start, length)
        operations = 4 * requests * length * (start + length / 2) * CONFIG.num_heads * CONFIG.head_size
        rate = operations / seconds / 1e12
        shape = f"{requests} x {length} after {start}"
        print(f"prefill attention, {cache}, {shape}: {seconds * 1e6:.1f} us, {rate:.0f} TFLOP/s")


def main() -> None:
    report_attention(bench := AttentionBench(SHARD, "fp8"), "FP8")
    bench.gpu.close()
    report_attention(AttentionBench(SHARD), "bf16")


if __name__ == "__main__":
    main()
