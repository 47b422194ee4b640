"""The lists of a step that speculates: what each entry verifies, and which entries draft for the next step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.workers.step_plan import StepPlan

NONE = -1


@dataclass(frozen=True)
class SpeculationWork:
    num_slots: int

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """Their rows mirror the structs in speculation/round.cuh. The kernel that accepts fills `drafting`."""
        return [
            ("verifications", np.int32, (self.num_slots, 4)),
            ("draft_counts", np.int32, (2,)),
            ("drafting", np.int32, (self.num_slots, 3)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        verifications = record["verifications"][0, : len(plan.slots)]
        verifications[:] = 0, 0, NONE, NONE
        num_guesses, slack, first_draws, drafting = verifications.T
        if plan.num_guesses is not None:
            num_guesses[:] = plan.num_guesses
        if plan.slack is not None:
            slack[:] = plan.slack
        first_draws[plan.sampled] = plan.first_draws
        if draft := plan.draft:
            drafting[draft.entries] = np.arange(len(draft.entries))
        record["draft_counts"][0] = (len(draft.entries), draft.count) if draft else 0
