"""Routes tokens to experts, and computes a rank's part of those, in NumPy."""

from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Floats, Ints
from shardline.models.nn.spec import MoESpec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.activations import ACTIVATION_FUNCTIONS, sigmoid

LEAST_TOTAL = 1e-20
"""This is added to the sum of sigmoids, which may all be 0."""


class ExpertArrays(NamedTuple):
    """The matrices, [in, own experts x out], and the values of ExpertVectors."""

    gate_up: Floats
    down: Floats
    gate_up_bias: Floats | None = None
    down_bias: Floats | None = None
    choice_bias: Floats | None = None
    share_scale: Floats | None = None


class SharedArrays(NamedTuple):
    """The values of SharedProjections. The matrices are [in, out]."""

    up: Floats
    down: Floats
    gate: Floats | None = None
    share: Floats | None = None


def mix_experts(
    shard: ModelShard,
    x: Floats,
    scores: Floats,
    weights: ExpertArrays,
    spec: MoESpec,
    shared: SharedArrays | None = None,
) -> Floats:
    total = apply_experts(shard, x, *route(scores, spec, weights.choice_bias, weights.share_scale), weights, spec)
    return total if shared is None else total + apply_shared(x, shared, spec)


def apply_experts(
    shard: ModelShard, x: Floats, chosen: Ints, shares: Floats, weights: ExpertArrays, spec: MoESpec
) -> Floats:
    """Returns the sum of what each token's chosen experts give, for those that the rank has."""
    down_bias = None if shard.expert_intermediate.start else weights.down_bias  # One of an expert's ranks adds it.

    def project(rows: Floats, matrix: Floats, bias: Floats | None, expert: int) -> Floats:
        width, index = matrix.shape[1] // len(shard.experts), shard.experts.index(expert)
        own = slice(index * width, (index + 1) * width)
        return rows @ matrix[:, own] if bias is None else rows @ matrix[:, own] + bias[own]

    total = np.zeros_like(x)
    for expert in np.intersect1d(chosen, shard.experts).tolist():
        rows = np.flatnonzero((is_chosen := chosen == expert).any(axis=1))
        inner = _activate(project(x[rows], weights.gate_up, weights.gate_up_bias, expert), spec)
        share = shares[rows].sum(axis=1, keepdims=True, where=is_chosen[rows])
        total[rows] += project(inner, weights.down, down_bias, expert) * share
    return total


def apply_shared(x: Floats, shared: SharedArrays, spec: MoESpec) -> Floats:
    inner = np.concatenate([x @ matrix for matrix in (shared.gate, shared.up) if matrix is not None], axis=1)
    output = _activate(inner, spec) @ shared.down
    return output if shared.share is None else output * shared.share


def route(
    scores: Floats, spec: MoESpec, choice_bias: Floats | None = None, share_scale: Floats | None = None
) -> tuple[Ints, Floats]:
    """Returns each token's experts and their shares. Of equal scores the first wins."""
    chosen, shares = _choose(scores, spec, choice_bias)
    return chosen, shares if share_scale is None else shares * share_scale[chosen]


def _choose(scores: Floats, spec: MoESpec, choice_bias: Floats | None) -> tuple[Ints, Floats]:
    if (router := spec.sigmoid_router) is None:
        chosen, odds = _ranked(scores)[:, : spec.per_token], np.exp(scores - scores.max(axis=1, keepdims=True))
        kept = np.take_along_axis(odds, chosen, axis=1)
        return chosen, kept / (kept if spec.renormalises else odds).sum(axis=1, keepdims=True)
    assert choice_bias is not None
    odds = sigmoid(scores)
    groups = (odds + choice_bias).reshape(len(odds), router.num_groups, -1)
    best_two = np.sort(groups, axis=2)[..., -2:].sum(axis=2)
    np.put_along_axis(groups, _ranked(best_two)[:, router.groups_per_token :, None], -np.inf, axis=1)
    chosen = _ranked(groups.reshape(odds.shape))[:, : spec.per_token]
    kept = np.take_along_axis(odds, chosen, axis=1)
    return chosen, kept * router.scale / (kept.sum(axis=1, keepdims=True) + LEAST_TOTAL if spec.renormalises else 1)


def _ranked(scores: Floats) -> Ints:
    return np.argsort(-scores, axis=1, kind="stable").astype(np.int32)


def _activate(inner: Floats, spec: MoESpec) -> Floats:
    if not spec.is_gated:
        return ACTIVATION_FUNCTIONS[spec.activation](inner)
    gate, up = np.split(inner, 2, axis=1)
    if clamp := spec.clamp:
        gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit)
        return gate * sigmoid(clamp.alpha * gate) * (up + 1)
    return ACTIVATION_FUNCTIONS[spec.activation](gate) * up
