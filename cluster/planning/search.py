"""Ranks the ways to spread one model over a number of GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardline.cluster.planning.gpus import GPUS_PER_NODE, GpuType
from shardline.cluster.planning.memory import ReplicaMemory
from shardline.cluster.planning.roofline import Roofline
from shardline.cluster.topology.checks import check_fp8_layout
from shardline.cluster.topology.pool import Pool, Scaling
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.sharding import Layout, check_layout
from shardline.workers.kv_cache.sizing import size_cache

MAX_STAGES = 8


@dataclass(frozen=True)
class Candidate:
    replicas: int
    tp: int
    pp: int
    gpus: int
    estimated_running: int
    """Requests that all the replicas together run at one time."""
    estimated_output_tokens_per_second: float
    """The throughput of all replicas at full load."""
    estimated_first_token_ms: float
    """The time to the first token of a request that has a replica to itself."""
    estimated_inter_token_ms: float
    """The time between decode steps at full load."""


@dataclass(frozen=True)
class Search:
    gpus: int
    isl: int
    osl: int
    layouts: list[Candidate]
    """The layouts that fit, the best first."""


def search_layouts(topology: Topology, gpu: GpuType, gpus: int, isl: int, osl: int) -> tuple[Search, Topology]:
    """Returns the layouts that fit, and `topology` with the best of them."""
    model = _only_model(topology)
    checkpoint = model.open_with_speculation()
    config = checkpoint.config
    if config.task != "generate" or config.encoder:
        kind = "an encoder-decoder" if config.encoder else "an encoder"
        raise InputError(
            f"--gpus estimates generation by a decoder, and {config.architecture} is {kind}. Use --replicas."
        )
    settings = model.replica_settings("worker", "cuda")
    longest = size_cache(settings, config, {}).max_seq_len
    if isl + osl > longest:
        raise InputError(
            f"--isl {isl} and --osl {osl} add up to more than the {longest} tokens of a sequence. Lower them."
        )
    settings = replace(settings, max_seq_len=model.max_seq_len or isl + osl)
    memories = {
        (layout, replicas): ReplicaMemory(config, replace(settings, layout=layout), gpu, checkpoint)
        for layout, replicas in _layouts(config, gpus, settings.layout.expert_parallel)
    }
    candidates = [
        _estimate(layout, replicas, Roofline(memory, gpu, isl, osl))
        for (layout, replicas), memory in memories.items()
        if not memory.shortfall()
        and memory.num_running(isl + osl)
        and (settings.quantization != "fp8" or _suits_fp8(config, layout))
    ]
    if not candidates:
        (layout, _), widest = max(memories.items(), key=lambda item: item[0][0].size)
        if not widest.shortfall():
            check_fp8_layout(config, layout)
        raise InputError(
            f"No layout of {model.name} fits on {gpus} x {gpu.name}. At tp={layout.tp} and pp={layout.pp}: "
            f"{widest.shortfall()} Use more or larger GPUs, or shorter sequences."
        )
    candidates.sort(key=_merit)
    return Search(gpus, isl, osl, candidates), _with_layout(topology, candidates[0])


def _only_model(topology: Topology) -> ModelSpec:
    if len(topology.models) > 1:
        raise InputError("--gpus lays out one model, and the topology has several. Give one model's checkpoint.")
    (model,) = topology.models
    if model.device == "cpu":
        raise InputError(f"--gpus lays out GPUs, and the device of {model.name} is cpu. Use --device cuda.")
    if "worker" not in model.pools() or model.pools()["worker"].gpus_per_rank < 1:
        raise InputError("--gpus lays out one pool of workers on whole GPUs. Remove prefill, decode and gpus_per_rank.")
    if isinstance(model.pools()["worker"].replicas, Scaling):
        raise InputError("--gpus chooses a fixed number of replicas. Remove replicas, with its min and max.")
    if model.pools()["worker"].data_parallel_attention:
        raise InputError("--gpus has no estimate of speed for data_parallel_attention. Remove it, or leave --gpus out.")
    return model


def _layouts(config: ModelConfig, gpus: int, expert_parallel: bool) -> Iterator[tuple[Layout, int]]:
    """Yields each layout that the model allows, with as many replicas as fit. A stage stays on one node."""
    nodes, rest = divmod(gpus, GPUS_PER_NODE)
    for tp in range(1, GPUS_PER_NODE + 1):
        groups = nodes * (GPUS_PER_NODE // tp) + rest // tp
        for pp in range(1, min(groups, MAX_STAGES) + 1):
            layout = Layout(tp, pp, expert_parallel)
            try:
                check_layout(config, layout)
            except InputError:
                continue
            yield layout, groups // pp


def _suits_fp8(config: ModelConfig, layout: Layout) -> bool:
    try:
        check_fp8_layout(config, layout)
    except InputError:
        return False
    return True


def _estimate(layout: Layout, replicas: int, roofline: Roofline) -> Candidate:
    running = roofline.max_running
    return Candidate(
        replicas=replicas,
        tp=layout.tp,
        pp=layout.pp,
        gpus=replicas * layout.size,
        estimated_running=replicas * running,
        estimated_output_tokens_per_second=_two_digits(replicas * roofline.tokens_per_second(running)),
        estimated_first_token_ms=_two_digits(1e3 * roofline.prefill_seconds(1)),
        estimated_inter_token_ms=_two_digits(1e3 * roofline.inter_token_seconds(running)),
    )


def _two_digits(estimate: float) -> float:
    """Rounds to two digits. The model is not good for more, and latency then decides between equal layouts."""
    return float(f"{estimate:.2g}")


def _merit(layout: Candidate) -> tuple[float, ...]:
    return -layout.estimated_output_tokens_per_second, layout.estimated_inter_token_ms, layout.gpus


def _with_layout(topology: Topology, best: Candidate) -> Topology:
    (model,) = topology.models
    pool = (model.workers or Pool()).model_copy(update={"replicas": best.replicas, "tp": best.tp, "pp": best.pp})
    return topology.model_copy(update={"models": (model.model_copy(update={"workers": pool}),)})
