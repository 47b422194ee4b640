"""The passes of a network that drafts. Each is one launch of one graph, and makes one guess for each drafting entry."""

import struct
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from shardline.models.arrays import Ints, round_up
from shardline.models.sharding import ALIGNMENT
from shardline.workers.backends.cuda.graph.launch import Enqueue, LaunchContext, Target
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.speculation.positions import pack_positions
from shardline.workers.backends.cuda.step.buffers import steps_in_flight
from shardline.workers.backends.cuda.step.slot_state import max_guesses
from shardline.workers.backends.cuda.step.state import StepState
from shardline.workers.speculation.passes import pass_plan
from shardline.workers.step_plan import IN_FLIGHT, StepPlan


class DraftLogits(NamedTuple):
    """The shape of a pass's logits, which are [tensor-parallel rank, entry, stride]."""

    size: int
    stride: int
    token_ids: Ints | None = None
    """The model's id for each column, if that is not the column's own number."""


class Features(NamedTuple):
    """Mirrors `struct Features` in passes.cu. Only a head has them."""

    input: Address = 0
    of_step: Address = 0
    of_last_pass: Address = 0
    width: int = 0


NO_FEATURES = Features()


class PassNetwork(NamedTuple):
    """The network's work in a pass of up to some number of entries."""

    bucket: int
    enqueue: Enqueue
    logits: Address


class RecordSender:
    """Writes plans to a record of a drafter's own, up to two in a step."""

    def __init__(self, model: LaunchContext, own: StepState) -> None:
        self._stream, self.step = model.stream, own
        count = 2 * steps_in_flight(model.target.settings)
        self._records = cycle([model.gpu.pinned(1, own.layout.dtype) for _ in range(count)])

    def send(self, plan: StepPlan) -> None:
        self.step.layout.write(plan, record := next(self._records))
        self._stream.copy(self.step.inputs, record.ctypes.data, record.nbytes)


class DraftPasses:
    """It reads what the model's step has accepted, and leaves the guesses in the model's slots."""

    def __init__(
        self,
        model: LaunchContext,
        sender: RecordSender,
        networks: Mapping[int, PassNetwork],
        logits: DraftLogits,
        features: Features = NO_FEATURES,
    ) -> None:
        """`networks` has one for each number of entries that a pass is padded to, rising."""
        self._networks, self._sizes = networks, list(networks)
        self._model, self._sender, self._features, self._is_head = model, sender, features, features.width > 0
        source = self.source(model.target, logits, self._is_head)
        self._begin, self._draw = (model.kernel(source, name) for name in ("begin_pass", "draw_guess"))
        self._token_ids = 0 if logits.token_ids is None else model.gpu.upload(logits.token_ids)

    @staticmethod
    def source(target: Target, logits: DraftLogits, is_head: bool) -> KernelSource:
        shape = {"VOCAB": logits.size, "VOCAB_STRIDE": logits.stride, "MAX_GUESSES": max_guesses(target.settings)}
        return target.source("speculation/passes.cu", IS_HEAD=is_head, **shape)

    def bind(self, num_entries: int) -> Enqueue:
        model, own, slots, network = self._model, self._sender.step, self._model.step.slots, self._networks[num_entries]
        at, launch = model.step.at, (model.stream, (num_entries, 1))
        verified = struct.pack("<4Q", at["drafting"], at["tokens"], slots.last_sampled, slots.rounds)
        features = struct.pack("<3Qi4x", *self._features)
        penalties = (
            0 if self._token_ids else slots.penalty_state,
            round_up(model.target.shard.config.vocab_size, ALIGNMENT),
        )
        samplings = struct.pack("<2Qi4x", slots.samplings, *penalties)
        counts, logits = own.at["counts"], (network.logits, self._token_ids)
        begin = partial(self._begin, *launch, pack_positions(own.layout, own.at), counts, verified, features)
        draw = partial(self._draw, *launch, *logits, counts, own.at["tokens"], verified, samplings)
        return in_order([begin, network.enqueue, draw])

    def capture(self) -> None:
        self._graphs = {size: self._model.stream.warm_and_capture(self.bind(size)) for size in self._sizes}

    def run(self, plan: StepPlan) -> None:
        if plan.draft and plan.draft.count:
            size = self._sizes[bisect_left(self._sizes, len(plan.draft.entries))]
            self.send(plan, self._networks[size].bucket)
            for _ in range(plan.draft.count):
                self._graphs[size]()

    def send(self, plan: StepPlan, bucket: int) -> None:
        """Lists the work of the last pass as it is if all guesses hold. That is a bound for every pass."""
        assert plan.draft is not None
        entries = plan.draft.entries
        unknown = np.full((len(entries), 1 if self._is_head else 2), IN_FLIGHT, np.int32)
        starts = plan.ends[entries] + (plan.draft.count - 2)
        self._sender.send(pass_plan(plan, starts, unknown, bucket))
