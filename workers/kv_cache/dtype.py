"""The type of a KV cache's cells, and what FP8 cells can hold.

They are e4m3, scaled only where the checkpoint has scales for a layer, so their bytes mean the same in every layout. A
float's precision does not depend on its size, and most models' keys and values lie well within this one's range.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.checkpoint.reader import WeightReader
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.decoder import Decoder
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.models.quantization.kv_scales import KvScales, read_kv_scales
from shardline.workers.settings import ReplicaSettings

KEY_BIAS_LIMIT = 32
"""From here on e4m3 counts in steps of 4 or more, which is more than keys differ by from token to token."""


def kv_dtype_of(settings: ReplicaSettings, config: ModelConfig) -> np.dtype[Any]:
    return fp8.E4M3 if settings.kv_dtype == "fp8" else NUMPY_DTYPES[settings.compute_dtype(config)]


def to_kv_dtype(values: NDArray[Any], kv_dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns the values in the cache's dtype. FP8 saturates, where a plain cast would give NaN."""
    return (np.clip(values, -fp8.LARGEST, fp8.LARGEST) if kv_dtype == fp8.E4M3 else values).astype(kv_dtype, copy=False)


def from_kv_dtype(cells: NDArray[Any]) -> NDArray[np.float32]:
    return fp8.values_of(cells) if cells.dtype == fp8.E4M3 else cells.astype(np.float32, copy=False)


def kv_scales_of(settings: ReplicaSettings, decoder: Decoder, reader: WeightReader | None) -> dict[CacheKey, KvScales]:
    """Returns the checkpoint's scales if the cache is in FP8."""
    return read_kv_scales(decoder, reader.kv_scale_tensors) if reader and settings.kv_dtype == "fp8" else {}


def check_keys_fit(settings: ReplicaSettings, decoder: Decoder, reader: WeightReader | None) -> None:
    """Refuses an FP8 cache where a bias adds hundreds to some dimensions of every key. No scale would keep the rest."""
    if settings.kv_dtype != "fp8" or reader is None:
        return
    for bias in decoder.key_biases():
        if (largest := np.abs(reader.read(bias, "float32")).max()) >= KEY_BIAS_LIMIT:
            raise InputError(
                f"{bias.sources[0].name} adds up to {largest:.0f} to the keys. From {KEY_BIAS_LIMIT} on, an FP8 cache "
                "rounds away what tells one key from another. Leave kv_cache.dtype out."
            )
