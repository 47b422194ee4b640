"""What a replica is asked to be, where its ranks run, and what it turned out to be once started."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import psutil

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.config import DType, HeadMethod, ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.registry import Claims
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import Layout
from shardline.workers.requests import AdapterSettings as AdapterSettings
from shardline.workers.step_plan import LOOKUP_WINDOW, PROMPT_SCORING_ROWS

Device = Literal["cuda", "cpu"]
Quantization = Literal["fp8", "none"]
SpeculationMethod = Literal["lookup", "draft", HeadMethod]


@dataclass(frozen=True)
class LoraSettings:
    max_loaded: int = 8
    max_rank: int = 64


@dataclass(frozen=True)
class SpeculationSettings:
    max_tokens: int = 15
    """The most that are guessed for one request in one step. It is 0 in a prefill pool, which fills a head's cache."""
    draft: str | None = None
    """The checkpoint of a model that guesses, or of an EAGLE-3 draft."""
    draft_revision: str | None = None
    head: HeadMethod | None = None
    """The kind of draft head that guesses. With neither this nor a draft, guesses are looked up in the request."""
    adaptive: bool = True
    """Whether the number of guesses follows what pays. Otherwise it is `max_tokens` wherever there is room."""

    @property
    def method(self) -> SpeculationMethod:
        return self.head or ("draft" if self.draft else "lookup")


