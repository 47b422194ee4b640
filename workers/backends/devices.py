"""Whether this machine has a GPU that can serve. One that is present but unusable is an error, never a fallback."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from shardline.models.errors import InputError, ShardlineError
from shardline.workers.settings import Device

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
OLDEST_CAPABILITY = (8, 0)
OLDEST_CUDA = 12


def choose_device(asked: Literal["auto", "cuda", "cpu"]) -> Device:
    if asked == "cpu":
        return "cpu"
    if count_gpus():
        return "cuda"
    if asked == "cuda":
        raise InputError("The device is cuda, but this machine shows no NVIDIA GPU. Use --device cpu.")
    return "cpu"


def count_gpus() -> int:
    """Returns the number of GPUs. It asks the driver, so as to tell a missing GPU from missing Python packages."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_device_files():
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise _unusable("its driver library, libcuda.so.1, cannot be loaded. Install the NVIDIA driver") from None
    if (status := driver.cuInit(0)) == NO_DEVICE:
        return 0
    if status:
        raise _unusable(f"its driver fails to start (CUDA error {status}). Check it with nvidia-smi")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    cuda, count = ask("cuDriverGetVersion") // 1000, ask("cuDeviceGetCount")
    if cuda < OLDEST_CUDA:
        raise _unusable(f"its driver supports only CUDA {cuda}. Install one for CUDA {OLDEST_CUDA} or newer")
    for gpu in range(count):
        major, minor = (ask("cuDeviceGetAttribute", part, gpu) for part in (CAPABILITY_MAJOR, CAPABILITY_MINOR))
        if (major, minor) < OLDEST_CAPABILITY:
            raise _unusable(f"GPU {gpu} has compute capability {major}.{minor}. Use one with 8.0 or higher")
    if not (find_spec("cuda") and find_spec("cuda.bindings") and (find_spec("tensorrt") or find_spec("tensorrt_rtx"))):
        raise _unusable("the GPU packages are not installed. Install Shardline with a GPU extra, as `make serve` does")
    return count


def start_context(ordinal: int) -> None:
    """Starts the driver and a GPU's context ahead of their use, which then meets any failure again and reports it.

    That takes long, and needs neither the interpreter nor any import.
    """
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), ordinal)):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def _has_device_files() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def _unusable(cause_and_fix: str) -> ShardlineError:
    return ShardlineError(f"This machine has an NVIDIA GPU, but {cause_and_fix}, or serve with --device cpu.")
