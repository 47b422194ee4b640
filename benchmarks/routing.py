"""Multi-turn chats over two replicas: the router against round robin, in prefix hits and time to first token.

    shardline serve benchmarks/routing.yaml
    python benchmarks/routing.py

The server has no round robin, so the benchmark does that itself, over two models of one replica each. A chat sends its
whole history again at each turn, and pauses for a random time in between.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from itertools import cycle

import aiohttp
import numpy as np

ANSWER_TOKENS = 16
PAUSE_SECONDS = 1.0


async def chat(session: aiohttp.ClientSession, models: Iterator[str], options: argparse.Namespace) -> list[list[float]]:
    """For each turn: prompt tokens, cached tokens, and seconds to the first token."""
    random, prompt, turns = np.random.default_rng(), list[int](), []
    for _ in range(options.turns):
        await asyncio.sleep(random.uniform(0, 2 * PAUSE_SECONDS))
        prompt += random.integers(3, 256, options.turn_tokens).tolist()
        body = {"model": next(models), "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            events = [(time.perf_counter(), line) async for line in response.content if line.startswith(b"data: {")]
        usage = json.loads(events[-1][1].removeprefix(b"data: "))["usage"]
        turns.append([len(prompt), usage["prompt_tokens_details"]["cached_tokens"], events[0][0] - sent])
    return turns


async def run(options: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(options.url) as session:
        for name, models in (("router", cycle(["routed"])), ("round robin", cycle(["first", "second"]))):
            chats = await asyncio.gather(*(chat(session, models, options) for _ in range(options.chats)))
            prompts, cached, seconds = np.concatenate(chats).T
            mean, median, slow = 1000 * seconds.mean(), *(1000 * np.percentile(seconds, [50, 90]))
            hits = cached.sum() / prompts.sum()
            print(
                f"{name}: {hits:.1%} of prompt tokens cached; TTFT mean {mean:.0f}, p50 {median:.0f}, p90 {slow:.0f} ms"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    for flag, default in (("chats", 16), ("turns", 6), ("turn-tokens", 768)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
