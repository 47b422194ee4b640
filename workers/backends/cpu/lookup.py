"""Guesses that a request will go on as it did when its last few tokens came up before, as in editing and quoting."""

from collections import defaultdict

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.step_plan import LONGEST_MATCH, LOOKUP_WINDOW, SHORTEST_MATCH, StepPlan


def look_up(token_ids: Ints, count: int) -> Ints | None:
    """Returns `count` guesses at what follows these tokens, or None if their ending is new.

    A match close to the end means a loop, so what follows it is repeated.
    """
    token_ids = token_ids[-LOOKUP_WINDOW:]
    ends, start = np.flatnonzero(token_ids[:-1] == token_ids[-1]), None
    for length in range(SHORTEST_MATCH, min(LONGEST_MATCH, len(token_ids)) + 1):
        ends = ends[ends >= length - 1]
        ends = ends[token_ids[ends - length + 1] == token_ids[-length]]
        if not len(ends):
            break
        start = ends[-1] + 1
    return None if start is None else np.resize(token_ids[start : start + count], count)


class CpuLookup:
    def __init__(self, max_seq_len: int) -> None:
        self._token_ids: dict[int, Ints] = defaultdict(lambda: np.zeros(max_seq_len, np.int32))

    def draft(self, plan: StepPlan, drawn: Ints, num_accepted: Ints) -> tuple[Ints, Ints]:
        """Returns the guesses of an exact plan's drafting entries, padded with 0, and how many of them were found."""
        draft = plan.draft
        assert draft is not None
        if catch_up := draft.catch_up:
            runs = np.split(catch_up.token_ids, np.cumsum(catch_up.lengths)[:-1])
            for slot, start, run in zip(catch_up.slots.tolist(), catch_up.starts.tolist(), runs, strict=True):
                self._token_ids[slot][start : start + len(run)] = run
        guesses, num_found = np.zeros((len(draft.entries), draft.count), np.int32), np.zeros_like(draft.entries)
        for row, (entry, index) in enumerate(zip(draft.entries, plan.sampled.searchsorted(draft.entries), strict=True)):
            start, first = plan.starts[entry], plan.first_draws[index]
            own = self._token_ids[int(plan.slots[entry])][: start + num_accepted[index] + 2]
            own[start:] = plan.token_ids[plan.first_rows[entry]], *drawn[first : first + num_accepted[index] + 1]
            if (found := look_up(own, draft.count)) is not None:
                guesses[row], num_found[row] = found, draft.count
        return guesses, num_found
