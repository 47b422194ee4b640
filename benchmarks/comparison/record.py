"""What one side has measured for one model and dtype, in a JSON file that is rewritten with every figure."""

import statistics
from pathlib import Path

from pydantic import BaseModel

RESULTS = Path(__file__).parents[1] / "results"
SIDES = {"shardline": "Shardline", "tensorrt_only": "TensorRT only", "vllm": "vLLM"}


class Run(BaseModel):
    tokens: int
    seconds: float
    gpu_idle: float | None
    """The share of the time with no kernel running, by NVML. None if the run was too short to tell."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


class Record(BaseModel):
    detail: str = ""
    gpu: str | None = None
    memory_fraction: float | None = None
    kv_tokens: int | None = None
    weight_bytes: int | None = None
    peak_host_bytes: int = 0
    first_token_seconds: dict[str, float] = {}
    """From the launch of the process, with its compile caches cold or warm."""
    runs: dict[str, list[Run]] = {}
    """By batch. Measuring a batch again replaces its runs."""

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1) + "\n")
        partial.replace(path)

    def tokens_per_second(self, batch: object) -> float | None:
        runs = self.runs.get(str(batch))
        return statistics.median_high(run.tokens_per_second for run in runs) if runs else None


def record_path(results: Path, model_name: str, dtype: str, side: str) -> Path:
    return results / f"{model_name}-{dtype}-{side}.json"
