"""The checks of one node, which run on that node. They need no Ray."""

import ctypes
import platform
import re
import resource
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import permutations
from pathlib import Path

from shardline.cluster.doctor.report import Finding
from shardline.cluster.launch.preflight import LEAST_SHARED_MEMORY
from shardline.models.errors import ShardlineError
from shardline.workers.backends.devices import count_gpus
from shardline.workers.distributed.libfabric import private_libfabric
from shardline.workers.distributed.mpi_group import load_mpi

SHARED_MEMORY = Path("/dev/shm")
RDMA_DEVICES = Path("/dev/infiniband")
PROCESS_STATUS = Path("/proc/self/status")
CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class NodeNeeds:
    gpus: int | None
    """The GPUs that the node must show. With None, every model is on CPUs, and GPUs are not looked at."""
    has_peers: bool
    """Whether a replica has several ranks."""


@dataclass(frozen=True)
class NodeReport:
    address: str
    findings: list[Finding]
    versions: dict[str, str]


def check_node(address: str, needs: NodeNeeds) -> NodeReport:
    driver, num_gpus = _check_driver(address, needs.gpus)
    libraries, versions = _check_libraries(address, num_gpus)
    memory = [_check_shared_memory(address, needs.has_peers), _check_memlock(address, num_gpus)]
    return NodeReport(address, [driver, libraries, *memory, _check_peer_access(address, num_gpus)], versions)


def compare_versions(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """Yields a failure for each library of which the nodes have several versions."""
    holders: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        for library, number in node.versions.items():
            holders[library][number].append(node.address)
    for library, by_version in holders.items():
        if len(by_version) > 1:
            detail = "; ".join(f"{number} on {', '.join(addresses)}" for number, addresses in by_version.items())
            yield Finding("libraries", library, "FAIL", detail, f"Install the same {library} on every node.")


def _check_driver(address: str, wanted: int | None) -> tuple[Finding, int]:
    """Returns the finding, and the number of GPUs that can serve."""
    finding = partial(Finding, "driver", address)
    if wanted is None:
        return finding("SKIP", "Every model is on CPUs."), 0
    try:
        count = count_gpus()
    except ShardlineError as error:
        cause, _, fix = str(error).partition(". ")
        return finding("FAIL", f"{cause}.", fix), 0
    if count < wanted:
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES there. A container needs its GPUs too (in Docker, --gpus all)."
        return finding("FAIL", f"The driver shows {count} GPU(s), and {wanted} should be there.", fix), 0
    if not count:
        return finding("SKIP", "There is no NVIDIA GPU."), 0
    major, minor = divmod(_ask_driver("cuDriverGetVersion"), 1000)
    return finding("PASS", f"{count} GPU(s), and a driver for CUDA {major}.{minor // 10}"), count


def _check_libraries(address: str, num_gpus: int) -> tuple[Finding, dict[str, str]]:
    finding = partial(Finding, "libraries", address)
    versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
    try:
        versions |= {name: version(name) for name in ("Shardline", "Ray", "MPICH")}
        with private_libfabric("lo"):
            load_mpi()
        if num_gpus:
            versions |= _load_gpu_libraries()
    except Exception as error:  # Each library has its own way to say that it cannot be loaded.
        fix = "Install Shardline there again" + (", with a GPU extra such as cu13." if num_gpus else ".")
        return finding("FAIL", f"A library cannot be loaded: {error}", fix), versions
    if num_gpus and int(versions["NVRTC"].split(".")[0]) > (cuda := _ask_driver("cuDriverGetVersion") // 1000):
        detail = f"NVRTC {versions['NVRTC']} is too new for the driver, which supports CUDA {cuda}."
        return finding("FAIL", detail, f"Install Shardline with the cu{cuda} extra, or a newer driver."), versions
    return finding("PASS", ", ".join(f"{name} {number}" for name, number in versions.items())), versions


def _load_gpu_libraries() -> dict[str, str]:
    """Loads the libraries that a rank on a GPU would, and returns their versions."""
    from cuda.bindings import nvrtc
    from nccl.bindings import nccl

    from shardline.workers.backends.cuda.runtime import cublaslt
    from shardline.workers.backends.cuda.tensorrt.library import LIBRARY

    _, major, minor = nvrtc.nvrtcVersion()
    tensorrt, tensorrt_version = LIBRARY.split()
    return {
        "NVRTC": f"{major}.{minor}",
        "cuBLASLt": _dotted(cublaslt.library().cublasLtGetVersion()),
        "NCCL": _dotted(nccl.get_version()),
        tensorrt: tensorrt_version,
    }


def _dotted(code: int) -> str:
    return f"{code // 10_000}.{code // 100 % 100}.{code % 100}"


def _check_shared_memory(address: str, has_peers: bool) -> Finding:
    finding, free = partial(Finding, "shared memory", address), shutil.disk_usage(SHARED_MEMORY).free
    if free >= LEAST_SHARED_MEMORY:
        return finding("PASS", f"/dev/shm has {free >> 20:,} MiB free")
    effect = "ranks talk through it" if has_peers else "Ray keeps its objects on disk instead"
    fix = (
        f"Give it {LEAST_SHARED_MEMORY >> 20} MiB or more: --shm-size 2g in Docker, ranks.sharedMemoryGi in the chart."
    )
    return finding("FAIL" if has_peers else "WARN", f"/dev/shm has only {free >> 20} MiB free, and {effect}.", fix)


def _check_memlock(address: str, num_gpus: int) -> Finding:
    finding, (limit, _) = partial(Finding, "memlock", address), resource.getrlimit(resource.RLIMIT_MEMLOCK)
    [capabilities] = re.findall(r"CapEff:\s*(\w+)", PROCESS_STATUS.read_text())
    if limit == resource.RLIM_INFINITY or int(capabilities, 16) >> CAP_IPC_LOCK & 1:
        return finding("PASS", "A process may lock any amount of memory")
    detail = f"A process may lock {limit >> 10:,} KiB"
    if not (num_gpus and any(RDMA_DEVICES.glob("uverbs*"))):
        return finding("PASS", f"{detail}, which is enough without RDMA")
    fix = "Start Ray after `ulimit -l unlimited`: --ulimit memlock=-1 in Docker, ranks.rdma.runAsRoot in the chart."
    return finding("FAIL", f"{detail}, and NCCL needs no limit to use RDMA.", fix)


def _check_peer_access(address: str, num_gpus: int) -> Finding:
    finding = partial(Finding, "peer access", address)
    if num_gpus < 2:
        return finding("SKIP", "There are no two GPUs.")
    pairs = permutations(range(num_gpus), 2)
    if apart := sorted({tuple(sorted(pair)) for pair in pairs if not _ask_driver("cuDeviceCanAccessPeer", *pair)}):
        listed = ", ".join(f"{one}-{other}" for one, other in apart)
        fix = "See `nvidia-smi topo -p2p r`. If the machine has no peer access, prefer pp or replicas to tp."
        return finding("WARN", f"These pairs of GPUs talk through host memory, which is slow: {listed}.", fix)
    return finding("PASS", "Every GPU can reach the memory of every other")


def _ask_driver(function: str, *arguments: int) -> int:
    """Returns the number that a function of the driver writes. `count_gpus` must have started the driver."""
    answer = ctypes.c_int()
    getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(answer), *arguments)
    return answer.value
