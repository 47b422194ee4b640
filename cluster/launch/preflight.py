"""Checks that take a moment, made before anything is started."""

import resource
import shutil
from collections.abc import Mapping

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.control.stored_files import open_current
from shardline.cluster.endpoint import Endpoint
from shardline.cluster.launch.console import warn
from shardline.cluster.topology.checks import check_gpu_kernels
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import InputError, ShardlineError
from shardline.workers.backends.devices import choose_device
from shardline.workers.settings import Device

LEAST_OPEN_FILES = 1024
AMPLE_OPEN_FILES = 8192
LEAST_SHARED_MEMORY = 256 << 20


def check_models(topology: Topology) -> None:
    for model in topology.models:
        load_text_model(open_current(model), model.chat_overrides)


def check_access(endpoint: Endpoint, api_keys: frozenset[str]) -> None:
    if not all(key.strip() for key in api_keys):
        raise InputError("--api-key is empty. Give a key, or leave the flag out.")
    if not api_keys and not endpoint.is_loopback:
        warn(f"Anyone who can reach {endpoint.address} port {endpoint.port} can use this server. Set --api-key.")


def raise_open_file_limit() -> None:
    """Raise the limit on open files for this process and its children, since every connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, 65536))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    fix = f"Raise the hard limit to {AMPLE_OPEN_FILES} or more (ulimit -Hn; in Docker, --ulimit nofile)."
    if limit < LEAST_OPEN_FILES:
        raise ShardlineError(f"A process may open only {limit} files, which is too few for Ray. {fix}")
    if limit < AMPLE_OPEN_FILES:
        warn(f"A process may open only {limit} files, so a gateway cannot hold more clients than that. {fix}")


def check_this_machine(topology: Topology) -> dict[str, Device]:
    """Check this machine for a private cluster, and return each model's device."""
    devices = {model.name: choose_device(model.device) for model in topology.models}
    check_kernels(topology, devices)
    _check_shared_memory(topology)
    return devices


def check_kernels(topology: Topology, devices: Mapping[str, Device]) -> None:
    for model in topology.models:
        if devices[model.name] == "cuda":
            check_gpu_kernels(model)


def _check_shared_memory(topology: Topology) -> None:
    """Check the room in /dev/shm, through which MPI and NCCL join a node's ranks. A single rank can do without."""
    free = shutil.disk_usage("/dev/shm").free
    if free >= LEAST_SHARED_MEMORY:
        return
    problem = f"/dev/shm has only {free >> 20} MiB free"
    fix = f"Give it {LEAST_SHARED_MEMORY >> 20} MiB or more (in Docker, --shm-size 2g)."
    if any(pool.layout.size > 1 for model in topology.models for pool in model.pools().values()):
        raise ShardlineError(f"{problem}, and ranks talk through it. {fix}")
    warn(f"{problem}, so Ray keeps its objects on disk. {fix}")
