"""Compares the look-ups, attention and pooling of whole texts with NumPy at start, so that no wrong kernel serves."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import numpy as np

from shardline.models.arrays import runs
from shardline.models.checkpoint.pooling import Mode
from shardline.models.nn.ops import AttentionWeights
from shardline.workers.backends.cpu.pooling_runner import pool, whole_text_ops
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernel_table import KernelSelection
from shardline.workers.backends.cuda.kernels.pooling.launch import PackedAttention, PackedTexts, Pooler
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.pooling.batch import Batch

LENGTHS = (1, 17, 64, 150)


def check_encoder_kernels(serving: LaunchContext, selection: KernelSelection, modes: Sequence[Mode]) -> None:
    """It leaves nothing behind on the GPU."""
    shard, num_tokens, lengths = serving.target.shard, sum(LENGTHS), np.array(LENGTHS, np.int32)
    config, positions = shard.config, runs(np.zeros_like(lengths), lengths)
    settings = replace(serving.target.settings, max_running=len(LENGTHS), max_step_tokens=num_tokens)
    with closing(serving.gpu.scope()) as scope:
        trial, batch = Trial(serving.on(scope, shard, settings)), Batch(lengths, positions, positions, positions)
        trial.context.shared(PackedTexts).send(batch)

        table = trial.normal(max(LENGTHS), config.hidden_size)
        got = trial.run("look_up", (num_tokens, config.hidden_size), trial.weight(table), "position")
        trial.compare("look-up", got, table[positions])

        operations = (each.operation for each in selection.launches if isinstance(each, PackedAttention))
        for operation in {replace(each.arguments[1], layer=0): each for each in operations}.values():
            check_attention(trial, batch, operation)

        hidden = trial.normal(num_tokens, config.hidden_size)
        got = Pooler(trial.context, modes).fetch(len(LENGTHS), scope.upload(hidden.astype(trial.element)))
        trial.compare("pooling", got, pool(batch, modes, hidden))


def check_attention(trial: Trial, batch: Batch, operation: Operation) -> None:
    def made_up(like: Any) -> Any:
        return trial.weight(1 + trial.normal(*like.shape, spread=0.5)) if like else None

    value, spec, serving, *_ = operation.arguments
    weights = AttentionWeights(*map(made_up, serving)) if isinstance(serving, AttentionWeights) else made_up(serving)
    qkv, max_seq_len = trial.normal(len(batch.token_ids), value.width), trial.context.target.settings.max_seq_len
    numpy = whole_text_ops(trial.host_weights, trial.shard, batch, max_seq_len, cast(Any, None))
    got = trial.run(operation.name, (len(qkv), operation.result.width), trial.value(qkv), spec, weights)
    trial.compare("attention", got, getattr(numpy, operation.name)(qkv, spec, weights))
