"""Which format a GPU keeps each weight in.

A decoder's projections, experts, n-gram tables and head stay in the format that they are stored in, and
`quantization: fp8` rounds all but the head. All else has 16 bits: other tables, routers, small gates, vectors,
adapters, and the matrix that expands a latent vector. Only the bias by which experts are chosen has 32.
A draft head's layer counts as one of the decoder's.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardline.models.config import DType
from shardline.models.errors import InputError
from shardline.models.families import eagle3
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.embeddings import NgramEmbedding
from shardline.models.nn.layers import Linear, Mlp
from shardline.models.nn.moe import MoE
from shardline.models.nn.network import Network
from shardline.models.nn.weights import ExpertSources, RoundedCopy, Source, Weight
from shardline.models.quantization.declaration import Declaration
from shardline.models.quantization.formats import FP8_PER_ROW, WHOLE_ROW, Dense, Fp4, Fp8Block, Int4, WeightFormat
from shardline.models.quantization.gpu_formats import BAND_ROWS, BLOCK_ROWS, CHUNK_COLUMNS, Gpu4Bit, GpuFp8Block
from shardline.models.sharding import ALIGNMENT, FP8_ALIGNMENT, ModelShard

MIN_FP8_COMPUTE_CAPABILITY = 89
FEWEST_ROWS = 128
"""A projection with fewer outputs than this, and than the hidden size, is a gate. Rounding it would save nothing."""

Formats = Mapping[Weight, WeightFormat]
StoredFormats = Callable[[Weight], WeightFormat | None]
"""Returns the quantised format that all of a weight is stored in, if there is one."""


def projections(network: Network) -> list[Weight]:
    """Returns the matrices of a decoder's layers that may be quantised, apart from the experts."""
    fewest = min(FEWEST_ROWS, network.shard.config.hidden_size)
    weights = (part.weight for part in _layer_parts(network) if isinstance(part, Linear))
    return [weight for weight in weights if sum(source.axes[0].size for source in weight.sources) >= fewest]


def expert_matrices(network: Network) -> list[Weight]:
    return [each for part in _layer_parts(network) if isinstance(part, MoE) for each in (part.gate_up, part.down)]


def formats_on_gpu(
    network: Network, dtype: DType, quantization: str | None, stored_format: StoredFormats = lambda _: None
) -> Formats:
    """Returns the format of every weight of a rank. The layers that a checkpoint's makers spared stay 16-bit."""
    formats: dict[Weight, WeightFormat] = dict.fromkeys(network.weights(), Dense(dtype))
    for moe in (part for part in _layer_parts(network) if isinstance(part, MoE)):
        if moe.vectors and moe.vectors.choice_bias:  # Its entries are large and differ little.
            formats[moe.vectors.choice_bias] = Dense("float32")
    if quantization == "none":
        return formats
    formats |= {weight: FP8_PER_ROW for weight in formats if isinstance(weight, RoundedCopy)}
    tables = [part.table for part in _layer_parts(network) if isinstance(part, NgramEmbedding)]
    if quantization == "fp8":
        return formats | dict.fromkeys([*projections(network), *expert_matrices(network), *tables], FP8_PER_ROW)
    formats |= {table: FP8_PER_ROW for table in tables if stored_format(table) == FP8_PER_ROW}
    for weights in _multiplied_together(network):
        whole = Weight(tuple(each for weight in weights for each in weight.sources)) if weights[1:] else weights[0]
        if (stored := stored_format(whole)) and (packed := _packed(stored, weights, network.shard, dtype)):
            formats |= dict.fromkeys(weights, packed)
    return formats


def round_draft_logits(network: Network, stored_format: StoredFormats) -> None:
    """Has a draft head take its logits from an FP8 copy of their weight, which is most of what a pass reads."""
    if not isinstance(network, Decoder) or (draft_head := network.draft_head) is None:
        return
    weight = draft_head.head
    if not stored_format(weight) and not any(size % FP8_ALIGNMENT for size in weight.shape(network.shard)):
        draft_head.own_head = RoundedCopy(weight.sources)


def expected_formats(declaration: Declaration) -> StoredFormats:
    """Stands in for a checkpoint's tensors, by what its config says of them. The first expert speaks for all."""

    def expected(weight: Weight) -> WeightFormat | None:
        sources = weight.sources
        told = (
            [sources[index] for index in range(len(sources.templates))]
            if isinstance(sources, ExpertSources)
            else sources
        )
        if told[0].name.startswith(eagle3.PREFIX):  # The declaration is the model's.
            return None
        first, *others = {
            declaration.expected_format(each.name.removesuffix(".weight"), each.is_table) for each in told
        }
        return None if others or sources[0].is_transposed else first

    return expected


def packed_names(formats: Formats) -> set[str]:
    """Returns the quantised formats that the model computes in."""
    own = (format for weight, format in formats.items() if not isinstance(weight, RoundedCopy))
    return {format.name for format in own if not isinstance(format, Dense)}


def count_dequantized(network: Network, formats: Formats, stored_format: StoredFormats) -> int:
    """Returns how many of the matrices that may stay packed are stored so, and do not."""
    weights = (each for together in _multiplied_together(network) for each in together)
    return sum(isinstance(formats[each], Dense) and stored_format(each) is not None for each in weights)


def check_capability(subject: str, gpu_name: str, capability: int, remedy: str) -> None:
    if capability < MIN_FP8_COMPUTE_CAPABILITY:
        raise InputError(
            f"{subject} needs compute capability {MIN_FP8_COMPUTE_CAPABILITY / 10} or more, "
            f"and {gpu_name} has {capability / 10}. {remedy}"
        )


