"""Runs a model's draft head, which is sharded like the model and has one more layer of its cache.

In every step the head runs over all rows, but only as far as writing that cache. Its passes then have one row for each
drafting entry, and the first of them is the entry's last row that holds, once more. Computing that row's keys twice
costs less than attending, and running the MLP, for all rows.
"""

from copy import copy
from dataclasses import replace
from functools import partial

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.nn.spec import AttentionSpec, layer_spec
from shardline.workers.backends.cuda.data_parallel import DataParallelExecutor
from shardline.workers.backends.cuda.executor import Executor, LoadedKernels
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.programs import Bucketed, DraftHeadPrograms
from shardline.workers.backends.cuda.speculation.passes import (
    DraftLogits,
    DraftPasses,
    Features,
    PassNetwork,
    RecordSender,
)
from shardline.workers.backends.cuda.speculation.shift import TokenShift
from shardline.workers.backends.cuda.step.attention_work import AttentionShape
from shardline.workers.step_plan import StepPlan


class HeadDrafter:
    """A GpuDrafter. Its ranks draw from the same gathered logits, and so make the same guesses."""

    def __init__(self, loaded: LoadedKernels, programs: DraftHeadPrograms, logits: DraftLogits) -> None:
        self._context, self._width = loaded.context, programs.fill.program.inputs[0].width
        self._shift, self._fill = TokenShift(self._context), _executor(loaded, programs.fill)
        self._executors, self._passes = [self._fill], None
        if programs.guess:
            guess = _executor(replace(loaded, context=_with_own_record(self._context)), programs.guess)
            features = Features(guess.inputs[0], self._fill.inputs[0], guess.outputs[0], self._width)
            sender = RecordSender(self._context, guess.context.step)
            self._passes = DraftPasses(self._context, sender, _networks(guess), logits, features)
            self._executors.append(guess)

    def capture(self) -> None:
        for view in {each.context_of(call) for each in self._executors for call in each.program.calls}:
            view.pool = self._context.pool
        shift = partial(self._shift.bind, features=self._fill.inputs[0], width=self._width)
        capture = self._context.stream.warm_and_capture
        self._graphs = {bucket: capture(in_order([shift(bucket), fill])) for bucket, fill in self._fill.enqueue.items()}
        if self._passes:
            self._passes.capture()

    def run(self, plan: StepPlan, forward: Executor) -> None:
        self._shift.send(plan, forward.outputs[-1])
        self._graphs[plan.bucket]()
        if self._passes:
            self._passes.run(plan)


def _networks(guess: Executor) -> dict[int, PassNetwork]:
    context, own, stride = guess.context, guess.outputs[1], guess.program.outputs[1].width
    if (tp := context.target.shard.mapping.layout.tp) == 1:
        return {size: PassNetwork(size, enqueue, own) for size, enqueue in guess.enqueue.items()}
    gathered = context.gpu.allocate(tp * guess.buckets[-1] * stride * ELEMENT_BYTES)
    gather = partial(context.collectives.all_gather, gathered, own)
    return {
        size: PassNetwork(size, in_order([enqueue, partial(gather, size * stride)]), gathered)
        for size, enqueue in guess.enqueue.items()
    }


def _executor(loaded: LoadedKernels, program: Bucketed) -> Executor:
    """With data-parallel attention, a rank pads its own rows to the whole bucket, which spares many graphs."""
    is_data_parallel = loaded.context.target.shard.mapping.layout.num_owners > 1
    return DataParallelExecutor(loaded, program) if is_data_parallel else Executor(loaded, program)


def _with_own_record(model: LaunchContext) -> LaunchContext:
    """Returns a view of the context whose step has another record, with the work lists of the head's mixer alone."""
    shard, layout = model.target.shard, model.step.layout
    mixer = layer_spec(shard.config, shard.config.num_layers).mixer
    shapes = [AttentionShape.of(shard, mixer)] if isinstance(mixer, AttentionSpec) else []
    attention = {shape: layout.attention[shape] for shape in shapes}
    view, own = copy(model), replace(layout, attention=attention, recurrent=None, ngrams=None, speculation=None)
    view.step = model.step.with_record(model.gpu, own)
    return view
