"""What the scheduler tells every rank to do in one step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardline.workers.requests import Ints, Sampling

IN_FLIGHT = -1
"""As an input id: the token that the slot sampled last, which has not reached the host yet."""
NON_FINITE = -2
"""As a sampled id: the logits held NaN or infinity."""


@dataclass(frozen=True, eq=False)
class Admission:
    """A request takes over a slot."""

    slot: int
    sampling: Sampling
    history: Ints
    """Its tokens so far if it has penalties, else empty."""
    prompt_length: int


@dataclass(frozen=True, eq=False)
class StepPlan:
    """Entry i computes `lengths[i]` tokens of the request in `slots[i]`, from position `starts[i]`.

    Ranks keep each slot's sampling and block table, so a plan carries only the changes to them.
    """

    slots: Ints
    starts: Ints
    lengths: Ints
    token_ids: Ints
    """The entries' tokens, end to end."""
    sampled: Ints
    """The entries that reach their last known token, and so sample the next."""
    bucket: int
    """The token count to pad to."""
    admissions: tuple[Admission, ...]
    new_blocks: Ints
    """[n, 3]: slot, index in the slot's block table, block."""

    @cached_property
    def ends(self) -> Ints:
        return self.starts + self.lengths

    @cached_property
    def first_rows(self) -> Ints:
        """Where each entry begins in `token_ids`."""
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    @property
    def sampled_rows(self) -> Ints:
        return (self.first_rows + self.lengths - 1)[self.sampled]


def runs(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, end to end."""
    before = np.cumsum(lengths, dtype=np.int32) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum(), dtype=np.int32)