def check_for_tensorrt(network: Network, formats: Formats, gpu_name: str, capability: int) -> None:
    """Refuses the formats that would keep matmuls from TensorRT under `tensorrt_only`. It never has the experts."""
    remedy, experts = "Remove tensorrt_only, or set quantization to none.", set(expert_matrices(network))
    for weight in (each for weights in _multiplied_together(network) for each in weights if each not in experts):
        if (format := formats[weight]) == FP8_PER_ROW:
            check_capability("FP8 with tensorrt_only", gpu_name, capability, remedy)
        elif not isinstance(format, Dense):
            raise InputError(f"TensorRT cannot multiply {weight.sources[0].name}, which is in {format.name}. {remedy}")


def describe_formats(formats: Formats, is_stored_quantized: Callable[[Weight], bool]) -> str:
    """Returns the words that follow the dtype in the start's summary. They also count what could not stay packed."""
    counts = Counter(format.name for format in formats.values() if not isinstance(format, Dense))
    clauses = [f"{count} matrices in {name}" for name, count in counts.most_common()]
    if widened := sum(isinstance(format, Dense) and is_stored_quantized(weight) for weight, format in formats.items()):
        clauses.append(f"{widened} matrices dequantised")
    return f" with {' and '.join(clauses)}" if clauses else ""


def check_shapes(shard: ModelShard, formats: Formats) -> None:
    for weight, format in formats.items():
        is_multiplied = format == FP8_PER_ROW and not weight.sources[0].is_table
        if is_multiplied and any(size % FP8_ALIGNMENT for size in weight.shape(shard)):
            raise InputError(
                f"{format.name} needs each side of a rank's matrices to be a multiple of {FP8_ALIGNMENT}, and its "
                f"part of {weight.sources[0].name} is {weight.shape(shard)}. Change tp, or set quantization to none."
            )


def weight_bytes(shard: ModelShard, formats: Formats, on_host: bool = False) -> int:
    """Returns the size of the weights that lie in the GPU's memory, or of those that stay in the host's."""
    own = (format.parts(weight.shape(shard)) for weight, format in formats.items() if weight.is_on_host == on_host)
    return sum(part.num_bytes for parts in own for part in parts.values())


def _layer_parts(network: Network) -> Iterator[object]:
    return network.parts() if isinstance(network, Decoder) else iter(())


def _multiplied_together(network: Network) -> list[tuple[Weight, ...]]:
    """Returns the weights that may stay packed. One kernel takes an MLP's gate and up, so they share their fate."""
    mlps = (part for part in _layer_parts(network) if isinstance(part, Mlp))
    pairs = [(mlp.gate_proj.weight, mlp.up_proj.weight) for mlp in mlps if mlp.gate_proj]
    pair_of = {weight: pair for pair in pairs for weight in pair}
    weights = [*projections(network), *expert_matrices(network)]
    if isinstance(network, Decoder) and network.shard.mapping.is_last_stage:
        heads = (each.head for each in (network, network.draft_head) if each)
        weights += [head for head in heads if head != network.embedding]
    return list(dict.fromkeys(pair_of.get(weight, (weight,)) for weight in weights))


def _packed(stored: WeightFormat, weights: tuple[Weight, ...], shard: ModelShard, dtype: DType) -> WeightFormat | None:
    """Returns how a GPU keeps a rank's slices of such weights, or None if they cannot stay packed."""
    reads, (rows, width) = weights[0].sources[0].axes[1], weights[0].shape(shard)
    start = shard.span(reads).start
    if rows % ALIGNMENT or math.gcd(start, width) % (
        CHUNK_COLUMNS if isinstance(stored, Int4 | Fp4) else FP8_ALIGNMENT
    ):
        return None
    if not isinstance(stored, Fp8Block | Int4 | Fp4):
        return None if rows % FP8_ALIGNMENT else stored
    group_size = WHOLE_ROW if stored.group_size == WHOLE_ROW else math.gcd(stored.group_size, start, WHOLE_ROW)
    if group_size < FP8_ALIGNMENT:
        return None
    if isinstance(stored, Fp8Block):
        block_rows = math.gcd(
            stored.block_rows, BLOCK_ROWS, *(each for weight in weights for each in _cuts(weight, shard))
        )
        return GpuFp8Block(block_rows, group_size) if block_rows >= BAND_ROWS else None
    if isinstance(stored, Fp4):
        return Gpu4Bit(stored)
    # Act-order scatters a group's columns over all ranks, and gives each expert an order of its own.
    if stored.has_order and (width < reads.size or isinstance(weights[0].sources, ExpertSources)):
        return None
    return Gpu4Bit(replace(stored, group_size=group_size, scale_dtype=dtype))


def _cuts(weight: Weight, shard: ModelShard) -> Iterator[int]:
    """Yields offsets of rows, in the stored tensors and in memory, at which runs of adjacent rows begin."""
    sources: tuple[Source, ...]
    if isinstance(weight.sources, ExpertSources):
        sources = followed = weight.sources.templates
    else:
        sources, followed = weight.sources, weight.sources[:-1]
    yield from (shard.width(source.axes[0]) for source in followed)
    for place in (each for source in sources for each in (source, source.joined) if each):
        yield shard.span(place.axes[0]).start
        yield sum(axis.size for axis in place.above) // place.rounds
        if place.rounds > 1:
            yield from (place.axes[0].size // place.rounds, place.full_shape[0] // place.rounds)
