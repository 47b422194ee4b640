"""The forward pass with data-parallel attention.

What lies between `take_own_rows` and `place_own_rows` runs on a rank's own rows, which are padded to a bucket of their
own. So there is a graph for each pair of buckets. NCCL wants all ranks to launch the same graph, so they all pad to
what the busiest of them needs, which they would have to wait for anyway.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from shardline.models.arrays import cdiv
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.ir import Program, SubgraphCall
from shardline.workers.backends.cuda.graph.launch import Enqueue, LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.programs import Bucketed
from shardline.workers.backends.cuda.step_graphs import ForwardGraphs
from shardline.workers.step_plan import StepPlan


def own_buckets(buckets: Sequence[int], bucket: int, num_owners: int) -> list[int]:
    """Returns the sizes for a rank's own rows, rising: the whole step, and its halves down to an even share."""
    shares = (cdiv(bucket, 1 << halvings) for halvings in range(num_owners.bit_length()))
    return sorted({buckets[bisect_left(buckets, share)] for share in shares})


class DataParallelExecutor(Executor):
    def __init__(self, loaded: LoadedKernels, forward: Bucketed) -> None:
        own_calls = list(_on_own_rows(forward.program))
        self._own_outputs = {call.outputs for call in own_calls}
        self.is_adapted = any(call.subgraph.operations[0].name == "lora" for call in own_calls)
        self.own_context = _own_context(loaded.context, self.is_adapted)
        super().__init__(loaded, forward)

    def context_of(self, call: SubgraphCall) -> LaunchContext:
        return self.own_context if call.outputs in self._own_outputs else self.context

    def enqueue_pair(self, bucket: int, own_bucket: int) -> Enqueue:
        """Returns the whole program, from the calls that have been bound at each size."""
        calls = zip(self.program.calls, self.bound[own_bucket], self.bound[bucket], strict=True)
        return in_order([own if call.outputs in self._own_outputs else whole for call, own, whole in calls])


class DataParallelGraphs(ForwardGraphs):
    executor: DataParallelExecutor

    def __init__(self, executor: DataParallelExecutor) -> None:
        super().__init__(executor)
        self._owner, buckets = self._context.target.shard.mapping.owner, executor.buckets
        self._own_buckets = {bucket: own_buckets(buckets, bucket, self._owner.count) for bucket in buckets}

    def capture(self) -> None:
        self.executor.own_context.pool = self._context.pool
        super().capture()
        narrower = ((bucket, own) for bucket, sizes in self._own_buckets.items() for own in sizes[:-1])
        capture = self._context.stream.warm_and_capture
        self._pairs = {pair: capture(self.executor.enqueue_pair(*pair)) for pair in narrower}
        self._pairs |= {(bucket, bucket): graph for bucket, graph in self._graphs.items()}

    def _launch(self, plan: StepPlan) -> None:
        sizes, most = self._own_buckets[plan.bucket], np.bincount(plan.slots % self._owner.count, plan.lengths).max()
        own_bucket = sizes[bisect_left(sizes, most)]
        if self.executor.is_adapted:
            self.executor.own_context.step.adapters.tiles.queue(
                replace(plan.entries_of(self._owner), bucket=own_bucket)
            )
        self._pairs[plan.bucket, own_bucket]()


def _on_own_rows(program: Program) -> Iterator[SubgraphCall]:
    """Yields the calls whose results have only the rank's own rows."""
    is_own = False
    for call in program.calls:
        name = call.subgraph.operations[0].name
        is_own = name == "take_own_rows" or (is_own and name != "place_own_rows")
        if is_own:
            yield call


def _own_context(whole: LaunchContext, is_adapted: bool) -> LaunchContext:
    """Returns a view of the context in which the step has only the rank's own rows. So no kernel need know of it."""
    own, at = copy(whole), whole.step.at
    own.step = copy(whole.step)
    own.step.at = at | {"counts": at["own_counts"], "tokens": at["own_tokens"]}
    if is_adapted:
        own.step.adapters = copy(whole.step.adapters)
        own.step.adapters.tiles = whole.step.adapters.tiles.another()
    return own
