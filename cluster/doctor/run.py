"""Runs the doctor's checks in order: nodes, links, and then each model's layout.

Modules that import Ray are imported late, for the sake of `private_ray`.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from shardline.cluster.doctor.generated_model import config_for, write_checkpoint
from shardline.cluster.doctor.node import NodeNeeds, check_node
from shardline.cluster.doctor.report import DoctorReport, Finding
from shardline.cluster.launch.console import say
from shardline.cluster.launch.private_ray import private_ray
from shardline.cluster.topology.checks import gpu_refusals
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.spec import ModelSpec
from shardline.workers.backends.devices import choose_device, count_gpus
from shardline.workers.settings import Device

SCRATCH = Path("/tmp")
"""The generated checkpoint needs the same path on every node, which TMPDIR may not have."""
MAX_STAGES = 8
CPU_TP = 2
THIS_MACHINE = "this machine"
NO_CHECKPOINT = "/dev/null"
"""The checkpoint of the model that stands for a missing topology. Only its layout is used."""
NOT_STARTED = Finding("model", "all", "SKIP", "No rank is started until the failures above are fixed.")

AskedDevice = Literal["auto", "cuda", "cpu"]
OnEveryNode = Callable[[Callable[[], object]], Mapping[str, object]]
"""Calls a function on each node of a joined cluster, and returns its results by address."""


def examine(models: Sequence[ModelSpec], device: AskedDevice, address: str | None) -> DoctorReport:
    """Without models, it checks a layout on `device` that spans the machine or the cluster."""
    report = DoctorReport()
    if address is None:
        _examine_this_machine(report, models, device)
    else:
        _examine_cluster(report, models, device, address)
    return report


def spanning_model(device: AskedDevice, gpus_by_node: Sequence[int]) -> ModelSpec:
    """Returns a model with a stage on each of these nodes, or on those with GPUs if it is to use GPUs."""
    widths = [gpus for gpus in gpus_by_node if gpus and device != "cpu"] or [CPU_TP] * len(gpus_by_node)
    stages = max(1, min(len(widths), MAX_STAGES))
    pool = Pool(tp=min(widths, default=1), pp=stages, replicas=max(1, len(widths) // stages))
    return ModelSpec(name="default", checkpoint=NO_CHECKPOINT, device=device, workers=pool, decode=None)


def check_kernels(model: ModelSpec) -> Iterator[Finding]:
    """Yields a failure if the real model cannot run on a GPU, which the generated one would not show."""
    for refusal in gpu_refusals(model):
        yield Finding("kernels", model.name, "FAIL", refusal, "Give this model `device: cpu`.")


def _examine_this_machine(report: DoctorReport, models: Sequence[ModelSpec], device: AskedDevice) -> None:
    asked = {model.device for model in models} or {device}
    needs = NodeNeeds(None if asked == {"cpu"} else int("cuda" in asked), _has_peers(models))
    report.checks += check_node(THIS_MACHINE, needs).findings
    if report.has_failed:
        report.checks.append(NOT_STARTED)
        return
    models = models or [spanning_model(device, [0 if device == "cpu" else count_gpus()])]
    devices = [choose_device(model.device) for model in models]
    say("Starting Ray")
    with private_ray(devices):
        for model, chosen in zip(models, devices, strict=True):
            _check_model(report, model, chosen, lambda _: {})


def _examine_cluster(report: DoctorReport, models: Sequence[ModelSpec], device: AskedDevice, address: str) -> None:
    from shardline.cluster.doctor.probes import ClusterProbes
    from shardline.cluster.launch.joined_ray import cluster_device, connect

    with connect(address):
        say("Checking the nodes and their links")
        probes = ClusterProbes(report)
        probes.check_nodes(({model.device for model in models} or {device}) != {"cpu"}, _has_peers(models))
        probes.check_links()
        if report.has_failed:
            report.checks.append(NOT_STARTED)
            return
        gpus_by_node = [node.gpus for node in probes.nodes if node.cpus or node.gpus]
        for model in models or [spanning_model(device, gpus_by_node)]:
            _check_model(report, model, cluster_device(model), probes.call_all)


def _has_peers(models: Sequence[ModelSpec]) -> bool:
    return not models or any(pool.layout.size > 1 for model in models for pool in model.pools().values())


def _try_writing(folder: Path, config: dict[str, object]) -> str | None:
    """Writes the generated checkpoint, or returns why it cannot."""
    try:
        write_checkpoint(folder, config)
    except OSError as error:
        return error.strerror
    return None


def _check_model(report: DoctorReport, model: ModelSpec, device: Device, on_every_node: OnEveryNode) -> None:
    from shardline.cluster.doctor.layouts import check_kv_paths, check_layouts

    earlier = len(report.checks)
    if device == "cuda" and model.checkpoint != NO_CHECKPOINT:
        report.checks += check_kernels(model)
    folder = SCRATCH / f"shardline-doctor-{secrets.token_hex(8)}"
    write = partial(_try_writing, folder, config_for(pool.layout for pool in model.pools().values()))
    remove = partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        faults = {THIS_MACHINE: write(), **on_every_node(write)}
        for node, fault in faults.items():
            if fault:
                detail = f"The generated model cannot be written to {SCRATCH}: {fault}."
                report.checks.append(Finding("node", node, "FAIL", detail, "Make that folder writable, with room."))
        if not any(faults.values()):
            check_layouts(report, model, device, folder)
    finally:
        remove()
        on_every_node(remove)
    if not model.prefill:
        return
    if any(finding.verdict == "FAIL" for finding in report.checks[earlier:]):
        report.checks.append(Finding("precheck", model.name, "SKIP", "It needs replicas that work."))
    else:
        check_kv_paths(report, model, device)
