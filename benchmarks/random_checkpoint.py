"""Writes seeded random weights and a tokenizer for a config, for benchmarks that need real files.

python benchmarks/random_checkpoint.py benchmarks/llama-3.1-8b /dev/shm/llama

Where the config declares a quantisation, the matrices are in its layout. There are no scales for activations, and FP8
that is not in blocks has a scale for each row.

Drawing a number for each of 30 billion weights would take minutes. So tensors whose names differ only in their numbers
repeat one cycle of random values, each from a place of its own, and a file is written straight from those cycles.
"""

import itertools
import json
import math
import re
import shutil
import string
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.weight_files import INDEX_FILE
from shardline.models.config import ModelConfig
from shardline.models.families.family import STACKED_ENDINGS
from shardline.models.families.registry import find_family
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.weights import Source
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import E8M0, FP8_PER_ROW, MXFP4, NUMPY_DTYPES, Dense, Fp4, Int4, Shape
from shardline.models.quantization.policy import expected_formats, formats_on_gpu
from shardline.models.quantization.random_weights import (
    DEVIATION,
    FP4_RMS,
    FP8_RMS,
    INT4_RMS,
    NVFP4_SCALE,
    random_parts,
    random_spread,
)
from shardline.models.quantization.stored import (
    STORED_DTYPES,
    Gptq,
    Mxfp4Blocks,
    StoredFormat,
    StoredNvfp4,
    stored_names,
)
from shardline.models.sharding import ModelShard

LONG_PERIOD, SHORT_PERIOD = 4_000_037, 10_007
"""The lengths of the cycles. They are prime, so that no two rows of a tensor are equal."""
NUM_FILES = 31
NUM_THREADS = 16
EOS_TOKEN = "<eos>"
SCORE_DEVIATION = 5.0
"""With attention's scores spread this widely, a few tokens have most of the weight even among 30,000."""


@dataclass(frozen=True)
class Tensor:
    dtype: str
    """The type, as safetensors names it."""
    shape: Shape
    cycle: NDArray[Any]
    """Its bytes are repeated until they fill the tensor."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * STORED_DTYPES[self.dtype].itemsize


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Writes a byte-level tokenizer that gives every id a text of its own, so that every token must be detokenized."""
    characters = ["Ġ", "Ċ", *string.digits, *string.ascii_letters, *string.punctuation]
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=5))
    vocabulary = dict(zip(itertools.chain(characters, words), range(vocab_size - 1), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS_TOKEN])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS_TOKEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def rotated(twice: NDArray[Any], name: str) -> NDArray[Any]:
    """Returns a view of one period out of two, from the place that the tensor's name gives."""
    period = len(twice) // 2
    return twice[zlib.crc32(name.encode()) % period :][:period]


@cache
def random_normals(kind: str, period: int, mean: float, deviation: float) -> NDArray[Any]:
    values = np.random.default_rng(zlib.crc32(kind.encode())).standard_normal(period, np.float32) * deviation + mean
    return np.tile(values.astype(NUMPY_DTYPES["bfloat16"]), 2)


@cache
def random_bytes(is_fp8: bool) -> NDArray[np.uint8]:
    """No nibble is 0, so that INT4 averages its zero point of 8."""
    random = np.random.default_rng(0)
    if is_fp8:
        return np.tile(random_parts(FP8_PER_ROW, (1, LONG_PERIOD), random, 1.0)["data"][0].view(np.uint8), 2)
    low, high = random.integers(1, 16, (2, LONG_PERIOD), np.uint8)
    return np.tile(low | high << 4, 2)


