"""The adapters on a GPU, laid out as lora.cu reads them.

Every slot has its room from the start, and a table says what it holds for each weight. So graphs stay as they are when
an adapter is loaded. A weight is known here by its address, which is all that a launch is told of it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import ELEMENT_BYTES, cdiv, round_up
from shardline.models.errors import InputError
from shardline.models.nn.lora import LoraBand, LoraRanks
from shardline.models.nn.weights import Weight
from shardline.models.sharding import ALIGNMENT, ModelShard
from shardline.workers.backends.cuda.runtime.driver import Address, Stream
from shardline.workers.backends.cuda.step.adapter_tiles import TILE_ROWS, AdapterTiles
from shardline.workers.settings import ReplicaSettings

STRIP, GROUP, MAX_BANDS = 16, 32, 8
SHRINK_COLUMNS = 1024
# These mirror `struct Band` and `struct Matrices` in lora.cu.
BAND = np.dtype([("expand", np.uint64), ("columns", np.int32, 2), ("first_strip", np.int32), ("strips", np.int32)])
MATRICES = np.dtype([("shrink", np.uint64), ("strips", np.int32), ("num_bands", np.int32), ("bands", BAND, MAX_BANDS)])


class AdaptedShape(NamedTuple):
    """The room that one weight needs."""

    inputs: int
    outputs: Sequence[int]
    """The columns of the product that each source makes."""
    ranks: LoraRanks

    @classmethod
    def of(cls, shard: ModelShard, weight: Weight, ranks: LoraRanks) -> Self:
        return cls(weight.shape(shard)[1], [shard.width(source.axes[0]) for source in weight.sources], ranks)

    def slot_bytes(self) -> Iterator[int]:
        """Yields the room of each slot. A band that begins within a group may touch one more."""
        widths = [round_up(self.inputs, ALIGNMENT) + round_up(each, GROUP) + GROUP for each in self.outputs]
        for ranks in self.ranks:
            yield ELEMENT_BYTES * sum(round_up(rank, STRIP) * width for rank, width in zip(ranks, widths, strict=True))

    @property
    def max_strips(self) -> int:
        return max(sum(cdiv(rank, STRIP) for rank in ranks) for ranks in self.ranks)


class AdapterSlots:
    def __init__(
        self, stream: Stream, settings: ReplicaSettings, shapes: Mapping[Address, AdaptedShape], steps_in_flight: int
    ) -> None:
        if (most := max(len(each.outputs) for each in shapes.values())) > MAX_BANDS:
            raise InputError(f"A GPU adapts matmuls of up to {MAX_BANDS} projections, not {most}. Use --device cpu.")
        gpu, self._index = stream.gpu, {weight: index for index, weight in enumerate(shapes)}
        self._rooms = np.array([list(each.slot_bytes()) for each in shapes.values()])
        """The bytes of [weights, slots]."""
        self._num_adapters = num_adapters = len(self._rooms[0])
        self.num_bytes = int(self._rooms.sum())
        self._starts = gpu.allocate(self.num_bytes) + self._rooms.cumsum().reshape(-1, num_adapters) - self._rooms
        self._table = gpu.allocate(len(shapes) * (1 + num_adapters) * MATRICES.itemsize)
        self._loading = Stream(gpu)
        self.tiles = AdapterTiles(stream, num_adapters, settings.num_slots, settings.step_tokens, steps_in_flight)
        blocks = max(each.max_strips * cdiv(each.inputs, SHRINK_COLUMNS) for each in shapes.values())
        self.sums = gpu.allocate(self.tiles.max_tiles(settings.step_tokens) * blocks * TILE_ROWS * STRIP * 4)
        """What `shrink` leaves for `expand`."""

    def matrices(self, weight: Address, number: int = 0) -> Address:
        """Returns a weight's `Matrices` for the slots from `number` on. Those of number 0 stay empty."""
        return self._table + (self._index[weight] * (1 + self._num_adapters) + number) * MATRICES.itemsize

    def load(self, number: int, adapter: Mapping[Address, Sequence[LoraBand]]) -> None:
        """Replaces all that a slot holds, from any one thread. No step in flight may use the slot."""
        self._loading.gpu.activate()
        for weight, index in self._index.items():
            start = int(self._starts[index, number - 1])
            record, parts = _laid_out(adapter.get(weight, ()), start)
            assert sum(each.nbytes for each in parts) <= self._rooms[index, number - 1]
            for part in parts:
                self._loading.copy(start, part.ctypes.data, part.nbytes)
                start += part.nbytes
            self._loading.copy(self.matrices(weight, number), record.ctypes.data, record.nbytes)
        self._loading.wait()  # A copy from pageable memory returns once it has read that, which is before it ends.


def _laid_out(bands: Sequence[LoraBand], start: Address) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    """Returns the record of these bands, and the arrays that must lie end to end from `start`."""
    record = np.zeros((), MATRICES)
    parts = [_padded(each.shrink, 0, STRIP, ALIGNMENT) for each in bands]
    record["shrink"], record["num_bands"] = start, len(bands)
    for index, band in enumerate(bands):
        before = band.first_column % GROUP
        expand = _padded(band.expand, before, GROUP, STRIP)
        first, strips = band.first_column - before, expand.shape[1] // STRIP
        address = start + sum(each.nbytes for each in parts)
        record["bands"][index] = address, (first, first + len(expand)), record["strips"], strips
        record["strips"] += strips
        parts.append(np.ascontiguousarray(expand.reshape(-1, strips, STRIP).swapaxes(0, 1)))
    return record, parts


def _padded(matrix: NDArray[Any], rows_before: int, row_multiple: int, column_multiple: int) -> NDArray[Any]:
    rows, columns = rows_before + len(matrix), matrix.shape[1]
    padded = np.zeros((round_up(rows, row_multiple), round_up(columns, column_multiple)), matrix.dtype)
    padded[rows_before:rows, :columns] = matrix
    return padded
