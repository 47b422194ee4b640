"""Reads the segments out of one window's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from shardline.models.speech.spectrogram import SAMPLE_RATE, SAMPLES_PER_ROW

LEAST_SAMPLES = SAMPLE_RATE
"""The rest of a window is read again only if it has this many samples, and if as many have been dealt with."""


class TimedTokens(NamedTuple):
    samples: range
    token_ids: Sequence[int]
    """They include the timestamps."""


def split_segments(token_ids: Sequence[int], first_timestamp: int, window: range) -> tuple[list[TimedTokens], range]:
    """Returns the segments, and the rest of the window that must be read again.

    Whisper leaves its last segment open if it takes the speech to go on past the window, and may then leave words out.
    """
    marks = [index for index, each in enumerate(token_ids) if each >= first_timestamp]

    def sample_at(mark: int) -> int:
        return min(window.start + (token_ids[mark] - first_timestamp) * SAMPLES_PER_ROW, window.stop)

    pairs = zip(marks[::2], marks[1::2], strict=False)
    segments = [
        TimedTokens(range(sample_at(start), sample_at(end)), token_ids[start : end + 1]) for start, end in pairs
    ]
    if len(marks) % 2:
        rest = range(segments[-1].samples.stop if segments else window.start, window.stop)
        if min(len(rest), len(window) - len(rest)) >= LEAST_SAMPLES:
            return segments, rest
        if open_segment := token_ids[marks[-1] + 1 :]:
            segments.append(
                TimedTokens(range(sample_at(marks[-1]), window.stop), [token_ids[marks[-1]], *open_segment])
            )
    return segments, range(0)
