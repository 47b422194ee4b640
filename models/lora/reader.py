"""Reads a rank's share of an adapter."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.checkpoint.pieces import own_rows, own_slices
from shardline.models.checkpoint.safetensors_file import StoredTensor
from shardline.models.config import DType
from shardline.models.errors import InputError
from shardline.models.lora.peft import Adapter
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.lora import AdapterMatrices, LoraBand
from shardline.models.nn.weights import Weight
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.models.sharding import ModelShard


def read_adapter(decoder: Decoder, adapter: Adapter, dtype: DType) -> AdapterMatrices:
    bands = {weight: list(_bands(decoder.shard, weight, adapter, dtype)) for weight in decoder.lora_ranks()}
    return {weight: own for weight, own in bands.items() if own}


def _bands(shard: ModelShard, weight: Weight, adapter: Adapter, dtype: DType) -> Iterator[LoraBand]:
    first_column = 0
    for source in weight.sources:
        if delta := adapter.deltas.get(source.name):
            outputs, inputs = own_slices(shard, source)
            shrink = _finite(delta.shrink, 1.0, dtype)[:, inputs]
            expand = _finite(delta.expand, delta.scale, dtype)[outputs][own_rows(shard, source)]
            yield LoraBand(first_column, shrink.copy(), expand.copy())  # A view would keep the other ranks' shares.
        first_column += shard.width(source.axes[0])


def adapter_digests(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    """Returns a digest of each adapter's scales and of its whole file, which is small.

    A running version has these on record, so they must outlast an upgrade. `content_digest` gives other values.
    """
    digests = {"the adapters' names": ", ".join(sorted(adapters))}
    for name, adapter in adapters.items():
        with adapter.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr([delta.scale for delta in adapter.deltas.values()]).encode())
        digests[f"the adapter {name}"] = digest.hexdigest()[:16]
    return digests


@np.errstate(over="ignore", invalid="ignore")
def _finite(stored: StoredTensor, scale: float, dtype: DType) -> NDArray[Any]:
    """Returns the scaled values, unless the dtype cannot hold them."""
    values: NDArray[Any] = (stored.read().astype(np.float32) * scale).astype(NUMPY_DTYPES[dtype])
    if not np.isfinite(values).all():
        raise InputError(f"{stored.path}: {stored.name} holds values that are not finite in {dtype}.")
    return values
