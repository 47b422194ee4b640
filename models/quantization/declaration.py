"""Reads how a checkpoint says that it is quantised, and refuses by name what cannot be read.

A declaration lists the ways in which weights may be stored, and each weight's own tensors tell which it has. The
libraries' lists of the layers that they target or ignore serve only where there are no tensors: in a plan, and for
random weights.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig
from shardline.models.quantization.formats import FP8_PER_ROW, MXFP4, NVFP4, WHOLE_ROW, Fp8Block, Int4, WeightFormat
from shardline.models.quantization.modules import ModuleList
from shardline.models.quantization.stored import (
    STORED_FLOATS,
    WORD,
    Awq,
    Gptq,
    Mxfp4Blocks,
    PackedInt4,
    StoredFormat,
    StoredFp8Block,
    StoredFp8PerRow,
    StoredMxfp4,
    StoredNvfp4,
)

MODELOPT_FILE = "hf_quant_config.json"
MODELOPT_NVFP4 = StoredNvfp4("weight", "weight_scale_2", divides=False)
MODELOPT_ALGORITHMS: dict[str, StoredFormat] = {
    "FP8": StoredFp8PerRow(),
    "FP8_PER_CHANNEL_PER_TOKEN": StoredFp8PerRow(),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}
UNUSED_TENSORS = (
    *(f"*.{part}_scale" for part in ("input", "input_global", "activation", "output", "q", "k", "v", "kv", "prob")),
    "*.input_scale_ub",
    "*.input_zero_point",
    "*.weight_shape",
)
"""Shell patterns for the scales of activations and of the KV cache, and for a shape that the config gives too."""
IGNORED_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
ANY_8_BITS = "FP8 from compressed-tensors or ModelOpt, or with quant_method fp8"
ANY_4_BITS = "4-bit AWQ, GPTQ or compressed-tensors"


@dataclass(frozen=True)
class Declaration:
    """The ways in which a checkpoint may store its quantised weights. An unquantised one has none."""

    stored: tuple[StoredFormat, ...] = ()
    unused: tuple[str, ...] = ()
    """Shell patterns for tensors that may be stored, and play no part."""
    section: Mapping[str, Any] = field(default_factory=dict)
    """The part of the config that declares them."""

    @property
    def formats(self) -> set[WeightFormat]:
        return {each.format for each in self.stored}

    @property
    def notes(self) -> list[str]:
        """The lines that tell the user what the quantisation saves."""
        return [savings_note(format.name for format in self.formats)] if self.stored else []

    def expected_format(self, module: str, is_table: bool) -> WeightFormat | None:
        """Returns the format that the lists give a module. A table, as the head is, must be named in one."""
        for modules, format in self._rules:
            if module in modules or (not is_table and "Linear" in modules):
                return format
        return None

    @cached_property
    def _rules(self) -> list[tuple[ModuleList, WeightFormat | None]]:
        return [(ModuleList(modules), format) for modules, format in _rules(self.section, self.stored)]

    def tensor_names(self, names: set[str]) -> set[str]:
        """Returns the name of every tensor that could be a part of these weights."""
        return names | {f"{name.removesuffix('.weight')}.{each}" for each in self._names_in_module for name in names}

    @cached_property
    def _names_in_module(self) -> set[str]:
        return {name for each in self.stored for name in each.names.values()}


def savings_note(names: Iterable[str]) -> str:
    return (
        f"The weights are stored in {' and '.join(sorted(set(names)))}. A decoder on a GPU can keep them so. "
        "Anywhere else they are widened as they load, which saves no memory or time."
    )


def read_declaration(config: RawConfig, modelopt_file: Mapping[str, Any]) -> Declaration:
    """Returns what a config declares. Older releases of ModelOpt declare it only in their own file."""
    if "quantization_config" in config:
        section = config.section("quantization_config")
        method = RawConfig(section).get("quant_method", str, "modelopt" if "quant_algo" in section else "unnamed")
    elif modelopt_file:
        section, method = modelopt_file, "modelopt"
    else:
        return Declaration()
    if not (read := METHODS.get("modelopt" if method.startswith("modelopt") else method)):
        raise _unsupported(method, f"{ANY_4_BITS}; {ANY_8_BITS}")
    # AutoGPTQ gives a bias of zeros to the layers that have none.
    unused = UNUSED_TENSORS + (("*.bias",) if method == "gptq" else ())
    return Declaration(tuple(dict.fromkeys(read(section))), unused, section)


def _rules(
    section: Mapping[str, Any], stored: tuple[StoredFormat, ...]
) -> Iterator[tuple[list[str], WeightFormat | None]]:
    """Yields lists of modules with their format, of which the first that fits counts. `Linear` stands for any."""
    raw = RawConfig({**section, **RawConfig(section).section("quantization")})
    yield [each for key in IGNORED_KEYS for each in raw.listed(key, str)], None
    yield raw.listed("modules_to_convert", str), FP8_PER_ROW
    if raw.get("quant_algo", str, "") == "MIXED_PRECISION":
        layers = raw.section("quantized_layers")
        for algorithm, each in MODELOPT_ALGORITHMS.items():
            yield [name for name, layer in layers.items() if layer["quant_algo"].upper() == algorithm], each.format
    elif raw.is_among("quant_method", "compressed-tensors"):
        groups = [group for group in map(RawConfig, _subsections(raw, "config_groups")) if "weights" in group]
        for group in sorted(groups, key=lambda group: "Linear" in group.listed("targets", str)):
            yield group.listed("targets", str), _compressed_weights(RawConfig(group.section("weights")))[1][0].format
    elif stored:
        yield ["Linear"], stored[0].format


def _unsupported(what: str, nearest: str) -> InputError:
    return InputError(
        f"Quantised checkpoints ({what}) are not supported. Use the unquantised model, or one in {nearest}."
    )


def _fp8(section: Mapping[str, Any]) -> Iterator[StoredFormat]:
    raw = RawConfig(section)
    if "e4m3" not in (kind := raw.get("fmt", str, "e4m3")):
        raise _unsupported(f"fp8 {kind}", "FP8 of type e4m3")
    for scale_name in ("weight_scale_inv", "weight_scale"):
        yield (
            _fp8_block(raw, "weight_block_size", scale_name)
            if "weight_block_size" in raw
            else StoredFp8PerRow(scale_name)
        )
    if raw.listed("modules_to_convert", str):  # These are tables, which have one scale each.
        yield StoredFp8PerRow()


def _fp8_block(raw: RawConfig, key: str, scale_name: str) -> StoredFormat:
    if len(block := raw.listed(key, int)) != 2 or min(block) < 1:
        raise InputError(f"config.json: '{key}' should be two numbers above 0, and is {block}.")
    return StoredFp8Block(Fp8Block(block[1], block[0]), scale_name)


def _int4(group_size: int, has_zeros: bool, has_order: bool) -> Iterator[Int4]:
    """Yields the format with each type of scale, which no config states. A group size of -1 stands for a whole row."""
    if group_size != -1 and (group_size < 1 or group_size % WORD):
        raise _unsupported(f"groups of {group_size}", f"groups of a multiple of {WORD}, such as 128")
    for dtype in STORED_FLOATS.values():
        yield Int4(WHOLE_ROW if group_size == -1 else group_size, dtype, has_zeros, has_order)


def _awq(section: Mapping[str, Any]) -> Iterator[StoredFormat]:
    raw, nearest = RawConfig(section), "4-bit AWQ of version gemm, with zero points"
    if (bits := raw.get("bits", int, 4)) != 4:
        raise _unsupported(f"awq, {bits} bits", nearest)
    if (version := raw.get("version", str, raw.get("format", str, "gemm")).lower()) != "gemm":
        raise _unsupported(f"awq, version {version}", nearest)
    if not raw.get("zero_point", bool, True):
        raise _unsupported("awq, without zero points", nearest)
    yield from map(Awq, _int4(raw.get("group_size", int, 128), has_zeros=True, has_order=False))


def _gptq(section: Mapping[str, Any]) -> Iterator[StoredFormat]:
    """GPTQModel lists under `dynamic` the settings that some layers have in place of the general ones."""
    for override in (None, *_subsections(RawConfig(section), "dynamic")):
        raw = RawConfig({**section, **(override or {})})
        if (bits := raw.get("bits", int)) != 4:
            raise _unsupported(f"gptq, {bits} bits", ANY_8_BITS if bits > 4 else ANY_4_BITS)
        layout = raw.get("checkpoint_format", str, raw.get("format", str, "gptq"))
        layout = "marlin" if raw.get("is_marlin_format", bool, False) else layout
        if layout not in ("gptq", "gptq_v2"):
            raise _unsupported(f"gptq, format {layout}", "GPTQ of format gptq or gptq_v2")
        formats = _int4(raw.get("group_size", int, 128), has_zeros=True, has_order=raw.get("desc_act", bool, False))
        yield from (Gptq(format, zero_offset=int(layout == "gptq")) for format in formats)


def _modelopt(section: Mapping[str, Any]) -> Iterator[StoredFormat]:
    raw = RawConfig({**section, **RawConfig(section).section("quantization")})
    layers = _subsections(raw, "quantized_layers") if raw.get("quant_algo", str, "") == "MIXED_PRECISION" else []
    for each in map(RawConfig, layers) if layers else [raw]:
        algorithm = each.get("quant_algo", str, "with no quant_algo")
        if algorithm.upper() not in MODELOPT_ALGORITHMS:
            raise _unsupported(f"modelopt {algorithm}", f"ModelOpt's {', '.join(MODELOPT_ALGORITHMS)}")
        yield MODELOPT_ALGORITHMS[algorithm.upper()]


def _compressed_tensors(section: Mapping[str, Any]) -> Iterator[StoredFormat]:
    raw = RawConfig(section)
    if raw.section("transform_config"):
        raise _unsupported("compressed-tensors, with a transform_config", "the same format without transforms")
    if (sparsity := raw.section("sparsity_config").get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors, format {sparsity}", "the same format without sparsity")
    if not (groups := _subsections(raw, "config_groups")):
        raise _unsupported("compressed-tensors, with no config_groups", f"{ANY_4_BITS}; {ANY_8_BITS}")
    for group in map(RawConfig, groups):
        if "weights" in group:  # Otherwise it concerns only activations.
            layouts, stored = _compressed_weights(RawConfig(group.section("weights")))
            layout = group.get("format", str, raw.get("format", str, "dense"))
            if layout not in (*layouts, "mixed-precision"):
                raise _unsupported(f"compressed-tensors, format {layout}", f"the format {layouts[0]}")
            yield from stored


def _compressed_weights(weights: RawConfig) -> tuple[tuple[str, ...], list[StoredFormat]]:
    """Returns what compressed-tensors calls the layout of such weights, and the ways in which it stores them."""
    bits, is_symmetric = weights.get("num_bits", int, 8), weights.get("symmetric", bool, True)
    kind, group_size = f"{weights.get('type', str, 'int')}{bits}", weights.get("group_size", int, -1)
    strategy = weights.get("strategy", str, "group" if group_size > 0 else "tensor")
    nearest = ANY_8_BITS if bits > 4 else "INT4 by group or channel, MXFP4 or NVFP4"
    unpacked = ("float-quantized", "naive-quantized")
    if kind.startswith("float") and not is_symmetric:
        raise _unsupported(f"compressed-tensors, {kind} weights with zero points", nearest)
    match kind, strategy, group_size:
        case "float8", "tensor" | "channel", _:
            return unpacked, [StoredFp8PerRow()]
        case "float8", "block", _:
            return unpacked, [_fp8_block(weights, "block_structure", "weight_scale")]
        case "int4", "group" | "channel", _:
            has_order = weights.is_among("actorder", True, "group", "dynamic")
            formats = _int4(group_size if strategy == "group" else -1, not is_symmetric, has_order)
            return ("pack-quantized",), [PackedInt4(format) for format in formats]
        case "float4", "group", MXFP4.group_size:
            return ("mxfp4-pack-quantized",), [StoredMxfp4()]
        case "float4", "tensor_group", NVFP4.group_size:
            return ("nvfp4-pack-quantized",), [StoredNvfp4("weight_packed", "weight_global_scale", divides=True)]
    raise _unsupported(f"compressed-tensors, {kind} weights with scales by {strategy}", nearest)


def _subsections(raw: RawConfig, key: str) -> list[Mapping[str, Any]]:
    parent = RawConfig(listed := raw.section(key))
    return [parent.section(name) for name in listed]


METHODS: dict[str, Callable[[Mapping[str, Any]], Iterator[StoredFormat]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: iter([StoredFp8PerRow()]),
    "mxfp4": lambda _: iter([Mxfp4Blocks()]),
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
