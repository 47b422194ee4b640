"""How a step's budget is shared out among the prompts that are being computed.

There are two budgets. One is of tokens. The other is of work, since a token deep in a long prompt costs many times
more than an early one, and whoever arrives has to wait for the steps in flight.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, cdiv
from shardline.models.config import ModelConfig
from shardline.models.nn.spec import AttentionSpec, LatentSpec, layer_spec
from shardline.workers.scheduler.buckets import Buckets

STEP_WORK = 2
"""A step may do as much work as this many full steps of tokens that attend to nothing."""
DEAREST_TOKEN = 16
"""No token counts for more, so a chunk is not cut below an eighth of a step, where it would leave the device idle."""
ATTENTION_SLOWNESS = 2
"""An operation of attention takes at most about as long as this many of a matmul."""

Pace = Callable[[int], int | None]
"""Returns the prompt tokens a step for a priority and those above it, or None if they need no pacing."""


def break_even_context(config: ModelConfig) -> float:
    """Returns the context at which a token's attention takes as long as its matmuls. Only full attention counts."""
    queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
    widths = config.num_layers * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    if experts := config.experts:
        widths += 3 * len(experts.layers) * (experts.per_token * experts.intermediate_size - config.intermediate_size)
    mixers = (layer_spec(config, layer).mixer for layer in range(config.num_layers))
    full_layers = sum(
        isinstance(each, LatentSpec) or (isinstance(each, AttentionSpec) and not each.window) for each in mixers
    )
    return config.hidden_size * widths / (ATTENTION_SLOWNESS * full_layers * 2 * queries) if full_layers else math.inf


class Chunker:
    """Cuts prompts into chunks. Its arrays have an element for each prompt, in the queue's order."""

    def __init__(self, buckets: Buckets, break_even_context: float) -> None:
        self.buckets, self._break_even_context = buckets, break_even_context
        self._work = STEP_WORK * buckets.largest

    def demand(self, starts: Ints, pending: Ints) -> int:
        """Returns the tokens of the prompts that one step could finish. Longer ones give way, so they do not count."""
        is_short = (pending <= self.buckets.largest) & (self._work_of(starts, pending) <= self._work)
        return int(pending[is_short].sum())

    def cut(
        self,
        starts: Ints,
        pending: Ints,
        priority: NDArray[np.int64],
        num_decodes: int,
        pace_of: Pace,
        hurries_first: bool,
    ) -> Ints:
        """Returns how many tokens of each prompt to compute now.

        With `hurries_first`, a step that has room for all of the first prompt puts off the long ones.
        """
        classes = _classes(priority, pending)
        wanted = np.minimum(pending, self.buckets.largest)
        work = self._work_of(starts, wanted)
        if work.sum() > self._work:
            wanted = np.ceil(wanted * (_share(work, classes, self._work) / np.maximum(work, 1))).astype(np.int32)
        if hurries_first and len(wanted) > 1 and wanted[0] == pending[0]:
            is_short = (pending < self.buckets.smallest_efficient) & (priority == priority[0])
            wanted = self._put_off_long(wanted, is_short, num_decodes)
        budget = int(wanted.sum())
        if (pace := pace_of(priority.item(-1))) is not None:
            # A lower class's queue slows no higher one. Nor does a higher one's prompt lift the lower class's pace.
            *higher, lowest = (first for first, _ in classes)
            paced_from = next((first for first in higher if pace_of(priority.item(first)) is not None), lowest)
            room = self.buckets.paced(num_decodes, pace) - num_decodes
            budget = min(budget, max(room, int(wanted[:paced_from].sum())))
        return _share(wanted, classes, self.buckets.fit(num_decodes, budget))

    def _put_off_long(self, wanted: Ints, is_short: NDArray[np.bool_], num_decodes: int) -> Ints:
        """Returns what is wanted of a step that can finish the first prompt, if the long ones only fill its padding.

        Each of them makes an efficient step by itself. In this one, it would hold up the first tokens of the others.
        """
        buckets, kept = self.buckets, wanted * is_short
        kept[0] = wanted[0]
        num_tokens = min(num_decodes + int(kept.sum()), buckets.largest)
        return kept + deal(wanted - kept, buckets.pad(max(num_tokens, buckets.smallest_efficient)) - num_tokens)

    def _work_of(self, starts: Ints, lengths: Ints) -> Ints:
        each = np.minimum(1 + (starts + lengths / 2) / self._break_even_context, DEAREST_TOKEN)
        return np.asarray(lengths * each, np.int32)


def deal(wanted: Ints, budget: int) -> Ints:
    """Returns each one's share of the budget, first come, first served."""
    return np.diff(np.minimum(np.cumsum(wanted), budget), prepend=0).astype(np.int32)


def _classes(priorities: NDArray[np.int64], pending: Ints) -> list[tuple[int, NDArray[np.intp]]]:
    """Returns for each class, highest first, the index of its first prompt and the indices of all, shortest first."""
    changes = [] if priorities[0] == priorities[-1] else (np.flatnonzero(np.diff(priorities)) + 1).tolist()
    spans = pairwise([0, *changes, len(priorities)])
    return [(first, first + np.argsort(pending[first:end], kind="stable")) for first, end in spans]


def _share(wanted: Ints, classes: list[tuple[int, NDArray[np.intp]]], budget: int) -> Ints:
    """Returns each one's share. A class gets what the higher ones leave.

    Its first is sure of half of that, so that none in it starves, and the rest goes to the shortest first.
    """
    shares = np.zeros_like(wanted)
    for first, order in classes:
        shares[first] = min(wanted[first], cdiv(budget, 2))
        shares[order] += deal((wanted - shares)[order], budget - shares[first])
        budget -= int(shares[order].sum())
    return shares
