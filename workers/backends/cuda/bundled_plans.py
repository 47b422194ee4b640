"""The engine plans of a bundle: building them ahead, and deciding whether a rank may load them."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from shardline.models.bundle.manifest import PLANS_FOLDER, PlanTarget
from shardline.models.bundle.reading import Bundle
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.config import DType
from shardline.models.nn.network import Network
from shardline.models.sharding import RankMapping
from shardline.workers.backends.cuda.autotune import known_sizes
from shardline.workers.backends.cuda.graph.ir import Subgraph
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import select_kernels
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.driver import Gpu
from shardline.workers.backends.cuda.tensorrt.api import ENGINE_EPOCH, build_plan
from shardline.workers.backends.cuda.tensorrt.engines import EngineKey
from shardline.workers.backends.cuda.tensorrt.library import LIBRARY, PORTABLE_CAPABILITIES
from shardline.workers.backends.devices import count_gpus
from shardline.workers.loading import networks_of, open_decoder
from shardline.workers.settings import ReplicaSettings


def plan_name(subgraph: Subgraph, num_tokens: int, dtype: DType) -> str:
    """Names a plan after all that it depends on, apart from what the manifest says of every plan."""
    return f"{PLANS_FOLDER}/{sha256(repr((dtype, num_tokens, subgraph)).encode()).hexdigest()[:32]}.plan"


def write_plans(
    folder: Path, checkpoint: Checkpoint, pools: Iterable[ReplicaSettings], say: Callable[[str], None]
) -> PlanTarget:
    """Builds the plans of every rank of these pools, for the first GPU here or else for PORTABLE_CAPABILITIES."""
    gpu = Gpu(0) if count_gpus() else None
    wanted = {
        (subgraph, size, settings.compute_dtype(checkpoint.config))
        for settings in pools
        for mapping in settings.layout.ranks()
        for subgraph, size in _engines_of(settings, checkpoint, mapping, gpu)
    }
    gpus = (gpu.name,) if gpu else tuple(f"sm_{capability}" for capability in PORTABLE_CAPABILITIES)
    say(f"building {len(wanted)} engine plans with {LIBRARY}, for {', '.join(gpus)}")

    def write(key: tuple[Subgraph, int, DType]) -> None:
        (folder / plan_name(*key)).write_bytes(build_plan(*key, gpu.name if gpu else None))

    (folder / PLANS_FOLDER).mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=gpu.activate if gpu else None) as pool:
        list(pool.map(write, wanted))
    return PlanTarget(engine_epoch=ENGINE_EPOCH, tensorrt=LIBRARY, gpus=gpus)


def find_plans(
    bundle: Bundle, wanted: Sequence[EngineKey], dtype: DType, gpu_name: str, capability: int
) -> tuple[dict[EngineKey, bytes], str]:
    """Returns the wanted plans that can be loaded, and a note for the user. Opening has checked their files."""
    if (target := bundle.manifest.plans) is None:
        return {}, "engines are built here, as the bundle has no plans"
    if differences := _differences(target, gpu_name, capability):
        return {}, f"engines are rebuilt, as the bundle's plans are for {' and for '.join(differences)}"
    names = {key: plan_name(*key, dtype) for key in wanted}
    plans = {key: (bundle.folder / name).read_bytes() for key, name in names.items() if name in bundle.manifest.files}
    if lacking := len(wanted) - len(plans):
        return plans, f"{lacking} of {len(wanted)} engines are rebuilt, as the bundle was built with other settings"
    return plans, "engine plans from the bundle"


def _engines_of(
    settings: ReplicaSettings, checkpoint: Checkpoint, mapping: RankMapping, gpu: Gpu | None
) -> list[EngineKey]:
    """Returns the engines that a rank may need. Where a start would time them, that is all of them.

    Adapters change the subgraphs, and so do FP8 and a draft head. The weights' values play no part.
    """
    network, *towers = networks_of(checkpoint, mapping)
    reader: WeightReader | None = WeightReader(checkpoint, network)
    if settings.adapters or settings.lora or (settings.speculation and settings.speculation.head):
        local = replace(settings, checkpoint=str(checkpoint.folder), revision=None)
        network, reader, _ = open_decoder(local, local.open_checkpoint(), mapping, lambda _: None)
    own = _engines_for(settings, network, reader, gpu)
    return own + [key for tower in towers for key in _engines_for(settings, tower, None, gpu)]


def _engines_for(
    settings: ReplicaSettings, network: Network, reader: WeightReader | None, gpu: Gpu | None
) -> list[EngineKey]:
    programs = programs_of(settings, network, reader)
    if gpu is None or (sizes := known_sizes(settings, network.shard, programs, gpu.name)) is None:
        dense = (
            (each, bucketed.buckets)
            for bucketed in programs.bucketed
            for each in bucketed.program.subgraphs
            if each.is_dense
        )
        return [(subgraph, size) for subgraph, buckets in dense for size in buckets]
    return select_kernels(programs.bucketed, Target(network.shard, settings, gpu.capability), sizes).engines


def _differences(target: PlanTarget, gpu_name: str, capability: int) -> list[str]:
    differences = []
    if target.engine_epoch != ENGINE_EPOCH:
        differences.append(f"engine epoch {target.engine_epoch} (this is {ENGINE_EPOCH})")
    if target.tensorrt != LIBRARY:
        differences.append(f"{target.tensorrt} (this is {LIBRARY})")
    if not {gpu_name, f"sm_{capability}"} & set(target.gpus):
        differences.append(f"{', '.join(target.gpus)} (this is {gpu_name}, sm_{capability})")
    return differences
