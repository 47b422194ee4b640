"""What a running model still delivers at three times the load that it can carry.

    shardline serve benchmarks/disaggregated.yaml
    python benchmarks/overload.py

The peak is the rate of completed requests with enough clients that each wait for their answer. Then requests arrive
at three times that rate whatever the server does. Both are counted over the same time, after a ramp.
"""

import argparse
import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

import aiohttp
import numpy as np

OVERLOAD = 3


class Load:
    def __init__(self, session: aiohttp.ClientSession, options: argparse.Namespace, model: str) -> None:
        self._session, self._options, self._model = session, options, model
        self._random = np.random.default_rng()
        self._statuses: Counter[int] = Counter()

    async def closed_loop(self) -> None:
        async def client() -> None:
            while True:
                await self._ask()

        await asyncio.gather(*(client() for _ in range(self._options.clients)))

    async def open_loop(self, per_second: float) -> None:
        due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while True:
                requests.create_task(self._ask())
                due += self._random.exponential(1 / per_second)
                await asyncio.sleep(due - time.monotonic())

    async def measure(self, name: str, offer: Callable[[], Coroutine[Any, Any, None]]) -> float:
        """Completed requests a second."""
        offering = asyncio.create_task(offer())
        await asyncio.sleep(self._options.ramp)
        self._statuses.clear()
        if (await asyncio.wait([offering], timeout=self._options.seconds))[0]:
            offering.result()
        rate = self._statuses[200] / self._options.seconds
        print(f"{name}: {rate:.1f} requests/s, {rate * self._options.osl:,.0f} output tok/s, {dict(self._statuses)}")
        offering.cancel()
        await asyncio.wait([offering])
        return rate

    async def _ask(self) -> None:
        prompt = self._random.integers(3, 256, self._options.isl).tolist()
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": self._options.osl,
            "temperature": 0,
            "ignore_eos": True,
        }
        async with self._session.post("/v1/completions", json=body) as response:
            await response.read()
            self._statuses[response.status] += 1


async def run(options: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(options.url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def describe() -> Any:
            async with session.get("/cluster") as response:
                return (await response.json())["models"][0]

        model = await describe()
        for pair in (model["precheck"] or {}).get("pairs", []):
            milliseconds = pair["measured_bytes"] * 8 / pair["bandwidth_gbps"] / 1e6
            moved = f"{pair['measured_bytes'] / 1e6:.0f} MB by {pair['transport']} in {milliseconds:.1f} ms"
            print(
                f"precheck: {pair['seconds']:.2f} s; {moved}; one block with its calls in {pair['latency_ms']:.1f} ms"
            )
        load = Load(session, options, model["name"])
        peak = await load.measure("peak", load.closed_loop)
        overloaded = await load.measure(f"{OVERLOAD} x overload", lambda: load.open_loop(OVERLOAD * peak))
        print(f"kept {overloaded / peak:.0%} of the peak; transfers: {(await describe())['transfers']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    for flag, default in (("isl", 512), ("osl", 64), ("clients", 256), ("ramp", 6), ("seconds", 15)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
