"""Measures one rank in this process, with no Ray and no HTTP."""

import secrets
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.bench.report import Report, Result
from shardline.cluster.bench.workload import Workload
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError, ShardlineError
from shardline.models.replies.constraint import Constraint, reply_grammar
from shardline.models.replies.outline import PLAIN
from shardline.models.sharding import RankMapping
from shardline.models.text.grammar import grammar_tokenizer
from shardline.workers.engine.rank import Rank
from shardline.workers.requests import Output, Request, SamplingParams
from shardline.workers.settings import RankPlacement, ReplicaSettings


def bench_in_process(
    settings: ReplicaSettings, workloads: Sequence[Workload], progress: Callable[[str], None]
) -> Report:
    """Starts an engine of one rank, warms it up, and runs the workloads on it in turn."""
    checkpoint = settings.open_checkpoint()
    config = checkpoint.config
    if config.task != "generate":
        raise InputError(f"bench measures generation, and {config.architecture} is an encoder. Give a decoder.")
    if config.encoder:
        raise InputError(f"bench sends plain prompts, and {config.architecture} is an encoder-decoder. Give a decoder.")
    _check_lengths(workloads, settings.max_seq_len or config.max_positions)
    for workload in workloads:
        _grammar_and_stops(checkpoint, workload)  # A bad schema is refused before the weights are loaded.
    began = time.perf_counter()
    rank = Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), progress)
    try:
        driver = Driver(rank, checkpoint)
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

    def __init__(self, rank: Rank, checkpoint: Checkpoint) -> None:
        self._rank, self._checkpoint = rank, checkpoint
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
            for finish in output.finishes:
                if finish.reason not in ("length", "stop"):
                    raise ShardlineError(f"A request of {workload} failed: {finish.error or finish.reason}")
        owners = np.concatenate([output.request_ids for output in outputs]) - first_id
        arrivals = np.repeat(stamps, [len(output.request_ids) for output in outputs])
        return Result.of(workload, sent, owners, arrivals, len(owners))

    def _make_requests(self, workload: Workload) -> list[Request]:
        requests = []
        grammar, stops = _grammar_and_stops(self._checkpoint, workload)
        for prompt in workload.prompts(self._checkpoint.config.vocab_size):
            sampling = SamplingParams(
                temperature=workload.temperature, top_p=workload.top_p, seed=secrets.randbits(64), grammar=grammar
            )
            requests.append(Request(self._next_id, prompt, workload.output_tokens, sampling, stops))
            self._next_id += 1
        return requests

    def _deliver(self, output: Output) -> None:
        """Records a step's output. It runs on the engine's thread, so any more work here would be measured too."""
        self._log.append((time.perf_counter(), output))
        if output.finishes:
            self._ended.put(len(output.finishes))


def _grammar_and_stops(checkpoint: Checkpoint, workload: Workload) -> tuple[str | None, frozenset[int]]:
    if workload.schema is None:
        return None, frozenset()
    stops = load_text_model(checkpoint).eos_token_ids
    try:
        return reply_grammar(grammar_tokenizer(checkpoint, stops), PLAIN, Constraint(json=workload.schema)), stops
    except InputError as error:
        raise InputError(f"--json-schema cannot be enforced: {error}") from None


def _check_lengths(workloads: Sequence[Workload], max_seq_len: int) -> None:
    for workload in workloads:
        if (length := workload.input_tokens + workload.output_tokens) > max_seq_len:
            raise InputError(
                f"{workload} needs a context of {length} tokens, and the engine's is {max_seq_len}. "
                "Shorten the workload, or raise --max-seq-len if the model and the memory allow."
            )
