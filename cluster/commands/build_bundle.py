"""Makes a bundle of a model: checks it as a start would, copies its files, and builds its plans."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.topology.checks import check_gpu_kernels
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.bundle.manifest import CHECKPOINT_FOLDER, PLANS_FOLDER, Manifest, Origin, PlanTarget
from shardline.models.bundle.writing import staged, write_manifest
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.copying import copy_checkpoint
from shardline.models.checkpoint.pooling import read_pooling
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.errors import InputError, ShardlineError
from shardline.models.hub import fetch_weights, hub_commit
from shardline.models.quantization.declaration import savings_note
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.sharding import Layout
from shardline.workers.backends.devices import count_gpus
from shardline.workers.backends.gpu_support import has_gpu_packages
from shardline.workers.loading import networks_of


def build_bundle(model: ModelSpec, destination: Path, as_fp8: bool, say: Callable[[str], None]) -> Manifest:
    if model.weights == "random":
        raise InputError(f"{model.name} has random weights, and a bundle holds real ones. Remove 'weights: random'.")
    if model.config_overrides:
        raise InputError("A bundle's config is fixed. Remove config_overrides, or put them in the checkpoint.")
    if model.task != "auto":
        say(f"A bundle holds no task. Serve it with task: {model.task} too.")
    if model.adapters or model.chat_template or (model.speculation and model.speculation.draft):
        say("A bundle holds only the checkpoint. Adapters, a draft and a chat_template stay where the topology says.")
    with staged(destination, say) as draft:
        commit = hub_commit(model.checkpoint, model.revision)
        pinned = model.model_copy(update={"revision": commit})
        source = pinned.open_checkpoint()
        if has_plans := _can_make_plans(model, say):
            check_gpu_kernels(pinned)
        names, task_override = set(source.weight_files().index), source.config_overrides
        source = fetch_weights(model.checkpoint, commit, names, say, config_overrides=task_override)
        if model.speculation and model.speculation.head == "mtp":  # It is then checked and quantised with the rest.
            source = replace(source, draft_head="mtp")
        _check(source)
        stored = " and ".join(sorted({format.name for format in source.quantization.formats}))
        if as_fp8:
            copied = f"The weights are {stored} already, and are copied as they are."
            say(copied if stored else savings_note([FP8_PER_ROW.name]))
        copy_checkpoint(replace(source, config_overrides=""), draft / CHECKPOINT_FOLDER, as_fp8 and not stored, say)
        copy = Checkpoint(draft / CHECKPOINT_FOLDER, config_overrides=task_override, draft_head=source.draft_head)
        _check(copy)
        plans = _make_plans(model, copy, draft, say) if has_plans else None
        say("writing checksums")
        return write_manifest(draft, _origin(model, source, commit), plans)


def describe(folder: Path, manifest: Manifest) -> list[str]:
    size = sum(file.size for file in manifest.files.values())
    count = sum(name.startswith(f"{PLANS_FOLDER}/") for name in manifest.files)
    plans = f"{count} engine plans for {', '.join(manifest.plans.gpus)}" if manifest.plans else "no engine plans"
    return [f"Wrote {folder}: {size / 1e6:,.0f} MB, with {plans}.", f"shardline serve {shlex.quote(str(folder))}"]


def _check(checkpoint: Checkpoint) -> None:
    load_text_model(checkpoint)
    if checkpoint.config.task != "generate":
        read_pooling(checkpoint)
    for network in networks_of(checkpoint, *Layout().ranks()):
        WeightReader(checkpoint, network)


def _origin(model: ModelSpec, source: Checkpoint, commit: str | None) -> Origin:
    built_by = f"shardline {version('shardline')}"
    if source.bundle:
        return source.bundle.manifest.origin.model_copy(update={"built_by": built_by})
    return Origin(
        built_by=built_by, checkpoint=model.checkpoint if commit else source.folder.resolve().name, commit=commit
    )


def _can_make_plans(model: ModelSpec, say: Callable[[str], None]) -> bool:
    if obstacle := "the device is cpu" if model.device == "cpu" else _obstacle_to_plans():
        if model.device == "cuda":
            raise ShardlineError(f"Engine plans cannot be made, as {obstacle}. Use --device cpu to do without them.")
        say(f"No engine plans are made, as {obstacle}. A GPU that serves the bundle builds its own at start.")
    return not obstacle


def _make_plans(model: ModelSpec, copy: Checkpoint, folder: Path, say: Callable[[str], None]) -> PlanTarget:
    """Build the plans from the bundle's own copy of the weights, since what that stores in FP8 decides the pieces."""
    from shardline.workers.backends.cuda.bundled_plans import write_plans

    return write_plans(folder, copy, [model.replica_settings(role, "cuda") for role in model.pools()], say)


def _obstacle_to_plans() -> str | None:
    if not has_gpu_packages():
        return "the GPU packages are not installed"
    from shardline.workers.backends.cuda.tensorrt.library import LIBRARY, PORTABLE_CAPABILITIES

    return None if PORTABLE_CAPABILITIES or count_gpus() else f"{LIBRARY} builds only on a GPU"
