"""What the kernels of an n-gram table need of a step beyond its tokens and entries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.workers.step_plan import StepPlan


@dataclass(frozen=True)
class NgramWork:
    num_slots: int

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """The list has the number of guesses of each of the step's entries."""
        return [("ngram_guesses", np.int32, (self.num_slots,))]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        record["ngram_guesses"][0, : len(plan.slots)] = 0 if plan.num_guesses is None else plan.num_guesses
