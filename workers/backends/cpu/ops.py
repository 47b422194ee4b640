"""The tensor operations, computed at once with NumPy."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints
from shardline.models.layer_configs import Activation
from shardline.models.nn.composed_ops import ComposedOps
from shardline.models.nn.lora import LoadedAdapters
from shardline.models.nn.ops import (
    LEAST_MATCH,
    AttentionWeights,
    ExpertVectors,
    Key,
    Ops,
    Projection,
    RecurrentWeights,
    SharedProjections,
)
from shardline.models.nn.spec import (
    AttentionSpec,
    CrossAttentionSpec,
    IndexerSpec,
    LatentSpec,
    MoESpec,
    NgramSpec,
    RecurrentSpec,
)
from shardline.models.nn.weights import Weight
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu import activations, indexers, ngrams, recurrent
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.cross_attention import CrossCache
from shardline.workers.backends.cpu.experts import ExpertArrays, SharedArrays, mix_experts
from shardline.workers.distributed.mpi_group import MpiGroup


class MediaRows(NamedTuple):
    rows: NDArray[np.intp]
    """The step's tokens that come from a tower."""
    values: Floats
    """[those tokens, parts, hidden]"""


@dataclass(frozen=True)
class NumpyDenseOps(ComposedOps[Floats]):
    weights: Mapping[Weight, Floats]
    """Matrices are held transposed, [in, out], which BLAS multiplies fastest by few rows."""

    def matmul(self, x: Floats, weight: Weight) -> Floats:
        return x @ self.weights[weight]

    def vector(self, weight: Weight) -> Floats:
        return self.weights[weight]

    def rms_norm(self, x: Floats, scale: Weight, eps: float) -> Floats:
        normed = _unit_rms(x, eps)
        normed *= self.vector(scale)
        return normed

    def layer_norm(self, x: Floats, scale: Weight, bias: Weight, eps: float) -> Floats:
        return self.rms_norm(self.centre(x), scale, eps) + self.vector(bias)

    def sum(self, a: Floats, b: Floats) -> Floats:
        return a + b

    def multiply(self, x: Floats, factor: Floats) -> Floats:
        return x * factor

    def scale(self, x: Floats, multiplier: float) -> Floats:
        return x * np.float32(multiplier)

    def activate(self, x: Floats, activation: Activation) -> Floats:
        return activations.ACTIVATION_FUNCTIONS[activation](x)

    def tanh(self, x: Floats) -> Floats:
        return np.tanh(x)

    def centre(self, x: Floats) -> Floats:
        centred: Floats = x - x.mean(axis=-1, keepdims=True)
        return centred

    def group_norm(self, x: Floats, scale: Weight, size: int, eps: float) -> Floats:
        normed = _unit_rms(_runs(x, size), eps)
        normed *= self.weights[scale].reshape(-1, size)
        return normed.reshape(x.shape)

    def unit_norm(self, x: Floats, size: int, eps: float) -> Floats:
        return _unit_rms(_runs(x, size), eps).reshape(x.shape)

    def clamp(self, x: Floats, low: Weight, high: Weight) -> Floats:
        return np.clip(x, self.vector(low), self.vector(high))

    def average(self, x: Floats, size: int, gain: float, centre: Weight | None, spread: Weight | None) -> Floats:
        mean = self.scale(_runs(x, size).mean(axis=1), gain)
        return (mean - self.vector(centre)) * self.vector(spread) if centre and spread else mean

    def join(self, *parts: Floats) -> Floats:
        return np.concatenate(parts, axis=1)

    def soft_cap(self, x: Floats, cap: float) -> Floats:
        return self.scale(np.tanh(self.scale(x, 1 / cap)), cap)

    def columns(self, x: Floats, span: range) -> Floats:
        return x[:, span.start : span.stop]

    def read_streams(self, streams: Floats, gates: Floats, count: int) -> Floats:
        total: Floats = _runs(streams * activations.sigmoid(gates), streams.shape[1] // count).sum(axis=1)
        return total

    def write_streams(self, x: Floats, gates: Floats | None, count: int) -> Floats:
        return np.tile(x, count) if gates is None else (gates[:, :, None] * x[:, None]).reshape(len(x), -1)

    def match_streams(self, queries: Floats, keys: Floats, size: int) -> Floats:
        products = np.vecdot(_runs(queries, size), _runs(keys, size)) * size**-0.5
        roots = np.sign(products) * np.sqrt(np.maximum(np.abs(products), LEAST_MATCH))
        return activations.sigmoid(roots).repeat(size, axis=1)


@dataclass(frozen=True)
class NumpyOps(NumpyDenseOps):
    shard: ModelShard
    token_ids: Ints
    keys: Mapping[Key, Ints]
    paged: PagedAttention | None
    """The step's attention and cache. The GPU's check at start needs none."""
    group: MpiGroup
    adapters: LoadedAdapters = field(default_factory=dict, kw_only=True)
    adapter_rows: Mapping[int, NDArray[np.intp]] = field(default_factory=dict, kw_only=True)
    """The step's rows that use each adapter."""
    own_rows: NDArray[np.intp] | None = field(default=None, kw_only=True)
    """The step's rows that `paged` is for."""
    media: MediaRows | None = field(default=None, kw_only=True)
    cross_cache: CrossCache | None = field(default=None, kw_only=True)

    def embed(self, table: Weight) -> Floats:
        vocabulary = self.shard.vocabulary
        own = (self.token_ids >= vocabulary.start) & (self.token_ids < vocabulary.stop)
        rows = np.zeros((len(own), len(self.weights[table])), np.float32)
        rows[own] = self.weights[table].T[self.token_ids[own] - vocabulary.start]
        return rows

    def look_up(self, table: Weight, key: Key) -> Floats:
        return self.weights[table].T[self.keys[key]]

    def merge_media(self, x: Floats, part: int) -> Floats:
        if self.media is None:
            return x
        merged, (rows, values) = x.copy(), self.media
        merged[rows] = x[rows] + values[:, part] if part else values[:, part]
        return merged

    def attention(
        self, qkv: Floats, spec: AttentionSpec, weights: AttentionWeights, selected: Floats | None = None
    ) -> Floats:
        num_kv_heads = 0 if spec.shares_kv else len(self.shard.own_heads(spec.num_kv_heads))
        heads = _runs(qkv, spec.head_size)
        num_heads = (heads.shape[1] - 2 * num_kv_heads) // (1 + spec.is_gated)
        queries, keys, values, gates = np.split(heads, num_heads + num_kv_heads * np.arange(3), axis=1)
        if weights.query_scale or weights.key_scale or spec.is_gated:
            queries = self.rms_norm(queries, weights.query_scale, spec.norm_eps) if weights.query_scale else queries
            keys = self.rms_norm(keys, weights.key_scale, spec.norm_eps) if weights.key_scale else keys
            values = _unit_rms(values, spec.norm_eps) if spec.norms_values else values
            qkv = np.concatenate([queries, keys, values], axis=1).reshape(len(qkv), -1)
        mixed = self._attend(qkv, spec, self.weights[weights.sinks] if weights.sinks else None, selected)
        return mixed * activations.sigmoid(gates.reshape(mixed.shape)) if spec.is_gated else mixed

    def _attend(self, qkv: Floats, spec: AttentionSpec, sinks: Floats | None, selected: Floats | None) -> Floats:
        return self._step(qkv, spec, sinks, selected)

    def moe(
        self,
        x: Floats,
        scores: Floats,
        gate_up: Weight,
        down: Weight,
        spec: MoESpec,
        vectors: ExpertVectors | None = None,
        shared: SharedProjections[Floats] | None = None,
    ) -> Floats:
        routed = ExpertArrays(*self._values([gate_up, down, *(vectors or ())]))
        beside = SharedArrays(*self._values(shared[:-1]))._replace(share=shared.share) if shared else None
        return mix_experts(self.shard, x, scores, routed, spec, beside)

    def have_one_format(self, first: Weight, second: Weight) -> bool:
        return True

    def lora(self, x: Floats, weight: Weight, addend: Floats | None) -> Floats | None:
        total = addend
        for number, rows in self.adapter_rows.items():
            for band in self.adapters[number].get(weight, ()):
                if total is None or total is addend:
                    shape = len(x), weight.shape(self.shard)[0]
                    total = np.zeros(shape, np.float32) if addend is None else addend.copy()
                total[rows, band.columns] += x[rows] @ band.shrink.T @ band.expand.T
        return total

    def all_reduce(self, x: Floats) -> Floats:
        return self.group.sum_over_stage(x)

    def on_own_rows(self, layer: Callable[[Ops[Floats], Floats], Floats], x: Floats) -> Floats:
        assert self.own_rows is not None
        result, own = np.zeros_like(x), self.own_rows
        if len(own):
            adapter_rows = {number: np.flatnonzero(np.isin(own, rows)) for number, rows in self.adapter_rows.items()}
            result[own] = layer(replace(self, adapter_rows=adapter_rows), x[own])
        return result

    def latent_attention(
        self, queries: Floats, latent: Floats, rope_key: Floats, up: Weight, spec: LatentSpec, selected: Floats | None
    ) -> Floats:
        return self._step.latent(queries, latent, rope_key, self.weights[up], spec, selected)

    def bucketed_attention(self, qkv: Floats, spec: AttentionSpec, bias: Weight) -> Floats:
        return self._step(qkv, spec, bias=self.weights[bias].T)

    def cross_attention(self, queries: Floats, spec: CrossAttentionSpec) -> Floats:
        assert self.cross_cache is not None
        return self.cross_cache.attend(queries, spec)

    def select_tokens(self, queries: Floats, key: Floats, head_weights: Floats, spec: IndexerSpec) -> Floats:
        return indexers.select_tokens(self._step, queries, key, head_weights, spec)

    def select_blocks(self, queries: Floats, key: Floats, key_scale: Weight, eps: float, spec: IndexerSpec) -> Floats:
        return indexers.select_blocks(self._step, queries, key, partial(self.rms_norm, scale=key_scale, eps=eps), spec)

    def delta_rule(
        self,
        x: Floats,
        weights: RecurrentWeights,
        spec: RecurrentSpec,
        eps: float,
        rates: Floats,
        gate: Activation,
        to_rates: Weight | None = None,
    ) -> Floats:
        arrays = recurrent.RecurrentArrays(*self._values(weights))
        channels, gates = np.split(x, [arrays.conv.shape[-1]], axis=1)
        rates = self.linear(rates, Projection(to_rates)) if to_rates else rates
        mixed = recurrent.delta_rule(self._step.cache, channels, rates, arrays, spec)
        return self.group_norm(mixed, weights.norm_scale, spec.value_size, eps) * self.activate(gates, gate)

    def selective_scan(self, x: Floats, weights: RecurrentWeights, spec: RecurrentSpec, eps: float) -> Floats:
        arrays = recurrent.RecurrentArrays(*self._values(weights))
        channels, gates, steps = np.split(x, [arrays.conv.shape[-1], -len(arrays.log_rate)], axis=1)
        gated = recurrent.selective_scan(self._step.cache, channels, steps, arrays, spec) * self.activate(gates, "silu")
        return self.group_norm(gated, weights.norm_scale, spec.heads_per_group * spec.value_size, eps)

    def embed_ngrams(self, table: Weight, spec: NgramSpec) -> Floats:
        rows, own = ngrams.ngram_rows(self._step.cache, self.token_ids, spec), self.shard.span(table.sources[0].axes[1])
        embedded = np.zeros((*rows.shape, spec.table.head_size), np.float32)
        embedded[..., own.start : own.stop] = self.weights[table].T[rows]
        return embedded.reshape(len(rows), -1)

    def dilated_conv(self, x: Floats, taps: Weight, spec: NgramSpec) -> Floats:
        return ngrams.dilated_conv(self._step.cache, x, self.weights[taps], spec)

    @property
    def _step(self) -> PagedAttention:
        assert self.paged is not None
        return self.paged

    def _values(self, weights: Iterable[Weight | None]) -> list[Any]:
        return [self.weights[each] if each else None for each in weights]


def _runs(x: Floats, size: int) -> Floats:
    return x.reshape(len(x), -1, size)


def _unit_rms(x: Floats, eps: float) -> Floats:
    normed: Floats = x * (np.vecdot(x, x)[..., None] / x.shape[-1] + eps) ** -0.5
    return normed
