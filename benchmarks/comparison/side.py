"""One side's process: starts an engine, runs batches on it, and appends a line of JSON to a file after each."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol


class Batch(NamedTuple):
    """Distinct random prompts, submitted together and answered greedily at full length."""

    requests: int
    input_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        return f"{self.requests}x{self.input_tokens}/{self.output_tokens}"

    def warm_up(self) -> "Batch":
        """vLLM compiles some kernels at their first use, and chooses them by the size of the step."""
        return Batch(min(self.requests, 32), min(self.input_tokens, 128), 4)


@dataclass(frozen=True)
class Job:
    side: str
    model: str
    device: str
    is_fp8: bool
    max_seq_len: int
    memory_fraction: float | None
    max_running: int | None
    kv_tokens: int | None
    kv_bytes: int | None
    """The same limit as `kv_tokens`, as vLLM takes it."""
    batches: list[Batch]


class Engine(Protocol):
    detail: str
    memory_fraction: float
    kv_tokens: int
    weight_bytes: int | None

    def run(self, batch: Batch) -> float:
        """Seconds from the first request to the last token."""

    def close(self) -> None: ...


def start(job: Job) -> Engine:
    if job.side == "vllm":
        from comparison.vllm_engine import VllmEngine

        return VllmEngine(job)
    from comparison.shardline_engine import ShardlineEngine

    return ShardlineEngine(job)


def main() -> None:
    job, notes = Job(**json.loads(Path(sys.argv[1]).read_text())), Path(sys.argv[2])

    def note(**facts: object) -> None:
        with notes.open("a") as file:
            print(json.dumps({"ended": time.time(), **facts}), file=file)

    batches = [Batch(*batch) for batch in job.batches]
    engine = start(job)
    try:
        engine.run(Batch(1, 128, 1))
        note(**{name: getattr(engine, name) for name in ("detail", "memory_fraction", "kv_tokens", "weight_bytes")})
        for batch in sorted({batch.warm_up() for batch in batches}):
            engine.run(batch)
        for batch in batches:
            note(batch=str(batch), tokens=batch.requests * batch.output_tokens, seconds=engine.run(batch))
    finally:
        engine.close()
