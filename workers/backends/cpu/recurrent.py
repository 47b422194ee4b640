"""The gated delta rule, Mamba2's scan and their convolutions, in NumPy.

Both keep a matrix S of [value, key] for each head. A token multiplies S by its decay, adds the outer product of its
update and its key, and reads S with its query. In Mamba2 the update is `step * value`. In the delta rule it is
`beta * (value - S @ key)`. A chunk of tokens is computed at once, as attention within it plus what S held before.

A group's state is its heads' matrices, and then the tail of its convolution: [taps - 1, query, key and values]. The
room for deferred tokens that follows is used only on a GPU. Of a guess, the CPU keeps only the inputs, and computes it
again once it has been accepted.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Floats
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import RecurrentSpec
from shardline.workers.backends.cpu.activations import sigmoid, silu
from shardline.workers.backends.cpu.guesses import exchange_guesses
from shardline.workers.backends.cpu.step_cache import StepCache

CHUNK_TOKENS = 32
UNIT_LENGTH_EPS = 1e-6

Rule = Callable[[Floats, Floats, Floats, Floats, Floats], Floats]
"""Advances matrices in place by some tokens' queries, keys, values and raw rates, and returns their outputs."""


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

    def rule(matrices: Floats, queries: Floats, keys: Floats, values: Floats, rates: Floats) -> Floats:
        betas, steps = np.split(rates, 2, axis=1)
        log_decays = -np.exp(weights.log_rate) * np.logaddexp(0, steps + weights.step_bias)
        queries, keys = (_unit_length(each.reshape(len(each), -1, spec.key_size)) for each in (queries, keys))
        queries *= spec.key_size**-0.5
        return _scan(matrices, queries, keys, values, sigmoid(betas), log_decays, corrects=True)

    return _run_entries(cache, np.hstack([channels, rates]), weights, spec, rule)


def selective_scan(
    cache: StepCache, channels: Floats, steps: Floats, weights: RecurrentArrays, spec: RecurrentSpec
) -> Floats:
    """Returns the heads' outputs before their gates and their norm."""
    assert weights.skip is not None
    skip = weights.skip.repeat(spec.value_size)

    def rule(matrices: Floats, queries: Floats, keys: Floats, values: Floats, steps: Floats) -> Floats:
        steps = np.logaddexp(0, steps + weights.step_bias)
        log_decays = -np.exp(weights.log_rate) * steps
        return _scan(matrices, queries, keys, values, steps, log_decays, corrects=False) + values * skip

    return _run_entries(cache, np.hstack([channels, steps]), weights, spec, rule)


def convolve(rows: Floats, taps: Floats, dilation: int = 1) -> Floats:
    """Returns the causal convolution of each column, for the rows that have all of their earlier rows ahead of them."""
    count = len(rows) - (len(taps) - 1) * dilation
    terms = (tap * rows[index * dilation :][:count] for index, tap in enumerate(taps))
    return sum(terms, np.zeros_like(rows[:count]))


def _run_entries(cache: StepCache, inputs: Floats, weights: RecurrentArrays, spec: RecurrentSpec, rule: Rule) -> Floats:
    """Takes each request's state through its rows of `inputs`, which hold the channels and then the raw rates.

    A group's state must hold its own channels, so that it means the same at any tp. They lie in three runs of columns.
    """
    num_groups, key = len(weights.log_rate) // spec.heads_per_group, CacheKey(spec.layer)
    sizes = spec.key_size, spec.key_size, spec.heads_per_group * spec.value_size
    by_group = np.argsort(np.concatenate([np.arange(num_groups).repeat(size) for size in sizes]), kind="stable")
    by_group = by_group.reshape(num_groups, -1)

    def advance(matrices: Floats, stored_tail: Floats, rows: Floats) -> Floats:
        channels, rates = np.hsplit(rows, [by_group.size])
        tail = stored_tail.reshape(num_groups, -1, spec.num_channels).swapaxes(0, 1)
        channels = np.concatenate([np.empty((len(tail), by_group.size), np.float32), channels])
        channels[: len(tail), by_group] = tail
        tail[:] = channels[-len(tail) :, by_group]
        convolved = convolve(channels, weights.conv)
        convolved = silu(convolved if weights.conv_bias is None else convolved + weights.conv_bias)
        queries, keys, values = np.hsplit(convolved, num_groups * np.cumsum(sizes[:2]))
        return rule(matrices.reshape(num_groups, -1, spec.value_size, spec.key_size), queries, keys, values, rates)

    output = np.empty((len(inputs), num_groups * sizes[2]), np.float32)
    share = inputs.shape[1] // num_groups  # Each group keeps this much of a guess's row.
    for entry in cache.entries:
        state, rows, own = cache.state(key, entry), inputs[entry.rows], output[entry.rows]
        matrices, tail, _, held_until, room = np.hsplit(state, np.cumsum(spec.state_parts[:-1]))
        waiting = room[:, : spec.max_guesses * share].reshape(num_groups, -1, share).swapaxes(0, 1)
        accepted = exchange_guesses(entry, rows.reshape(-1, num_groups, share), waiting, held_until)
        accepted, certain = accepted.reshape(-1, rows.shape[1]), len(rows) - entry.num_guesses
        own[:certain] = advance(matrices, tail, np.concatenate([accepted, rows[:certain]]))[-certain:]
        cache.store_state(key, entry, state)
        if entry.num_guesses:
            own[certain:] = advance(matrices.copy(), tail.copy(), rows[certain:])
    return output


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
