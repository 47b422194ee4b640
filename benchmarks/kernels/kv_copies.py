"""Times copies of KV at Llama-3.1-8B's shapes: within the pool, and to and from the host tier. Needs a GPU.

python benchmarks/kernels/kv_copies.py
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from bench import shard_of

from shardline.workers.backends.cuda.kv.copies import SnapshotCopier
from shardline.workers.backends.cuda.kv.pool import GpuPool
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.settings import ReplicaSettings

NUM_BLOCKS, SNAPSHOT_BLOCKS = 512, 75


class CopyBench:
    def __init__(self) -> None:
        self.stream = Stream(Gpu(0))
        settings = ReplicaSettings("", "cuda", transfers_kv=True)
        self.pool = GpuPool(self.stream.gpu, shard_of("llama-3.1-8b"), settings, NUM_BLOCKS)
        self.memory, self.copier = self.pool.host_memory(2 * NUM_BLOCKS), self.pool.host_copier()
        self.snapshots = SnapshotCopier(self.pool, self.pool.copy_kernel, self.stream, 1)

    def report(self) -> None:
        pool, stream, memory, copier = self.pool, self.stream, self.memory, self.copier
        blocks, rows = np.random.default_rng(0).permutation(NUM_BLOCKS).astype(np.int32), np.arange(NUM_BLOCKS)
        size, pairs = NUM_BLOCKS * pool.layout.block_bytes, blocks[: 2 * SNAPSHOT_BLOCKS].reshape(-1, 2)
        seconds = min(stream.time(partial(self.snapshots, pairs)) for _ in range(3))
        moved = SNAPSHOT_BLOCKS * pool.layout.block_bytes
        print(f"{moved / 1e6:.0f} MB within the pool: {seconds * 1e6:.0f} us, {2 * moved / seconds / 1e12:.2f} TB/s")
        for name, copy, ends in (
            ("load", copier.from_host, (pool.address, memory.ctypes.data)),
            ("save", copier.to_host, (memory.ctypes.data, pool.address)),
        ):
            plain = self._seconds(partial(stream.copy, *ends, size))
            for kind, own in (("neighbouring", rows), ("scattered", 2 * rows)):
                seconds = self._seconds(partial(copy, blocks, memory, own.astype(np.int32)))
                print(f"{name}, {kind} rows: {size / seconds / 1e9:.1f} GB/s, {plain / seconds:.0%} of a pinned copy")

    def _seconds(self, copy: Callable[[], None]) -> float:
        def once() -> float:
            began = time.perf_counter()
            copy()
            self.stream.wait()
            return time.perf_counter() - began

        return min(once() for _ in range(3))


if __name__ == "__main__":
    CopyBench().report()
