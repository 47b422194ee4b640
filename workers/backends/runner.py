"""The seam between the engine loop and a backend."""

from typing import Protocol

from shardline.models.arrays import Floats, Masks
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.lora import AdapterMatrices
from shardline.models.nn.tower import Tower
from shardline.workers.kv_cache.sizing import CacheSize
from shardline.workers.kv_transfer.transport import KvPool
from shardline.workers.scheduler.buckets import Buckets
from shardline.workers.speculation.draft_model import DraftCheckpoint
from shardline.workers.step_plan import StepPlan, StepResult


class Step(Protocol):
    """A launched step. Steps finish in the order of their launch."""

    def is_done(self) -> bool: ...

    def result(self) -> StepResult:
        """Waits for the step."""


class Runner(Protocol):
    """Runs one rank's part of each step. It is made with its weights loaded, and serves once it has a cache."""

    @property
    def detail(self) -> str: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def steps_in_flight(self) -> int:
        """How many steps the engine should launch before it waits for the oldest."""

    @property
    def pool(self) -> KvPool:
        """The KV pool, which exists once the cache is open."""

    def load_adapter(self, number: int, matrices: AdapterMatrices) -> None:
        """Puts an adapter in a slot that no step in flight uses. Steps may run meanwhile, on another thread."""

    def load_tower(self, tower: Tower, reader: WeightReader | None) -> None:
        """Gets ready to run the `encodings` of plans. It comes before the cache is sized."""

    def load_draft(self, draft: DraftCheckpoint) -> CacheSize:
        """Loads a draft model and opens its cache, on the last stage's first rank. It comes before `free_bytes`."""

    def free_bytes(self) -> int:
        """Returns the memory that this rank can give to its KV pool."""

    def open_cross_cache(self, num_inputs: int) -> None:
        """Makes room for the keys and values of an encoder's inputs. It comes before `open_cache`. Collective."""

    def open_cache(self, num_blocks: int, max_seq_len: int) -> Buckets:
        """Allocate the KV pool and finish getting ready. Collective."""

    def time_all_reduce(self) -> float:
        """Check that the backend's collectives sum over all ranks, and return the seconds one takes. Collective."""

    def forward(self, plan: StepPlan) -> None:
        """Launch the first half of a step. `sample` follows before the next."""

    def sample(self, plan: StepPlan, masks: Masks | None) -> Step:
        """Launch the head and the sampling, if this is the last stage."""

    def logits(self, num_rows: int) -> Floats:
        """Returns [rows, vocabulary] of the last step that sampled, on the last stage. It waits for the device."""

    def close(self) -> None: ...
