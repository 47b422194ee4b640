"""The lists of data-parallel attention, which packs the rows of a rank's own requests into a smaller step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import runs
from shardline.models.sharding import Owner
from shardline.workers.step_plan import StepPlan

NO_ROW = -1


@dataclass(frozen=True)
class OwnRows:
    max_tokens: int
    owner: Owner

    @property
    def fields(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """Two stand in for `counts` and `tokens`. The others lead from packed rows to the step's, and back."""
        return [
            ("own_counts", np.int32, (4,)),
            ("own_tokens", np.int32, (self.max_tokens, 3)),
            ("own_rows", np.int32, (self.max_tokens,)),
            ("own_places", np.int32, (self.max_tokens,)),
        ]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> StepPlan:
        """Returns the smaller step, for which attention's work is listed."""
        own, rows = plan.entries_of(self.owner), plan.rows_of(self.owner)
        tokens = own.token_ids, np.repeat(own.slots, own.lengths), runs(own.starts, own.lengths)
        record["own_counts"][0, 0], record["own_tokens"][0, : len(rows)] = len(rows), np.stack(tokens, axis=1)
        record["own_rows"] = record["own_places"] = NO_ROW
        record["own_rows"][0, : len(rows)], record["own_places"][0, rows] = rows, np.arange(len(rows))
        return own
