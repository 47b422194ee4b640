"""Writes seeded random weights and a tokenizer for a config, for benchmarks that need real files.

python benchmarks/random_checkpoint.py benchmarks/llama-3.1-8b /dev/shm/llama

Where the config declares a quantisation, the matrices are in its layout. There are no scales for activations, and FP8
that is not in blocks has a scale for each row.
"""

import itertools
import json
import math
import shutil
import string
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.reader import random_spread
from shardline.models.checkpoint.weight_files import INDEX_FILE
from shardline.models.families.family import STACKED_ENDINGS
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.weights import Source, Weight
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import E8M0, FP8_PER_ROW, MXFP4, NUMPY_DTYPES, Dense, Fp4, Int4, Shape
from shardline.models.quantization.policy import expected_formats, formats_on_gpu
from shardline.models.quantization.random_weights import FP4_RMS, FP8_RMS, INT4_RMS, NVFP4_SCALE, random_parts
from shardline.models.quantization.stored import (
    STORED_DTYPES,
    Gptq,
    Mxfp4Blocks,
    StoredFormat,
    StoredNvfp4,
    stored_names,
)
from shardline.models.sharding import ModelShard

PERIOD, SCALE_PERIOD = 4_000_037, 10_007
"""A tensor repeats so many random numbers. They are prime, so that no two of its rows are equal."""
DEVIATION = 0.02
NUM_FILES = 67
NUM_THREADS = 16
"""Each thread holds one file's tensors in memory."""
EOS_TOKEN = "<eos>"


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


def plain_tensor(name: str, source: Source, weight: Weight, stack: Shape) -> NDArray[Any]:
    random, shape = np.random.default_rng(zlib.crc32(name.encode())), (*stack, *source.as_stored(source.full_shape))
    mean, deviation = random_spread(weight)
    values = random.standard_normal(min(PERIOD, math.prod(shape)), np.float32) * deviation + (mean - source.offset)
    return np.resize(values.astype(NUMPY_DTYPES["bfloat16"]), shape)


@cache
def random_bytes(is_fp8: bool) -> NDArray[np.uint8]:
    """Returns two periods of data. No nibble is 0, so that INT4 averages its zero point of 8."""
    random = np.random.default_rng(0)
    if is_fp8:
        return np.tile(random_parts(FP8_PER_ROW, (1, PERIOD), random, 1.0)["data"][0].view(np.uint8), 2)
    low, high = random.integers(1, 16, (2, PERIOD), np.uint8)
    return np.tile(low | high << 4, 2)


def packed_tensor(name: str, stored: StoredFormat, role: str, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns one of the tensors of a quantised matrix, whose values have about the deviation of a plain one's."""
    random, format, size = np.random.default_rng(zlib.crc32(name.encode())), stored.format, math.prod(shape)
    if role == "data":
        data = random_bytes(dtype == fp8.E4M3)[random.integers(PERIOD) :][: min(PERIOD, size * dtype.itemsize)]
        return np.resize(data, size * dtype.itemsize).view(dtype).reshape(shape)
    if role == "zero":
        zero = 8 - stored.zero_offset if isinstance(stored, Gptq) else 8
        return np.full(shape, zero * 0x11111111, np.uint32).view(dtype)
    if role == "group" and isinstance(format, Int4):  # Matrices that take one input have one order.
        places = np.random.default_rng(0).permutation(size) if format.has_order else np.arange(size)
        return (places // format.group_size).astype(dtype)
    scale = DEVIATION / (INT4_RMS if isinstance(format, Int4) else FP4_RMS if isinstance(format, Fp4) else FP8_RMS)
    if isinstance(stored, StoredNvfp4):
        if role == "global":
            return np.full(shape, NVFP4_SCALE / scale if stored.divides else scale / NVFP4_SCALE, dtype)
        scale = NVFP4_SCALE
    scales = scale * random.uniform(0.7, 1.3, min(size, SCALE_PERIOD))
    return np.resize(scales.astype(E8M0 if format == MXFP4 else dtype), shape).view(dtype)


def tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Callable[[], NDArray[Any]]]]:
    """Yields the name of each tensor, with what makes it. A tensor that holds several sources comes with each."""
    config, declaration = checkpoint.config, checkpoint.quantization
    decoder, expected = Decoder(ModelShard.whole(config)), expected_formats(declaration)
    stacks_experts = Mxfp4Blocks() in declaration.stored
    for weight, on_gpu in formats_on_gpu(decoder, "bfloat16", None, expected).items():
        is_plain = isinstance(on_gpu, Dense) or weight.sources[0].is_on_host
        stored = None if is_plain else next(each for each in declaration.stored if each.format == expected(weight))
        for source in weight.sources:
            stack: Shape = ()
            if stacks_experts and config.experts and source.joined and source.expert is not None:
                source, stack = source.joined, (config.experts.count,)
            if stored is None:
                yield spelled(source.name, stack), partial(plain_tensor, source.name, source, weight, stack)
                continue
            for role, spec in stored.specs(*source.full_shape).items():
                name, kind = stored_names(stored, source.name)[role], "F32" if "F32" in spec.dtypes else spec.dtypes[0]
                shape = *stack, *spec.shapes[0 if role == "global" else -1]
                if isinstance(stored, Gptq) or not spec.is_optional:
                    yield spelled(name, stack), partial(packed_tensor, name, stored, role, shape, STORED_DTYPES[kind])


def spelled(name: str, stack: Shape) -> str:
    """Returns a tensor's name as a checkpoint has it. Stacked experts are no modules, and have other endings."""
    endings = {usual: own for own, usual in STACKED_ENDINGS.items()} if stack else {}
    module, _, last = name.rpartition(".")
    return module + endings.get(f".{last}", f".{last}")


def write_checkpoint(config_folder: Path, folder: Path) -> None:
    """Writes the index last, so a folder that has one is whole."""
    shutil.copytree(config_folder, folder, dirs_exist_ok=True)
    checkpoint = Checkpoint(folder)
    write_tokenizer(folder, checkpoint.config.vocab_size)
    makers = dict(tensors_of(checkpoint))
    files = {name: f"model-{number % NUM_FILES}.safetensors" for number, name in enumerate(makers)}

    def write(file: str) -> None:
        save_file({name: makers[name]() for name in files if files[name] == file}, folder / file, {"format": "pt"})

    with ThreadPoolExecutor(NUM_THREADS) as pool:
        list(pool.map(write, set(files.values())))
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]))
