"""How many blocks a replica's KV cache gets, and how long a context they hold. Ranks and `plan` both ask here.

Users count the cache in tokens of all layers, whatever the groups. One block of such tokens is one block of the pool
for each paged group. Recurrent states take their blocks from the same pool.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import starmap

from shardline.models.arrays import cdiv
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.quantization.formats import NUMPY_DTYPES
from shardline.models.sharding import ModelShard
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.layout import BlockLayout
from shardline.workers.settings import ReplicaSettings


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    """The blocks of a rank's pool. Each serves one group at a time."""
    num_tokens: int
    """The tokens that the replica holds if every layer keeps them. With data-parallel attention, pools add up."""
    max_seq_len: int
    """The longest context, which windows can make longer than `num_tokens`."""
    max_running: int
    """An encoder-decoder's may be less than the settings allow, as each request needs room for its input."""


def bytes_per_token(settings: ReplicaSettings, shard: ModelShard) -> int:
    """Returns the memory that a rank's pool takes for each token that it holds, padding included."""
    layout = BlockLayout(shard, settings.block_size, kv_dtype_of(settings, shard.config))
    return cdiv(len(cache_groups(shard.config).paged) * layout.block_bytes, settings.block_size)


def bytes_per_input(settings: ReplicaSettings, shard: ModelShard) -> int:
    """Returns the memory that a rank's cross-attention cache takes for each running request. It is never FP8."""
    if (encoder := shard.config.encoder) is None:
        return 0
    elements = len(shard.layers) * encoder.max_length * 2 * len(shard.heads) * shard.config.head_size
    return elements * NUMPY_DTYPES[settings.compute_dtype(shard.config)].itemsize


def token_step(settings: ReplicaSettings) -> int:
    """Returns the tokens of one block in each owner's pool. `num_tokens` is a multiple of that."""
    return settings.block_size * settings.layout.num_owners


def tokens_for_context(settings: ReplicaSettings, config: ModelConfig, length: int) -> int:
    """Returns the `num_tokens` of the smallest cache that holds one request of this length."""
    geometry = CacheGeometry.of(config, settings)
    return cdiv(geometry.peak_blocks(length), geometry.num_groups) * token_step(settings)


def size_cache(settings: ReplicaSettings, config: ModelConfig, free_bytes: Mapping[ModelShard, int]) -> CacheSize:
    """Returns the cache that the settings ask for, cut down to what each rank in `free_bytes` has room for."""
    geometry, block_size = CacheGeometry.of(config, settings), settings.block_size
    context, num_owners = settings.max_seq_len or config.max_positions, settings.layout.num_owners
    max_running, num_slots = settings.running_limit, settings.num_slots
    if config.encoder:
        max_running = num_slots = _num_inputs(settings, context, free_bytes)
        free_bytes = {each: free - max_running * bytes_per_input(settings, each) for each, free in free_bytes.items()}
    # More than every slot's full context would serve the prefix cache only; twice that is plenty.
    wanted = 2 * cdiv(num_slots, num_owners) * (context + block_size + geometry.state_tokens)
    if settings.max_kv_tokens:
        wanted = settings.max_kv_tokens // num_owners
    fitting = [max(free, 0) // bytes_per_token(settings, shard) for shard, free in free_bytes.items()]
    per_group = min([wanted, *fitting]) // block_size
    num_blocks = per_group * geometry.num_groups
    longest = geometry.longest_context(num_blocks, context)
    return CacheSize(num_blocks, per_group * token_step(settings), longest, max_running)


def _num_inputs(settings: ReplicaSettings, context: int, free_bytes: Mapping[ModelShard, int]) -> int:
    """Returns how many requests fit with their inputs, beside `max_kv_tokens` or else each with a whole context."""

    def fitting(shard: ModelShard, free: int) -> int:
        of_input, of_token = bytes_per_input(settings, shard), bytes_per_token(settings, shard)
        if settings.max_kv_tokens:
            return (free - settings.max_kv_tokens * of_token) // of_input
        return free // (of_input + (context + settings.block_size) * of_token)

    return max(1, min([settings.running_limit, *starmap(fitting, free_bytes.items())]))


def check_cache_size(settings: ReplicaSettings, config: ModelConfig, size: CacheSize) -> None:
    """Refuses a cache that is less than the settings ask for."""
    context, asked = settings.max_seq_len or config.max_positions, settings.max_kv_tokens
    if context > config.max_positions:
        raise InputError(f"max_seq_len is {context}, but the model has {config.max_positions} positions. Lower it.")
    remedy = "Raise tp or pp, give the ranks more memory, or lower"
    is_as_asked = asked is not None and asked < size.num_tokens + token_step(settings)
    if not size.num_blocks and not is_as_asked:
        raise InputError(f"The weights leave no memory for the KV cache. {remedy} max_running and max_step_tokens.")
    if asked and not is_as_asked:
        raise InputError(f"kv_cache.max_tokens is {asked}, but {size.num_tokens} fit. {remedy} it.")
    if size.max_seq_len < (settings.max_seq_len or 1):
        larger = "Raise kv_cache.max_tokens, or lower" if asked else remedy
        raise InputError(
            f"max_seq_len is {context}, but the KV cache holds {size.max_seq_len} tokens of one request. "
            f"{larger} max_seq_len."
        )
