"""Whisper's rules for the tokens of a transcript. All but the last are masks, as they depend on the tokens alone."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, Masks, round_up
from shardline.models.speech.rules import TranscriptRules


class TranscriptFilter:
    """The masks of one request."""

    def __init__(self, rules: TranscriptRules, vocab_size: int) -> None:
        self._rules, self._vocab_size = rules, vocab_size
        self._first, self._later = _unsuppressed(rules, vocab_size)

    def mask(self, generated: Ints) -> Masks:
        rules, first = self._rules, self._rules.first_timestamp
        if not rules.has_timestamps:
            return _without(self._later if len(generated) else self._first, range(first, self._vocab_size))
        if not len(generated):
            return _without(self._first, range(first), range(rules.latest_start + 1, self._vocab_size))
        latest = int(generated.max())
        if generated[-1] < first:
            return _without(self._later, range(first, latest + 1))
        if len(generated) == 1 or generated[-2] >= first:  # A segment has begun.
            return _without(self._later, range(first, self._vocab_size))
        return _without(self._later, range(rules.end_of_text), range(first, latest))


def prefer_timestamps(scores: NDArray[np.float64], first_timestamp: int) -> None:
    """Forbids all other tokens if the timestamps together are likelier than each of them. It follows the mask."""
    if np.logaddexp.reduce(scores[first_timestamp:]) > scores[:first_timestamp].max():
        scores[:first_timestamp] = -np.inf


@lru_cache(maxsize=8)
def _unsuppressed(rules: TranscriptRules, vocab_size: int) -> Masks:
    """Returns the masks of the first token and of the later ones."""
    allowed = np.tile(np.arange(round_up(vocab_size, 32)) < vocab_size, (2, 1))
    allowed[:, list(rules.suppressed)] = allowed[0, list(rules.suppressed_first)] = False
    return np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)


def _without(mask: Masks, *spans: range) -> Masks:
    result = mask.copy()
    for span in filter(None, spans):
        (first, low), (last, high) = divmod(span.start, 32), divmod(span.stop - 1, 32)
        below, above = (1 << low) - 1, 0xFFFFFFFF & -2 << high  # These bits of the two words lie outside of the span.
        if first == last:
            result[first] &= below | above
        else:
            result[first] &= below
            result[first + 1 : last] = 0
            result[last] &= above
    return result
