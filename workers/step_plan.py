"""What the scheduler tells every rank to do in one step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, runs
from shardline.models.sharding import Owner
from shardline.workers.media.rope_runs import ALL_TEXT
from shardline.workers.requests import SamplingParams

IN_FLIGHT = -1
"""This input id stands for the token that the slot sampled last, which has not reached the host yet."""
NON_FINITE = -2
"""This sampled id means that the logits held NaN or infinity."""
NO_MEDIA = -1
PROMPT_SCORING_ROWS = 256
"""Rows of logits that a step may make for prompt logprobs, beyond one for each slot."""


@dataclass(frozen=True, eq=False)
class Admission:
    """A request takes over a slot."""

    slot: int
    sampling: SamplingParams
    history: Ints
    """Its tokens so far if it has penalties, else empty."""
    prompt_length: int
    adapter: int = 0
    """The adapter, counted from 1 in the order of the settings. 0 is the model alone."""
    penalty_row: int | None = None
    """The row of penalty state that it takes over, if its sampling adjusts logits."""
    rope_runs: Ints = field(default_factory=lambda: ALL_TEXT)


@dataclass(frozen=True, eq=False)
class LogprobsPlan:
    """The log-probabilities that a step reports. The arrays after `prompt_rows` have one element for each."""

    prompt_rows: Ints
    """Tokens of the step that need logits although they do not sample. Their logits follow the sampled rows'."""
    logit_rows: Ints
    token_ids: Ints
    """IN_FLIGHT stands for the token that the row samples."""
    num_top: int
    slots: Ints
    positions: Ints


@dataclass(frozen=True, eq=False)
class Encoding:
    """An item goes through the tower or the encoder, and its output to these rows of their cache."""

    data: NDArray[Any]
    cache_rows: Ints


@dataclass(frozen=True, eq=False)
class MediaPlan:
    """What pictures or an encoder's inputs change in a step. The arrays have a row for each of its tokens."""

    encodings: tuple[Encoding, ...]
    """They run ahead of the step."""
    cache_rows: Ints
    """The row of the tower's cache that a token takes, or NO_MEDIA. In an encoder-decoder, the first row of
    its input in the cross-attention cache."""
    rope_positions: Ints | None
    """[tokens, 3], for a RoPE with axes. With None, all three are the token's position."""
    last_seen: Ints | None
    """The last position that a token attends to in layers that see ahead. It lies within the token's own entry."""

    def with_guesses(self, lengths: Ints) -> "MediaPlan":
        """Returns the plan of a step in which each token has become this many: itself, and then text."""
        ahead = runs(np.zeros_like(lengths), lengths)
        return MediaPlan(
            self.encodings,
            np.where(ahead, NO_MEDIA, self.cache_rows.repeat(lengths)),
            None if self.rope_positions is None else self.rope_positions.repeat(lengths, axis=0) + ahead[:, None],
            None if self.last_seen is None else self.last_seen.repeat(lengths) + ahead,
        )


@dataclass(frozen=True, eq=False)
class StepPlan:
    """Entry i computes `lengths[i]` tokens of the request in `slots[i]`, from position `starts[i]`.

    Ranks keep each slot's sampling and block tables, so a plan carries only the changes to them. Under
    speculation a slot has several entries in a row, each of one token, and each going on where the last ends.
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
    """[n, 4]: cache group, slot, index in the slot's block table of that group, block."""
    masked: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    """Indices into `sampled` of those that draw under a mask. The masks follow the plan."""
    logprobs: LogprobsPlan | None = None
    block_copies: Ints | None = None
    """[n, 2]: blocks to copy before the step, each with the block that it goes to. They save and restore states."""
    media: MediaPlan | None = None

    @cached_property
    def ends(self) -> Ints:
        return self.starts + self.lengths

    @cached_property
    def first_rows(self) -> Ints:
        """Where each entry begins in `token_ids`."""
        return np.cumsum(self.lengths, dtype=np.int32) - self.lengths

    @cached_property
    def head_rows(self) -> Ints:
        """The tokens of the step that need logits: first those that sample."""
        sampled_rows = (self.first_rows + self.lengths - 1)[self.sampled]
        return np.concatenate([sampled_rows, self.logprobs.prompt_rows]) if self.logprobs else sampled_rows

    def rows_of(self, owner: Owner) -> NDArray[np.intp]:
        """Returns the tokens of the step that belong to an owner's requests."""
        return np.flatnonzero(np.repeat(owner.owns(self.slots), self.lengths))

    def entries_of(self, owner: Owner) -> "StepPlan":
        """Returns the step as an owner's attention sees it: only its own entries, which sample and change nothing."""
        if owner.count == 1:
            return self
        own = owner.owns(self.slots)
        entries = self.slots[own], self.starts[own], self.lengths[own], self.token_ids[self.rows_of(owner)]
        return StepPlan(*entries, self.sampled[:0], self.bucket, (), self.new_blocks[:0])


@dataclass(frozen=True, eq=False)
class LogprobsResult:
    logprobs: NDArray[np.float32]
    top_ids: Ints
    """[reports, num_top], likeliest first."""
    top_logprobs: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class StepResult:
    """What the last stage sampled. The result of any other stage is empty."""

    token_ids: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    """A token for each of the plan's `sampled`."""
    scores: LogprobsResult | None = None
