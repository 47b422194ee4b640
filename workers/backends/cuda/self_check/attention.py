"""Compares paged attention with NumPy at start."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from shardline.models.arrays import Floats, Ints
from shardline.models.nn.cache_spec import CacheKey, PagedSpec
from shardline.models.nn.spec import AttentionSpec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.self_check.step import BUCKET, LENGTHS, Checks, StepTrial
from shardline.workers.kv_cache.dtype import to_kv_dtype
from shardline.workers.step_plan import StepPlan

WINDOW = 70
"""The step has tokens within this window, and past it."""


def reference_attention(
    shard: ModelShard, cache: NDArray[Any], table: Ints, plan: StepPlan, qkv: Floats, spec: AttentionSpec
) -> Floats:
    """Returns NumPy's attention over one layer's cache as a GPU holds it, and appends to that cache."""
    kept = PagedSpec(shard.config.num_kv_heads, shard.config.head_size, spec.window)
    views = {CacheKey(spec.layer): CacheView(kept, 0, cache.transpose(0, 3, 1, 2, 4))}
    return PagedAttention(shard, StepCache(views, table[None], plan))(qkv, spec)


def check_qk_norm(trial: StepTrial, operation: Operation) -> None:
    eps = operation.arguments[3]
    qkv = trial.normal(BUCKET, _qkv_width(trial.shard))
    scales = [trial.weight(trial.normal(trial.shard.config.head_size)) for _ in range(2)]
    got = trial.run("qk_norm", (BUCKET, _qkv_width(trial.shard)), trial.value(qkv), *scales, eps)
    trial.compare("head norm", got, trial.numpy.qk_norm(qkv, *scales, eps))


def check_attention(trial: StepTrial, operation: Operation) -> None:
    spec = operation.arguments[1]
    shard, settings = replace(trial.shard, layers=trial.shard.layers[:1]), trial.context.target.settings
    spec = replace(spec, layer=shard.layers[0], window=spec.window and WINDOW, scale=shard.config.head_size**-0.5)
    trial.context.pool = pool = PoolMemory(trial.gpu, shard, settings, trial.tables[0].size)
    shape = (trial.tables[0].size, 2, len(shard.kv_heads), settings.block_size, shard.config.head_size)
    cache, qkv = to_kv_dtype(trial.normal(*shape), pool.kv_dtype), trial.normal(BUCKET, _qkv_width(trial.shard))
    trial.gpu.write(pool.address, cache)
    expected = reference_attention(shard, cache.copy(), trial.tables[0], trial.plan, qkv[: sum(LENGTHS)], spec)
    got = trial.run("attention", (BUCKET, expected.shape[1]), trial.value(qkv), spec)
    trial.compare("sliding-window attention" if spec.window else "attention", got, expected)


def _qkv_width(shard: ModelShard) -> int:
    return (len(shard.heads) + 2 * len(shard.kv_heads)) * shard.config.head_size


CHECKS: Checks = {"qk_norm": check_qk_norm, "attention": check_attention}
