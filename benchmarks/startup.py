"""Times `import` and `shardline --help`, then a warm `shardline serve` up to its first answer, and its idle CPU use.

    python benchmarks/startup.py [TARGET] [--runs 3] [--device cpu] [--no-serve]

The first run fills the caches and is left out. On two CPU cores, the targets are 0.3 s for `import` and for `--help`,
interpreter included, and 25 s and a quarter of a core for the server.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

START_SECONDS = 300
SETTLE_SECONDS = 5
IDLE_SECONDS = 20
QUICK_RUNS = 11
QUICK_COMMANDS = {
    "python alone": ["-c", "pass"],
    "import": ["-c", "import shardline.cluster, shardline.models.registry, shardline.workers"],
    "--help": ["-m", "shardline.cluster.cli", "--help"],
}


def seconds_to_run(arguments: list[str]) -> float:
    launched = time.monotonic()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - launched


def answers(port: int) -> bool:
    body = json.dumps({"model": "model", "prompt": [1, 2, 3], "max_tokens": 1}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=START_SECONDS):
            return True
    except OSError:
        return False


def idle_cores(command: psutil.Process) -> float:
    time.sleep(SETTLE_SECONDS)
    processes = [command, *command.children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_SECONDS


@dataclass(frozen=True)
class Server:
    pid: int
    first_answer_seconds: float


@contextmanager
def serving(arguments: list[str]) -> Iterator[Server]:
    """`arguments` must serve a model named "model"."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve = [sys.executable, "-m", "shardline.cluster.cli", "serve", *arguments, "--port", str(port)]
    launched = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(serve, stdout=log, stderr=subprocess.STDOUT) as command,
    ):
        try:
            while not answers(port):
                if command.poll() is not None or time.monotonic() > launched + START_SECONDS:
                    sys.exit("The server did not start.")
                time.sleep(0.1)
            yield Server(command.pid, time.monotonic() - launched)
        except BaseException:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            command.terminate()


def measure(target: str, device: str) -> tuple[float, float, float]:
    """Seconds to the first answer, idle cores, and seconds to stop."""
    with serving([target, "--name", "model", "--device", device]) as server:
        idle = idle_cores(psutil.Process(server.pid))
        stopping = time.monotonic()
    return server.first_answer_seconds, idle, time.monotonic() - stopping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-serve", action="store_true", help="time only import and --help")
    options = parser.parse_args()

    for name, arguments in QUICK_COMMANDS.items():
        _, *seconds = (seconds_to_run(arguments) for _ in range(1 + QUICK_RUNS))
        print(f"{name:12} {statistics.median(seconds):.3f} s, the median of {QUICK_RUNS}", flush=True)
    if options.no_serve:
        return
    row = "{:8} first answer {:5.1f} s   idle {:.2f} cores   stop {:.1f} s"
    print(row.format("warm-up", *measure(options.target, options.device)), flush=True)
    runs = []
    for number in range(1, options.runs + 1):
        runs.append(measure(options.target, options.device))
        print(row.format(f"run {number}", *runs[-1]), flush=True)
    print(row.format("median", *map(statistics.median, zip(*runs, strict=True))))


if __name__ == "__main__":
    main()
