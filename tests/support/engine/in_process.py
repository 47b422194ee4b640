"""Drives a rank in this process, without Ray."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from queue import Queue

import numpy as np

from shardline.workers.distributed.mpi_group import wait_until
from shardline.workers.engine.factory import make_rank
from shardline.workers.requests import CacheHit, Finish, Pooled, Request, SamplingParams
from shardline.workers.settings import RankPlacement

DEADLINE = 240
_ids = itertools.count()


def request(token_ids, max_tokens, stop_token_ids=(), num_generated=0, **sampling):
    tokens = np.array(token_ids, np.int32)
    return Request(next(_ids), tokens, max_tokens, SamplingParams(**sampling), frozenset(stop_token_ids), num_generated)


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    finish: Finish | None = None
    num_cached_tokens: int = 0
    logprobs: dict = field(default_factory=dict)
    pooled: np.ndarray | None = None
    timings: list = field(default_factory=list)


class Driver:
    """A started rank, and on rank 0 a blocking way to ask it."""

    def __init__(self, settings, rank=0, placement=None):
        self.rank = make_rank(settings, settings.layout.ranks()[rank], placement or RankPlacement(), lambda line: None)
        self.outputs, self._answers = Queue(), defaultdict(Answer)
        self.rank.start(self.outputs.put)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rank.close()

    def ask(self, requests):
        self.submit(requests)
        return self.collect(requests)

    def submit(self, requests):
        self.rank.submit(requests)

    def cancel(self, requests):
        self.rank.cancel([each.id for each in requests])

    def collect(self, requests):
        """Wait until each has ended or, if it has a lease, has its token."""
        answers = [self._answers[each.id] for each in requests]
        while not all(
            a.finish or (r.lease is not None and a.token_ids) for r, a in zip(requests, answers, strict=True)
        ):
            self._take(self.outputs.get(timeout=DEADLINE))
        return answers

    def wait_until_idle(self):
        """Waits until no block is in use, and the tiers have been given all that they should keep."""

        def is_idle(scheduler):
            cache = scheduler.slots.cache
            return not cache.blocks_in_use and not any(part.offload and part.offload._backlog for part in cache.parts)

        wait_until(lambda: self.rank.failure or self.rank._leader.ask_scheduler(is_idle).result(DEADLINE))
        assert self.rank.failure is None

    def _take(self, output):
        for request_id, token in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
            self._answers[request_id].token_ids.append(token)
        for detail in output.extras:
            if isinstance(detail, CacheHit):
                self._answers[detail.request_id].num_cached_tokens = detail.num_tokens
            elif isinstance(detail, Pooled):
                self._answers[detail.request_id].pooled = detail.values
            else:
                self._answers[detail.request_id].logprobs[detail.position] = detail
        for timing in output.timings:
            self._answers[timing.request_id].timings.append(timing)
        for finish in output.finishes:
            assert self._answers[finish.request_id].finish is None
            self._answers[finish.request_id].finish = finish

    def record_logits(self):
        self.recorded = record_logits(self.rank.runner)
        return self.recorded


def record_logits(runner):
    """From now on, keep the logits behind each sampled token, by (its request's seed, its position)."""
    recorded, seeds, true_ends = {}, {}, {}
    sample = partial(type(runner).sample, runner)

    def sample_and_record(plan, masks):
        seeds.update({admission.slot: admission.sampling.seed for admission in plan.admissions})
        step = sample(plan, masks)
        if len(plan.sampled):
            logits, accepted = runner.logits(len(plan.head_rows)), step.result().num_accepted
            for index, (entry, first) in enumerate(zip(plan.sampled, plan.first_draws, strict=True)):
                slot, has_slack = plan.slots[entry], plan.slack is not None and plan.slack[entry]
                position = true_ends[slot] + 1 if has_slack else int(plan.draw_positions[first])
                for each in range(1 + (0 if accepted is None else accepted[index])):
                    recorded[seeds[slot], position + each] = logits[first + each].copy()
                    true_ends[slot] = position + each
        return step

    runner.sample = sample_and_record
    return recorded


def logits_behind(recorded, asked, answer):
    """[generated tokens, vocabulary] of one request, from `record_logits`."""
    start = len(asked.token_ids)
    return np.stack([recorded[asked.sampling.seed, start + index] for index in range(len(answer.token_ids))])
