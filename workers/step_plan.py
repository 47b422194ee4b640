"""What the scheduler tells every rank to do in one step."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, ascending, runs
from shardline.models.sharding import Owner
from shardline.workers.media.rope_runs import ALL_TEXT
from shardline.workers.requests import SamplingParams

IN_FLIGHT = -1
"""This input id has not reached the host yet. As an entry's first, it stands for the token that the slot drew last.
As its (1 + j)th, it stands for the jth guess that was drafted after that token."""
NON_FINITE = -2
"""This sampled id means that the logits held NaN or infinity."""
NO_MEDIA = -1
NO_NEW_BLOCKS = np.empty((0, 4), np.int32)
PROMPT_SCORING_ROWS = 256
"""Rows of logits that a step may make for prompt logprobs, beyond one for each slot."""
MAX_STOP_IDS = 8
LOOKUP_WINDOW = 32768
"""Lookup sees this many of a request's latest tokens. It keeps them in a ring for each slot."""
SHORTEST_MATCH, LONGEST_MATCH = 2, 8
"""Lookup guesses what followed the latest of the longest earlier runs that equal a request's last tokens."""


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
    stop_token_ids: tuple[int, ...] = ()
    """Up to MAX_STOP_IDS of them. Such a guess never holds, so that no state takes in tokens past an answer's end."""


@dataclass(frozen=True, eq=False)
class LogprobsPlan:
    """The log-probabilities that a step reports. The prompts' come first in each array."""

    prompt_rows: Ints
    """Tokens of the step that need logits although they do not sample. Their logits follow those of the draws."""
    logit_rows: Ints
    token_ids: Ints
    """IN_FLIGHT stands for the token that the row samples."""
    num_top: int
    slots: Ints
    positions: Ints
    """The position of the token that each of `prompt_rows` scores."""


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


@dataclass(frozen=True, eq=False)
class CatchUp:
    """Tokens that lookup or a draft model has yet to read: `lengths[i]` of `slots[i]`, from position `starts[i]`.

    Positions and ids are exact. Each slot also has an entry in the step, of one token, and the run ends before that.
    """

    slots: Ints
    starts: Ints
    lengths: Ints
    token_ids: Ints


@dataclass(frozen=True, eq=False)
class DraftPlan:
    """What the drafter does in a step, on the last stage.

    Only decodes draft. After the catch-up, lookup or a draft model has read all that comes before such an entry. It
    reads the entry's first token and the draws that count by itself.
    """

    entries: Ints
    """The entries that draft, in rising order. They have blocks for `ends + count` tokens."""
    count: int
    """The guesses to make for each of them. It is 0 only if there are none."""
    next_token_ids: Ints | None = None
    """For a head, the token after each entry of the step. It is IN_FLIGHT for those that sample."""
    catch_up: CatchUp | None = None
    new_blocks: Ints | None = None
    """Changes to the block tables of a draft model's own cache, as in `StepPlan`. It has the model's slots."""


