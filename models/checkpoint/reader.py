"""Reads a rank's slices from safetensors files. Several threads may read at once."""

import math
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints, round_up
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.draft_files import match_draft
from shardline.models.checkpoint.matching import (
    StoredWeight,
    match_source,
    summarise,
    unexpected_tensors,
    wrong_constants,
)
from shardline.models.checkpoint.pieces import Piece, own_rows, own_slices
from shardline.models.checkpoint.safetensors_file import StoredTensor
from shardline.models.checkpoint.weight_files import INDEX_FILE, WeightFiles, has_both_tables
from shardline.models.config import DType, ModelConfig
from shardline.models.errors import InputError, ShardlineError
from shardline.models.families import eagle3
from shardline.models.families.registry import find_family
from shardline.models.nn.network import Network, constants_of, network_of
from shardline.models.nn.tower import Tower
from shardline.models.nn.weights import Source, Weight
from shardline.models.quantization.formats import NUMPY_DTYPES, Fp8Block, Int4, Parts, WeightFormat, rows_of
from shardline.models.quantization.kv_scales import kv_scale_names
from shardline.models.quantization.stored import within_cover
from shardline.models.sharding import ModelShard

DIGEST_COLUMNS = 32
"""A digest takes this many elements from every row of a table."""
DIGEST_BYTES = 1 << 16
"""A digest takes the whole of a matrix of scales up to this size."""
TABLE_ROWS = 512
"""A table is digested, or compared with another, this many rows at a time."""
TABLE_READERS = 16
BAND_ROWS = 64
"""A weight is dequantised this many rows at a time, so that its float32 values stay in the processor's cache."""
QUANTIZED_ENDINGS = (".qweight", ".weight_packed", ".weight_blocks", ".weight_scale", ".weight_scale_inv")


def tensor_names(network: Network) -> set[str]:
    """Returns the names of the rank's weights, in each of the ways in which a checkpoint may hold them."""
    sources = [source for weight in network.weights() for source in weight.sources]
    names = {each.name for source in sources for each in (source, source.joined) if each}
    return names | constants_of(network).keys() | kv_scale_names(network)


