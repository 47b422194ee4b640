"""Starts a server on loopback in a process group of its own, and stops it with all that it started."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

from comparison.loads import completion_body
from comparison.record import HostMemory
from comparison.vllm_side import ENVIRONMENT
from shardline.models.errors import ShardlineError

HOST = "127.0.0.1"
ROUTE = "/v1/completions"
CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "VLLM_CACHE_ROOT",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "CUTE_DSL_CACHE_DIR",
)
POLL_SECONDS = 0.1
STOP_SECONDS = 5
TAIL_LINES = 40
RANK_TITLE = "ray::ShardActor"


class Server:
    """A running server. All that it compiles goes to `caches`, which is emptied unless a start has succeeded there."""

    def __init__(self, command: list[str], caches: Path, log: Path, timeout: float) -> None:
        self._log, self._timeout, self._warm_mark = log, timeout, caches / "started"
        self.cache_state = "warm" if self._warm_mark.exists() else "cold"
        if self.cache_state == "cold":
            shutil.rmtree(caches, ignore_errors=True)
            caches.mkdir(parents=True)
        with socket.create_server((HOST, 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}{ROUTE}"
        self.host_memory = HostMemory()
        self._launched = time.monotonic()
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(self._port)],
                env=ENVIRONMENT | os.environ | {name: str(caches / name.lower()) for name in CACHE_VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def await_first_token(self) -> float:
        """Returns the seconds from the launch to the first token."""
        while self.is_running:
            try:
                self.complete(completion_body(np.arange(8), 1))
            except ShardlineError as error:
                if time.monotonic() > self._launched + self._timeout:
                    raise ShardlineError(f"The server did not start within --timeout. {error}") from None
            else:
                self._warm_mark.touch()
                return time.monotonic() - self._launched
            self.note_host_memory()
            time.sleep(POLL_SECONDS)
        raise ShardlineError(f"The server ended with status {self._process.returncode}.")

    def complete(self, body: bytes) -> dict[str, Any]:
        """Returns the one choice of a completion that is not streamed."""
        connection = HTTPConnection(HOST, self._port, timeout=self._timeout)
        try:
            connection.request("POST", ROUTE, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        except (OSError, HTTPException) as error:
            raise ShardlineError(f"A request failed: {error!r}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise ShardlineError(f"The server answered {response.status}: {answer[:500]!r}")
        return orjson.loads(answer)["choices"][0]

    def note_host_memory(self) -> None:
        """Raises `host_memory` to what the server's processes hold now."""
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                now, most = process.memory_info(), self.host_memory
                most.private, most.resident = max(most.private, now.rss - now.shared), max(most.resident, now.rss)

    def processor_seconds(self) -> tuple[float, float]:
        """Returns the processor time so far of Shardline's ranks, and that of all the server's processes."""
        of_ranks = of_all = 0.0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                seconds = sum(process.cpu_times()[:2])
                of_all += seconds
                of_ranks += seconds if "".join(process.cmdline()).startswith(RANK_TITLE) else 0.0
        return of_ranks, of_all

    def read_log(self) -> str:
        return self._log.read_text(errors="replace")

    def log_tail(self) -> str:
        return "\n".join(line[:300] for line in self.read_log().splitlines()[-TAIL_LINES:])

    def stop(self) -> None:
        """Returns once the server's processes have ended, since the next server needs the whole card."""
        family = self._family()
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGTERM)
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in family:  # Some of Ray's are in other groups.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        psutil.wait_procs(family, STOP_SECONDS)

    def _family(self) -> list[psutil.Process]:
        try:
            leader = psutil.Process(self._process.pid)
            return [leader, *leader.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []
