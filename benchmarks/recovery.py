"""The longest gap in a stream whose replica gets SIGKILL while a spare one is ready.

    python benchmarks/recovery.py [TARGET] [--runs 3] [--streams 4] [--device cpu]

It serves two replicas of TARGET itself. The gap includes computing each moved stream's tokens again on the spare
replica. The target is 3 s.
"""

import argparse
import asyncio
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any

import aiohttp

TOKENS_BEFORE, ANSWER_TOKENS = 32, 96


async def ready_replicas(session: aiohttp.ClientSession) -> list[dict[str, Any]]:
    """Waits until both serve."""
    while True:
        async with session.get("/cluster", raise_for_status=True) as response:
            [model] = (await response.json())["models"]
        replicas: list[dict[str, Any]] = model["replicas"]
        if all(replica["state"] == "ready" for replica in replicas):
            return replicas
        await asyncio.sleep(0.2)


async def stream(session: aiohttp.ClientSession, number: int, arrivals: list[float]) -> None:
    body = {"model": "model", "prompt": f"Story {number}: once upon a time", "max_tokens": ANSWER_TOKENS}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b'data: {"error"'):
                sys.exit(f"A stream failed: {line.decode()}")
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())


async def measure(session: aiohttp.ClientSession, num_streams: int) -> tuple[float, float, int]:
    """The longest gap before the kill and from it on, and the streams that the killed replica had."""
    await ready_replicas(session)
    arrivals: list[list[float]] = [[] for _ in range(num_streams)]
    streams = asyncio.gather(*(stream(session, number, own) for number, own in enumerate(arrivals)))
    while min(map(len, arrivals)) < TOKENS_BEFORE and not streams.done():
        await asyncio.sleep(0.001)
    victim = max(await ready_replicas(session), key=lambda replica: replica["running"])
    if not victim["running"]:
        sys.exit("The streams were over before the kill. Give a slower model.")
    killed_at = time.perf_counter()
    os.kill(victim["ranks"][0]["pid"], signal.SIGKILL)
    await streams
    gaps = [(later > killed_at, later - earlier) for own in arrivals for earlier, later in pairwise(own)]
    before, after = (max(gap for is_after, gap in gaps if is_after == side) for side in (False, True))
    return before, after, victim["running"]


async def run(port: int, options: argparse.Namespace) -> None:
    gaps = []
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        for number in range(1, options.runs + 1):
            before, after, moved = await measure(session, options.streams)
            gaps.append(after)
            print(f"run {number}: {moved} streams moved; longest gap {after:.2f} s, and {before:.2f} s before the kill")
    print(f"longest gap: median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--name", "model", "--replicas", "2", "--device", options.device, "--port", str(port)]
    serve = [sys.executable, "-m", "shardline.cluster.cli", "serve", options.target, *flags]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as command:
        try:
            assert command.stdout is not None
            if not any(line.startswith("curl ") for line in command.stdout):
                sys.exit("The server did not start.")
            asyncio.run(run(port, options))
        finally:
            command.terminate()


if __name__ == "__main__":
    main()
