"""Launches the adapters' matmuls. Grids are sized for a bucket, and the kernels read their tiles from the device."""

from functools import partial

from shardline.models.arrays import cdiv
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.launch import Addresses, Enqueue, LaunchContext, OperationLaunch
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.step.adapter_slots import MAX_BANDS, SHRINK_COLUMNS
from shardline.workers.backends.cuda.step.adapter_tiles import TILE_ROWS

EXPAND_COLUMNS = 512


class LoraLaunch(OperationLaunch):
    name = "shrink and expand"

    def sources(self) -> list[KernelSource]:
        is_aligned = not any(each.width % ALIGNMENT for each in (self.operation.arguments[0], self.operation.result))
        tiling = {"TILE_ROWS": TILE_ROWS, "SHRINK_COLUMNS": SHRINK_COLUMNS, "EXPAND_COLUMNS": EXPAND_COLUMNS}
        return [self.target.source("lora/lora.cu", IS_ALIGNED=is_aligned, MAX_BANDS=MAX_BANDS, **tiling)]

    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        (x, weight, addend), result, slots = self.operation.arguments, self.operation.result, context.step.adapters
        shrink, expand = (context.kernel(self.sources()[0], name, pdl=True) for name in ("shrink", "expand"))
        num_tiles, splits = slots.tiles.max_tiles(self.num_tokens), cdiv(x.width, SHRINK_COLUMNS)
        work, grid = (slots.tiles.address, slots.matrices(at(weight))), (cdiv(result.width, EXPAND_COLUMNS), num_tiles)
        return in_order(
            [
                partial(shrink, context.stream, (splits, num_tiles), slots.sums, at(x), x.width, *work),
                partial(expand, context.stream, grid, at(result), at(addend), result.width, slots.sums, splits, *work),
            ]
        )
