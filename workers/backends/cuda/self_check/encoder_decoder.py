"""Compares with NumPy the kernels that only encoder-decoders have."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.position_buckets import NUM_BUCKETS
from shardline.workers.backends.cpu.cross_attention import CrossCache
from shardline.workers.backends.cpu.input_encoder import NumpyInputOps
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.pooling_runner import attend
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kernels.encoder_decoder.inputs import EncoderInput, GpuCrossCache, input_bytes
from shardline.workers.backends.cuda.kernels.sampling.launch import Sampler
from shardline.workers.backends.cuda.self_check.attention import AttentionTrial
from shardline.workers.backends.cuda.self_check.step import BUCKET, LENGTHS, Checks, StepTrial
from shardline.workers.backends.cuda.step.staging import StepStaging
from shardline.workers.sampling.transcripts import prefer_timestamps

MOST_ROWS = 300
"""So many make several tiles of every kernel, of which the last is part full."""
BIASED_ENTRIES, BIASED_BUCKET = ((0, 1), (MOST_ROWS - 1, 1), (12, 9)), 16


def _send_input(trial: StepTrial) -> tuple[NumpyInputOps, int]:
    """Makes up an input, and returns the operations that NumPy computes on it, and its rows."""
    config = trial.shard.config.encoder
    assert config is not None
    num_rows = min(config.max_length, MOST_ROWS)
    spectrogram = trial.normal(*config.spectrogram_shape)[: 2 * num_rows]
    data = spectrogram if config.reads_speech else np.resize(trial.plan.token_ids, num_rows)
    staging = StepStaging(trial.context.stream, sum(input_bytes(config, num_rows).values()))
    trial.context.shared(EncoderInput).send(staging, data, num_rows)
    return NumpyInputOps.of(trial.host_weights, trial.shard, cast(Any, None), data), num_rows


def _compare(trial: StepTrial, operation: Operation, expected: Floats, *arguments: object) -> None:
    trial.compare(operation.name, trial.run(operation.name, expected.shape, *arguments), expected)


def check_read_frames(trial: StepTrial, operation: Operation) -> None:
    _compare(trial, operation, _send_input(trial)[0].read_frames(*operation.arguments), *operation.arguments)


def check_join_taps(trial: StepTrial, operation: Operation) -> None:
    frames = trial.normal(2, 5, 24)
    _compare(trial, operation, _send_input(trial)[0].join_taps(*frames), *map(trial.value, frames))


def check_read_table(trial: StepTrial, operation: Operation) -> None:
    _compare(trial, operation, table := trial.normal(5, 24), trial.weight(table))


def check_embed_input(trial: StepTrial, operation: Operation) -> None:
    table: Any = trial.weight(trial.normal(8, 24))
    _compare(trial, operation, _send_input(trial)[0].embed(table), table)


def check_input_attention(trial: StepTrial, operation: Operation) -> None:
    value, spec, has_bias = operation.arguments
    qkv = trial.normal(_send_input(trial)[1], value.width, spread=0.5)
    bias = trial.normal(len(trial.shard.heads), NUM_BUCKETS) if has_bias else None
    _compare(
        trial,
        operation,
        attend([qkv], spec, bias),
        trial.value(qkv),
        spec,
        None if bias is None else trial.weight(bias),
    )


def check_cross_attention(trial: StepTrial, operation: Operation) -> None:
    (value, spec), cache = operation.arguments, trial.context.shared(GpuCrossCache)
    lengths = {0: MOST_ROWS, MOST_ROWS: 1, MOST_ROWS + 1: 70}
    rows, queries = trial.normal(sum(lengths.values()), 2 * value.width), trial.normal(BUCKET, value.width, spread=0.3)
    expected = CrossCache(trial.shard, np.resize(np.array(list(lengths), np.int32), len(LENGTHS)).repeat(LENGTHS))
    cache.allocate(len(rows))
    trial.gpu.write(cache.address(spec.layer), rows.astype(trial.element))
    for first, length in lengths.items():
        cache.lengths[first] = length
        expected.store(first, [rows[first : first + length]] * len(trial.shard.layers))
    cache.send(StepStaging(trial.context.stream, cache.step_bytes), expected.first_rows)
    got = trial.run(operation.name, queries.shape, trial.value(queries), spec)
    trial.compare("cross-attention", got, expected.attend(queries[: sum(LENGTHS)], spec))


class BiasedTrial(AttentionTrial):
    bias: Any

    def reference(self, ops: NumpyOps, qkv: Floats, selected: Ints | None) -> Floats:
        return ops.bucketed_attention(qkv, self.spec, self.bias)


def check_biased_attention(step: StepTrial, operation: Operation) -> None:
    spec = replace(operation.arguments[1], scale=step.shard.config.head_size**-0.5)
    shard = replace(step.shard, layers=range(spec.layer, spec.layer + 1))
    settings = replace(step.context.target.settings, max_seq_len=MOST_ROWS)
    trial = BiasedTrial(step.context.on(step.gpu, shard, settings), spec, has_norms=False, has_sinks=False)
    trial.bias = trial.weight(trial.normal(len(shard.heads), NUM_BUCKETS))
    (qkv, *_), expected, _ = trial.begin(BIASED_ENTRIES, BIASED_BUCKET)
    got = trial.run(operation.name, (BIASED_BUCKET, expected.shape[1]), qkv, spec, trial.bias)
    trial.compare("biased attention", got, expected)


def check_timestamps(trial: StepTrial, first_timestamp: int) -> None:
    """The masks are random. From row to row the timestamps grow likelier, so that the later masks are narrowed."""
    shard, num_rows, state = trial.shard, len(LENGTHS), trial.context.step
    logits = trial.normal(num_rows, shard.mapping.layout.tp * shard.vocabulary_stride)
    logits[:, first_timestamp:] += np.linspace(-32, 32, num_rows)[:, None] + 8
    parts = logits.astype(trial.element).reshape(num_rows, -1, shard.vocabulary_stride).swapaxes(0, 1)
    allowed = trial.random.random((num_rows, 32 * state.mask_words)) < 0.5
    trial.step.send_inputs(replace(trial.plan, masked=trial.plan.sampled))
    trial.step.send_masks(np.packbits(allowed, axis=1, bitorder="little").view(np.uint32))
    trial.context.shared(Sampler).prefer_timestamps(num_rows, trial.gpu.upload(parts), first_timestamp)
    got = np.unpackbits(trial.gpu.read(state.masks, (num_rows, 4 * state.mask_words), np.uint8), 1, bitorder="little")
    size = shard.config.vocab_size
    scores = np.where(allowed[:, :size], logits[:, :size], -np.inf).astype(np.float64)
    for row in scores:
        prefer_timestamps(row, first_timestamp)
    trial.compare("timestamp", got[:, :size].astype(np.float32), np.isfinite(scores), tolerance=0)


CHECKS: Checks = {
    "bucketed_attention": check_biased_attention,
    "read_frames": check_read_frames,
    "join_taps": check_join_taps,
    "read_table": check_read_table,
    "embed_input": check_embed_input,
    "input_attention": check_input_attention,
    "cross_attention": check_cross_attention,
}