@dataclass(frozen=True)
class ReplicaSettings:
    """The settings that every rank of a replica shares. A field left at None is chosen at start."""

    checkpoint: str
    """A Hub id or the absolute path of a folder. Each rank resolves it on its own node."""
    device: Device
    revision: str | None = None
    config_overrides: str = ""
    """A JSON object that is laid over the checkpoint's config.json."""
    random_weights: bool = False
    loads_weights: bool = True
    """Without weights a replica cannot serve, but it has its KV pool and can be prechecked."""
    transfers_kv: bool = False
    dtype: DType | None = None
    quantization: Quantization | None = None
    """fp8: the layers' projections compute in FP8, weights and activations, quantised at load if need be.
    none: in `dtype`, widening an FP8 checkpoint. None: as it is stored, for a decoder on a GPU."""
    kv_dtype: Literal["fp8"] | None = None
    """Without it, KV is kept in the dtype that the model computes in."""
    tensorrt_only: bool = False
    """Use TensorRT for every dense operation that it can express, even where other kernels are faster."""
    symmetric_memory: bool = False
    """Try NCCL's symmetric memory at start, and use it for small all-reduces if it is correct and faster."""
    layout: Layout = field(default_factory=Layout)
    gpus_per_rank: float = 1.0
    gpu_memory_fraction: float = 0.96
    """How much of its share of a GPU a rank may fill. Serving allocates no more, but a new peer does."""
    cpu_threads: int | None = None
    """BLAS threads of each CPU rank; by default the cores divided by the replica's ranks."""
    max_seq_len: int | None = None
    block_size: int = 16
    max_kv_tokens: int | None = None
    prefix_cache: bool = True
    host_cache_bytes: int = 0
    """The host memory in which the replica's ranks together keep KV for later requests."""
    disk_cache_path: str | None = None
    """The absolute path of a folder, on each of the replica's nodes, in which they keep `disk_cache_bytes` of it."""
    disk_cache_bytes: int = 0
    max_running: int | None = None
    """Requests that hold KV blocks at one time."""
    max_penalized: int = 256
    """How many of those may have penalties or a logit_bias. Each takes a row of 4 bytes for every token id."""
    max_step_tokens: int | None = None
    """The token budget of one step."""
    adapters: tuple[AdapterSettings, ...] = ()
    lora: LoraSettings | None = None
    """The room for adapters that requests bring. A replica that has it has no `adapters` of its own."""
    speculation: SpeculationSettings | None = None
    decode_guesses: int = field(default=0, compare=False)
    """For a prefill replica, the most tokens that the decode pool guesses. Recurrent states have room for them.

    It tells no replicas apart. Where it matters, it is part of the model's version.
    """

    def open_checkpoint(self) -> Checkpoint:
        checkpoint = open_checkpoint(self.checkpoint, self.revision)
        return self.with_speculation(replace(checkpoint, config_overrides=self.config_overrides))

    def with_speculation(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with what speculation adds to its config: the draft head, and room in states."""
        own_guesses = self.speculation.max_tokens if self.speculation else 0
        checkpoint = replace(checkpoint, max_guesses=self.decode_guesses or own_guesses)
        match self.speculation:
            case SpeculationSettings(head="mtp"):
                return replace(checkpoint, draft_head="mtp")
            case SpeculationSettings(head="eagle3", draft=str(draft), draft_revision=revision):
                return replace(checkpoint, draft_head=open_checkpoint(draft, revision))
        return checkpoint

    @property
    def offloads_kv(self) -> bool:
        return bool(self.host_cache_bytes or self.disk_cache_path)

    @property
    def rounds_draft_logits(self) -> bool:
        """Whether a draft head's logits may be computed in FP8. Not every GPU can do that in TensorRT."""
        guesses = self.speculation is not None and self.speculation.max_tokens > 0
        return guesses and self.device == "cuda" and self.quantization != "none" and not self.tensorrt_only

    @property
    def step_tokens(self) -> int:
        return self.max_step_tokens or (4096 if self.device == "cuda" else 256)

    @property
    def running_limit(self) -> int:
        return self.max_running or (1024 if self.device == "cuda" else 64)

    @property
    def num_slots(self) -> int:
        """The slots that a runner makes room for. Each guess samples in a row of its own, as a request does."""
        return max(self.running_limit, self.speculation_rows) if self.speculation else self.running_limit

    @property
    def penalty_rows(self) -> int:
        return min(self.max_penalized, self.running_limit)

    @property
    def speculation_rows(self) -> int:
        """A step of this many tokens is still bound by reading the weights."""
        return 128 if self.device == "cuda" else 16

    @property
    def max_drafting(self) -> int:
        """The most requests that draft in one step. Each then has at least two rows."""
        return max(1, min(self.running_limit, self.speculation_rows // 2, self.step_tokens // 2))

    @property
    def max_head_rows(self) -> int:
        return min(self.num_slots + PROMPT_SCORING_ROWS, self.step_tokens)

    def lookup_width(self, config: ModelConfig) -> int:
        """Returns how many of each slot's latest tokens a GPU keeps to look guesses up in. It is 0 without lookup."""
        looks_up = self.speculation and self.speculation.method == "lookup"
        return min(LOOKUP_WINDOW, self.max_seq_len or config.max_positions) if looks_up else 0

    def check_quantization(self, config: ModelConfig) -> None:
        if self.quantization != "fp8":
            return
        if config.task != "generate":
            cause = f"is for decoders, and {config.architecture} is an encoder"
        elif self.device == "cpu":
            cause = "needs a GPU, and the CPU backend computes in float32"
        else:
            return
        raise InputError(f"fp8 quantization {cause}. Leave quantization out.")

    def encoder_decoder_refusals(self, config: ModelConfig) -> Iterator[tuple[str, str]]:
        """Yields each key of the topology that an encoder-decoder cannot have, with the reason."""
        for key, is_set, cause_and_fix in (
            ("prefill", self.transfers_kv, "cannot have separate pools. Use workers in place of prefill and decode"),
            ("speculation", self.speculation, "cannot speculate. Remove speculation"),
            ("adapters", self.adapters, "takes no LoRA adapters. Merge the adapter into the checkpoint"),
            ("lora", self.lora, "takes no LoRA adapters. Remove lora"),
            ("quantization", self.quantization == "fp8", "is not quantised to FP8. Leave quantization out"),
        ):
            if config.encoder and is_set:
                yield key, f"{config.architecture} is an encoder-decoder, which {cause_and_fix}."

    def compute_dtype(self, config: ModelConfig) -> DType:
        """Returns the dtype of all that is not quantised."""
        if self.device == "cpu":
            if self.dtype not in (None, "float32"):
                raise InputError(f"The CPU backend computes in float32, not {self.dtype}. Leave dtype out.")
            return "float32"
        if self.dtype == "float32":
            raise InputError("The GPU backend computes in bfloat16 or float16, not float32. Leave dtype out.")
        if config.overflows_float16:
            if self.dtype == "float16":
                raise InputError(f"The activations of {config.architecture} overflow float16. Leave dtype out.")
            return "bfloat16"
        return self.dtype or ("float16" if config.stored_dtype == "float16" else "bfloat16")


@dataclass(frozen=True)
class RankReport:
    """What a started rank says of itself. The limits are the replica's, agreed between its ranks."""

    backend: Literal["tensorrt", "numpy"]
    detail: str
    """The library, version, device and dtype, for people to read."""
    weight_bytes: int
    num_blocks: int
    """The size of the KV cache, in blocks that hold their tokens for all layers."""
    max_seq_len: int
    all_reduce_seconds: float | None
    """How long the verified all-reduce took at start. It is None for a replica of one rank."""
    num_tier_blocks: int = 0
    """The size of the largest tier below the device, in the same blocks."""
    num_state_blocks: int = 0
    """How many of those blocks one request's recurrent states take."""


@dataclass(frozen=True)
class RankPlacement:
    """Where a rank runs, as its launcher knows it."""

    nodes: tuple[str, ...] = ("local",)
    """The node of each rank of the replica. Equal strings mean the same host."""
    rendezvous: tuple[str, int] | None = None
    """The address of rank 0's PMI server. It is None for a replica of one rank."""
    gpu: int = 0
    """An ordinal among the GPUs that CUDA shows this process."""
    shares_gpu: bool = False
    """Whether another rank of the replica is on the same GPU."""
    address: str = "127.0.0.1"
    """Where other nodes reach this one."""
    plugins: Claims | None = None
    """The launcher's plug-ins. It is None for a rank in the launcher's own process."""


def interface_of(address: str) -> str:
    """The network interface that has this address. Linux gives all of 127.0.0.0/8 to the loopback."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, owned in interfaces if any(each.address == address for each in owned)), "lo")
