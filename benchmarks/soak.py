"""Thousands of mixed requests, some abandoned at a random moment: are there errors, and do blocks or memory leak?

    python benchmarks/soak.py [TARGET] [--requests 5000] [--clients 16]

It starts the server itself. Without a TARGET, that is a model of two small layers with random weights and SmolLM2's
tokenizer, on one prefill and two decode replicas. It exits with 1 if a request failed or a block is still in use.
"""

import argparse
import asyncio
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from shardline.models.hub import open_checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
IMPATIENT = 0.25
ROWS = 10
SETTLE_SECONDS = 20
WORDS = ["red", "green", "river", "stone", "window", "quickly", "seven", "聪明"]

Json = dict[str, Any]


def write_topology(folder: Path) -> Path:
    shutil.copytree(open_checkpoint(TOKENIZER).folder, folder / "small", ignore=shutil.ignore_patterns("*.safetensors"))
    config = folder / "small/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SMALL))
    model = {
        "name": "small",
        "checkpoint": "./small",
        "weights": "random",
        "prefill": {},
        "decode": {"replicas": 2},
        "kv_cache": {"max_tokens": 1024},  # Few enough that blocks are evicted and requests preempted.
        "transfer": {"local_prefill_below": 48},
    }
    path = folder / "soak.json"
    path.write_text(json.dumps({"version": 1, "models": [model]}))
    return path


def make_request(draw: random.Random) -> tuple[str, Json]:
    text = " ".join(draw.choices(WORDS, k=draw.choice([2, 20, 100])))
    length = draw.randint(1, 16)
    prompt = {"prompt": text, "max_tokens": length}
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    schema = {"properties": {f"key{draw.randrange(10**6)}": {"type": "integer"}}}  # No cache has seen it.
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    kinds: list[tuple[str, Json]] = [
        ("/v1/completions", prompt | {"temperature": 0}),
        ("/v1/completions", prompt | {"n": 2, "logprobs": 2, "stop": ["ing"]}),
        ("/v1/chat/completions", chat | {"top_k": 20, "repetition_penalty": 1.1}),
        ("/v1/chat/completions", chat | {"temperature": 0, "structured_outputs": {"json": schema}}),
        ("/v1/chat/completions", chat | {"temperature": 0, "tools": tools, "tool_choice": "required"}),
        ("/v1/messages", chat | {"temperature": 0}),
        ("/v1/responses", {"input": text, "max_output_tokens": length, "temperature": 0}),
    ]
    path, body = draw.choice(kinds)
    return path, body | {"stream": draw.random() < 0.6}


def has_ended_well(stream: bytes) -> bool:
    last_events = (b"data: [DONE]", b"event: message_stop", b"event: response.completed", b"event: response.incomplete")
    return any(event in stream for event in last_events) and b'data: {"error"' not in stream


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process) -> None:
        self.outcomes: Counter[str] = Counter()
        self._session, self._server = session, server
        self._draw = random.Random(0)
        self._seconds = 0.1
        """How long the last whole answer took."""

    async def describe(self) -> Any:
        async with self._session.get("/cluster") as response:
            return (await response.json())["models"][0]

    async def send(self, model: str, requests: int, clients: int) -> None:
        async def client() -> None:
            for _ in unsent:
                self.outcomes[await self._ask(model)] += 1

        unsent = iter(range(requests))
        await asyncio.gather(*(client() for _ in range(clients)))

    async def megabytes(self) -> dict[str, float]:
        """Resident memory, by the job of the processes."""
        jobs = {rank["pid"]: each["name"] for each in (await self.describe())["replicas"] for rank in each["ranks"]}
        sizes: dict[str, float] = dict.fromkeys(["gateway", "controller", *jobs.values(), "rest"], 0.0)
        for process in [self._server, *self._server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                title = "".join(process.cmdline()[:1])  # Ray names a worker after its actor.
                job = next((job for job in ("gateway", "controller") if f":{job.title()}" in title), "rest")
                sizes[jobs.get(process.pid, job)] += process.memory_info().rss / 2**20
        return sizes

    async def blocks_left(self) -> int:
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            in_use: int = sum(replica["kv_blocks"]["in_use"] for replica in (await self.describe())["replicas"])
            if not in_use or time.monotonic() > deadline:
                return in_use
            await asyncio.sleep(0.1)

    async def _ask(self, model: str) -> str:
        path, body = make_request(self._draw)
        patience = self._draw.uniform(0, self._seconds) if self._draw.random() < IMPATIENT else None
        started = time.monotonic()
        try:
            async with (
                asyncio.timeout(patience) as waiting,
                self._session.post(path, json={"model": model, **body}) as response,
            ):
                answer = await response.read()
        except (TimeoutError, aiohttp.ClientError) as error:
            return "abandoned" if waiting.expired() else f"error: {error!r}"
        self._seconds = time.monotonic() - started
        if response.status == 200 and (not body["stream"] or has_ended_well(answer)):
            return "answered"
        return f"error: {response.status} on {path}: {answer[-200:]!r}"


async def run(url: str, server: subprocess.Popen[bytes], requests: int, clients: int) -> bool:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        soak = Soak(session, psutil.Process(server.pid))
        model, started = (await soak.describe())["name"], time.monotonic()
        for row in range(ROWS + 1):
            await soak.send(model, requests * row // ROWS - soak.outcomes.total(), clients)
            sizes = await soak.megabytes()
            if row == 0:
                print("requests  seconds", *(f"{job:>10}" for job in sizes), " (resident MiB)")
            figures = (f"{size:10.1f}" for size in sizes.values())
            print(f"{soak.outcomes.total():8} {time.monotonic() - started:8.0f}", *figures, flush=True)
        blocks, described = await soak.blocks_left(), await soak.describe()
    errors = {outcome: count for outcome, count in soak.outcomes.items() if outcome.startswith("error")}
    restarts = sum(replica["restarts"] for replica in described["replicas"])
    print(
        f"answered {soak.outcomes['answered']}, abandoned {soak.outcomes['abandoned']}, errors {sum(errors.values())}"
    )
    print(f"blocks in use {blocks}, restarts {restarts}, transfers {described['transfers']}")
    for outcome, count in errors.items():
        print(f"{count} x {outcome}")
    return not (errors or blocks or restarts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", nargs="?", help="a chat model or a topology file, whose first model is asked")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        target = options.target or write_topology(Path(folder))
        command = [sys.executable, "-m", "shardline.cluster.cli", "serve", str(target), "--port", str(port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                if not any(line.startswith(b"curl ") for line in server.stdout or ()):
                    sys.exit("The server did not start.")
                is_sound = asyncio.run(run(f"http://127.0.0.1:{port}", server, options.requests, options.clients))
            finally:
                server.terminate()
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
