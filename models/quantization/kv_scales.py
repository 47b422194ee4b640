"""The scales that a checkpoint's makers calibrated for an FP8 KV cache."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardline.models.errors import InputError
from shardline.models.nn.attention import SelfAttention
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.network import Network
from shardline.models.quantization.stored import Readable, Tensors

NAMES = [(f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale") for kind in "kv"]
"""What the scale of the keys, and that of the values, may be called within the module of attention."""


class KvScales(NamedTuple):
    """A cell holds its key or value divided by the scale."""

    key: float = 1.0
    value: float = 1.0


def kv_scale_names(network: Network) -> set[str]:
    return {f"{module}.{name}" for module in _modules(network).values() for names in NAMES for name in names}


def read_kv_scales(network: Network, tensors: Tensors) -> dict[CacheKey, KvScales]:
    """Returns the scales of the rank's caches that have any."""
    scales = {}
    for key, module in _modules(network).items():
        found = ([tensors[full] for name in names if (full := f"{module}.{name}") in tensors] for names in NAMES)
        if (own := KvScales(*(_largest(each[0]) if each else 1.0 for each in found))) != KvScales():
            scales[key] = own
    return scales


def _modules(network: Network) -> Mapping[CacheKey, str]:
    """Returns the module of attention that writes each cache of keys and values."""
    parts = network.parts() if isinstance(network, Decoder) else ()
    writers = (part for part in parts if isinstance(part, SelfAttention) and not part.spec.shares_kv)
    return {CacheKey(each.spec.layer): each.qkv.weight.sources[0].name.rsplit(".", 2)[0] for each in writers}


def _largest(tensor: Readable) -> float:
    """Where heads have scales of their own, the largest serves all, as a float loses nothing by being small."""
    if not 0 < (scale := float(tensor.read().astype(np.float32).max())) < np.inf:
        raise InputError(f"{tensor.name} is {scale}, which cannot scale a KV cache. Leave kv_cache.dtype out.")
    return scale
