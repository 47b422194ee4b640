"""The cache as one step sees it on the CPU: each request's cells and states, found through its block tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints, cdiv
from shardline.models.nn.cache_spec import CacheKey, CacheSpec, PagedSpec
from shardline.models.quantization.kv_scales import KvScales
from shardline.workers.kv_cache.dtype import from_kv_dtype, to_kv_dtype
from shardline.workers.step_plan import StepPlan


class CacheView(NamedTuple):
    spec: CacheSpec
    group: int
    cells: NDArray[Any]
    """A view of the pool, [blocks, tokens, planes, heads, size]."""


class StepEntry(NamedTuple):
    """One request's tokens in a step."""

    rows: slice
    slot: int
    start: int
    """The position of its first token."""
    end: int
    num_guesses: int = 0
    """This many of its last tokens may be taken back."""


class StepCache:
    def __init__(
        self,
        views: Mapping[CacheKey, CacheView],
        block_tables: Ints,
        plan: StepPlan,
        kv_scales: Mapping[CacheKey, KvScales] = {},
    ) -> None:
        """The tables are [groups, slots, width]."""
        self._views, self._tables, self._kv_scales = views, block_tables, kv_scales
        self.slots, self.positions = plan.token_slots, plan.positions
        guesses = np.zeros_like(plan.slots) if plan.num_guesses is None else plan.num_guesses
        columns = np.stack([plan.first_rows, plan.slots, plan.starts, plan.lengths, guesses], axis=1)
        self.entries = [
            StepEntry(slice(row, row + length), slot, start, start + length, num_guesses)
            for row, slot, start, length, num_guesses in columns.tolist()
        ]

    def append(self, key: CacheKey, new: Floats) -> None:
        """Stores [tokens, planes, heads, size] for all tokens of the step."""
        _, group, cells = self._views[key]
        indices, offsets = np.divmod(self.positions, cells.shape[1])
        new = new / self._of_planes(key) if key in self._kv_scales else new
        cells[self._tables[group, self.slots, indices], offsets] = to_kv_dtype(new, cells.dtype)

    def context(self, key: CacheKey, entry: StepEntry) -> Floats:
        """Returns [tokens, planes, heads, size], from the window of the entry's first token up to its last token."""
        spec, group, cells = self._views[key]
        assert isinstance(spec, PagedSpec)
        first, size = max(0, entry.start + 1 - spec.window) if spec.window else 0, cells.shape[1]
        blocks = cells[self._tables[group, entry.slot, first // size : cdiv(entry.end, size)]]
        values = from_kv_dtype(blocks.reshape(-1, *cells.shape[2:])[first % size :][: entry.end - first])
        return values * self._of_planes(key) if key in self._kv_scales else values

    def state(self, key: CacheKey, entry: StepEntry) -> Floats:
        """Returns a copy of the state as the slot's last entry left it, [heads, size]."""
        spec, _, cells = self._views[key]
        if not entry.start:
            return np.zeros((cells.shape[3], spec.head_size), np.float32)
        pieces: Floats = cells[self._state_blocks(key, entry), 0, 0]
        return np.ascontiguousarray(pieces.swapaxes(0, 1).reshape(cells.shape[3], -1)[:, : spec.head_size])

    def store_state(self, key: CacheKey, entry: StepEntry, state: Floats) -> None:
        cells, blocks = self._views[key].cells, self._state_blocks(key, entry)
        padded = np.zeros((len(state), len(blocks) * cells.shape[4]), np.float32)
        padded[:, : state.shape[1]] = state
        cells[blocks, 0, 0] = padded.reshape(len(state), len(blocks), -1).swapaxes(0, 1)

    def _of_planes(self, key: CacheKey) -> Floats:
        return np.array(self._kv_scales[key], np.float32)[:, None, None]

    def _state_blocks(self, key: CacheKey, entry: StepEntry) -> Ints:
        spec, group, cells = self._views[key]
        return self._tables[group, entry.slot, : cdiv(spec.head_size, cells.shape[4])]
