"""The GPU backend's KV cache, with the transports that can reach into it."""

import numpy as np
from numpy.typing import NDArray

from shardline.models.nn.cache_groups import cache_groups
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.kv.copies import Copier, GpuPacker, Staging, extents_of, load_copy_kernel
from shardline.workers.backends.cuda.kv.host_copier import GpuHostCopier
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.transports import IpcReceiver, IpcSender, NcclEndpoint
from shardline.workers.backends.cuda.runtime.driver import CudaError, Gpu
from shardline.workers.kv_transfer.routes import Route
from shardline.workers.kv_transfer.transport import Transport, TransportEndpoint
from shardline.workers.settings import ReplicaSettings


class GpuPool(PoolMemory):
    def __init__(self, gpu: Gpu, shard: ModelShard, settings: ReplicaSettings, num_blocks: int) -> None:
        super().__init__(gpu, shard, settings, num_blocks)
        if settings.transfers_kv or settings.offloads_kv or cache_groups(shard.config).states:
            self.copy_kernel = load_copy_kernel(gpu)

    def packer(self, route: Route) -> GpuPacker:
        return GpuPacker(self, self.copy_kernel, extents_of(self, route))

    def host_memory(self, num_blocks: int) -> NDArray[np.uint8]:
        num_bytes = num_blocks * self.layout.block_bytes
        try:
            return self.gpu.pinned_memory(num_bytes).reshape(num_blocks, -1)
        except CudaError as error:
            raise CudaError(
                f"{num_bytes / 1e9:.1f} GB of host memory cannot be pinned for KV. {error} Lower kv_cache.host_gb."
            ) from None

    def host_copier(self) -> GpuHostCopier:
        return GpuHostCopier(self, self.copy_kernel)

    def direct_endpoint(self, transport: Transport, route: Route, is_source: bool) -> TransportEndpoint:
        extents = extents_of(self, route)
        if transport == "nccl":
            return NcclEndpoint(Staging(self, self.copy_kernel, extents), is_source)
        return IpcSender(self, extents) if is_source else IpcReceiver(Copier(self, self.copy_kernel), extents)
