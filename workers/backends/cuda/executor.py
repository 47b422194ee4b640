"""Binds a traced program to memory and kernels, and puts it on the stream."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.nn.weights import Weight
from shardline.workers.backends.cuda.graph.ir import Operand, Program, SubgraphCall, Value
from shardline.workers.backends.cuda.graph.launch import DeviceTensor, Enqueue, LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernel_table import KernelSelection
from shardline.workers.backends.cuda.programs import Bucketed
from shardline.workers.backends.cuda.runtime.driver import Address, Gpu

DeviceWeights = Mapping[Weight, DeviceTensor]


@dataclass(frozen=True)
class LoadedKernels:
    """All that a program needs beside its own buffers. The selection's engines have been loaded into the context."""

    context: LaunchContext
    selection: KernelSelection
    weights: DeviceWeights
    scratch: Address


class Executor:
    """All buckets share one set of activation buffers, sized for the largest."""

    def __init__(self, loaded: LoadedKernels, bucketed: Bucketed, owner: Gpu | None = None) -> None:
        """The buffers belong to `owner`, which by default is the rank's GPU."""
        self._loaded, self.program, self.buckets = loaded, bucketed.program, bucketed.buckets
        self.context = loaded.context
        gpu, program, max_rows = owner or loaded.context.gpu, bucketed.program, bucketed.buckets[-1]
        self.buffers = assign_buffers(program, lambda width: gpu.allocate(max_rows * width * ELEMENT_BYTES))
        self._tensors: dict[Operand, DeviceTensor] = {value: {"data": at} for value, at in self.buffers.items()}
        self._tensors |= {parameter: loaded.weights[weight] for parameter, weight in program.weights.items()}
        self.inputs = [self.buffers[value] for value in program.inputs]
        self.outputs = [self.buffers[value] for value in program.outputs]
        self.bound = {size: [self.bind(call, size) for call in program.calls] for size in self.buckets}
        self.enqueue = {size: in_order(calls) for size, calls in self.bound.items()}
        """The whole program, by bucket."""

    def bind(self, call: SubgraphCall, bucket: int) -> Enqueue:
        loaded, tensors = self._loaded, [self._tensors[operand] for operand in call.operands]
        return loaded.selection.schedules[call.subgraph, bucket].bind(self.context_of(call), tensors, loaded.scratch)

    def pad(self, num_rows: int) -> int:
        """Returns the smallest bucket that holds these rows."""
        return self.buckets[bisect_left(self.buckets, num_rows)]

    def context_of(self, call: SubgraphCall) -> LaunchContext:
        return self.context


def assign_buffers(program: Program, allocate: Callable[[int], Address]) -> dict[Value, Address]:
    """Gives each value a buffer, which is used again after the call that reads the value for the last time."""
    last_reader = {value: index for index, call in enumerate(program.calls) for value in call.inputs}
    buffers = {value: allocate(value.width) for value in program.inputs}
    spare: defaultdict[int, list[Address]] = defaultdict(list)
    for index, call in enumerate(program.calls):
        for value in call.outputs:
            buffers[value] = spare[value.width].pop() if spare[value.width] else allocate(value.width)
        for value in call.inputs:
            if last_reader[value] == index and value not in (*program.inputs, *program.outputs):
                spare[value.width].append(buffers[value])
    return buffers
