"""The conversion to and from e4m3, and how a checkpoint that we quantise declares it."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST = 448.0
SCALE_SUFFIX = "_scale"
_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)


def declaration(module_class: str, ignored: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config` of compressed-tensors for what `quantize` makes."""
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [module_class], "weights": weights, "input_activations": None}},
        "ignore": ignored,
    }


def values_of(quantized: NDArray[Any]) -> NDArray[np.float32]:
    """Returns e4m3 values as float32. Looking the bytes up is faster than a cast."""
    values: NDArray[np.float32] = _VALUES.take(quantized.view(np.uint8))
    return values


def quantize(matrix: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Returns the nearest e4m3 values, and the [rows, 1] scales that put each row's largest at the end of the range."""
    values = matrix.astype(np.float32)
    scale = np.maximum(np.abs(values).max(axis=1, keepdims=True) / LARGEST, np.finfo(np.float32).tiny)
    with np.errstate(invalid="ignore"):
        return (values / scale).astype(E4M3), scale
