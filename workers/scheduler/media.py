"""Plans the pictures of each step: which go through the tower, and where the decoder finds their rows.

The ranks keep the tower's outputs in a cache of rows, which is managed here. A rank runs its steps in order, so an
item's rows can be given away as soon as the last step that reads them has been planned. A request keeps its pixels,
and an item that was evicted too early only goes through the tower again.
"""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from shardline.models.arrays import Ints, runs
from shardline.models.config import ModelConfig
from shardline.workers.media.items import MediaItem
from shardline.workers.media.rope_runs import MAX_PICTURES, rope_positions
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import NO_MEDIA, Admission, Encoding, MediaPlan

NO_TOWER = "This replica has no tower that takes the request's pictures."


class TowerCache:
    """Which rows hold each item's output. The least recently used item gives way."""

    def __init__(self, num_rows: int) -> None:
        self._free = np.arange(num_rows, dtype=np.int32)
        self.rows: OrderedDict[bytes, Ints] = OrderedDict()
        """The rows of each item, by its digest."""

    def hold(self, items: list[MediaItem]) -> list[Encoding]:
        """Makes room for all these at once, and returns those that are new."""
        for item in items:
            if item.digest in self.rows:
                self.rows.move_to_end(item.digest)
        encodings = []
        for item in items:
            if item.digest not in self.rows:
                while len(self._free) < item.length:
                    self._free = np.concatenate([self._free, self.rows.popitem(last=False)[1]])
                self.rows[item.digest], self._free = self._free[: item.length].copy(), self._free[item.length :]
                encodings.append(Encoding(item.data, self.rows[item.digest]))
        return encodings


class MediaPlanner:
    def __init__(self, slots: Slots, config: ModelConfig, step_tokens: int) -> None:
        assert config.media is not None
        self._slots, self._media, self._step_tokens = slots, config.media, step_tokens
        self._has_rope_axes = bool(config.rope and config.rope.axes)
        self._cache = TowerCache(config.media.cache_rows)
        self._runs: dict[int, Ints] = {}
        self._last_runs = np.zeros((len(slots.num_known), 3), np.int32)
        """Each slot's table of runs, and the last of them, which is the text after all its pictures."""

    def refusal(self, items: tuple[MediaItem, ...]) -> str | None:
        has_room = len(items) <= MAX_PICTURES or not self._has_rope_axes
        return None if has_room and all(item.length <= self._media.max_length for item in items) else NO_TOWER

    def limit(self, prefills: Ints, starts: Ints, pending: Ints) -> Ints:
        """Returns how many of its pending tokens each prompt may compute, before an item that the step has no room for.

        A step's first new item always has room.
        """
        limits, held, new = pending.copy(), dict[bytes, int](), 0
        for index, (slot, start) in enumerate(zip(prefills.tolist(), starts.tolist(), strict=True)):
            for item in self._items(slot, start, start + min(int(pending[index]), self._step_tokens)):
                if item.digest in held:
                    continue
                cost = 0 if item.digest in self._cache.rows else item.length
                is_over_budget = new and cost and new + cost > self._media.tower_budget(self._step_tokens)
                if is_over_budget or sum(held.values()) + item.length > self._media.cache_rows:
                    limits[index] = max(0, item.offset - start)
                    break
                held[item.digest], new = item.length, new + cost
        return limits

    def keep_whole(self, prefills: Ints, starts: Ints, lengths: Ints, num_decodes: int) -> Ints:
        """Returns the chunks' lengths such that none ends within an item whose tokens see each other.

        An item that does not fit holds up the prompts behind it, so that it has room once enough decodes have ended.
        """
        if self._media.sees_ahead == "nowhere":
            return lengths
        whole, room = np.zeros_like(lengths), self._step_tokens - num_decodes
        for index, (slot, start) in enumerate(zip(prefills.tolist(), starts.tolist(), strict=True)):
            end = start + min(int(lengths[index]), room)
            if end > start and (cut := next(self._items(slot, end - 1, end), None)):
                if cut.end > min(start + room, self._slots.cache.capacity[slot]):
                    whole[index] = max(0, cut.offset - start)
                    break
                end = cut.end
            whole[index], room = end - start, room - (end - start)
        return whole

    def plan(self, slots: Ints, starts: Ints, lengths: Ints, admissions: tuple[Admission, ...]) -> MediaPlan | None:
        """Returns None for a step that is like one of a model without pictures."""
        for admission in admissions:
            self._runs[admission.slot], self._last_runs[admission.slot] = admission.rope_runs, admission.rope_runs[-1]
        text_starts, text_bases, _ = self._last_runs[slots].T
        among_items, shifts = np.flatnonzero(starts < text_starts).tolist(), text_bases - text_starts
        if not among_items and not (self._has_rope_axes and shifts.any()):
            return None
        positions, first_rows = runs(starts, lengths), np.cumsum(lengths) - lengths
        on_axes = np.repeat(runs(starts + shifts, lengths)[:, None], 3, axis=1)
        placed: list[tuple[MediaItem, slice]] = []
        for entry in among_items:
            slot, start, first, length = (int(each[entry]) for each in (slots, starts, first_rows, lengths))
            on_axes[first : first + length] = rope_positions(self._runs[slot], positions[first : first + length])
            for item in self._items(slot, start, start + length):
                placed.append((item, slice(first + max(item.offset - start, 0), first + min(item.end - start, length))))
        encodings = self._cache.hold([item for item, _ in placed])
        cache_rows, last_seen = np.full_like(positions, NO_MEDIA), positions.copy()
        for item, rows in placed:
            cache_rows[rows] = self._cache.rows[item.digest][positions[rows] - item.offset]
            last_seen[rows] = item.end - 1
        return MediaPlan(
            tuple(encodings),
            cache_rows,
            on_axes if self._has_rope_axes else None,
            last_seen if placed and self._media.sees_ahead != "nowhere" else None,
        )

    def _items(self, slot: int, start: int, end: int) -> Iterator[MediaItem]:
        """Yields the slot's items that have a token between these positions."""
        return (item for item in self._slots.sequences[slot].media if item.offset < end and item.end > start)