@cache
def random_scales(mean: float, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.tile((mean * np.random.default_rng(0).uniform(0.7, 1.3, SHORT_PERIOD)).astype(dtype), 2)


def plain_tensor(source: Source, stack: Shape, mean: float, deviation: float) -> Tensor:
    shape = *stack, *(source.stored_shape or source.as_stored(source.full_shape))
    period = LONG_PERIOD if math.prod(shape) > 10 * SHORT_PERIOD else SHORT_PERIOD
    values = random_normals(re.sub(r"\d+", "", source.name), period, mean - source.offset, deviation)
    return Tensor("BF16", shape, rotated(values, source.name))


def packed_cycle(name: str, stored: StoredFormat, role: str, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns the cycle for one of the tensors of a quantised matrix, which gets about a plain one's deviation."""
    format = stored.format
    if role == "data":
        return rotated(random_bytes(dtype == fp8.E4M3), name)
    if role == "zero":
        zero = 8 - stored.zero_offset if isinstance(stored, Gptq) else 8
        return np.full(min(size, SHORT_PERIOD), zero * 0x11111111, np.uint32)
    if role == "group" and isinstance(format, Int4):  # Matrices that take one input have one order.
        places = np.random.default_rng(0).permutation(size) if format.has_order else np.arange(size)
        return (places // format.group_size).astype(dtype)
    scale = DEVIATION / (INT4_RMS if isinstance(format, Int4) else FP4_RMS if isinstance(format, Fp4) else FP8_RMS)
    if isinstance(stored, StoredNvfp4):
        if role == "global":
            return np.full(1, NVFP4_SCALE / scale if stored.divides else scale / NVFP4_SCALE, dtype)
        scale = NVFP4_SCALE
    return rotated(random_scales(scale, E8M0 if format == MXFP4 else dtype), name)


def calm_spreads(config: ModelConfig) -> dict[str, tuple[float, float]]:
    """Returns the means and deviations, by name, that keep a dense model from magnifying its rounding errors.

    With one deviation for all weights, the first layers swamp the embedding and each layer magnifies the errors of
    those before it, so that two correct servers disagree. Here the embedding is about as large as all that the layers
    add. Attention that averaged over a long context would then count for nothing, and its faults would not show, so
    the queries are larger too. A model with norms on its layers' outputs needs neither change.
    """
    names = find_family(config.architecture).names
    if names.attention_output_norm:
        return {}
    variance = config.hidden_size * DEVIATION**2  # Of each output of a matrix that reads normalised states.
    embedding = variance * math.sqrt((1 + config.intermediate_size * DEVIATION**2) * config.num_layers / 2)
    spreads = {names.embedding: (0.0, embedding / config.embedding_scale)}
    if config.tied_embeddings:  # These scales keep the logits' spread. Their signs stop a token predicting itself.
        spreads[names.final_norm] = 0.0, DEVIATION * config.embedding_scale / embedding
    for layer in map(names.layer.format, range(config.num_layers)):
        if names.query_norm:
            spreads[f"{layer}.{names.query_norm}"] = SCORE_DEVIATION, DEVIATION
        elif names.query != names.key:
            spreads[f"{layer}.{names.query}"] = 0.0, DEVIATION * SCORE_DEVIATION / variance
    return {f"{name}.weight": spread for name, spread in spreads.items()}


def tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with its name. A tensor that holds several sources comes with each."""
    config, declaration = checkpoint.config, checkpoint.quantization
    decoder, expected = Decoder(ModelShard.whole(config)), expected_formats(declaration)
    stacks_experts = Mxfp4Blocks() in declaration.stored
    spreads = {} if config.experts or declaration.stored else calm_spreads(config)
    for weight, on_gpu in formats_on_gpu(decoder, "bfloat16", None, expected).items():
        is_plain = isinstance(on_gpu, Dense) or weight.is_on_host
        stored = None if is_plain else next(each for each in declaration.stored if each.format == expected(weight))
        usual = random_spread(weight, config)
        for source in weight.sources:
            stack: Shape = ()
            if stacks_experts and config.experts and source.joined and source.expert is not None:
                source, stack = source.joined, (config.experts.count,)
            if stored is None:
                yield spelled(source.name, stack), plain_tensor(source, stack, *spreads.get(source.name, usual))
                continue
            for role, spec in stored.specs(*source.full_shape).items():
                name, kind = stored_names(stored, source.name)[role], "F32" if "F32" in spec.dtypes else spec.dtypes[0]
                shape = *stack, *spec.shapes[0 if role == "global" else -1]
                if isinstance(stored, Gptq) or not spec.is_optional:
                    cycle = packed_cycle(name, stored, role, math.prod(shape), STORED_DTYPES[kind])
                    yield spelled(name, stack), Tensor(kind, shape, cycle)


def spelled(name: str, stack: Shape) -> str:
    """Returns a tensor's name as a checkpoint has it. Stacked experts are no modules, and have other endings."""
    endings = {usual: own for own, usual in STACKED_ENDINGS.items()} if stack else {}
    module, _, last = name.rpartition(".")
    return module + endings.get(f".{last}", f".{last}")


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file. The widest types come first, so that every tensor is aligned."""
    names = sorted(tensors, key=lambda name: -STORED_DTYPES[tensors[name].dtype].itemsize)
    bounds = itertools.pairwise(itertools.accumulate((tensors[name].num_bytes for name in names), initial=0))
    entries = {
        name: {"dtype": tensors[name].dtype, "shape": tensors[name].shape, "data_offsets": offsets}
        for name, offsets in zip(names, bounds, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            cycle, num_bytes = tensors[name].cycle.view(np.uint8), tensors[name].num_bytes
            file.writelines(cycle[: num_bytes - start].data for start in range(0, num_bytes, len(cycle)))


def write_checkpoint(config_folder: Path, folder: Path) -> None:
    """Writes the index last, so a folder that has one is whole."""
    shutil.copytree(config_folder, folder, dirs_exist_ok=True)
    checkpoint = Checkpoint(folder)
    files: dict[str, dict[str, Tensor]] = {}
    for number, (name, tensor) in enumerate(dict(tensors_of(checkpoint)).items()):
        files.setdefault(f"model-{number % NUM_FILES}.safetensors", {})[name] = tensor
    with ThreadPoolExecutor(NUM_THREADS) as pool:
        writes = pool.map(write_file, [folder / file for file in files], files.values())
        write_tokenizer(folder, checkpoint.config.vocab_size)
        list(writes)
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]))
