"""Reads a rank's slices from memory-mapped safetensors files."""

from hashlib import blake2b

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shardline.models.checkpoint import Checkpoint
from shardline.models.config import DType, ModelConfig
from shardline.models.decoder import Decoder
from shardline.models.errors import InputError
from shardline.models.ops import Source, Weight
from shardline.models.registry import find_family
from shardline.models.sharding import Axis, Layout, Shard

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
NUMPY_DTYPES: dict[DType, np.dtype[np.generic]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
STORED_DTYPES = ("BF16", "F16", "F32")


def tensor_names(decoder: Decoder) -> set[str]:
    return {source.name for weight in decoder.weights() for source in weight.sources}


def weight_files(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """The files that hold these tensors."""
    index = _read_index(checkpoint)
    return sorted({index[name] for name in names if name in index}) if index else [SINGLE_FILE]


class WeightReader:
    """Checks, when made, that the files hold what the config describes: nothing missing, misshapen or left over."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self._shard, self._names = decoder.shard, tensor_names(decoder)
        self._paths: dict[str, str] = {}
        found: dict[str, tuple[str, tuple[int, ...]]] = {}
        for name in weight_files(checkpoint, self._names):
            path = checkpoint.folder / name
            if not path.is_file():
                raise InputError(
                    f"{path} is missing. Weights are read from safetensors files only, never from pickles."
                )
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 - the file is not iterable
                        stored = file.get_slice(key)
                        self._paths[key], found[key] = str(path), (stored.get_dtype(), tuple(stored.get_shape()))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged ({error}). Download or export it again.") from None
        problems = _mismatches(decoder, found) + _left_over(checkpoint.config, {*found, *_read_index(checkpoint)})
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise InputError(f"{checkpoint.folder} does not match its config.json: {'; '.join(problems[:5])}{more}.")

    def read(self, weight: Weight, dtype: DType) -> NDArray[np.generic]:
        result = np.zeros(weight.shape(self._shard), NUMPY_DTYPES[dtype])
        row = 0
        for source in weight.sources:
            spans = [self._shard.span(axis) for axis in source.axes]
            if spans[0]:
                # Mapped afresh each time, so that the pages read do not stay in this process.
                with safe_open(self._paths[source.name], "numpy") as file:
                    own = file.get_slice(source.name)[tuple(slice(span.start, span.stop) for span in spans)]
                result[row : row + len(own)] = own
            row += self._shard.width(source.axes[0])
        return result

    def digests(self) -> dict[str, str]:
        """Of each tensor's header and a few of its bytes. They are the same whichever slice the rank holds."""
        digests = {}
        for path in {self._paths[name] for name in self._names}:
            with safe_open(path, "numpy") as file:
                for name in self._names.intersection(file.keys()):
                    stored = file.get_slice(name)
                    shape = stored.get_shape()
                    digest = blake2b(repr((stored.get_dtype(), shape)).encode(), digest_size=8)
                    for row in (0, shape[0] // 3, 2 * shape[0] // 3, shape[0] - 1):
                        digest.update(stored[row : row + 1].tobytes())
                    digests[name] = digest.hexdigest()
        return dict(sorted(digests.items()))


def _read_index(checkpoint: Checkpoint) -> dict[str, str]:
    index = checkpoint.read_json(INDEX_FILE).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) and "/" not in name for name in index.values()):
        raise InputError(f"{checkpoint.folder / INDEX_FILE}: 'weight_map' should map tensors to files in its folder.")
    return index


def _whole(config: ModelConfig) -> Shard:
    return Shard.of(config, Layout().ranks()[0])


def _mismatches(decoder: Decoder, found: dict[str, tuple[str, tuple[int, ...]]]) -> list[str]:
    whole = _whole(decoder.shard.config)

    def problem(source: Source) -> str | None:
        if source.name not in found:
            return f"{source.name} is missing"
        dtype, shape = found[source.name]
        if dtype not in STORED_DTYPES:
            return f"{source.name} is stored as {dtype}, not one of {', '.join(STORED_DTYPES)}"
        expected = tuple(len(whole.span(axis)) for axis in source.axes)
        return None if shape == expected else f"{source.name} has shape {shape}, not {expected}"

    return [text for weight in decoder.weights() for source in weight.sources if (text := problem(source))]


def _left_over(config: ModelConfig, names: set[str]) -> list[str]:
    family = find_family(config.architecture)
    known = tensor_names(Decoder(_whole(config))) | {f"{family.names.head}.weight"}  # Some store a tied head twice.
    return [f"{name} is left over" for name in sorted(names - known) if not name.endswith(family.derived_suffixes)]


def random_spread(weight: Weight) -> tuple[float, float]:
    """Mean and standard deviation of random weights that keep activations finite through any depth."""
    return (1.0, 0.02) if weight.sources[0].axes == (Axis.HIDDEN,) else (0.0, 0.02)
