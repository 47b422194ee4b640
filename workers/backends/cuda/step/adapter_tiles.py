"""The work list of the adapters' kernels: a step's rows, sorted by adapter into tiles."""

from copy import copy
from itertools import cycle
from typing import Self

import numpy as np

from shardline.models.arrays import cdiv, runs
from shardline.workers.backends.cuda.runtime.driver import Stream
from shardline.workers.step_plan import StepPlan

TILE_ROWS = 32
UNUSED = -1


class AdapterTiles:
    def __init__(
        self, stream: Stream, num_adapters: int, num_slots: int, max_tokens: int, steps_in_flight: int
    ) -> None:
        self._stream, self._num_adapters = stream, num_adapters
        self._adapter_of_slot = np.zeros(num_slots, np.int32)
        # Each row mirrors `struct Tile` in lora.cu.
        self._shape = (steps_in_flight, self.max_tiles(max_tokens), 1 + TILE_ROWS)
        self._allocate()

    def another(self) -> Self:
        """Returns a second list, for a part of each step. It shares what `send` takes note of."""
        other = copy(self)
        other._allocate()
        return other

    def max_tiles(self, bucket: int) -> int:
        """Each adapter's last tile may be part empty, and so may that of the rows without one."""
        return min(bucket, cdiv(bucket, TILE_ROWS) + self._num_adapters)

    def send(self, plan: StepPlan) -> bool:
        """Takes note of a step, and returns whether it uses an adapter. If it does, its tiles are queued."""
        for admission in plan.admissions:
            self._adapter_of_slot[admission.slot] = admission.adapter
        if uses_adapter := bool(self._adapter_of_slot[plan.slots].any()):
            self.queue(plan)
        return uses_adapter

    def queue(self, plan: StepPlan) -> None:
        of_rows = np.zeros(plan.bucket, np.int32)
        of_rows[: len(plan.token_ids)] = np.repeat(self._adapter_of_slot[plan.slots], plan.lengths)
        num_rows = np.bincount(of_rows).astype(np.int32)
        num_tiles = cdiv(num_rows, TILE_ROWS)
        places = runs((np.cumsum(num_tiles, dtype=np.int32) - num_tiles) * TILE_ROWS, num_rows)
        tiles = next(self._staging)[: self.max_tiles(plan.bucket)]
        tiles[:, 0], tiles[:, 1:] = 0, UNUSED
        tiles[: num_tiles.sum(), 0] = np.repeat(np.arange(len(num_tiles)), num_tiles)
        tiles[places // TILE_ROWS, 1 + places % TILE_ROWS] = np.argsort(of_rows, kind="stable")
        self._stream.copy(self.address, tiles.ctypes.data, tiles.nbytes)

    def _allocate(self) -> None:
        staging = self._stream.gpu.pinned(int(np.prod(self._shape)), np.int32).reshape(self._shape)
        staging[..., 1:] = UNUSED
        self._staging, self.address = cycle(staging), self._stream.gpu.upload(staging[0])
