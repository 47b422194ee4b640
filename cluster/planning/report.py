"""The plan of a topology. `shardline plan --json` prints these records under their field names, so keep the names."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from shardline.cluster.planning.gpus import GpuType
from shardline.cluster.planning.memory import RankMemory, ReplicaMemory
from shardline.cluster.topology.checks import check_fp8_layout, gpu_refusals
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.spec import ModelSpec, Role, Topology
from shardline.models.checkpoint.pooling import usual_length
from shardline.models.config import DType, ModelConfig
from shardline.models.errors import InputError
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.quantization.policy import count_dequantized, packed_names
from shardline.models.sharding import RankMapping
from shardline.workers.settings import Device, Quantization, ReplicaSettings

ROUNDING = 1e-6
"""This tolerance lets three thirds make exactly one GPU."""


@dataclass(frozen=True)
class RankPlan:
    rank: int
    tp_rank: int
    pp_rank: int
    gpu: int | None
    """The GPU's number within the replica. Ranks with one `pp_rank` are on one node."""
    first_layer: int
    layers: int
    heads: int
    kv_heads: int
    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_request: int
    """The recurrent states, which take their room from the KV cache."""
    input_bytes_per_request: int
    """An encoder-decoder's cross-attention cache, which is part of `estimated_kv_bytes`."""
    estimated_kv_bytes: int | None
    estimated_total_bytes: int | None


@dataclass(frozen=True)
class PoolPlan:
    """The plan of one pool. `ranks` and the KV figures are those of each replica."""

    role: Role
    replicas: int
    """The number of replicas, or the most for a pool that scales."""
    min_replicas: int
    tp: int
    pp: int
    data_parallel_attention: bool
    gpus: float
    """The GPUs of all replicas. What is left of a card when no further stage fits on it counts as used."""
    ranks: list[RankPlan]
    estimated_kv_tokens: int | None
    """Tokens that every layer keeps. It is None on CPUs without kv_cache.max_tokens, and 0 for an encoder."""
    estimated_max_seq_len: int
    estimated_running: int | None
    """How many requests of the plan's `request_tokens` run together. It is None where no cache is sized."""
    shortfall: str | None
    """Why the pool does not fit, if it does not."""


@dataclass(frozen=True)
class ModelPlan:
    name: str
    checkpoint: str
    device: Device
    dtype: DType
    quantization: Quantization
    """It is `fp8` if that, with a scale for each row, is the only one of `formats`."""
    formats: list[str]
    """The quantised formats that weights stay in. All else is in `dtype`."""
    kv_dtype: DType | Literal["fp8"]
    pools: list[PoolPlan]
    notes: list[str]
    """The lines that say what a quantised checkpoint does not save, and what a GPU cannot run."""


@dataclass(frozen=True)
class Plan:
    gpu_type: str | None
    gpus: int
    request_tokens: int
    """The length, prompt and answer together, that `estimated_running` is for."""
    models: list[ModelPlan]

    def require_fit(self) -> None:
        causes = [
            f"The {pool.role} pool of {model.name} does not fit on {self.gpu_type}. {pool.shortfall}"
            for model in self.models
            for pool in model.pools
            if pool.shortfall
        ]
        if causes:
            fix = "Raise tp, pp or gpus_per_rank, lower max_seq_len or kv_cache.max_tokens, or give another --gpu-type."
            raise InputError("\n".join([*causes, fix]))


def make_plan(topology: Topology, gpu: GpuType, request_tokens: int) -> Plan:
    """Returns the plan. A model whose device is auto is planned for GPUs, whatever this machine has."""
    models = [_plan_model(model, gpu, request_tokens) for model in topology.models]
    gpus = math.ceil(sum(pool.gpus for model in models for pool in model.pools) - ROUNDING)
    return Plan(gpu.name if any(model.device == "cuda" for model in models) else None, gpus, request_tokens, models)


def _plan_model(model: ModelSpec, gpu: GpuType, request_tokens: int) -> ModelPlan:
    checkpoint = model.open_with_speculation()
    config, longest = checkpoint.config, model.max_seq_len or usual_length(checkpoint)
    device: Device = "cpu" if model.device == "cpu" else "cuda"
    pools, formats = [], set[str]()
    for role, pool in model.pools().items():
        settings = model.replica_settings(role, device)
        memory = ReplicaMemory(config, settings, gpu if device == "cuda" else None, checkpoint)
        if settings.quantization == "fp8":
            check_fp8_layout(config, settings.layout)
        formats.update(*(packed_names(rank.formats) for rank in memory.ranks))
        pools.append(_plan_pool(role, pool, longest, memory, request_tokens))
    dtype = settings.compute_dtype(config)
    quantization: Quantization = "fp8" if formats == {FP8_PER_ROW.name} else "none"
    notes = [] if formats or settings.random_weights else checkpoint.quantization.notes
    if device == "cuda":
        notes = [*notes, *_dequantized_notes(memory), *_host_memory_notes(config, memory), *gpu_refusals(model)]
    kv_dtype = settings.kv_dtype or dtype
    return ModelPlan(model.name, model.checkpoint, device, dtype, quantization, sorted(formats), kv_dtype, pools, notes)


