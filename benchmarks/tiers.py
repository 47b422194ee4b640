"""What each tier of the KV cache saves long conversations that return one at a time, and what it costs other work.

    python benchmarks/tiers.py [MODEL] [--tier host] [--conversations 16] [--tokens 24000] [--cache-tokens 128000]

The engine runs in this process, on random weights. The device's cache is too small for the conversations together, so
each has been evicted from it by the time it returns. Without a tier its second turn is then computed whole, as a new
prompt is. The disk's files were just written, and are in the page cache. The other work has no prefix to reuse.
"""

import argparse
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardline.cluster.bench.in_process import Driver
from shardline.cluster.bench.workload import Workload
from shardline.models.arrays import Ints
from shardline.models.sharding import ModelShard, RankMapping
from shardline.workers.engine.rank import Rank
from shardline.workers.kv_cache.sizing import bytes_per_token
from shardline.workers.requests import CacheHit, Request
from shardline.workers.settings import RankPlacement, ReplicaSettings

TURN_TOKENS = 32
PAUSE_SECONDS = 0.05
RECOMPUTED = 3
"""This many conversations are timed without a tier."""
WORKLOADS = ["32x128/256", "96x1000/128"]


class ConversationDriver(Driver):
    _prompt: Ints | None = None

    def ask(self, prompt: Ints) -> tuple[float, int]:
        """Returns the milliseconds to the first token, and how many of the prompt's tokens were cached."""
        self._prompt = prompt
        milliseconds, self._prompt = self.run(Workload(1, len(prompt), 1)).ttft_ms.p50, None
        time.sleep(PAUSE_SECONDS)
        extras = (each for _, output in self._log for each in output.extras)
        return milliseconds, sum(each.num_tokens for each in extras if isinstance(each, CacheHit))

    def _make_requests(self, workload: Workload) -> list[Request]:
        requests = super()._make_requests(workload)
        return requests if self._prompt is None else [replace(requests[0], token_ids=self._prompt)]


def measure(name: str, settings: ReplicaSettings, prompts: Ints, workloads: list[Workload]) -> None:
    began = time.perf_counter()
    with closing(Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda _: None)) as rank:
        print(f"{name}: started in {time.perf_counter() - began:.1f} s", flush=True)
        driver = ConversationDriver(rank, settings.open_checkpoint())
        driver.run(workloads[0].warm_up())
        if settings.offloads_kv:
            first_turns = [driver.ask(prompt[:-TURN_TOKENS])[0] for prompt in prompts]
            print(f"{name}: a first turn's first token in {np.median(first_turns):,.0f} ms at the median")
        milliseconds, cached = np.array([driver.ask(prompt) for prompt in prompts]).T
        print(
            f"{name}: a second turn's first token in {np.median(milliseconds):,.0f} ms at the median and "
            f"{milliseconds.max():,.0f} at worst, with {cached.sum() / prompts.size:.1%} of the tokens cached"
        )
        for workload in workloads:
            print(f"{name}: {workload} at {driver.run(workload).output_tokens_per_second:,.0f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=str(Path(__file__).resolve().parent / "llama-3.1-8b"))
    for flag, default in (("conversations", 16), ("tokens", 24_000), ("cache-tokens", 128_000)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tier", choices=["none", "host", "disk"], action="append", help="By default, all three.")
    parser.add_argument("--workload", action="append", help=f"The other work. By default, {' and '.join(WORKLOADS)}.")
    asked = parser.parse_args()
    plain = ReplicaSettings(
        asked.model, asked.device, random_weights=True, max_seq_len=asked.tokens + 1, max_kv_tokens=asked.cache_tokens
    )
    config, workloads = plain.open_checkpoint().config, [*map(Workload.parse, asked.workload or WORKLOADS)]
    prompts = np.random.default_rng(0).integers(
        config.vocab_size, size=(asked.conversations, asked.tokens), dtype=np.int32
    )
    room = round(1.02 * prompts.size * bytes_per_token(plain, ModelShard.whole(config)))
    with tempfile.TemporaryDirectory() as folder:
        tiers = {
            "none": plain,
            "host": replace(plain, host_cache_bytes=room),
            "disk": replace(plain, disk_cache_path=folder, disk_cache_bytes=room),
        }
        for name in asked.tier or tiers:
            measure(name, tiers[name], prompts[:RECOMPUTED] if name == "none" else prompts, workloads)


if __name__ == "__main__":
    main()
