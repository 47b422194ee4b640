"""Plans an encoder-decoder's inputs: which go through the encoder, and where cross-attention finds their rows.

The cross-attention cache has one place for each slot, so a running request always finds room. Requests with the same
input share a place, and an input stays after they have ended, until it is the least recently used. A rank runs its
steps in order, so a place can be given away as soon as the last step that reads it has been planned.
"""

from collections import OrderedDict

import numpy as np

from shardline.models.arrays import Ints
from shardline.models.config import ModelConfig
from shardline.workers.media.items import MediaItem
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import NO_MEDIA, Admission, Encoding, MediaPlan


class InputPlanner:
    def __init__(self, slots: Slots, config: ModelConfig, step_tokens: int) -> None:
        assert config.encoder is not None
        self._slots, self._encoder, self._step_tokens = slots, config.encoder, step_tokens
        self._vocab_size = config.vocab_size
        self._held: OrderedDict[bytes, int] = OrderedDict()
        """The first row of each input, by its digest."""
        self._first_rows = np.full_like(slots.num_known, NO_MEDIA)
        """The same for each slot, from its request's first step on."""

    def refusal(self, items: tuple[MediaItem, ...]) -> str | None:
        if len(items) == 1 and not items[0].offset and self._fits(items[0]):
            return None
        return f"The model takes one input for its encoder, of up to {self._encoder.max_length} rows."

    def limit(self, prefills: Ints, starts: Ints, pending: Ints) -> Ints:
        """Holds back the prompts whose inputs would give the encoder more rows than a step has tokens, but for one."""
        limits, new, num_rows = pending.copy(), set[bytes](), 0
        for index, item in enumerate(map(self._input, prefills.tolist())):
            if item.digest in self._held or item.digest in new:
                continue
            num_rows += item.length
            if new and num_rows > self._step_tokens:
                limits[index] = 0
            else:
                new.add(item.digest)
        return limits

    def keep_whole(self, prefills: Ints, starts: Ints, lengths: Ints, num_decodes: int) -> Ints:
        return lengths

    def plan(self, slots: Ints, starts: Ints, lengths: Ints, admissions: tuple[Admission, ...]) -> MediaPlan:
        self._first_rows[[admission.slot for admission in admissions]] = NO_MEDIA
        encodings = []
        for slot in slots[self._first_rows[slots] == NO_MEDIA].tolist():
            if (item := self._input(slot)).digest not in self._held:
                self._held[item.digest] = first = self._find_room()
                encodings.append(Encoding(item.data, np.arange(first, first + item.length, dtype=np.int32)))
            self._held.move_to_end(item.digest)
            self._first_rows[slot] = self._held[item.digest]
        return MediaPlan(tuple(encodings), self._first_rows[slots].repeat(lengths), None, None)

    def _find_room(self) -> int:
        if len(self._held) < len(self._first_rows):
            return len(self._held) * self._encoder.max_length
        in_use = {self._input(slot).digest for slot in self._slots.sequences}
        return self._held.pop(next(digest for digest in self._held if digest not in in_use))

    def _input(self, slot: int) -> MediaItem:
        return self._slots.sequences[slot].media[0]

    def _fits(self, item: MediaItem) -> bool:
        data, encoder = item.data, self._encoder
        if encoder.reads_speech:
            return (data.shape, item.length) == (encoder.spectrogram_shape, encoder.max_length) and data.dtype == "f4"
        is_text = data.shape == (item.length,) and data.dtype == "i4" and 0 < item.length <= encoder.max_length
        return is_text and bool(data.min() >= 0 and data.max() < self._vocab_size)
