"""The time to first token of urgent requests, on an idle replica and under a flood of a lower priority.

    python benchmarks/priorities.py [MODEL] [--flood 2048] [--tokens 1000] [--urgent 100] [--device cuda]

The engine runs in this process, on random weights. The flood is more than the replica can run, and is kept topped up.
The urgent requests go one at a time, and each takes two or three of the flood's steps.
"""

import argparse
import time
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from shardline.cluster.bench.report import Percentiles
from shardline.models.sharding import RankMapping
from shardline.workers.engine.rank import Rank
from shardline.workers.requests import Output, Request, SamplingParams
from shardline.workers.settings import RankPlacement, ReplicaSettings

URGENT_TOKENS, FLOOD_ANSWER_TOKENS = 128, 256


class Client:
    def __init__(self, rank: Rank, vocab_size: int, flood_tokens: int) -> None:
        self._rank, self._vocab_size, self._flood_tokens = rank, vocab_size, flood_tokens
        self._outputs, self._ids, self._chance = SimpleQueue[tuple[float, Output]](), count(), np.random.default_rng(0)
        self._flood: set[int] = set()
        self.stamps: list[float] = []
        """When each output came."""
        rank.start(lambda output: self._outputs.put((time.perf_counter(), output)))

    def flood(self, requests: int) -> None:
        self._flood |= {self._submit(self._flood_tokens, FLOOD_ANSWER_TOKENS, priority=1) for _ in range(requests)}

    def urgent_seconds(self) -> float:
        """Under a flood, the request is sent at a random moment of a step. Some then just miss the next one's plan."""
        if self._flood:
            began = time.perf_counter()
            self._read()
            time.sleep(self._chance.uniform(0, time.perf_counter() - began))
        began, urgent = time.perf_counter(), self._submit(URGENT_TOKENS, 1, priority=0)
        while urgent not in self._read():
            pass
        return self.stamps[-1] - began

    def _submit(self, length: int, max_tokens: int, priority: int) -> int:
        prompt = self._chance.integers(self._vocab_size, size=length, dtype=np.int32)
        request = Request(next(self._ids), prompt, max_tokens, SamplingParams(), frozenset(), priority=priority)
        self._rank.submit([request])
        return request.id

    def _read(self) -> set[int]:
        """Waits for an output, and returns the requests that it ends."""
        stamp, output = self._outputs.get()
        self.stamps.append(stamp)
        if errors := [each.error for each in output.finishes if each.reason == "error"]:
            raise SystemExit(f"A request failed: {errors[0]}")
        ended = {each.request_id for each in output.finishes}
        self.flood(len(ended & self._flood))
        return ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=str(Path(__file__).resolve().parent / "llama-3.1-8b"))
    for flag, default in (("flood", 2048), ("tokens", 1000), ("urgent", 100)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    asked = parser.parse_args()
    context = max(asked.tokens, URGENT_TOKENS) + FLOOD_ANSWER_TOKENS
    settings = ReplicaSettings(asked.model, asked.device, random_weights=True, max_seq_len=context)
    rank = Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda line: None)
    try:
        client = Client(rank, settings.open_checkpoint().config.vocab_size, asked.tokens)
        idle = np.array([client.urgent_seconds() for _ in range(asked.urgent)])
        print(f"An idle first token, p50 / p90 / p99: {Percentiles.in_ms(idle)} ms.", flush=True)
        client.flood(asked.flood)
        client.stamps.clear()
        flooded = np.array([client.urgent_seconds() for _ in range(asked.urgent)])
    finally:
        rank.close()
    print(f"Under the flood, p50 / p90 / p99: {Percentiles.in_ms(flooded)} ms.")
    steps = np.diff(client.stamps)
    print(f"A step of the flood, p50 / p90 / p99: {Percentiles.in_ms(steps)} ms.")
    bound = 2 * np.percentile(idle, 99) + 3 * np.median(steps)
    print(f"Twice the idle p99 and three median steps come to {1000 * bound:,.1f} ms.")


if __name__ == "__main__":
    main()
