"""Rounds a checkpoint's matrices to the nearest values of each quantised format, in that format's published layout.

A quantiser takes a matrix in whole groups, and returns its tensors by their names within the module.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn
from numpy.typing import NDArray
from safetensors.numpy import save_file

from shardline.models.quantization import fp8
from shardline.models.quantization.stored import AWQ_PLACES, WORD

Array = NDArray[Any]
Tensors = dict[str, Array]
GROUP, FP4_LARGEST = 128, 6.0
SMALLEST_SCALE = 2.0**-14
"""A group of zeros gets this."""


def in_groups(matrix: Array, size: int) -> Array:
    return matrix.reshape(len(matrix), -1, size)


def words(values: Array) -> Array:
    """Packs each eight 4-bit values of a row into an int32, the first in the lowest bits."""
    nibbles = values.astype(np.uint8) & 15
    return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)


def integers_with_zeros(matrix: Array) -> tuple[Array, Array, Array]:
    """Returns the integers, and each group's zero point and scale."""
    groups = in_groups(matrix, GROUP)
    lowest, highest = groups.min(axis=2, initial=0), groups.max(axis=2, initial=0)
    scales = np.maximum((highest - lowest) / 15, SMALLEST_SCALE).astype(np.float16)
    zeros = np.rint(-lowest / scales)
    return np.clip(np.rint(groups / scales[..., None]) + zeros[..., None], 0, 15).reshape(matrix.shape), zeros, scales


def fp4_pairs(groups: Array, scales: Array) -> Array:
    values = np.clip(groups / scales[..., None], -FP4_LARGEST, FP4_LARGEST).astype(float4_e2m1fn)
    return words(values.view(np.uint8).reshape(len(groups), -1)).view(np.uint8)


def fp8_by_row(matrix: Array) -> Tensors:
    return dict(zip(("weight", "weight_scale"), fp8.quantize(matrix), strict=True))


def block_fp8(matrix: Array) -> Tensors:
    blocks = matrix.reshape(len(matrix) // GROUP, GROUP, -1, GROUP)
    scales = np.maximum(np.abs(blocks).max(axis=(1, 3), keepdims=True), SMALLEST_SCALE) / fp8.LARGEST
    return {"weight": (blocks / scales).astype(fp8.E4M3).reshape(matrix.shape), "weight_scale_inv": scales[:, 0, :, 0]}


def awq(matrix: Array) -> Tensors:
    def interleaved(values: Array) -> Array:
        return words(in_groups(values.T, WORD)[..., np.argsort(AWQ_PLACES)].reshape(values.T.shape))

    integers, zeros, scales = integers_with_zeros(matrix)
    return {"qweight": interleaved(integers), "qzeros": interleaved(zeros), "scales": scales.T}


def gptq_with_act_order(matrix: Array) -> Tensors:
    """The order is random, and the same for matrices of one width, as it is for those that take one input."""
    order = np.random.default_rng(0).permutation(matrix.shape[1])
    (integers, zeros, scales), places = integers_with_zeros(matrix[:, order]), np.argsort(order)
    groups = (places // GROUP).astype(np.int32)
    return {"qweight": words(integers[:, places]).T, "qzeros": words(zeros.T + 15), "scales": scales.T, "g_idx": groups}


def int4(matrix: Array) -> Tensors:
    groups = in_groups(matrix, 32)
    scales = np.maximum(np.abs(groups).max(axis=2) / 7.5, SMALLEST_SCALE).astype(bfloat16)
    integers = np.clip(np.rint(groups / scales[..., None].astype(np.float32)) + 8, 0, 15)
    return {"weight_packed": words(integers.reshape(matrix.shape)), "weight_scale": scales}


def mxfp4(matrix: Array) -> Tensors:
    groups = in_groups(matrix, 32)
    exponents = np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=2) / FP4_LARGEST, SMALLEST_SCALE)))
    return {"weight_packed": fp4_pairs(groups, 2**exponents), "weight_scale": (exponents + 127).astype(np.uint8)}


def nvfp4(matrix: Array) -> Tensors:
    groups, overall = in_groups(matrix, 16), np.abs(matrix).max() / (FP4_LARGEST * fp8.LARGEST)
    scales = np.maximum(np.abs(groups).max(axis=2) / (FP4_LARGEST * overall), 2**-6).astype(fp8.E4M3)
    data = fp4_pairs(groups, fp8.values_of(scales) * overall)
    return {"weight": data, "weight_scale": scales, "weight_scale_2": np.array([overall], np.float32)}


def four_bits(layout: str, kind: str) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


FORMATS: dict[str, tuple[Callable[[Array], Tensors], dict[str, Any]]] = {
    "fp8": (fp8_by_row, {"quant_method": "fbgemm_fp8"}),
    "block-fp8": (block_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    "gptq": (gptq_with_act_order, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}),
    "int4": (int4, four_bits("pack-quantized", "int")),
    "mxfp4": (mxfp4, four_bits("mxfp4-pack-quantized", "float")),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
"""Each has its quantiser and its `quantization_config`."""


def write_quantized(name: str, original: Path, config: Mapping[str, Any], tensors: Tensors, folder: Path) -> Path:
    """Writes a checkpoint whose projections are in this format. The tokenizer is that of `original`."""
    (quantize, declaration), stored = FORMATS[name], Tensors()
    for key, tensor in tensors.items():
        own = quantize(tensor.astype(np.float32)) if key.endswith("_proj.weight") else {"": tensor}
        stored |= {key.removesuffix("weight") + part if part else key: each.copy("C") for part, each in own.items()}
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": declaration}))
    save_file(stored, folder / "model.safetensors")
    return folder
