"""The activation functions, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from shardline.models.arrays import Floats
from shardline.models.layer_configs import Activation

# Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions, which is within 1.5e-7 of erf.
ERF_STEP = 0.3275911
ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
CACHED_ELEMENTS = 32768
"""The formula makes many passes, which are three times faster over bands that stay in the cache."""


def sigmoid(x: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -x))  # This form cannot overflow, and is precise near 0.
    return result


def relu2(x: Floats) -> Floats:
    return np.square(np.maximum(x, 0))


def silu(x: Floats) -> Floats:
    half = 0.5 * x
    result: Floats = half * np.tanh(half) + half  # x times its sigmoid, in a form that cannot overflow.
    return result


def gelu(x: Floats) -> Floats:
    result, rows = np.maximum(x, 0), max(1, CACHED_ELEMENTS // x.shape[1])
    for start in range(0, len(x), rows):
        size = np.abs(x[start : start + rows])
        step, tail = 1 / (1 + ERF_STEP * math.sqrt(0.5) * size), np.zeros_like(size)
        for coefficient in ERF_POLYNOMIAL:
            tail += coefficient
            tail *= step
        result[start : start + rows] -= 0.5 * size * tail * np.exp(-0.5 * size * size)
    return result


def gelu_tanh(x: Floats) -> Floats:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))), np.float32)


ACTIVATION_FUNCTIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu2": relu2,
    "sigmoid": sigmoid,
}
