"""Reads a rank's slices from memory-mapped safetensors files."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import blake2b
from itertools import groupby
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from shardline.models.checkpoint import Checkpoint
from shardline.models.config import DType, ModelConfig
from shardline.models.errors import InputError
from shardline.models.network import Network, network_of
from shardline.models.ops import Source, Weight
from shardline.models.registry import find_family
from shardline.models.sharding import Axis, Shard

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
NUMPY_DTYPES: dict[DType, np.dtype[np.generic]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
STORED_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Stored:
    """A tensor, as its file's header has it."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


def read_header(path: Path) -> list[Stored]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Weights are read from safetensors files only, never from pickles.")
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - the file is not iterable
            return [Stored(path, name, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()]
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({error}). Download or export it again.") from None


def tensor_names(network: Network) -> set[str]:
    return {source.name for weight in network.weights() for source in weight.sources}


def weight_files(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """The files that hold these tensors."""
    index = _read_index(checkpoint)
    return sorted({index[name] for name in names if name in index}) if index else [SINGLE_FILE]


def own_slices(shard: Shard, source: Source) -> tuple[slice, ...]:
    """Where a rank's part lies in the whole tensor, with the axes in the order of `source.axes`."""
    first, *rest = (shard.span(axis) for axis in source.axes)
    above = sum(map(shard.full_size, source.above))
    return slice(above + first.start, above + first.stop), *(slice(span.start, span.stop) for span in rest)


def full_shape(shard: Shard, source: Source) -> tuple[int, ...]:
    """Of the whole tensor, with the axes in the order of `source.axes`."""
    rows = sum(map(shard.full_size, (*source.above, source.axes[0], *source.below)))
    return rows, *map(shard.full_size, source.axes[1:])


def summarise(problems: Iterable[str]) -> str:
    listed = list(dict.fromkeys(problems))
    return "; ".join(listed[:5]) + (f"; and {len(listed) - 5} more" if len(listed) > 5 else "")


class WeightReader:
    """Checks, when made, that the files hold what the config describes: nothing missing, misshapen or left over."""

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self._shard, self._names = network.shard, tensor_names(network)
        usual_name = find_family(checkpoint.config.architecture).usual_name
        headers = (read_header(checkpoint.folder / name) for name in weight_files(checkpoint, self._names))
        self._stored = {usual_name(stored.name): stored for header in headers for stored in header}
        sources = (source for weight in network.weights() for source in weight.sources)
        left_over = _left_over(checkpoint.config, {*self._stored, *_read_index(checkpoint)})
        if problems := [*filter(None, map(self._mismatch, sources)), *left_over]:
            raise InputError(f"{checkpoint.folder} does not match its config.json: {summarise(problems)}.")

    def read(self, weight: Weight, dtype: DType) -> NDArray[np.generic]:
        result = np.zeros(weight.shape(self._shard), NUMPY_DTYPES[dtype])
        row = 0
        for path, sources in groupby(weight.sources, lambda source: self._stored[source.name].path):
            # Mapped afresh each time, so that the pages read do not stay in this process.
            with safe_open(path, "numpy") as file:
                for source in sources:
                    if count := len(self._shard.span(source.axes[0])):
                        result[row : row + count] = self._own_part(file, source)
                    row += self._shard.width(source.axes[0])
        return result

    def digests(self) -> dict[str, str]:
        """Of each tensor's header and a few of its bytes. They are the same whichever slice the rank holds."""
        digests = {}
        for path in {self._stored[name].path for name in self._names}:
            with safe_open(path, "numpy") as file:
                for name in self._names:
                    if (stored := self._stored[name]).path == path:
                        digest = blake2b(repr((stored.dtype, stored.shape)).encode(), digest_size=8)
                        rows, part = stored.shape[0], file.get_slice(stored.name)
                        for row in (0, rows // 3, 2 * rows // 3, rows - 1):
                            digest.update(part[row : row + 1].tobytes())
                        digests[name] = digest.hexdigest()
        return dict(sorted(digests.items()))

    def _own_part(self, file: Any, source: Source) -> NDArray[Any]:
        whole, slices = file.get_slice(self._stored[source.name].name), own_slices(self._shard, source)
        part: NDArray[Any] = whole[slices[::-1]].T if source.is_transposed else whole[slices]
        return part.astype(np.float32) + source.offset if source.offset else part

    def _mismatch(self, source: Source) -> str | None:
        if (stored := self._stored.get(source.name)) is None:
            return f"{source.name} is missing"
        if stored.dtype not in STORED_DTYPES:
            return f"{stored.name} is stored as {stored.dtype}, not one of {', '.join(STORED_DTYPES)}"
        expected = full_shape(self._shard, source)[:: -1 if source.is_transposed else 1]
        return None if stored.shape == expected else f"{stored.name} has shape {stored.shape}, not {expected}"


def _read_index(checkpoint: Checkpoint) -> dict[str, str]:
    index = checkpoint.read_json(INDEX_FILE).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) and "/" not in name for name in index.values()):
        raise InputError(f"{checkpoint.folder / INDEX_FILE}: 'weight_map' should map tensors to files in its folder.")
    usual_name = find_family(checkpoint.config.architecture).usual_name
    return {usual_name(name): file for name, file in index.items()}


def _left_over(config: ModelConfig, names: set[str]) -> list[str]:
    family = find_family(config.architecture)
    unused = (*family.unused, f"{family.names.head}.weight")  # Some store a tied head twice.
    unknown = sorted(names - tensor_names(network_of(Shard.whole(config))))
    return [f"{name} is left over" for name in unknown if not any(fnmatchcase(name, each) for each in unused)]


def random_spread(weight: Weight) -> tuple[float, float]:
    """Mean and standard deviation of random weights that keep activations finite through any depth."""
    return (1.0, 0.02) if weight.sources[0].axes in ((Axis.HIDDEN,), (Axis.HEAD,)) else (0.0, 0.02)
