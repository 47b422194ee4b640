"""The host memory of one step in flight: what is sent to the device, and what comes back."""

from collections.abc import Callable

import numpy as np

from shardline.models.arrays import Masks
from shardline.workers.backends.cuda.runtime.driver import Address, Event, Stream
from shardline.workers.backends.cuda.step.state import StepState
from shardline.workers.requests import MAX_LOGPROBS
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import LogprobsResult, StepPlan, StepResult

MAX_PATCHES = 1 << 18
# Mirrors `struct Report` in logprobs.cu.
REPORT = np.dtype(
    [
        ("row", np.int32),
        ("id", np.int32),
        ("logprob", np.float32),
        ("top_ids", np.int32, MAX_LOGPROBS),
        ("top_logprobs", np.float32, MAX_LOGPROBS),
    ]
)


def steps_in_flight(settings: ReplicaSettings) -> int:
    """Returns how many steps are queued at most, and so how many sets of pinned buffers take turns."""
    return max(2, settings.layout.pp)


class GpuStep:
    """One step's pinned buffers, which are used again once the step has been retired."""

    def __init__(self, stream: Stream, state: StepState) -> None:
        gpu, layout = stream.gpu, state.layout
        self._stream, self._state = stream, state
        self._inputs = gpu.pinned(1, layout.dtype)
        self._patches = gpu.pinned(2 * MAX_PATCHES, np.uint64)
        self._masks = gpu.pinned(layout.num_slots * state.mask_words, np.uint32).reshape(layout.num_slots, -1)
        self._sampled_ids = gpu.pinned(layout.num_slots, np.int32)
        self._reports = gpu.pinned(layout.max_head_rows, REPORT)
        self._rounds = gpu.pinned(layout.num_slots, state.slots.round_dtype)
        # `ctypes.data` makes several objects, which is too slow for each step.
        self._inputs_at, self._sampled_ids_at = self._inputs.ctypes.data, self._sampled_ids.ctypes.data
        self._finished = Event(gpu)
        self._answered: StepPlan | None = None

    def send_inputs(self, plan: StepPlan) -> None:
        self._answered = None
        self._state.slots.update(plan, self._patches)
        self._state.layout.write(plan, self._inputs)
        self._stream.copy(self._state.inputs, self._inputs_at, self._inputs.nbytes)

    def send_masks(self, masks: Masks) -> None:
        self._masks[: len(masks)] = masks
        self._stream.copy(self._state.masks, self._masks.ctypes.data, masks.nbytes)

    def fetch_result(self, plan: StepPlan, report_logprobs: Callable[[Address, int, int], None]) -> None:
        """Follows the sampling. `report_logprobs` is given the reports' address and number, and the top to list."""
        self._answered = plan
        self._stream.copy(self._sampled_ids_at, self._state.sampled_ids, 4 * len(plan.draw_slots))
        if logprobs := plan.logprobs:
            reports = self._reports[: len(logprobs.logit_rows)]
            reports["row"], reports["id"] = logprobs.logit_rows, logprobs.token_ids
            report_logprobs(reports.ctypes.data, len(reports), logprobs.num_top)

    def fetch_rounds(self, plan: StepPlan) -> None:
        """Follows the accepting and drafting of a step that speculates."""
        self._answered = plan
        used = self._rounds[: plan.slots.max() + 1]
        self._stream.copy(used.ctypes.data, self._state.slots.rounds, used.nbytes)

    def end(self) -> None:
        self._stream.record(self._finished)

    def is_done(self) -> bool:
        return self._finished.is_done()

    def result(self) -> StepResult:
        self._finished.wait()
        if (plan := self._answered) is None:
            return StepResult()
        scores = None
        if logprobs := plan.logprobs:
            reports, top = self._reports[: len(logprobs.logit_rows)].copy(), slice(logprobs.num_top)
            scores = LogprobsResult(reports["logprob"], reports["top_ids"][:, top], reports["top_logprobs"][:, top])
        token_ids = self._sampled_ids[: len(plan.draw_slots)].copy()
        if not plan.speculates:
            return StepResult(token_ids, scores)
        num_accepted = self._rounds["num_accepted"][plan.slots[plan.sampled]]
        if not plan.draft:
            return StepResult(token_ids, scores, num_accepted)
        drafted = self._rounds[plan.slots[plan.draft.entries]]
        guesses = drafted["guesses"][:, : plan.draft.count]
        return StepResult(token_ids, scores, num_accepted, guesses, drafted["num_found"])
