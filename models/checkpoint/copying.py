"""Copies a checkpoint into a bundle, as it is or with the matrices of its layers in FP8."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardline.models.checkpoint.checkpoint import ADDED_TOKENS_FILE, METADATA_FILES, Checkpoint
from shardline.models.checkpoint.safetensors_file import LENGTH_BYTES, StoredTensor, read_header
from shardline.models.checkpoint.vision import PROCESSOR_FILES
from shardline.models.checkpoint.weight_files import INDEX_FILE
from shardline.models.errors import InputError
from shardline.models.families.registry import find_family
from shardline.models.nn.network import network_of
from shardline.models.quantization import fp8
from shardline.models.quantization.stored import STORED_FP8
from shardline.models.sharding import ModelShard, Split

INNER_SPLITS = {Split.HEADS, Split.INTERMEDIATE, Split.EXPERT_INTERMEDIATE}
"""How the matrices of attention, MLPs and experts are split. Embeddings, heads and routers suffer more from FP8."""


def copy_checkpoint(checkpoint: Checkpoint, folder: Path, as_fp8: bool, say: Callable[[str], None]) -> None:
    files = checkpoint.weight_files()
    patterns = [
        each for each in (*METADATA_FILES, ADDED_TOKENS_FILE, *PROCESSOR_FILES) if files.index or each != INDEX_FILE
    ]
    for path in (path for pattern in patterns for path in checkpoint.folder.glob(pattern)):
        copy = folder / path.relative_to(checkpoint.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    names = files.names
    headers = {name: read_header(checkpoint.folder / name) for name in names}
    chosen = _matrices(checkpoint, [stored for header in headers.values() for stored in header]) if as_fp8 else set()
    for number, name in enumerate(names, 1):
        say(f"{'quantising' if as_fp8 else 'copying'} {name} ({number} of {len(names)})")
        if as_fp8:
            _write_narrowed(folder / name, headers[name], chosen)
        else:
            shutil.copyfile(checkpoint.folder / name, folder / name)
    if as_fp8:
        _declare_fp8(checkpoint, folder, [stored for name in names for stored in read_header(folder / name)])


def _matrices(checkpoint: Checkpoint, tensors: Sequence[StoredTensor]) -> set[StoredTensor]:
    weights = network_of(ModelShard.whole(checkpoint.config)).weights()
    sources = [source for weight in weights for source in weight.sources if not source.is_table]
    usual_name = find_family(checkpoint.config.architecture).usual_name
    stacks = {source.joined.name for source in sources if source.joined and source.expert is not None}
    if stacked := [stored.name for stored in tensors if len(stored.shape) == 3 and usual_name(stored.name) in stacks]:
        raise InputError(
            f"{stacked[0]} holds all of a layer's experts, and only experts with tensors of their own can be written "
            "in FP8. Leave --quantize out, or use a checkpoint that is quantised already."
        )
    inner = {source.name for source in sources if any(axis.split in INNER_SPLITS for axis in source.axes)}
    return {stored for stored in tensors if len(stored.shape) == 2 and usual_name(stored.name) in inner}


def _write_narrowed(path: Path, tensors: Sequence[StoredTensor], chosen: set[StoredTensor]) -> None:
    """Writes a file with the chosen tensors in FP8, one at a time. The safetensors library would hold them all."""
    entries: list[tuple[str, str, tuple[int, ...], int]] = []
    for stored in tensors:
        if stored in chosen:
            entries.append((stored.name, STORED_FP8, stored.shape, math.prod(stored.shape)))
            entries.append((stored.name + fp8.SCALE_SUFFIX, "F32", (stored.shape[0], 1), 4 * stored.shape[0]))
        else:
            entries.append((stored.name, stored.dtype, stored.shape, stored.size))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # The widest elements go first, which leaves every tensor aligned.
    for name, dtype, shape, size in sorted(entries, key=lambda entry: -entry[3] // max(math.prod(entry[2]), 1)):
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end := end + size)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for stored in tensors:
            for name, content in (_narrow(stored) if stored in chosen else {stored.name: stored.read_bytes()}).items():
                file.seek(start + header[name]["data_offsets"][0])
                file.write(content)


def _narrow(stored: StoredTensor) -> dict[str, bytes]:
    matrix, scale = fp8.quantize(stored.read())
    if not np.isfinite(scale).all():
        raise InputError(f"{stored.path}: {stored.name} holds NaN or infinity, and cannot be quantised.")
    return {stored.name: matrix.tobytes(), stored.name + fp8.SCALE_SUFFIX: scale.tobytes()}


def _declare_fp8(checkpoint: Checkpoint, folder: Path, written: Sequence[StoredTensor]) -> None:
    family = find_family(checkpoint.config.architecture)
    plain = (stored.name for stored in written if len(stored.shape) == 2 and stored.dtype != STORED_FP8)
    ignored = {name.removesuffix(".weight") for name in plain if name.endswith(".weight")}
    # A tied head has no tensor, and is a module all the same.
    declared = fp8.declaration(
        "Conv1D" if family.stores_transposed else "Linear", sorted({*ignored, family.names.head})
    )
    documents = {"config.json": checkpoint.read_json("config.json") | {"quantization_config": declared}}
    if (folder / INDEX_FILE).exists():
        documents[INDEX_FILE] = {
            "metadata": {"total_size": sum(stored.size for stored in written)},
            "weight_map": {stored.name: stored.path.name for stored in written},
        }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
