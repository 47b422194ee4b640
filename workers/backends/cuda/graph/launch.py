"""What the rows of the kernel table have in common: they turn operations into launches, for one size of step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

from shardline.models.config import DType
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.quantization.kv_scales import KvScales
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Value
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.runtime.driver import Address, Gpu, Kernel, Stream
from shardline.workers.backends.cuda.runtime.nccl import Collectives
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource, compile_kernels, shape_defines
from shardline.workers.backends.cuda.step.state import StepState
from shardline.workers.settings import ReplicaSettings

Shared = TypeVar("Shared")
Enqueue = Callable[[], None]
"""Puts work on the rank's stream. It allocates nothing and waits for nothing, so a graph can capture it."""
DeviceTensor = Mapping[str, Address]
"""Where each part of a weight or a value lies, by its role in the tensor's format."""


@dataclass(frozen=True)
class Target:
    """What kernels are chosen for. It needs no GPU, so that plans can be built ahead."""

    shard: ModelShard
    settings: ReplicaSettings
    capability: int

    @property
    def dtype(self) -> DType:
        return self.settings.compute_dtype(self.shard.config)

    def source(self, file: str, **defines: int) -> KernelSource:
        """Returns a kernel file that knows nothing of the model but its dtype."""
        return KernelSource.of(file, self.dtype, **defines)

    def shaped_source(self, file: str, **defines: int) -> KernelSource:
        """Returns a kernel file that is compiled for this rank's shapes."""
        return self.source(file, **shape_defines(self.shard, self.settings), **defines)


class Addresses:
    """Looks up where an operand lies. An absent operand is at address 0, which a kernel sees as a null pointer."""

    def __init__(self, tensors: Mapping[Operand, DeviceTensor]) -> None:
        self.tensors = tensors

    def __call__(self, operand: Operand | None, role: str = "data") -> Address:
        return self.tensors[operand].get(role, 0) if operand else 0


class LaunchContext:
    """What launches need of a rank: its stream, its loaded kernels, and the state that all layers share."""

    pool: PoolMemory
    """It is set once the cache has been sized, which is after launches are bound and before they run."""
    collectives: Collectives

    def __init__(self, stream: Stream, shard: ModelShard, settings: ReplicaSettings) -> None:
        self.stream, self.gpu, self.target = stream, stream.gpu, Target(shard, settings, stream.gpu.capability)
        self.kv_scales: Mapping[CacheKey, KvScales] = {}
        self._cubins: dict[KernelSource, bytes] = {}
        self._kernels: dict[tuple[KernelSource, str], Kernel] = {}
        self._shared: dict[object, Any] = {}

    @cached_property
    def step(self) -> StepState:
        return StepState(self.stream, self.target.shard, self.target.settings)

    def on(self, gpu: Gpu, shard: ModelShard, settings: ReplicaSettings) -> "LaunchContext":
        """Returns a context with a stream and state of its own, which belong to `gpu`, and with the same cubins."""
        other = LaunchContext(Stream(gpu), shard, settings)
        other._cubins = self._cubins
        return other

    def compile(self, sources: Iterable[KernelSource]) -> None:
        """Compiles many sources side by side, which is faster than leaving each to its first use."""
        self._cubins.update(
            compile_kernels([each for each in sources if each not in self._cubins], self.gpu.capability)
        )

    def kernel(self, source: KernelSource, name: str, pdl: bool = False) -> Kernel:
        if (source, name) not in self._kernels:
            self.compile([source])
            self._kernels[source, name] = Kernel(self.gpu, self._cubins[source], name, pdl)
        return self._kernels[source, name]

    def shared(self, make: Callable[["LaunchContext"], Shared]) -> Shared:
        """Returns the one object that `make` makes for this rank. Launches run one at a time, so they can share it."""
        if make not in self._shared:
            self._shared[make] = make(self)
        made: Shared = self._shared[make]
        return made


class Launch(ABC):
    """Some work on the stream: a kernel, a few kernels in a row, or a call of a library."""

    @property
    @abstractmethod
    def reads(self) -> tuple[Operand, ...]: ...

    @property
    @abstractmethod
    def writes(self) -> tuple[Value, ...]: ...

    def sources(self) -> list[KernelSource]:
        return []

    @abstractmethod
    def bind(self, context: LaunchContext, at: Addresses) -> Enqueue:
        """Loads and allocates all that the launch needs."""


class KernelChoice(Protocol):
    """A row of the kernel table."""

    @property
    def name(self) -> str: ...

    def refusal(self, operation: Operation, target: Target, num_tokens: int) -> str | None:
        """Returns why it cannot run the operation, or None if it can."""

    def lower(self, operation: Operation, target: Target, num_tokens: int) -> list[Launch]: ...


@dataclass(frozen=True)
class OperationLaunch(Launch):
    """A launch that computes one whole operation. Its class is a row of the kernel table."""

    name: ClassVar[str]
    operation: Operation
    target: Target
    num_tokens: int

    @classmethod
    def refusal(cls, operation: Operation, target: Target, num_tokens: int) -> str | None:
        return None

    @classmethod
    def lower(cls, operation: Operation, target: Target, num_tokens: int) -> list[Launch]:
        return [cls(operation, target, num_tokens)]

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.operation.operands

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.operation.result,)
