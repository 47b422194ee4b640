"""Times the adapters' kernels for one layer of Llama-3.1-8B, with rank 16 on every projection. Needs a GPU.

python benchmarks/kernels/lora.py
"""

from itertools import accumulate

import numpy as np
from bench import LAYERS, MAX_TOKENS, Bench, shard_of

from shardline.models.nn.lora import LoraBand
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.step.adapter_slots import AdaptedShape, AdapterSlots
from shardline.workers.requests import SamplingParams
from shardline.workers.step_plan import Admission, StepPlan

ADAPTERS, RANK = 16, 16
# The inputs, the outputs of each source, and whether the residual is added.
PROJECTIONS = [
    (4096, (4096, 1024, 1024), False),
    (4096, (4096,), True),
    (4096, (14336,), False),
    (4096, (14336,), False),
    (14336, (4096,), True),
]


class LoraBench(Bench):
    def __init__(self) -> None:
        super().__init__(shard_of("llama-3.1-8b"))
        self._operations, shapes, bands = [], {}, {}
        for inputs, outputs, adds in PROJECTIONS:
            x, result = self._rows(inputs), self._rows(sum(outputs))
            addend, shrink = self._rows(result.width) if adds else None, self.normal(RANK, inputs, spread=0.02)
            own = [
                LoraBand(first, shrink.astype(self.element), self.normal(width, RANK).astype(self.element))
                for first, width in zip(accumulate(outputs, initial=0), outputs, strict=False)
            ]
            for layer in range(LAYERS):
                address = self.tensors[weight := self.weight(np.zeros((1, 1)))]["data"]
                shapes[address] = AdaptedShape(inputs, outputs, ((RANK,) * len(outputs),) * ADAPTERS)
                bands[address] = own
                self._operations.append((layer, Operation("lora", (x, weight, addend), result)))
        self._operations.sort(key=lambda each: each[0])
        self.context.step.adapters = AdapterSlots(self.context.stream, self.context.target.settings, shapes, 1)
        for number in range(1, ADAPTERS + 1):
            self.context.step.adapters.load(number, bands)

    def layer(self, requests: int, length: int, num_adapters: int) -> float:
        """Returns the seconds for a step whose requests take that many adapters in turn."""
        slots, tokens = np.arange(requests, dtype=np.int32), np.zeros(requests * length, np.int32)
        admitted = (Admission(slot, SamplingParams(), slots, 0, 1 + slot % num_adapters) for slot in range(requests))
        plan = StepPlan(slots, 0 * slots, np.full_like(slots, length), tokens, slots, len(tokens), (*admitted,), slots)
        self.context.step.adapters.tiles.send(plan)
        return self.time([self.bind(operation, len(tokens)) for _, operation in self._operations])

    def _rows(self, width: int) -> Value:
        self.tensors[value := Value(len(self.tensors), width)] = {"data": self.filled(MAX_TOKENS * width, 1.0)}
        return value


def main() -> None:
    bench = LoraBench()
    for requests, length, num_adapters in ((1, 1, 1), (32, 1, 1), (32, 1, 16), (256, 1, 16), (4, 1024, 4)):
        seconds = bench.layer(requests, length, num_adapters)
        print(f"LoRA, {requests} x {length} tokens of {num_adapters} adapters: {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main()
