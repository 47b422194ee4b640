"""Runs one side in a process of its own, and records its figures as they come."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from comparison.gauges import SAMPLE_SECONDS, GpuGauge, family_of, resident_bytes
from comparison.record import Record, Run
from comparison.side import Job

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)
EXIT_SECONDS = 10
PROGRAM = f"import sys; sys.path[0] = {str(Path(__file__).parents[1])!r}; from comparison.side import main; main()"
"""Not by PYTHONPATH, which a script that stands for vLLM's interpreter may replace."""


class Caches:
    """A folder for all that a side compiles: either empty, or as a start that succeeded left it."""

    def __init__(self, folder: Path) -> None:
        self._mark = folder / "started"
        self.state = "warm" if self._mark.exists() else "cold"
        if self.state == "cold" and folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.environment = {name: str(folder / name.lower()) for name in CACHE_VARIABLES}

    def mark_warm(self) -> None:
        self._mark.touch()


class Launch:
    def __init__(self, job: Job, caches: Caches, record_path: Path) -> None:
        self._job, self._caches, self._record_path = job, caches, record_path
        self._record = Record.read(record_path)
        self._runs: dict[str, list[Run]] = {}
        self._peak_host_bytes = 0
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self._gpu = GpuGauge(first_gpu if job.device == "cuda" else None)

    def run(self, python: str, timeout: float) -> str | None:
        """Why the side did not finish, if it did not."""
        with tempfile.TemporaryDirectory() as scratch:
            job, notes = Path(scratch, "job.json"), Path(scratch, "notes")
            job.write_text(json.dumps(asdict(self._job)))
            notes.touch()
            self._launched = time.time()
            try:
                process = subprocess.Popen(
                    [python, "-c", PROGRAM, job, notes],
                    env=os.environ | self._caches.environment,
                    stdin=subprocess.DEVNULL,
                    process_group=0,
                )
            except OSError as error:
                return f"{python} cannot be run: {error.strerror}"
            try:
                return self._follow(process, notes, self._launched + timeout)
            finally:
                _end_group(process)

    def _follow(self, process: subprocess.Popen[bytes], notes: Path, deadline: float) -> str | None:
        num_taken = 0
        while True:
            status = process.poll()  # Before reading, so that its last note is not missed.
            for line in notes.read_text().split("\n")[num_taken:-1]:
                self._take(json.loads(line))
                num_taken += 1
            if num_taken > len(self._job.batches):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(EXIT_SECONDS)
                return None
            if status is not None:
                return f"its process ended with status {status}"
            if time.time() > deadline:
                return "it ran past --timeout"
            self._gpu.sample()
            self._peak_host_bytes = max(self._peak_host_bytes, sum(map(resident_bytes, family_of(process.pid))))
            time.sleep(SAMPLE_SECONDS)

    def _take(self, note: dict[str, Any]) -> None:
        ended = note.pop("ended")
        if batch := note.pop("batch", None):
            run = Run(**note, gpu_idle=self._gpu.idle_share(ended - note["seconds"], ended))
            self._runs.setdefault(batch, []).append(run)
            self._record.runs |= self._runs
            said = f"{batch}: {run.tokens_per_second:,.1f} tok/s in {run.seconds:.2f} s"
        else:
            self._record = self._record.model_copy(update=note | {"gpu": self._gpu.name})
            self._record.first_token_seconds[self._caches.state] = ended - self._launched
            self._caches.mark_warm()
            said = f"first token after {ended - self._launched:.1f} s, with {self._caches.state} caches"
        self._record.peak_host_bytes = max(self._record.peak_host_bytes, self._peak_host_bytes)
        self._record.write(self._record_path)
        print(f"{self._job.side} {said}", flush=True)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """vLLM's engine is a child that can outlive it, and the next side needs the whole card."""
    members = []
    for other in psutil.process_iter():
        with suppress(OSError):
            if os.getpgid(other.pid) == process.pid:
                members.append(other)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    psutil.wait_procs(members, EXIT_SECONDS)
