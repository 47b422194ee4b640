"""What one side has measured for one model and dtype, in a JSON file that is rewritten with every figure."""

from pathlib import Path

from pydantic import BaseModel

from shardline.cluster.bench.report import Percentiles

SIDES = {"shardline": "Shardline", "vllm": "vLLM"}


class Run(BaseModel):
    requests: int
    output_tokens: int
    seconds: float
    first_token_ms: Percentiles
    gap_ms: Percentiles | None
    """The time between the chunks of a stream, or None if every answer came in one."""
    longest_gap_ms: float | None
    client_load: float
    """The share of a core that the client's busiest process used. Near 1, the client was the limit."""
    late_compilations: list[str] = []
    """The kernels that vLLM compiled or loaded during the run, which then understates its speed."""

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds

    @property
    def requests_per_second(self) -> float:
        return self.requests / self.seconds


class Logprobs(BaseModel):
    """The part of a completion's `logprobs` that is compared."""

    tokens: list[str]
    top_logprobs: list[dict[str, float]]


class HostMemory(BaseModel):
    """The most bytes that one process of a server has held."""

    private: int = 0
    resident: int = 0
    """This adds pinned memory, and the mapped pages of libraries and of weights."""


class StepCost(BaseModel):
    """The processor time for each token of a request that is served alone. A process that spins counts in full."""

    rank_ms: float
    server_ms: float
    """This adds all the other processes, which work while the rank does."""


class Record(BaseModel):
    """Measuring something again replaces its entry, and leaves the others."""

    setups: list[str] = []
    """Each card and set of options that these figures were measured with."""
    start_seconds: dict[str, float] = {}
    """The time from launch to the first token, with cold or warm compile caches."""
    kernels: list[str] = []
    """What vLLM's log says that it chose."""
    host_memory: HostMemory = HostMemory()
    step_cost: StepCost | None = None
    logprobs: dict[int, Logprobs] = {}
    """The keys are the lengths of the prompts."""
    rows: dict[str, Run] = {}
    capacity: Run | None = None
    poisson: dict[str, Run] = {}
    """The keys give the rate and the duration, so only equal loads are compared."""

    @classmethod
    def read(cls, path: Path) -> "Record":
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1) + "\n")
        partial.replace(path)
