"""Pictures and encoder inputs for the model of a device. They change the tokens that it computes, by their data."""

from types import SimpleNamespace

import numpy as np

from shardline.models.arrays import runs
from shardline.models.media_tokens import MediaTokens
from shardline.workers.media.items import MediaItem
from shardline.workers.media.rope_runs import rope_positions
from shardline.workers.scheduler.encoder_inputs import InputPlanner
from shardline.workers.scheduler.media import MediaPlanner
from shardline.workers.step_plan import NO_MEDIA
from tests.support.engine.device_model import VOCAB, Text

LONGEST = 8


class SmallCache(MediaTokens):
    cache_rows = 2 * LONGEST


class Pictures(Text):
    """A picture's data takes the place of its tokens."""

    def __init__(self, sees_ahead):
        self.sees_ahead, self.cache, self.runs = sees_ahead, {}, {}

    def planner(self, slots, step_tokens):
        media, rope = SmallCache(LONGEST, sees_ahead=self.sees_ahead), SimpleNamespace(axes=(0, 1, 2))
        return MediaPlanner(slots, SimpleNamespace(media=media, rope=rope), step_tokens)

    def items(self, chance, length):
        """Few kinds at few places, so that some prompts share them and others differ only in them."""
        sizes = {offset: chance.choice([2, LONGEST]) for offset in range(2, length - LONGEST, LONGEST)}
        return tuple(
            MediaItem.of(np.arange(size) + VOCAB * chance.choice([1, 1, 2, 3]), offset, size, columns=2)
            for offset, size in sizes.items()
        )

    def embed(self, token_ids, items):
        embedded = list(token_ids)
        for item in items:
            embedded[item.offset : item.end] = item.data.tolist()
        return embedded

    def embed_step(self, plan, token_ids):
        self.runs |= {admission.slot: admission.rope_runs for admission in plan.admissions}
        positions, slots = runs(plan.starts, plan.lengths), plan.slots.repeat(plan.lengths)
        on_axes = [rope_positions(self.runs[slot], at[None])[0] for slot, at in zip(slots, positions, strict=True)]
        assert (np.array(on_axes) == (plan.media.rope_positions if plan.media else positions[:, None])).all()
        if not plan.media:
            return token_ids
        assert plan.media.last_seen is None or (plan.media.last_seen < plan.ends.repeat(plan.lengths)).all()
        assert sum(len(each.data) for each in plan.media.encodings) <= LONGEST, "The tower's staging would overflow."
        for encoding in plan.media.encodings:
            self.cache.update(zip(encoding.cache_rows.tolist(), encoding.data.tolist(), strict=True))
        rows = plan.media.cache_rows.tolist()
        return [token if row == NO_MEDIA else self.cache[row] for token, row in zip(token_ids, rows, strict=True)]


class EncoderInputs(Text):
    """An input's first id shifts all the tokens of its request."""

    def __init__(self):
        self.cache = {}

    def planner(self, slots, step_tokens):
        self.num_rows, self.step_tokens = len(slots.num_known) * LONGEST, step_tokens
        encoder = SimpleNamespace(max_length=LONGEST, reads_speech=False)
        return InputPlanner(slots, SimpleNamespace(encoder=encoder, vocab_size=VOCAB), step_tokens)

    def items(self, chance, length):
        return (MediaItem.of(np.full(LONGEST, chance.randrange(VOCAB), np.int32), 0, LONGEST),)

    def embed(self, token_ids, items):
        return [token + VOCAB * int(items[0].data[0]) for token in token_ids]

    def embed_step(self, plan, token_ids):
        assert len(plan.media.encodings) * LONGEST <= self.step_tokens, "The encoder's staging would overflow."
        for encoding in plan.media.encodings:
            assert encoding.cache_rows[-1] < self.num_rows
            self.cache[encoding.cache_rows[0]] = int(encoding.data[0])
        return [token + VOCAB * self.cache[row] for token, row in zip(token_ids, plan.media.cache_rows, strict=True)]
