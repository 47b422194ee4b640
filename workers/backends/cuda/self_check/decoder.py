"""Compares with NumPy, at start, every kernel of a decoder that is not dense, so that a wrong one never serves."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shardline.models.nn.cache_spec import CacheKey
from shardline.workers.backends.cpu.sampling import sample, score
from shardline.workers.backends.cuda.graph.draft_trace import caching_operation
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.embedding.launch import gather_head_rows
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.programs import RankPrograms
from shardline.workers.backends.cuda.self_check import (
    attention,
    encoder_decoder,
    experts,
    latent,
    lora,
    ngrams,
    own_rows,
    recurrent,
    rows,
    tower,
)
from shardline.workers.backends.cuda.self_check.speculation import check_speculation
from shardline.workers.backends.cuda.self_check.step import BUCKET, STARTS, Checks, StepTrial, step_trial
from shardline.workers.sampling.penalties import penalty_state

CHECKS: Checks = {
    name: check
    for each in (rows, ngrams, attention, latent, own_rows, recurrent, experts, lora, tower, encoder_decoder)
    for name, check in each.CHECKS.items()
}


def check_decoder_kernels(serving: LaunchContext, programs: RankPrograms) -> None:
    """It leaves nothing behind on the GPU. The all-reduce has a check of its own, since it needs every rank."""
    target, operations = serving.target, distinct_operations(replace(programs, draft_head=None))
    with step_trial(serving, target.shard) as trial:
        check_operations(trial, operations.values())
        if target.shard.mapping.is_last_stage:
            check_head_rows(trial)
            check_sampling(trial)
            if speculation := target.settings.speculation:
                check_speculation(trial, speculation.max_tokens)
            if (first_timestamp := target.shard.config.first_timestamp) is not None:
                encoder_decoder.check_timestamps(trial, first_timestamp)
    if head := target.shard.of_draft_head:
        with step_trial(serving, head) as trial:
            others = (each for kind, each in distinct_operations(programs).items() if kind not in operations)
            check_operations(trial, others)


def distinct_operations(programs: RankPrograms) -> dict[object, Operation]:
    """Returns the first operation of each kind that is not dense. A cache write is checked with the whole operation."""
    subgraphs = (subgraph for each in programs.bucketed for subgraph in each.program.subgraphs)
    distinct: dict[object, Operation] = {}
    for operation in (subgraph.operations[0] for subgraph in subgraphs if not subgraph.is_dense):
        whole = caching_operation(operation) if operation.name == "write_cache" else operation
        if whole.name != "all_reduce":
            distinct.setdefault(_without_layer(whole), whole)
    return distinct


def check_operations(trial: StepTrial, operations: Iterable[Operation]) -> None:
    for operation in operations:
        CHECKS[operation.name](trial, operation)


def _without_layer(part: Any) -> Any:
    """Returns what is equal for the operations of layers that are alike."""
    if isinstance(part, CacheKey):
        return part.ordinal
    if is_dataclass(part):
        return tuple(_without_layer(getattr(part, field.name)) for field in fields(part) if field.name != "layer")
    return tuple(map(_without_layer, part)) if isinstance(part, tuple) else part


def check_head_rows(trial: StepTrial) -> None:
    whole, num_rows = trial.normal(BUCKET, 24), len(STARTS)
    gathered, source = trial.value(np.zeros((num_rows, 24))), trial.gpu.upload(whole.astype(trial.element))
    gather_head_rows(trial.context, num_rows, trial.tensors[gathered]["data"], source, 24)()
    trial.compare("row gather", trial.read(gathered, num_rows), whole[trial.plan.head_rows])


def check_sampling(trial: StepTrial) -> None:
    plan, shard, sampler = trial.plan, trial.shard, trial.context.shared(Sampler)
    num_rows, vocab_size = len(STARTS), shard.config.vocab_size
    parts = trial.normal(shard.mapping.layout.tp, num_rows, shard.vocabulary_stride, spread=3.0)
    on_device, logits = trial.gpu.upload(parts.astype(trial.element)), np.concatenate(parts, axis=1)[:, :vocab_size]
    sampler.sample(num_rows, on_device)
    trial.step.fetch_result(plan, partial(sampler.report_logprobs, num_rows, on_device))
    trial.step.end()
    got = trial.step.result()
    draws = zip(logits, plan.admissions, plan.ends.tolist(), strict=True)
    drawn = np.array(
        [sample(row, each.sampling, penalty_state(each, vocab_size), end) for row, each, end in draws], np.int32
    )
    trial.compare("sampling", got.token_ids[:, None], drawn[:, None], tolerance=0)
    assert got.scores is not None
    trial.compare("logprobs", got.scores.logprobs[:, None] - 1, score(logits, drawn, 0).logprobs[:, None] - 1)
