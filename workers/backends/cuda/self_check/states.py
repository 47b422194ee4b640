"""The made-up steps on which the kernels that keep states are checked at start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from shardline.models.arrays import Floats, Ints, cdiv
from shardline.models.nn.cache_spec import CacheKey
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Value
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.step import StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.step_plan import StepPlan


class StateStep(NamedTuple):
    """Each slot goes on by so many tokens. The last of them may be guesses, of which the last may be taken back."""

    bucket: int
    lengths: Sequence[int]
    num_guesses: Sequence[int] | int = 0
    num_rejected: Sequence[int] | int = 0


def guessing_steps(max_guesses: int, small: int, large: int) -> list[StateStep]:
    """Returns steps of two slots in these buckets, in which all, some and none of the guesses hold."""
    most, full = max_guesses, max_guesses + 1
    steps = [
        StateStep(small, (full, 2), (most, 1), (0, 1)),
        StateStep(large, (full, full), most, (most // 2, 0)),
        StateStep(small, (1, 2), (0, 1)),
        StateStep(large, (1, 1)),
    ]
    return steps if max_guesses else []


class StateTrial(Trial):
    """Made-up steps over a small pool of one of a layer's states, of which NumPy keeps a copy. It starts as NaN."""

    def __init__(self, context: LaunchContext, key: CacheKey, num_slots: int) -> None:
        """It needs a context of its own, whose block tables it fills."""
        super().__init__(context)
        shard = replace(self.shard, layers=range(key.layer, key.layer + 1))
        layout = pool_layout(shard, context.target.settings)
        section = layout.places[key].section
        width = cdiv(section.spec.head_size, section.size)
        self._tables = np.zeros((layout.num_groups, num_slots, width), np.int32)
        self._tables[section.group] = table = self.random.permutation(num_slots * width).reshape(num_slots, width)
        self._new_blocks = np.array([(section.group, *place, each) for place, each in np.ndenumerate(table)], np.int32)
        context.pool = pool = PoolMemory(self.gpu, shard, context.target.settings, table.size)
        self.gpu.write(pool.address, np.full(table.size * layout.block_bytes // 4, np.nan, np.float32))
        cells = np.full((table.size, 1, 1, len(section.heads), section.size), np.nan, np.float32)
        self._views = {key: CacheView(section.spec, section.group, cells)}
        self.starts, self._bounds = np.zeros((2, num_slots), np.int32)
        """Where each slot's next entry starts, and where it would if all of its last guesses had held."""
        self._step = GpuStep(context.stream, context.step)

    @classmethod
    def beside(cls, trial: StepTrial, key: CacheKey) -> "StateTrial":
        target = trial.context.target
        return cls(trial.context.on(trial.gpu, target.shard, target.settings), key, num_slots=2)

    def begin(self, step: StateStep, token_ids: Ints | None = None) -> StepCache:
        """Sends a step, and returns NumPy's copy of the states as that step sees it."""
        lengths, guesses, rejected = (np.full_like(self.starts, each) for each in step[1:])
        slots = np.flatnonzero(lengths).astype(np.int32)
        plan = StepPlan(
            slots=slots,
            starts=self.starts[slots],
            lengths=lengths[slots],
            token_ids=np.zeros(lengths.sum(), np.int32) if token_ids is None else token_ids,
            sampled=slots[:0],
            bucket=step.bucket,
            admissions=(),
            new_blocks=self._new_blocks,
            num_guesses=guesses[slots] if guesses.any() else None,
        )
        self._send(plan, self._bounds[slots])
        self._bounds[slots] = plan.ends
        self.starts += lengths - rejected
        return StepCache(self._views, self._tables, plan)

    def restart(self, slot: int) -> None:
        """Gives a slot to a new request, which finds what the last one has left."""
        self.starts[slot] = self._bounds[slot] = 0

    def run_beside_numpy(
        self, step: StateStep, name: str, width: int, arguments: Sequence[object]
    ) -> tuple[Floats, Floats]:
        """Returns an operation's result in a step, and NumPy's. Each Value among the arguments gets random rows."""
        paged, count, absent = PagedAttention(self.shard, self.begin(step)), sum(step.lengths), cast(Any, None)
        numpy = NumpyOps(self.host_weights, self.shard, absent, {}, paged, absent)
        rows: dict[Any, Floats] = {
            each: self.normal(count, each.width) for each in arguments if isinstance(each, Value)
        }
        padded = {each: self.value(np.resize(own, (step.bucket, each.width))) for each, own in rows.items()}
        got = self.run(name, (step.bucket, width), *(padded.get(each, each) for each in arguments))
        return got[:count], getattr(numpy, name)(*(rows.get(each, each) for each in arguments))

    def _send(self, plan: StepPlan, bounds: Ints) -> None:
        """As in serving, the mixers' lists get only bounds, and the tokens and the entries their true positions."""
        state = self.context.step
        self.context.stream.wait()
        self._step.send_inputs(replace(plan, starts=bounds))
        self.context.stream.wait()
        state.layout.write(plan, exact := np.zeros(1, state.layout.dtype))
        for field in ("tokens", "entries"):
            self.gpu.write(state.at[field], exact[field])
