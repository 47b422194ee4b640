"""Qwen4 with experts, and with n-gram tables whose sizes and hashes follow from the config."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from shardline.models.arrays import round_up
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families import qwen3_5_moe, qwen4
from shardline.models.families.names import NgramNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.layer_configs import NgramTable

NGRAMS = NgramNames(
    table="ple.ple_embedding.ngram_embedding",
    table_part="ple.ple_embedding.ngram_embedding.shard_{}",
    multipliers="ple.ple_embedding.layer_multipliers",
    head_rows="ple.ple_embedding.ngram_heads_vocab_sizes",
    key="ple.key_proj",
    value="ple.value_proj",
    query_norm="ple.norm_query",
    key_norm="ple.norm_key",
    conv_norm="ple.norm_conv",
    conv="ple.conv1d",
)
SEED_STEP = 10_007
"""Each table's seed is this much more than that of the one before."""


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    experts = replace(qwen3_5_moe.read_experts(raw), renormalises=raw.get("norm_topk_prob", bool, True))
    config = qwen4.read_config(
        architecture, raw.with_defaults(intermediate_size=experts.intermediate_size, indexer_n_heads=4)
    )
    return replace(config, experts=experts, ngram_tables=tuple(_read_tables(raw, config)))


def _read_tables(raw: RawConfig, config: ModelConfig) -> Iterator[NgramTable]:
    size = raw.positive("ngram_size", int, 3)
    num_heads, width = (
        (size - 1) * raw.positive("heads_per_ngram", int, 8),
        raw.positive("ple_embed_dim", int, config.hidden_size),
    )
    primes = (each for each in count(max(2, raw.positive("ngram_vocab_size_base", int, 20_000_000))) if _is_prime(each))
    bound = (2**63 - 1) // config.vocab_size // 2  # No product of a multiplier and an id overflows.
    for index, number in enumerate(sorted(set(raw.listed("ple_layer_ids", int)))):
        if not 1 <= number <= config.num_layers or not num_heads or width % num_heads:
            raise InputError(
                f"config.json: layer {number} cannot have an n-gram table of {num_heads} heads and width {width}. "
                f"Layers count from 1 to {config.num_layers}, and the heads must divide the width."
            )
        head_rows, seed = tuple(islice(primes, num_heads)), raw.get("seed", int, 1234) + SEED_STEP * index
        yield NgramTable(
            layer=number - 1,
            multipliers=tuple(2 * (each % bound) + 1 for each in islice(_splitmix64(seed), 1, 1 + size)),
            head_rows=head_rows,
            num_rows=round_up(sum(head_rows), raw.positive("make_ngram_vocab_size_divisible_by", int, 128)),
            num_parts=raw.positive("split_ngram_parts", int, 512),
            head_size=width // num_heads,
            conv_size=raw.positive("ple_conv_kernel_size", int, 4),
            boundary_token=raw.first("eos_token_id", int),
        )


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _splitmix64(state: int) -> Iterator[int]:
    while True:
        value = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value = (value ^ value >> shift) * multiplier % 2**64
        yield value


FAMILY = replace(
    qwen4.FAMILY,
    read_config=read_config,
    names=replace(qwen4.NAMES, experts=qwen3_5_moe.EXPERTS, ngrams=NGRAMS),
    unused=(*qwen4.FAMILY.unused, "*.ngram_heads_offsets"),  # These are the running sums of the heads' rows.
)
