"""Samples a process from outside, so that measuring takes nothing from its interpreter."""

import statistics
import sys
import time
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 0.2
NVML_PERIOD_SECONDS = 1.0
"""A reading of the utilisation looks back by at most this much."""
LEAST_SAMPLES = 10


class GpuGauge:
    """NVML's utilisation is the share of the time in which a kernel ran, in whole per cent."""

    def __init__(self, index_or_uuid: str | None) -> None:
        self.name: str | None = None
        self._samples: list[tuple[float, int]] = []
        self._device = None
        if index_or_uuid is None:
            return
        try:
            import pynvml

            pynvml.nvmlInit()
            if index_or_uuid.isdigit():
                device = pynvml.nvmlDeviceGetHandleByIndex(int(index_or_uuid))
            else:
                device = pynvml.nvmlDeviceGetHandleByUUID(index_or_uuid)
            self.name = pynvml.nvmlDeviceGetName(device)
            pynvml.nvmlDeviceGetUtilizationRates(device)
        except Exception as error:
            print(f"The GPU's idle time is not measured, which needs nvidia-ml-py: {error!r}", file=sys.stderr)
        else:
            self._nvml, self._device = pynvml, device

    def sample(self) -> None:
        if self._device is not None:
            with suppress(self._nvml.NVMLError):  # One reading is not worth the run.
                self._samples.append((time.time(), self._nvml.nvmlDeviceGetUtilizationRates(self._device).gpu))

    def idle_share(self, began: float, ended: float) -> float | None:
        busy = [percent for moment, percent in self._samples if began + NVML_PERIOD_SECONDS <= moment <= ended]
        return 1 - statistics.fmean(busy) / 100 if len(busy) >= LEAST_SAMPLES else None


def family_of(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
