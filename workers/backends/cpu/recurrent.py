"""The gated delta rule, Mamba2's scan and their convolutions, in NumPy.

Both keep a matrix S of [value, key] for each head. A token multiplies S by its decay, adds the outer product of its
update and its key, and reads S with its query. In Mamba2 the update is `step * value`. In the delta rule it is
`beta * (value - S @ key)`. A chunk of tokens is computed at once, as attention within it plus what S held before.

A group's state is its heads' matrices, and then the tail of its convolution: [taps - 1, query, key and values]. The
room for deferred tokens that follows is used only on a GPU.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Floats
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import RecurrentSpec
from shardline.workers.backends.cpu.activations import sigmoid, silu
from shardline.workers.backends.cpu.step_cache import StepCache

CHUNK_TOKENS = 32
UNIT_LENGTH_EPS = 1e-6


class RecurrentArrays(NamedTuple):
    """The values of RecurrentWeights. `conv` is [taps, 1, channels]."""

    conv: Floats
    log_rate: Floats
    step_bias: Floats
    norm_scale: Floats
    conv_bias: Floats | None
    skip: Floats | None


def delta_rule(
    cache: StepCache, channels: Floats, rates: Floats, weights: RecurrentArrays, spec: RecurrentSpec
) -> Floats:
    """Returns the heads' outputs before their norm and their gates."""
    betas, steps = np.split(rates, 2, axis=1)
    betas, log_decays = sigmoid(betas), -np.exp(weights.log_rate) * np.logaddexp(0, steps + weights.step_bias)
    output = np.empty((len(channels), len(weights.log_rate) * spec.value_size), np.float32)
    for rows, (queries, keys, values), matrices in _requests(cache, channels, weights, spec):
        queries, keys = (_unit_length(each.reshape(len(each), -1, spec.key_size)) for each in (queries, keys))
        queries *= spec.key_size**-0.5
        output[rows] = _scan(matrices, queries, keys, values, betas[rows], log_decays[rows], corrects=True)
    return output


def selective_scan(
    cache: StepCache, channels: Floats, steps: Floats, weights: RecurrentArrays, spec: RecurrentSpec
) -> Floats:
    """Returns the heads' outputs before their gates and their norm."""
    assert weights.skip is not None
    steps = np.logaddexp(0, steps + weights.step_bias)
    log_decays = -np.exp(weights.log_rate) * steps
    output = np.empty((len(channels), len(weights.log_rate) * spec.value_size), np.float32)
    for rows, (queries, keys, values), matrices in _requests(cache, channels, weights, spec):
        output[rows] = _scan(matrices, queries, keys, values, steps[rows], log_decays[rows], corrects=False)
        output[rows] += values * weights.skip.repeat(spec.value_size)
    return output


def convolve(tail: Floats, x: Floats, taps: Floats, dilation: int = 1) -> tuple[Floats, Floats]:
    """Returns the causal convolution of each column of `x`, whose earlier rows are `tail`, and the new tail."""
    rows = np.concatenate([tail, x])
    terms = (tap * rows[index * dilation :][: len(x)] for index, tap in enumerate(taps))
    return sum(terms, np.zeros_like(x)), rows[len(x) :]


def _requests(
    cache: StepCache, channels: Floats, weights: RecurrentArrays, spec: RecurrentSpec
) -> Iterator[tuple[slice, list[Floats], Floats]]:
    """Yields each request's rows, its queries, keys and values, and its matrices, which the caller then advances.

    A group's state must hold its own channels, so that it means the same at any tp. They lie in three runs of columns.
    """
    num_groups, key = len(weights.log_rate) // spec.heads_per_group, CacheKey(spec.layer)
    sizes, keys_width = (
        (spec.key_size, spec.key_size, spec.heads_per_group * spec.value_size),
        num_groups * spec.key_size,
    )
    by_group = np.argsort(np.concatenate([np.arange(num_groups).repeat(size) for size in sizes]), kind="stable")
    by_group = by_group.reshape(num_groups, -1)
    for entry in cache.entries:
        matrices, stored_tail, _ = np.hsplit(cache.state(key, entry), np.cumsum([spec.matrices_size, spec.tail_size]))
        matrices = matrices.reshape(num_groups, -1, spec.value_size, spec.key_size)
        tail = np.empty((spec.conv_size - 1, channels.shape[1]), np.float32)
        tail[:, by_group] = stored_tail.reshape(num_groups, len(tail), sum(sizes)).swapaxes(0, 1)
        convolved, tail = convolve(tail, channels[entry.rows], weights.conv)
        convolved = silu(convolved if weights.conv_bias is None else convolved + weights.conv_bias)
        yield entry.rows, np.split(convolved, [keys_width, 2 * keys_width], axis=1), matrices
        parts = matrices.reshape(num_groups, -1), tail[:, by_group].swapaxes(0, 1).reshape(num_groups, -1)
        cache.store_state(key, entry, np.concatenate(parts, axis=1))


def _scan(
    matrices: Floats, queries: Floats, keys: Floats, values: Floats, rates: Floats, log_decays: Floats, corrects: bool
) -> Floats:
    """Advances `matrices`, [groups, heads, value, key], in place. Each other array has a row for each token."""
    groups, heads, value_size, key_size = matrices.shape
    shapes = (1, key_size), (1, key_size), (heads, value_size), (heads, 1), (heads, 1)
    inputs = [
        each.reshape(len(each), groups, *shape).transpose(1, 2, 0, 3)
        for each, shape in zip((queries, keys, values, rates, log_decays), shapes, strict=True)
    ]
    outputs = []
    for start in range(0, len(values), CHUNK_TOKENS):
        query, key, value, rate, log_decay = (each[:, :, start : start + CHUNK_TOKENS] for each in inputs)
        total = log_decay.cumsum(axis=2, dtype=np.float64)  # Differences of these sums need more than float32.
        since_start = np.exp(total).astype(np.float32)
        between = np.tril(np.exp(np.minimum(total - total.mT, 0))).astype(np.float32)  # From token j to token i.
        updates = rate * (value - since_start * (key @ matrices.mT) if corrects else value)
        if corrects:  # Each token's correction also undoes what the chunk's earlier tokens wrote under its key.
            overlaps = rate * between * (key @ key.mT)
            for row in range(1, key.shape[2]):
                updates[:, :, row : row + 1] -= overlaps[:, :, row : row + 1, :row] @ updates[:, :, :row]
        outputs.append(since_start * (query @ matrices.mT) + (between * (query @ key.mT)) @ updates)
        matrices *= since_start[:, :, -1:]
        matrices += (updates.mT * between[:, :, -1:]) @ key
    output: Floats = np.concatenate(outputs, axis=2).transpose(2, 0, 1, 3)
    return output.reshape(len(values), -1)


def _unit_length(x: Floats) -> Floats:
    result: Floats = x * (np.vecdot(x, x)[..., None] + UNIT_LENGTH_EPS) ** -0.5
    return result
