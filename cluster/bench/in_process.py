"""Measures one rank in this process, with no Ray and no HTTP."""

import secrets
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from shardline.cluster.bench.report import Report, Result
from shardline.cluster.bench.workload import Workload
from shardline.models.errors import InputError, ShardlineError
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import RankMapping
from shardline.workers.rank import Rank
from shardline.workers.requests import Output, Request, Sampling
from shardline.workers.settings import ReplicaSettings
from shardline.workers.site import Site


def bench_in_process(
    settings: ReplicaSettings, workloads: Sequence[Workload], progress: Callable[[str], None]
) -> Report:
    """Start an engine of one rank, warm it up, and run the workloads on it in turn."""
    config = open_checkpoint(settings.checkpoint, settings.revision).config
    _check_lengths(workloads, settings.max_seq_len or config.max_positions)
    began = time.perf_counter()
    rank = Rank(settings, RankMapping(settings.layout, 0), Site(), progress)
    try:
        driver = Driver(rank, config.vocab_size)
        startup_seconds = time.perf_counter() - began
        _check_lengths(workloads, rank.report.max_seq_len)
        driver.run(workloads[0].warm_up())
        results = []
        for workload in workloads:
            progress(f"running {workload}")
            results.append(driver.run(workload))
    finally:
        rank.close()
    return Report(settings.checkpoint, rank.report.backend, rank.report.detail, startup_seconds, results)


class Driver:
    """Starts a rank and runs workloads on it, one at a time."""

    def __init__(self, rank: Rank, vocab_size: int) -> None:
        self._rank, self._vocab_size = rank, vocab_size
        self._next_id = 0
        self._log: list[tuple[float, Output]] = []
        self._ended: SimpleQueue[int] = SimpleQueue()
        rank.start(self._deliver)

    def run(self, workload: Workload) -> Result:
        first_id, requests = self._next_id, self._make_requests(workload)
        sent = np.empty(len(requests))
        self._log.clear()
        submitted = ended = 0
        while ended < len(requests):
            if batch := requests[submitted : ended + workload.width]:
                sent[submitted : submitted + len(batch)] = time.perf_counter()
                self._rank.submit(batch)
                submitted += len(batch)
            ended += self._ended.get()

        stamps, outputs = zip(*self._log, strict=True)
        for output in outputs:
            for ending in output.endings:
                if ending.reason != "length":
                    raise ShardlineError(f"A request of {workload} failed: {ending.error or ending.reason}")
        owners = np.concatenate([output.request_ids for output in outputs]) - first_id
        arrivals = np.repeat(stamps, [len(output.request_ids) for output in outputs])
        return Result.of(workload, sent, owners, arrivals, len(owners))

    def _make_requests(self, workload: Workload) -> list[Request]:
        requests = []
        for prompt in workload.prompts(self._vocab_size):
            sampling = Sampling(temperature=workload.temperature, top_p=workload.top_p, seed=secrets.randbits(64))
            requests.append(Request(self._next_id, prompt, workload.output_tokens, sampling, frozenset()))
            self._next_id += 1
        return requests

    def _deliver(self, output: Output) -> None:
        """Runs on the engine's thread, between two steps, so any more work here would be measured too."""
        self._log.append((time.perf_counter(), output))
        if output.endings:
            self._ended.put(len(output.endings))


def _check_lengths(workloads: Sequence[Workload], max_seq_len: int) -> None:
    for workload in workloads:
        if (length := workload.input_tokens + workload.output_tokens) > max_seq_len:
            raise InputError(
                f"{workload} needs a context of {length} tokens, and the engine's is {max_seq_len}. "
                "Shorten the workload, or raise --max-seq-len if the model and the memory allow."
            )