def _dequantized_notes(memory: ReplicaMemory) -> list[str]:
    count = max(count_dequantized(rank.network, rank.formats, rank.stored_formats) for rank in memory.ranks)
    if not count or memory.settings.quantization:
        return []
    return [f"{count} matrices of a rank cannot stay packed in this layout, and are dequantised as they load."]


def _host_memory_notes(config: ModelConfig, memory: ReplicaMemory) -> list[str]:
    if not config.ngram_tables:
        return []
    size = sum(rank.host_bytes for rank in memory.ranks)
    return [f"A replica also pins {size / 1e9:.1f} GB of host memory, for its n-gram tables."]


def _plan_pool(role: Role, pool: Pool, longest: int, memory: ReplicaMemory, request_tokens: int) -> PoolPlan:
    settings = memory.settings
    return PoolPlan(
        role=role,
        replicas=pool.max_replicas,
        min_replicas=pool.min_replicas,
        tp=pool.tp,
        pp=pool.pp,
        data_parallel_attention=pool.data_parallel_attention,
        gpus=_gpus_of_pool(pool.max_replicas * pool.pp, settings) if settings.device == "cuda" else 0,
        ranks=[_plan_rank(rank, memory) for rank in memory.ranks],
        estimated_kv_tokens=memory.kv_tokens,
        estimated_max_seq_len=min(longest, memory.cache.max_seq_len) if memory.cache else longest,
        estimated_running=memory.num_running(min(request_tokens, longest) if memory.config.encoder else request_tokens),
        shortfall=memory.shortfall(),
    )


def _plan_rank(rank: RankMemory, memory: ReplicaMemory) -> RankPlan:
    shard, on_gpu = rank.shard, memory.settings.device == "cuda"
    kv_bytes = None if memory.kv_tokens is None else memory.kv_bytes(rank, memory.kv_tokens)
    if kv_bytes is not None and memory.cache:
        kv_bytes += memory.cache.max_running * rank.input_bytes
    fixed_bytes = memory.fixed_bytes(rank) if on_gpu else rank.weight_bytes
    return RankPlan(
        rank=shard.mapping.rank,
        tp_rank=shard.mapping.tp_rank,
        pp_rank=shard.mapping.pp_rank,
        gpu=_gpu(shard.mapping, memory.settings) if on_gpu else None,
        first_layer=shard.layers.start,
        layers=len(shard.layers),
        heads=len(shard.heads),
        kv_heads=len(shard.kv_heads),
        weight_bytes=rank.weight_bytes,
        kv_bytes_per_token=rank.kv_bytes_per_token,
        state_bytes_per_request=rank.state_bytes,
        input_bytes_per_request=rank.input_bytes,
        estimated_kv_bytes=kv_bytes,
        estimated_total_bytes=None if kv_bytes is None else fixed_bytes + kv_bytes,
    )


def _ranks_per_gpu(settings: ReplicaSettings) -> int:
    return math.floor(1 / settings.gpus_per_rank + ROUNDING)


def _gpus_per_stage(settings: ReplicaSettings) -> Fraction:
    """Returns the GPUs of a stage, which takes a part of one GPU or whole ones."""
    tp, ranks = settings.layout.tp, _ranks_per_gpu(settings)
    return Fraction(1, ranks // tp) if tp <= ranks else Fraction(math.ceil(tp / ranks))


def _gpus_of_pool(stages: int, settings: ReplicaSettings) -> float:
    """Returns the GPUs of a pool. What its stages leave of their last GPU is free for other pools."""
    each = _gpus_per_stage(settings)
    if each > 1:
        return float(stages * each)
    full, rest = divmod(stages - 1, each.denominator)
    return round(full + (rest + 1) * settings.layout.tp * settings.gpus_per_rank, 4)


def _gpu(mapping: RankMapping, settings: ReplicaSettings) -> int:
    return math.floor(mapping.pp_rank * _gpus_per_stage(settings)) + mapping.tp_rank // _ranks_per_gpu(settings)
