"""The memory of a GPU's KV pool. spans.py says how it is laid out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.quantization.policy import check_capability
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.runtime.driver import Address, Gpu, Stream
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.layout import BlockSection
from shardline.workers.settings import ReplicaSettings


def check_gpu_has_kv_dtype(gpu: Gpu, settings: ReplicaSettings) -> None:
    if settings.kv_dtype == "fp8":
        check_capability("An FP8 KV cache", gpu.name, gpu.capability, "Leave kv_cache.dtype out.")


class Strided(NamedTuple):
    """Bytes that every block has. Those of block n begin at `address + n * block_stride`."""

    address: Address
    block_stride: int


class PoolMemory:
    """One allocation, so that one IPC handle opens it. A block may hold anything before it is written, even NaN."""

    def __init__(self, gpu: Gpu, shard: ModelShard, settings: ReplicaSettings, num_blocks: int) -> None:
        check_gpu_has_kv_dtype(gpu, settings)
        self.gpu, self.shard, self.block_size, self.num_blocks = gpu, shard, settings.block_size, num_blocks
        self.dtype, self.kv_dtype = settings.compute_dtype(shard.config), kv_dtype_of(settings, shard.config)
        self.layout = pool_layout(shard, settings)
        self.address = gpu.allocate(num_blocks * self.layout.block_bytes)
        self.spans = [Strided(self.address + num_blocks * span.start, len(span)) for span in self.layout.spans]
        self._stream = Stream(gpu)

    def cache(self, key: CacheKey) -> Strided:
        """Returns where a cache lies. Its group's block table indexes it."""
        _, span, offset = self.layout.places[key]
        return Strided(self.address + self.num_blocks * span.start + offset - span.start, len(span))

    def read_cache(self, key: CacheKey) -> NDArray[Any]:
        """Returns [blocks, planes, heads, tokens, size] once the device is idle, so it is not for use while serving."""
        return self._read_span(key)[1].copy()

    def write_cache(self, key: CacheKey, cells: NDArray[Any]) -> None:
        """Fills a cache's first blocks with cells in the form that `read_cache` returns."""
        span, old = self._read_span(key)
        assert (cells.shape[1:], cells.dtype) == (old.shape[1:], old.dtype)
        old[: len(cells)] = cells
        self.gpu.write(self.cache(key).address, span)

    def read(self, block: int, group: int) -> list[NDArray[Any]]:
        whole = np.empty(self.layout.block_bytes, np.uint8)
        self.gpu.activate()
        for span, (address, stride) in zip(self.layout.spans, self.spans, strict=True):
            self._stream.copy(whole.ctypes.data + span.start, address + block * stride, stride)
        self._stream.wait()
        return [np.stack(self._caches_in(whole, each)) for each in self.layout.sections_of(group)]

    def write(self, block: int, group: int, bits: Sequence[NDArray[Any]]) -> None:
        whole = np.zeros(self.layout.block_bytes, np.uint8)
        for section, own in zip(self.layout.sections_of(group), bits, strict=True):
            for cache, cells in zip(self._caches_in(whole, section), own, strict=True):
                cache[...] = cells
        self.gpu.activate()
        for span, (address, stride) in zip(self.layout.spans, self.spans, strict=True):
            self._stream.copy(address + block * stride, whole.ctypes.data + span.start, stride)
        self._stream.wait()

    def zero(self, blocks: Ints) -> None:
        self.gpu.activate()
        for run in np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1):
            for address, stride in self.spans:
                self._stream.zero(address + int(run[0]) * stride, len(run) * stride)
        self._stream.wait()

    def _caches_in(self, block: NDArray[np.uint8], section: BlockSection) -> list[NDArray[Any]]:
        """Returns a view of each of the section's caches in a copy of a whole block."""
        offsets = (self.layout.places[key].offset for key in section.keys)
        return [np.ndarray(section.shape[1:], section.bits, block, offset) for offset in offsets]

    def _read_span(self, key: CacheKey) -> tuple[NDArray[np.uint8], NDArray[Any]]:
        """Returns the bytes from a cache's first cell to its last, and a view of the cells among them."""
        section, (address, stride) = self.layout.places[key].section, self.cache(key)
        block = np.empty(section.shape[1:], section.dtype)
        span = self.gpu.read(address, ((self.num_blocks - 1) * stride + block.nbytes,), np.uint8)
        return span, np.ndarray((self.num_blocks, *block.shape), block.dtype, span, strides=(stride, *block.strides))
