"""The host's time for one step, as the queue and the contexts grow. Needs no GPU and no model.

    python benchmarks/scheduler.py

Each figure is the processor time to plan and retire one step of 256 decodes, the median of 200 steps. The contexts
differ in length, so that some need a new block in every step. Llama has one cache group, and Gemma-3-12B has six.
Qwen3.6-35B-A3B has one, and recurrent states. Then come the times for a whole request of 1,000 tokens that ends at its
first token: its admission, its chunks, its snapshots and its release, once the cache has begun to evict.
"""

import math
import statistics
import time

import numpy as np

from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.kv_cache.hybrid import make_cache_manager
from shardline.workers.requests import Request, SamplingParams
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.scheduler.chunked_prefill import Chunker
from shardline.workers.scheduler.scheduler import Scheduler
from shardline.workers.scheduler.slots import Slots
from shardline.workers.step_plan import StepResult

RUNNING, STEPS, BLOCK_SIZE, VOCABULARY = 256, 200, 16, 128_256
GEOMETRIES = {
    "Llama": CacheGeometry([None], BLOCK_SIZE, lookahead=8192),
    "Gemma": CacheGeometry([None, *[1024] * 5], BLOCK_SIZE, lookahead=8192),
    "Qwen3.6": CacheGeometry([None], BLOCK_SIZE, lookahead=8192, state_blocks=[215]),
}


def scheduler_for(geometry: CacheGeometry, longest: int) -> Scheduler:
    cache = make_cache_manager(geometry, RUNNING * geometry.peak_blocks(longest), RUNNING, prefix_cache=True)
    slots = Slots(cache, longest, penalty_rows=0)
    return Scheduler(slots, Chunker(Buckets({RUNNING: 1.0, 4096: 16.0}), math.inf), VOCABULARY, num_stages=1)


def step_seconds(geometry: CacheGeometry, waiting: int, context: int) -> float:
    chance, longest = np.random.default_rng(0), 2 * context + 10_000
    scheduler = scheduler_for(geometry, longest)
    for number in range(RUNNING + waiting):
        prompt = chance.integers(VOCABULARY, size=context + number if number < RUNNING else 128, dtype=np.int32)
        scheduler.add(Request(number, prompt, longest, SamplingParams(), frozenset()))
    times: list[float] = []
    while len(times) < STEPS:
        drawn, began = chance.integers(VOCABULARY, size=RUNNING, dtype=np.int32), time.thread_time()
        plan = scheduler.schedule()
        assert plan is not None
        scheduler.retire(plan, StepResult(drawn[: len(plan.sampled)]))
        if len(plan.token_ids) == len(plan.sampled) == RUNNING:
            times.append(time.thread_time() - began)
    return statistics.median(times)


def request_seconds(geometry: CacheGeometry) -> float:
    chance, scheduler, times = np.random.default_rng(0), scheduler_for(geometry, 1001), list[float]()
    for first in range(0, 3 * RUNNING, RUNNING):
        for number, prompt in enumerate(chance.integers(VOCABULARY, size=(RUNNING, 1000), dtype=np.int32), first):
            scheduler.add(Request(number, prompt, 1, SamplingParams(), frozenset()))
        began = time.thread_time()
        while plan := scheduler.schedule():
            scheduler.retire(plan, StepResult(np.zeros_like(plan.sampled)))
        times.append(time.thread_time() - began)
    return times[-1] / RUNNING


if __name__ == "__main__":
    for name, geometry in GEOMETRIES.items():
        for waiting, context in [(400, 1000), (4000, 1000), (400, 10_000)]:
            seconds = step_seconds(geometry, waiting, context)
            print(f"{name}, {waiting:,} waiting, contexts of {context:,}: {seconds * 1e6:.0f} us a step")
        print(f"{name}: {request_seconds(geometry) * 1e6:.0f} us a request")
