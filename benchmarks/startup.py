"""Times a warm start of `shardline serve`, from launch to the first answer, and measures its CPU use when idle.

    python benchmarks/startup.py [TARGET] [--runs 3] [--device cpu]

The first run fills the caches and is left out. The targets are 25 s and a quarter of a core, on two CPU cores.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request

import psutil

SETTLE_SECONDS = 5
IDLE_SECONDS = 20


def answers(port: int) -> bool:
    body = json.dumps({"model": "model", "prompt": "Hello", "max_tokens": 1}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
            return True
    except OSError:
        return False


def idle_cores(command: psutil.Process) -> float:
    time.sleep(SETTLE_SECONDS)
    processes = [command, *command.children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_SECONDS


def measure(target: str, device: str) -> tuple[float, float, float]:
    """Seconds to the first answer, idle cores, and seconds to stop."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--name", "model", "--device", device, "--port", str(port)]
    launched = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "shardline.cluster.cli", "serve", target, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as command:
        try:
            while not answers(port):
                if command.poll() is not None:
                    sys.exit(command.communicate()[0])
                time.sleep(0.1)
            start = time.monotonic() - launched
            idle = idle_cores(psutil.Process(command.pid))
        finally:
            stopping = time.monotonic()
            command.terminate()
    return start, idle, time.monotonic() - stopping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    row = "{:8} first answer {:5.1f} s   idle {:.2f} cores   stop {:.1f} s"
    print(row.format("warm-up", *measure(options.target, options.device)), flush=True)
    runs = []
    for number in range(1, options.runs + 1):
        runs.append(measure(options.target, options.device))
        print(row.format(f"run {number}", *runs[-1]), flush=True)
    print(row.format("median", *map(statistics.median, zip(*runs, strict=True))))


if __name__ == "__main__":
    main()
