"""Guesses by asking a smaller model, which rank 0 holds whole.

The draft has a scheduler of its own, and each round of guesses is a short request to it. Its prefix cache is what
remembers a sequence from round to round, so preemption, prefix hits and received KV on the main model need no
counterpart here. It draws with the request's seed, and so tends to make the same draw as the main model.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardline.workers.buckets import Buckets
from shardline.workers.plan import StepPlan
from shardline.workers.requests import Ints, Request
from shardline.workers.runner import Runner, Step
from shardline.workers.scheduler import Scheduler
from shardline.workers.slots import Slots
from shardline.workers.speculation.drafter import Question


class DraftModel:
    """Implements Drafter."""

    def __init__(self, runner: Runner, slots: Slots, buckets: Buckets, vocab_size: int) -> None:
        self._runner, self._slots, self._step_tokens = runner, slots, buckets.largest
        self._scheduler = Scheduler(slots, buckets, vocab_size, num_stages=1)
        self._num_read: dict[int, int] = {}
        """By request, from the least recently asked about: how many of its tokens the draft has computed."""

    def may_guess(self, token_ids: Ints) -> bool:
        return len(token_ids) + 1 < self._slots.max_seq_len

    def guess(self, questions: Sequence[Question]) -> list[Ints]:
        """A round reads at most one step's worth of new tokens, so that a long prompt does not hold up the replica."""
        unread_budget, room = self._step_tokens, self._slots.pool.num_blocks * self._slots.block_size
        guesses: dict[int, list[int]] = {}
        for number, question in enumerate(questions):
            request, length = question.request, len(question.token_ids)
            # Sequences that do not fit together would push each other out of the cache in every round.
            needed = length + question.count + 2 * self._slots.block_size
            if needed > room or not unread_budget:
                continue
            before = self._num_read.pop(request.id, 0)
            self._num_read[request.id] = read = min(length, before + unread_budget)
            unread_budget, room = unread_budget - max(0, read - before), room - needed
            if read == length:
                guesses[number] = []
            sampling = replace(request.sampling, grammar=None, min_tokens=0, num_logprobs=None)
            count = question.count if read == length else 1
            self._scheduler.add(Request(number, question.token_ids[:read], count, sampling, frozenset()))
        self._run(guesses)
        while len(self._num_read) > self._slots.pool.num_blocks:
            del self._num_read[next(iter(self._num_read))]
        return [np.array(guesses.get(number, ()), np.int32) for number in range(len(questions))]

    def _run(self, guesses: dict[int, list[int]]) -> None:
        steps: deque[tuple[StepPlan, Step]] = deque()
        while (plan := self._scheduler.schedule()) or steps:
            if plan:
                self._runner.forward(plan)
                steps.append((plan, self._runner.sample(plan, None)))
            if not plan or len(steps) >= self._runner.steps_in_flight:
                oldest, step = steps.popleft()
                output = self._scheduler.retire(oldest, step.result())
                for number, token in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
                    guesses.get(number, []).append(token)
