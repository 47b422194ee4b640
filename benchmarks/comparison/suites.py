"""The rows that each model is compared on, and the ratios that Shardline aims for."""

from dataclasses import dataclass

from comparison.side import Batch

MAX_SEQ_LEN = 4096
CURVE = [Batch(requests, 128, 128) for requests in (1, 32, 128, 256, 512)]
START_TARGETS = {"cold": 1 / 3, "warm": 1 / 4}
"""The most of vLLM's time to the first token."""
IDLE_TARGET = 0.03
HOST_BYTES_OVER_WEIGHTS = 2e9


@dataclass(frozen=True)
class Row:
    batch: Batch
    targets: dict[str, float]
    """By dtype, in times vLLM's output tokens a second."""
    runs: int = 1
    """The figure is the median of three, or the better of two."""


@dataclass(frozen=True)
class Suite:
    rows: list[Row]
    mean_targets: dict[str, float]
    max_running: int | None = None
    kv_tokens: int | None = None


LLAMA = Suite(
    [
        Row(Batch(1, 128, 512), {"bf16": 1.10, "fp8": 1.25}),
        Row(Batch(32, 128, 256), {"bf16": 1.00, "fp8": 1.00}),
        Row(Batch(2048, 128, 128), {"bf16": 1.10, "fp8": 1.30}, runs=3),
        Row(Batch(512, 1000, 1000), {"bf16": 1.00, "fp8": 1.00}),
        Row(Batch(256, 2048, 128), {"bf16": 0.95, "fp8": 0.90}),
    ],
    {"bf16": 1.05, "fp8": 1.10},
)
# The limits spare vLLM graphs that these rows never use. A first run may meet expert kernels it has yet to compile.
QWEN = Suite(
    [Row(Batch(1, 128, 512), {"bf16": 0.8}), Row(Batch(32, 128, 256), {"bf16": 0.8}, runs=2)],
    mean_targets={},
    max_running=32,
    kv_tokens=32_768,
)
SUITES = {"llama-3.1-8b": LLAMA, "qwen3-30b-a3b": QWEN}


def suite_of(model_name: str) -> Suite:
    """Any other model gets Llama's rows, and has no targets."""
    return SUITES.get(model_name) or Suite([Row(row.batch, {}, row.runs) for row in LLAMA.rows], {})
