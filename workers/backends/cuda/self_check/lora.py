"""Compares the adapters' kernels with NumPy at start."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shardline.models.nn.lora import LoraBand, LoraRanks
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.self_check.step import Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.adapter_slots import AdaptedShape, AdapterSlots
from shardline.workers.step_plan import StepPlan

MOST_COLUMNS = 2048
"""The kernels take their widths as arguments, and this many columns fill several blocks of each."""
RANKS = ((3, 0), (0, 0), (20, 16), (0, 33))


class LoraTrial:
    """Slots with random adapters for one weight."""

    def __init__(self, trial: Trial, inputs: int, outputs: Sequence[int], ranks: LoraRanks) -> None:
        self._trial, self._shape = trial, AdaptedShape(inputs, outputs, ranks)
        self._weight, context = trial.weight(np.zeros((1, 1))), trial.context
        self._address = trial.tensors[self._weight]["data"]
        context.step.adapters = AdapterSlots(context.stream, context.target.settings, {self._address: self._shape}, 1)
        self._bands: dict[int, list[LoraBand]] = {0: []}
        for number, own in enumerate(ranks, 1):
            self.load(number, own)

    def load(self, number: int, ranks: Sequence[int]) -> None:
        trial, (inputs, outputs, _) = self._trial, self._shape
        self._bands[number] = bands = [
            LoraBand(first, trial.normal(rank, inputs, spread=(inputs * rank) ** -0.5), trial.normal(width, rank))
            for first, width, rank in zip(accumulate(outputs, initial=0), outputs, ranks, strict=False)
            if rank
        ]
        rounded = [LoraBand(first, *(each.astype(trial.element) for each in pair)) for first, *pair in bands]
        trial.context.step.adapters.load(number, {self._address: rounded})

    def check(self, plan: StepPlan, has_addend: bool, tolerance: float = 0.03) -> None:
        """The plan must admit the request of each of its entries."""
        trial, (inputs, outputs, _) = self._trial, self._shape
        x, expected = trial.normal(plan.bucket, inputs), trial.normal(plan.bucket, sum(outputs), spread=has_addend)
        operands = trial.value(x), self._weight, trial.value(expected) if has_addend else None
        for admission, first, length in zip(plan.admissions, plan.first_rows, plan.lengths, strict=True):
            rows = slice(first, first + length)
            for band in self._bands[admission.adapter]:
                expected[rows, band.columns] += x[rows] @ band.shrink.T @ band.expand.T
        trial.context.step.adapters.tiles.send(plan)
        trial.compare("LoRA", trial.run("lora", (plan.bucket, sum(outputs)), *operands), expected, tolerance)


def check_lora(trial: StepTrial, operation: Operation) -> None:
    x, _, addend = operation.arguments
    inputs, outputs = (min(each.width, MOST_COLUMNS + each.width % 8) for each in (x, operation.result))
    bands = outputs // 3, outputs - outputs // 3
    LoraTrial(trial, inputs, bands, RANKS).check(trial.plan, addend is not None)


CHECKS: Checks = {"lora": check_lora}
