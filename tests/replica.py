"""Drives replicas without Ray: one rank in this process, or any layout in processes of their own."""

import itertools
import multiprocessing
import traceback
from dataclasses import dataclass, field
from queue import Queue

import numpy as np

from shardline.workers.rank import Rank
from shardline.workers.rendezvous import Rendezvous
from shardline.workers.requests import Ending, Request, Sampling
from shardline.workers.settings import RankReport
from shardline.workers.site import Site

DEADLINE = 240
_ids = itertools.count()


def request(token_ids, max_tokens, stop_token_ids=(), num_generated=0, **sampling):
    tokens = np.array(token_ids, np.int32)
    return Request(next(_ids), tokens, max_tokens, Sampling(**sampling), frozenset(stop_token_ids), num_generated)


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    ending: Ending | None = None


class Driver:
    """A started rank, and on rank 0 a blocking way to ask it."""

    def __init__(self, settings, rank=0, site=None):
        self.rank = Rank(settings, settings.layout.ranks()[rank], site or Site(), lambda line: None)
        self.outputs = Queue()
        self.rank.start(self.outputs.put)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rank.close()

    def ask(self, requests):
        self.rank.submit(requests)
        return self.collect(requests)

    def collect(self, requests):
        answers = {each.id: Answer() for each in requests}
        unended = len(answers)
        while unended:
            output = self.outputs.get(timeout=DEADLINE)
            for request_id, token in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
                answers[request_id].token_ids.append(token)
            for ending in output.endings:
                answers[ending.request_id].ending = ending
                unended -= 1
        return list(answers.values())

    def record_logits(self):
        """From now on, keep the logits behind each sampled token, by (its request's seed, its position)."""
        runner, recorded, seeds = self.rank.runner, {}, {}
        launch = runner.launch

        def launch_and_record(plan):
            seeds.update({admission.slot: admission.sampling.seed for admission in plan.admissions})
            step = launch(plan)
            if len(plan.sampled):
                for entry, row in zip(plan.sampled, runner.logits(len(plan.sampled)), strict=True):
                    recorded[seeds[plan.slots[entry]], int(plan.ends[entry])] = row.copy()
            return step

        runner.launch = launch_and_record
        return recorded


@dataclass
class Run:
    answers: list[Answer]
    logits: dict
    reports: list[RankReport]


def run_replica(settings, requests, num_gpus=1, record_logits=False):
    """Start every rank of `settings.layout`, answer the requests, and shut down."""
    layout, context = settings.layout, multiprocessing.get_context("spawn")
    nodes = ("local",) * layout.size
    address = Rendezvous("127.0.0.1", nodes).address if layout.size > 1 else None
    results, started = context.Queue(), context.Barrier(layout.size)
    sites = [Site(nodes, address, rank % num_gpus, layout.size > num_gpus) for rank in range(layout.size)]
    processes = [
        context.Process(target=_run_rank, args=(settings, rank, site, requests, record_logits, started, results))
        for rank, site in enumerate(sites)
    ]
    try:
        for process in processes:
            process.start()
        by_rank = {}
        while len(by_rank) < layout.size:
            rank, result = results.get(timeout=DEADLINE)
            assert not isinstance(result, str), f"Rank {rank} failed: {result}"
            by_rank[rank] = result
    finally:
        for process in processes:
            process.kill()
            process.join()
    return Run(by_rank[0][0], by_rank[layout.size - 1][1], [by_rank[rank][2] for rank in range(layout.size)])


def _run_rank(settings, rank, site, requests, record_logits, started, results):
    try:
        driver = Driver(settings, rank, site)
        logits = driver.record_logits() if record_logits and rank == settings.layout.size - 1 else {}
        started.wait(DEADLINE)
        answers = driver.ask(requests) if rank == 0 else driver.rank.wait(DEADLINE)
        driver.rank.close()
        results.put((rank, driver.rank.failure or (answers, logits, driver.rank.report)))
    except Exception:
        results.put((rank, traceback.format_exc()))
    multiprocessing.parent_process().join()  # A rank that exits would take the others' connections with it.


def logits_behind(recorded, asked, answer):
    """[generated tokens, vocabulary] of one request, from `record_logits`."""
    start = len(asked.token_ids)
    return np.stack([recorded[asked.sampling.seed, start + index] for index in range(len(answer.token_ids))])