@dataclass(frozen=True, eq=False)
class StepPlan:
    """Entry i computes `lengths[i]` tokens of the request in `slots[i]`, from position `starts[i]`.

    Ranks keep each slot's sampling and block tables, so a plan carries only the changes to them.

    A speculating entry is its request's last token and then guesses, and each of these rows draws. A guess holds if it
    equals the draw of the row before, and all earlier ones hold. The last draw that counts is the slot's next token.
    """

    slots: Ints
    starts: Ints
    """For an entry with slack this is an upper bound, as are all positions that follow from it."""
    lengths: Ints
    token_ids: Ints
    """The entries' tokens, end to end."""
    sampled: Ints
    """The entries that reach their last known token, and so sample the next, in rising order."""
    bucket: int
    """The token count to pad to."""
    admissions: tuple[Admission, ...]
    new_blocks: Ints
    """[n, 4]: cache group, slot, index in the slot's block table of that group, block."""
    masked: Ints = field(default_factory=lambda: ascending(0))
    """Indices of the draws that are made under a mask. The masks follow the plan."""
    logprobs: LogprobsPlan | None = None
    block_copies: Ints | None = None
    """[n, 2]: blocks to copy before the step, each with the block that it goes to. They save and restore states."""
    media: MediaPlan | None = None
    num_guesses: Ints | None = None
    """For each entry, its guesses: 0, or all of its tokens but the first. It is None if no entry has any."""
    slack: Ints | None = None
    """For each entry, its slot's guesses in earlier steps that are still in flight, or None if no entry has any.

    An entry with slack is a decode whose ids are all IN_FLIGHT. It truly starts where the slot's last step left off,
    which only the device knows, and which is at most this far before `starts`.
    """
    draft: DraftPlan | None = None

    @property
    def speculates(self) -> bool:
        """Whether the step resolves starts, accepts guesses or drafts. It then leaves each slot's true length."""
        return self.num_guesses is not None or self.slack is not None or self.draft is not None

    @property
    def is_one_token_each(self) -> bool:
        return len(self.token_ids) == len(self.slots)

    @property
    def token_slots(self) -> Ints:
        """The slot of each token."""
        return self.slots.repeat(self.lengths)

    @cached_property
    def positions(self) -> Ints:
        """The position of each token."""
        return self.starts if self.is_one_token_each else runs(self.starts, self.lengths)

    @cached_property
    def lowest_starts(self) -> Ints:
        return self.starts if self.slack is None else self.starts - self.slack

    @cached_property
    def ends(self) -> Ints:
        return self.starts + self.lengths

    @cached_property
    def num_context_tokens(self) -> int:
        """The tokens that the entries attend to, all together."""
        return sum(self.ends.tolist())

    @cached_property
    def first_rows(self) -> Ints:
        """Where each entry begins in `token_ids`."""
        if self.is_one_token_each:
            return ascending(len(self.slots))
        ends: Ints = self.lengths.cumsum(dtype=np.int32)
        return ends - self.lengths

    @cached_property
    def num_draws(self) -> Ints:
        """For each of `sampled`, its draws: one, and one more for each guess."""
        return np.ones_like(self.sampled) if self.num_guesses is None else self.num_guesses[self.sampled] + 1

    @cached_property
    def first_draws(self) -> Ints:
        """Where each of `sampled` begins among the draws."""
        return np.cumsum(self.num_draws, dtype=np.int32) - self.num_draws

    @cached_property
    def draw_slots(self) -> Ints:
        slots = self._of_sampled(self.slots)
        return slots if self.num_guesses is None else slots.repeat(self.num_draws)

    @cached_property
    def draw_positions(self) -> Ints:
        """The position of the token that each draw makes."""
        return self._of_draws(self.ends)

    @cached_property
    def head_rows(self) -> Ints:
        """The tokens of the step that need logits: first those that draw."""
        drawing = self._of_draws(self.first_rows if self.is_one_token_each else self.first_rows + self.lengths - 1)
        return np.concatenate([drawing, self.logprobs.prompt_rows]) if self.logprobs else drawing

    def made_exact(self, starts: Ints, token_ids: Ints) -> "StepPlan":
        """Returns the plan without slack, given its true starts and ids."""
        if (media := self.media) and self.slack is not None:
            shifts = (self.starts - starts).repeat(self.lengths)
            rope_positions = None if media.rope_positions is None else media.rope_positions - shifts[:, None]
            last_seen = None if media.last_seen is None else media.last_seen - shifts
            media = replace(media, rope_positions=rope_positions, last_seen=last_seen)
        return replace(self, starts=starts, token_ids=token_ids, media=media, slack=None)

    def rows_of(self, owner: Owner) -> NDArray[np.intp]:
        """Returns the tokens of the step that belong to an owner's requests."""
        return np.flatnonzero(np.repeat(owner.owns(self.slots), self.lengths))

    def entries_of(self, owner: Owner) -> "StepPlan":
        """Returns the step as an owner's attention sees it: only its own entries, which sample and change nothing."""
        if owner.count == 1:
            return self
        own = owner.owns(self.slots)
        entries = self.slots[own], self.starts[own], self.lengths[own], self.token_ids[self.rows_of(owner)]
        num_guesses, slack = (None if each is None else each[own] for each in (self.num_guesses, self.slack))
        return StepPlan(
            *entries, self.sampled[:0], self.bucket, (), NO_NEW_BLOCKS, num_guesses=num_guesses, slack=slack
        )

    def _of_sampled(self, of_entries: Ints) -> Ints:
        return of_entries if len(self.sampled) == len(self.slots) else of_entries[self.sampled]

    def _of_draws(self, of_last_rows: Ints) -> Ints:
        """Returns for each draw a number that rises by one a row, given its value in each entry's last row."""
        if self.num_guesses is None:
            return self._of_sampled(of_last_rows)
        return runs((of_last_rows - self.num_guesses)[self.sampled], self.num_draws)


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
    """A token for each of the plan's draws. Those after a guess that did not hold mean nothing."""
    scores: LogprobsResult | None = None
    num_accepted: Ints | None = None
    """For each of the plan's `sampled`, the guesses that held. It may be None if the plan has no guesses."""
    guesses: Ints | None = None
    """[entries that draft, count]. All are valid ids."""
    num_found: Ints | None = None
    """For each entry that drafts, how many of its guesses lookup found. The rest are padding. None means all."""