def weight_files(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """Returns the files that hold these weights, in whichever format they are stored."""
    return checkpoint.weight_files().holding(names)


class WeightReader:
    """Reads a rank's weights. It first checks that no tensor is missing, misshapen or left over.

    An EAGLE-3 draft's weights come from the checkpoint's `draft_head`. A precheck may give none, and they are skipped.
    """

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self._shard, files = network.shard, checkpoint.weight_files()
        self._sources = {source.name: source for weight in network.weights() for source in weight.sources}
        found = files.read(tensor_names(network))
        self.kv_scale_tensors = {name: found[name] for name in kv_scale_names(network) & found.keys()}
        self.declared_formats = checkpoint.quantization.formats
        _check_files(checkpoint, files, self._shard)
        experts = self._shard.config.experts
        self._stored = {
            name: match_source(source, checkpoint.quantization, found, experts.count if experts else 0)
            for name, source in self._sources.items()
            if not name.startswith(eagle3.PREFIX)
        }
        left_over = [] if isinstance(network, Tower) else _left_over(checkpoint, self._shard.config, set(files.places))
        if not self.declared_formats and (packed := [name for name in left_over if name.endswith(QUANTIZED_ENDINGS)]):
            raise InputError(f"{checkpoint.folder} holds {packed[0]}, but no quantization_config says how to read it.")
        mismatches = [problem for stored in self._stored.values() for problem in stored.problems]
        mismatches += wrong_constants(constants_of(network), found)
        if problems := [*mismatches, *(f"{name} is left over" for name in left_over)]:
            raise InputError(f"{checkpoint.folder} does not match its config.json: {summarise(problems)}.")
        self.draft_token_ids: Ints | None = None
        """The token of each of a draft head's logits, if it has fewer than the model."""
        of_draft = [source for name, source in self._sources.items() if name not in self._stored]
        if of_draft and isinstance(checkpoint.draft_head, Checkpoint):
            draft = match_draft(checkpoint.draft_head, self._shard.config, of_draft)
            self._stored, self.draft_token_ids = self._stored | draft.weights, draft.token_ids

    def read(self, weight: Weight, dtype: DType) -> NDArray[np.generic]:
        piece = Piece.whole(self._shard, weight)
        self.read_into(result := np.empty(piece.shape, NUMPY_DTYPES[dtype]), piece)
        return result

    def read_into(self, result: NDArray[Any], piece: Piece) -> None:
        """Fills all of `result` with a piece, converted to the type of `result`."""
        filled = 0
        for source, of_source, of_piece in piece.contents:
            result[filled : of_piece.start], filled = 0, of_piece.stop
            rows = result[of_piece]
            if rows.ndim > 1 and (padding := source.axes[-1].padding):
                rows[..., -padding:] = 0
                rows = rows[..., :-padding]
            self._read_rows(rows, source, of_source)
        result[filled:] = 0

    def is_quantized(self, weight: Weight) -> bool:
        """Returns whether any of a weight is stored in a quantised format. An adapter's only shares its sources."""
        return type(weight) is Weight and any(self._stored[source.name].quantized for source in weight.sources)

    def quantized_format(self, weight: Weight) -> WeightFormat | None:
        """Returns the quantised format that all of a weight is stored in.

        Transposing a matrix would lose it, as would stacking matrices whose columns are sorted in different orders.
        """
        stored = [self._stored[source.name] for source in weight.sources]
        first, *others = {each.quantized.format if each.quantized else None for each in stored}
        places = (each.joined or source for each, source in zip(stored, weight.sources, strict=True))
        if others or any(place.is_transposed for place in places):
            return None
        has_order = isinstance(first, Int4) and first.has_order
        return None if has_order and len({each.tensors["group"].read().tobytes() for each in stored}) > 1 else first

    def read_parts(self, piece: Piece, group_size: int | None = None) -> Parts:
        """Returns a piece in its weight's `quantized_format`, with the very values that are stored.

        The rank's columns must start at a group, or else at a smaller `group_size`, for which the scales are repeated.
        With act-order they must be all columns.
        """
        num_rows, width = piece.shape
        parts: dict[str, NDArray[Any]] = {}
        for source, of_source, of_piece in piece.contents:
            stored = self._stored[source.name]
            rows, columns = own_slices(self._shard, place := stored.joined or source, of_source)
            band = dict(rows_of(_parts(stored, rows, columns), own_rows(self._shard, place, of_source)))
            assert stored.quantized is not None
            if group_size and isinstance(format := stored.quantized.format, Fp8Block | Int4):
                groups = (columns.start % format.group_size + np.arange(0, width, group_size)) // format.group_size
                band |= {role: band[role][:, groups] for role in band.keys() & {"scale", "zero"}}
            for role, part in band.items():
                if role not in parts:
                    parts[role] = part if role == "order" else np.zeros((num_rows, part.shape[1]), part.dtype)
                if role != "order":
                    parts[role][of_piece] = part
        return parts

    def are_copies(self, embedding: Weight, head: Weight) -> bool:
        """Returns whether the rank reads both tables, and its slices of them are the same unquantised bytes."""
        names = {embedding.sources[0].name, head.sources[0].name} & self._stored.keys()
        if len(names) < 2 or any(self._stored[name].quantized for name in names):
            return False
        first, second = (self._stored[name].tensors["data"] for name in names)
        own = self._shard.vocabulary
        bands = (slice(start, min(start + TABLE_ROWS, own.stop)) for start in own[::TABLE_ROWS])
        return first.dtype == second.dtype and all(
            first.read(band).tobytes() == second.read(band).tobytes() for band in bands
        )

    def digests(self) -> dict[str, str]:
        """Returns a digest of each tensor that the rank reads, which is the same whatever slice the rank holds.

        It covers the type and shape, all of a vector, four rows of a matrix, and the start of every row of a table
        that is small enough for a GPU. It covers all of the scales too, or four rows where they make a large matrix.
        """
        digests = {}
        for name in sorted(self._stored):
            source, (stored, *others) = self._sources[name], self._stored[name].tensors.values()
            digest = blake2b(repr((stored.dtype, stored.shape)).encode(), digest_size=8)
            digest.update(_sample(stored) if len(source.axes) == 2 else stored.read_bytes())
            if len(stored.shape) == 2 and source.is_table and not source.is_on_host:
                digest.update(_starts_of_rows(stored))
            for each in others:
                is_large = each.size > DIGEST_BYTES and math.prod(each.shape[1:]) > 1
                digest.update(_sample(each) if is_large else each.read_bytes())
            digests[name] = digest.hexdigest()
        for name, each in sorted(self.kv_scale_tensors.items()):
            digests[name] = blake2b(each.read_bytes(), digest_size=8).hexdigest()
        return digests

    def _read_rows(self, result: NDArray[Any], source: Source, rows: slice) -> None:
        stored = self._stored[source.name]
        place = stored.joined or source
        slices = own_slices(self._shard, place, rows)
        if place.rounds == 1:
            _read_slices(result, stored, place, slices)
        else:
            with_others = np.empty((slices[0].stop - slices[0].start, *result.shape[1:]), result.dtype)
            _read_slices(with_others, stored, place, slices)
            result[:] = with_others[own_rows(self._shard, place, rows)]


def _read_slices(result: NDArray[Any], stored: StoredWeight, source: Source, slices: tuple[slice, ...]) -> None:
    result, slices = result.T if source.is_transposed else result, source.as_stored(slices)
    if stored.quantized:
        _dequantize_into(result, stored, source.as_stored(source.full_shape)[1], *slices)
    elif source.offset:
        result[:] = stored.tensors["data"].read(*slices).astype(np.float32) + source.offset
    else:
        stored.tensors["data"].read_into(result, *slices)


def _dequantize_into(result: NDArray[Any], stored: StoredWeight, width: int, rows: slice, columns: slice) -> None:
    """Reads the whole groups that the columns touch, so that a rank's slice may cut a group."""
    assert stored.quantized is not None
    format = stored.quantized.format
    own = within_cover(columns, format.granule)
    parts = _parts(stored, rows, slice(columns.start - own.start, min(round_up(columns.stop, format.granule), width)))
    for start in range(0, len(result), BAND_ROWS):
        band = slice(start, start + BAND_ROWS)
        result[band] = format.dequantize(rows_of(parts, band))[:, own]


def _parts(stored: StoredWeight, rows: slice, columns: slice) -> Parts:
    assert stored.quantized is not None
    return stored.quantized.read(stored.tensors, rows, columns)


def _sample(stored: StoredTensor) -> bytes:
    rows = stored.shape[0]
    return stored.read_rows([0, rows // 3, 2 * rows // 3, rows - 1])


def _starts_of_rows(table: StoredTensor) -> bytes:
    """Returns the first elements of every row. It reads the whole table, since a read for each row would be slower."""

    def read(first: int) -> bytes:
        return table.read(slice(first, first + TABLE_ROWS), slice(DIGEST_COLUMNS)).tobytes()

    with ThreadPoolExecutor(TABLE_READERS) as pool:
        return b"".join(pool.map(read, range(0, table.shape[0], TABLE_ROWS)))


def _check_files(checkpoint: Checkpoint, files: WeightFiles, shard: ModelShard) -> None:
    """Refuses what could make this rank load other tensors than transformers would."""
    layout = shard.mapping.layout
    # Another rank may download only files that look sound, and miss a newer copy of its tensor in this one.
    if files.misplaced and checkpoint.list_remote_tensors and (layout.pp > 1 or layout.expert_parallel):
        name, file = files.misplaced[0]
        raise InputError(
            f"{file} holds {name}, and {INDEX_FILE} does not say so. With pp or expert_parallel, ranks download by "
            "that index. Download the model with `hf download --local-dir`, and serve the folder."
        )
    if shard.config.tied_embeddings and has_both_tables(find_family(shard.config.architecture), files.places):
        raise ShardlineError(f"{checkpoint.folder} has turned out to store a head beside its embedding. Start again.")


def _left_over(checkpoint: Checkpoint, config: ModelConfig, names: set[str]) -> list[str]:
    family = find_family(config.architecture)
    # The head may be stored in place of a tied embedding.
    known = {*tensor_names(network_of(ModelShard.whole(config))), f"{family.names.head}.weight"}
    return unexpected_tensors(names, known, family.unused_patterns(config), checkpoint.quantization)
