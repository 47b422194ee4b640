"""The tensor operations, computed at once with NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from shardline.models.ops import Weight
from shardline.workers.group import Floats, Group
from shardline.workers.requests import Ints


@dataclass(frozen=True)
class NumpyArithmetic:
    weights: Mapping[Weight, Floats]
    """Matrices are held transposed, [in, out], which BLAS multiplies fastest by few rows."""

    def linear(self, x: Floats, weight: Weight) -> Floats:
        return x @ self.weights[weight]

    def add_bias(self, x: Floats, bias: Weight) -> Floats:
        return x + self.weights[bias]

    def rms_norm(self, x: Floats, scale: Weight, eps: float) -> Floats:
        normed: Floats = x * (np.vecdot(x, x)[:, None] / x.shape[1] + eps) ** -0.5
        normed *= self.weights[scale]
        return normed

    def add(self, a: Floats, b: Floats) -> Floats:
        return a + b

    def multiply(self, a: Floats, b: Floats) -> Floats:
        return a * b

    def silu(self, x: Floats) -> Floats:
        half = 0.5 * x
        result: Floats = half * np.tanh(half) + half  # x times its sigmoid, in a form that cannot overflow.
        return result


@dataclass(frozen=True)
class NumpyOps(NumpyArithmetic):
    vocabulary: range
    token_ids: Ints
    attend: Callable[[Floats, int], Floats]
    group: Group

    def embed(self, table: Weight) -> Floats:
        own = (self.token_ids >= self.vocabulary.start) & (self.token_ids < self.vocabulary.stop)
        rows = np.zeros((len(own), len(self.weights[table])), np.float32)
        rows[own] = self.weights[table].T[self.token_ids[own] - self.vocabulary.start]
        return rows

    def attention(self, qkv: Floats, layer: int) -> Floats:
        return self.attend(qkv, layer)

    def all_reduce(self, x: Floats) -> Floats:
        return self.group.sum_over_stage(x)
