"""Runs one rank's steps of an encoder with NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.checkpoint.pooling import Mode
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.encoder import Encoder
from shardline.models.nn.network import count_parameters
from shardline.models.nn.ops import Key
from shardline.models.nn.spec import AttentionSpec
from shardline.models.nn.weights import Weight
from shardline.models.position_buckets import bucket_of
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.text_cache import QUERY_ROWS, TextCache
from shardline.workers.backends.cpu.weights import FLOAT32_BYTES, load_weights, take_cores
from shardline.workers.distributed.all_reduce_check import check_all_reduce
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.pooling.batch import Batch
from shardline.workers.settings import RankPlacement, ReplicaSettings

POOLS: dict[Mode, Callable[[Floats], Floats]] = {
    "cls": lambda text: text[0],
    "max": lambda text: text.max(axis=0),
    "mean": lambda text: text.mean(axis=0),
    "mean_sqrt_len_tokens": lambda text: text.sum(axis=0) / len(text) ** 0.5,
    "weightedmean": lambda text: np.average(text, axis=0, weights=np.arange(1, len(text) + 1, dtype=np.float32)),
    "lasttoken": lambda text: text[-1],
}


@dataclass(frozen=True)
class EncoderOps(NumpyOps):
    """An encoder's attention, in which a token sees what follows it too."""

    batch: Batch

    def _attend(self, qkv: Floats, spec: AttentionSpec, sinks: Floats | None, selected: Floats | None) -> Floats:
        assert sinks is None and selected is None
        return attend(_texts(self.batch, self._rotated(qkv, spec)), spec)

    def bucketed_attention(self, qkv: Floats, spec: AttentionSpec, bias: Weight) -> Floats:
        return attend(_texts(self.batch, self._rotated(qkv, spec)), spec, self.weights[bias].T)

    def _rotated(self, qkv: Floats, spec: AttentionSpec) -> Floats:
        if spec.rope is None:
            return qkv
        heads = qkv.reshape(len(qkv), -1, spec.head_size)
        queries_and_keys, values = np.split(heads, [heads.shape[1] // 3 * 2], axis=1)
        return np.concatenate([self._step.rotate(queries_and_keys, spec.rope), values], axis=1).reshape(qkv.shape)


class CpuEncoderRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        encoder: Encoder,
        modes: Sequence[Mode],
        reader: WeightReader | None,
        group: MpiGroup,
        placement: RankPlacement,
        progress: Callable[[str], None],
    ) -> None:
        self._encoder, self._modes, self._group = encoder, modes, group
        self._max_seq_len = settings.max_seq_len
        settings.compute_dtype(encoder.shard.config)
        self.detail = take_cores(settings, placement.nodes.count(placement.nodes[group.mapping.rank]))
        self.weight_bytes = count_parameters(encoder) * FLOAT32_BYTES
        progress("loading weights")
        self._weights = load_weights(encoder, reader)

    def time_all_reduce(self) -> float:
        return check_all_reduce(self._group.mapping, self._group.sum_over_replica)

    @np.errstate(all="ignore")  # Non-finite values end their own request.
    def run(self, batch: Batch) -> Floats:
        ops = whole_text_ops(self._weights, self._encoder.shard, batch, self._max_seq_len, self._group)
        return pool(batch, self._modes, self._encoder.forward(ops))

    def close(self) -> None:
        self._weights.clear()


def whole_text_ops(
    weights: Mapping[Weight, Floats], shard: ModelShard, batch: Batch, max_seq_len: int | None, group: MpiGroup
) -> NumpyOps:
    keys: dict[Key, Ints] = {"position": batch.positions, "segment": batch.segments}
    parts = weights, shard, batch.token_ids, keys, PagedAttention(shard, TextCache(shard, batch), max_seq_len), group
    return NumpyOps(*parts) if shard.config.is_pooled_decoder else EncoderOps(*parts, batch)


def attend(texts: Sequence[Floats], spec: AttentionSpec, bias: Floats | None = None) -> Floats:
    """Each token attends to its own text, which is [tokens, (queries, keys, values) x heads x head size].

    A window reaches to both sides. `bias` is [heads, buckets].
    """
    parts = []
    for text in texts:
        queries, keys, values = text.reshape(len(text), 3, -1, spec.head_size).transpose(1, 2, 0, 3)
        positions, reach = np.arange(len(text), dtype=np.int32), spec.window - 1 if spec.window else len(text)
        for start in range(0, len(text), QUERY_ROWS):
            rows, seen = slice(start, start + QUERY_ROWS), slice(max(0, start - reach), start + QUERY_ROWS + reach)
            scores = (queries[:, rows] * np.float32(spec.scale)) @ keys[:, seen].mT  # [heads, rows, tokens]
            if spec.window:
                scores[:, abs(positions[seen] - positions[rows, None]) > reach] = -np.inf
            if bias is not None:
                scores += bias[:, bucket_of(positions[seen] - positions[rows, None])]
            scores -= scores.max(axis=-1, keepdims=True)
            np.exp(scores, out=scores)
            parts.append((scores @ values[:, seen] / scores.sum(axis=-1, keepdims=True)).swapaxes(0, 1))
    return np.concatenate(parts).reshape(sum(map(len, texts)), -1)


def pool(batch: Batch, modes: Sequence[Mode], hidden: Floats) -> Floats:
    return np.stack([np.concatenate([POOLS[mode](text) for mode in modes]) for text in _texts(batch, hidden)])


def _texts(batch: Batch, rows: Floats) -> list[Floats]:
    return np.split(rows, batch.first_rows[1:])
