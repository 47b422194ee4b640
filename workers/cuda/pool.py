"""The GPU backend's KV cache, and the copies that reach into it beside the compute stream."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.fp8_layers import check_capability
from shardline.models.sharding import Shard
from shardline.workers.cuda.compiler import KERNELS, compile_file, shape_defines
from shardline.workers.cuda.driver import Address, Gpu, Kernel, Stream
from shardline.workers.kv_cells import cell_type
from shardline.workers.requests import Ints
from shardline.workers.settings import ReplicaSettings
from shardline.workers.transfer.routes import Route
from shardline.workers.transfer.transport import CHUNK_BYTES, PARCEL_BLOCKS, End, Transport


def check_gpu_has_cells(gpu: Gpu, settings: ReplicaSettings) -> None:
    if settings.kv_dtype == "fp8":
        check_capability("An FP8 KV cache", gpu.name, gpu.capability, "Leave kv_cache.dtype out.")


@dataclass(frozen=True)
class Window:
    """A route's layers and heads within a pool or a message, as the copy kernel takes them."""

    first: Address
    num_blocks: int
    num_heads: int


class GpuPool:
    """One allocation, [layers, blocks, K or V, KV heads, tokens, head size], so that one IPC handle opens it."""

    def __init__(self, gpu: Gpu, shard: Shard, settings: ReplicaSettings, num_blocks: int) -> None:
        check_gpu_has_cells(gpu, settings)
        self.gpu, self.shard, self.block_size, self.num_blocks = gpu, shard, settings.block_size, num_blocks
        self.dtype, self.cell = settings.compute_dtype(shard.config), cell_type(settings, shard.config)
        self.bits = np.dtype(f"u{self.cell.itemsize}")
        self.head_bytes = self.block_size * shard.config.head_size * self.cell.itemsize
        self._block_bytes = 2 * len(shard.kv_heads) * self.head_bytes
        self.address = gpu.allocate(len(shard.layers) * num_blocks * self._block_bytes)
        if settings.transfers_kv:
            defines = shape_defines(shard, self.dtype, self.block_size, kv_dtype=settings.kv_dtype)
            self.copy_kernel = Kernel(
                gpu, compile_file(KERNELS / "kv_copy.cu", defines, gpu.capability), "copy_kv", 256
            )
            self._stream = Stream(gpu)

    def layer(self, index: int) -> Address:
        return self.address + index * self.num_blocks * self._block_bytes

    def window(self, route: Route) -> Window:
        layer, head = self.shard.layers.index(route.layers[0]), self.shard.kv_heads.index(route.kv_heads[0])
        return Window(self.layer(layer) + head * self.head_bytes, self.num_blocks, len(self.shard.kv_heads))

    def read(self, block: int) -> NDArray[Any]:
        shard = self.shard
        bits = np.empty((len(shard.layers), 2, len(shard.kv_heads), self.block_size, shard.config.head_size), self.bits)
        self.gpu.activate()
        for index, layer in enumerate(bits):
            self._stream.copy(layer.ctypes.data, self.layer(index) + block * self._block_bytes, layer.nbytes)
        self._stream.wait()
        return bits

    def write(self, block: int, bits: NDArray[Any]) -> None:
        bits = np.ascontiguousarray(bits)
        self.gpu.activate()
        for index, layer in enumerate(bits):
            self._stream.copy(self.layer(index) + block * self._block_bytes, layer.ctypes.data, layer.nbytes)
        self._stream.wait()

    def zero(self, blocks: Ints) -> None:
        self.gpu.activate()
        for run in np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1):
            for index in range(len(self.shard.layers)):
                self._stream.zero(self.layer(index) + int(run[0]) * self._block_bytes, len(run) * self._block_bytes)
        self._stream.wait()

    def packer(self, route: Route) -> "GpuPacker":
        return GpuPacker(self, route)

    def direct_end(self, transport: Transport, route: Route, is_source: bool) -> End:
        from shardline.workers.cuda.transports import IpcReceiver, IpcSender, NcclEnd

        if transport == "nccl":
            return NcclEnd(Staging(self, route), is_source)
        return IpcSender(self, route) if is_source else IpcReceiver(Copier(self, route))


class Copier:
    """What one end of a route holds on the GPU. Its stream runs beside the compute stream."""

    def __init__(self, pool: GpuPool, route: Route) -> None:
        self.pool, self.route, self.own = pool, route, pool.window(route)
        self.gpu = pool.gpu.scope()
        self.stream = Stream(self.gpu)
        self._lists = self.gpu.pinned(2 * (pool.num_blocks + PARCEL_BLOCKS), np.int32).reshape(2, -1)

    def share(self, blocks: Ints, side: int = 0) -> Address:
        """Put a block list where kernels can read it. The copies that read the last one must have finished."""
        self.gpu.activate()
        self._lists[side, : len(blocks)] = blocks
        return int(self._lists[side].ctypes.data)

    def copy(self, to: Window, to_list: Address, source: Window, source_list: Address, count: int) -> None:
        """A list at address 0 means blocks in order."""
        grid = (count, 2 * len(self.route.layers))
        sides = (
            to.first,
            to_list,
            to.num_blocks,
            to.num_heads,
            source.first,
            source_list,
            source.num_blocks,
            source.num_heads,
        )
        self.pool.copy_kernel(self.stream, grid, *sides, len(self.route.kv_heads))

    def close(self) -> None:
        self.gpu.activate()
        self.stream.wait()
        self.gpu.close()


class Staging(Copier):
    """Adds device memory for one packed chunk."""

    def __init__(self, pool: GpuPool, route: Route) -> None:
        super().__init__(pool, route)
        self.block_bytes = len(route.layers) * 2 * len(route.kv_heads) * pool.head_bytes
        self.chunk_blocks = max(1, CHUNK_BYTES // self.block_bytes)
        self.buffer = self.gpu.allocate(self.chunk_blocks * self.block_bytes)

    def gather(self, block_list: Address, count: int) -> None:
        self.copy(Window(self.buffer, count, len(self.route.kv_heads)), 0, self.own, block_list, count)

    def scatter(self, block_list: Address, count: int) -> None:
        self.copy(self.own, block_list, Window(self.buffer, count, len(self.route.kv_heads)), 0, count)


class GpuPacker(Staging):
    def pack(self, blocks: Ints) -> NDArray[Any]:
        route, pool = self.route, self.pool
        shape = (len(route.layers), len(blocks), 2, len(route.kv_heads), pool.block_size, pool.shard.config.head_size)
        message = np.empty(shape, pool.bits)
        self.gather(self.share(blocks), len(blocks))
        self.stream.copy(message.ctypes.data, self.buffer, message.nbytes)
        self.stream.wait()
        return message

    def unpack(self, blocks: Ints, message: NDArray[Any]) -> None:
        block_list = self.share(blocks)
        self.stream.copy(self.buffer, message.ctypes.data, message.nbytes)
        self.scatter(block_list, len(blocks))
        self.stream.wait()
