"""Log-probabilities: which rows of a step report them, and whose they are."""

import numpy as np

from shardline.models.arrays import runs
from shardline.workers.requests import Logprobs
from shardline.workers.scheduler.draws import Draws
from shardline.workers.scheduler.slots import NO_LOGPROBS, Slots
from shardline.workers.step_plan import IN_FLIGHT, LogprobsPlan, LogprobsResult, StepPlan


def plan_logprobs(slots: Slots, plan: StepPlan) -> LogprobsPlan | None:
    """Returns the logprobs that a step reports, if any."""
    rows, starts, drawing = plan.slots, plan.starts, plan.draw_slots
    asking = np.flatnonzero(slots.num_logprobs[drawing] != NO_LOGPROBS)
    # The logits at one position of a prompt score its next token.
    counts = np.minimum(plan.ends, slots.num_admitted[rows] - 1) - starts
    counts = np.where(slots.scores_prompt[rows], np.maximum(counts, 0), 0)
    owners, positions = np.repeat(rows, counts), runs(starts + 1, counts)
    if not len(owners) + len(asking):
        return None
    return LogprobsPlan(
        prompt_rows=runs(plan.first_rows, counts),
        logit_rows=np.concatenate([len(drawing) + np.arange(len(owners)), asking], dtype=np.int32),
        token_ids=np.concatenate([slots.token_ids[owners, positions], np.full(len(asking), IN_FLIGHT, np.int32)]),
        num_top=int(slots.num_logprobs[rows].max()),
        slots=np.concatenate([owners, drawing[asking]]),
        positions=positions,
    )


def report_logprobs(slots: Slots, logprobs: LogprobsPlan, scores: LogprobsResult, draws: Draws) -> list[Logprobs]:
    """Returns the logprobs of the prompts' tokens, and of those of the step's draws that are delivered."""
    of_draws = dict(zip(draws.indices.tolist(), draws.positions.tolist(), strict=True))
    positions = [*logprobs.positions.tolist(), *map(of_draws.get, logprobs.logit_rows[len(logprobs.positions) :])]
    columns = (logprobs.slots, scores.logprobs, scores.top_ids, scores.top_logprobs)
    return [
        Logprobs(
            int(slots.request_ids[slot]),
            position,
            logprob,
            tuple(zip(ids[: slots.num_logprobs[slot]], top, strict=False)),
        )
        for position, slot, logprob, ids, top in zip(positions, *(column.tolist() for column in columns), strict=True)
        if position is not None and slots.is_running[slot]
    ]
