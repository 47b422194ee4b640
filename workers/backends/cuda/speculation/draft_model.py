"""Runs a draft model on the GPU of the last stage's first rank, and on the model's own stream."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.embedding.launch import gather_head_rows
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.programs import RankPrograms, buckets_up_to
from shardline.workers.backends.cuda.speculation.drafter import GpuDrafter
from shardline.workers.backends.cuda.speculation.passes import (
    DraftLogits,
    DraftPasses,
    PassNetwork,
    RecordSender,
)
from shardline.workers.backends.cuda.step.buffers import MAX_PATCHES, steps_in_flight
from shardline.workers.speculation.passes import catch_up_plan
from shardline.workers.step_plan import StepPlan

ENTRY_BUCKETS = (1, 2, 4, 8, 16, 32)


class ModelDrafter:
    """A GpuDrafter, once it has a cache. It shares nothing with the model but the stream and the slots' numbers."""

    def __init__(
        self, model: LaunchContext, loaded: LoadedKernels, programs: RankPrograms, logits: DraftLogits
    ) -> None:
        self._context = loaded.context
        self._forward, self._head = (Executor(loaded, each) for each in programs.bucketed)
        self._sender = RecordSender(model, self._context.step)
        sizes = buckets_up_to(model.target.settings.max_drafting, ENTRY_BUCKETS)
        self._passes = DraftPasses(model, self._sender, {size: self._network(size) for size in sizes}, logits)
        count = steps_in_flight(model.target.settings)
        self._patches = cycle([model.gpu.pinned(2 * MAX_PATCHES, np.uint64) for _ in range(count)])

    def open_cache(self, num_blocks: int) -> None:
        context, target = self._context, self._context.target
        context.pool = PoolMemory(context.gpu, target.shard, target.settings, num_blocks)

    def capture(self) -> None:
        capture = self._context.stream.warm_and_capture
        self._catch_up = {bucket: capture(enqueue) for bucket, enqueue in self._forward.enqueue.items()}
        self._passes.capture()

    def run(self, plan: StepPlan, forward: Executor) -> None:
        draft = plan.draft
        assert draft is not None and draft.new_blocks is not None
        if len(draft.new_blocks):
            changes = replace(plan, admissions=(), new_blocks=draft.new_blocks)
            self._context.step.slots.update(changes, next(self._patches))
        if draft.catch_up:
            bucket = self._forward.pad(len(draft.catch_up.token_ids))
            self._sender.send(catch_up_plan(draft.catch_up, bucket))
            self._catch_up[bucket]()
        self._passes.run(plan)

    def _network(self, num_entries: int) -> PassNetwork:
        forward, head = self._forward, self._head
        bucket, num_rows = forward.pad(2 * num_entries), head.pad(num_entries)
        gathers = (
            gather_head_rows(self._context, num_rows, head.buffers[value], forward.buffers[value], value.width)
            for value in head.program.inputs
        )
        return PassNetwork(bucket, in_order([forward.enqueue[bucket], *gathers, head.enqueue[num_rows]]), *head.outputs)


class BroadcastDrafter:
    """A GpuDrafter that gives every rank of the stage the guesses of the first. Only that one has a `drafter`."""

    def __init__(self, context: LaunchContext, drafter: GpuDrafter | None = None) -> None:
        self._context, self._drafter = context, drafter

    def capture(self) -> None:
        if self._drafter:
            self._drafter.capture()
        self._broadcast = self._context.stream.warm_and_capture(self._send_rounds)

    def run(self, plan: StepPlan, forward: Executor) -> None:
        if self._drafter:
            self._drafter.run(plan, forward)
        if plan.draft and plan.draft.count:
            self._broadcast()

    def _send_rounds(self) -> None:
        """The ranks' rounds differ in nothing but the guesses."""
        step = self._context.step
        self._context.collectives.broadcast(step.slots.rounds, step.layout.num_slots * step.slots.round_dtype.itemsize)
