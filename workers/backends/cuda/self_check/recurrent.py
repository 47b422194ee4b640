"""Compares the recurrent kernels with NumPy at start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from shardline.models.arrays import Floats, cdiv
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.ops import RecurrentWeights
from shardline.models.nn.spec import RecurrentSpec
from shardline.workers.backends.cpu.attention import PagedAttention
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.step_cache import CacheView, StepCache
from shardline.workers.backends.cuda.graph.ir import Operation, Value
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.recurrent.launch import RecurrentArguments
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.backends.cuda.step.recurrent_work import LARGEST_STEPPED_BUCKET
from shardline.workers.step_plan import StepPlan

# Each step has its bucket and a length for each slot. Each kernel starts a state, and goes on from another's,
# and from a token that was deferred.
STEPS = ((BUCKET, (1, 70)), (LARGEST_STEPPED_BUCKET, (1, 1)), (BUCKET, (20, 2)), (LARGEST_STEPPED_BUCKET, (1, 3)))


class StateTrial(Trial):
    """Made-up steps over a small pool of some of one layer's states, of which NumPy keeps a copy. They start as NaN."""

    def __init__(self, context: LaunchContext, keys: Sequence[CacheKey], num_slots: int) -> None:
        """It needs a context of its own, whose block tables it fills."""
        super().__init__(context)
        shard = replace(self.shard, layers=range(keys[0].layer, keys[0].layer + 1))
        layout = pool_layout(shard, context.target.settings)
        sections = {key: layout.places[key].section for key in keys}
        widths = {each.group: cdiv(each.spec.head_size, each.size) for each in sections.values()}
        places = [(group, *place) for group, width in widths.items() for place in np.ndindex(num_slots, width)]
        self._new_blocks = np.column_stack([places, self.random.permutation(len(places))]).astype(np.int32)
        self._tables = np.zeros((layout.num_groups, num_slots, max(widths.values())), np.int32)
        self._tables[*self._new_blocks.T[:3]] = self._new_blocks[:, 3]
        context.pool = pool = PoolMemory(self.gpu, shard, context.target.settings, len(places))
        self.gpu.write(pool.address, np.full(len(places) * layout.block_bytes // 4, np.nan, np.float32))
        self._views: dict[CacheKey, CacheView] = {}
        for key, section in sections.items():
            cells = np.full((len(places), 1, 1, len(section.heads), section.size), np.nan, np.float32)
            self._views[key] = CacheView(section.spec, section.group, cells)
        self._positions, self._step = np.zeros(num_slots, np.int32), GpuStep(context.stream, context.step)

    def begin(self, bucket: int, lengths: Sequence[int], token_ids: Sequence[int] = ()) -> Any:
        """Sends a step in which each slot goes on by so many tokens, and returns NumPy's operations for that step."""
        own_lengths = np.array(lengths, np.int32)
        slots = np.flatnonzero(own_lengths).astype(np.int32)
        plan = StepPlan(
            slots=slots,
            starts=self._positions[slots],
            lengths=own_lengths[slots],
            token_ids=np.array(token_ids, np.int32) if len(token_ids) else np.zeros(sum(lengths), np.int32),
            sampled=slots[:0],
            bucket=bucket,
            admissions=(),
            new_blocks=self._new_blocks,
        )
        self._positions += own_lengths
        self.context.stream.wait()
        self._step.send_inputs(plan)
        paged = PagedAttention(self.shard, StepCache(self._views, self._tables, plan))
        return NumpyOps(self.host_weights, self.shard, plan.token_ids, {}, paged, cast(Any, None))


def random_recurrent_weights(trial: Trial, spec: RecurrentSpec, is_delta: bool) -> Any:
    """Returns RecurrentWeights of parameters. They decay slowly enough for a token to depend on earlier chunks."""
    num_groups = len(trial.shard.own_heads(spec.num_groups))
    num_heads = num_groups * spec.heads_per_group
    width = num_heads * spec.value_size
    channels = 2 * num_groups * spec.key_size + width

    def weight(mean: float, *shape: int) -> Any:
        return trial.weight(mean + trial.normal(*shape, spread=0.5))

    common = weight(0, channels, 1, spec.conv_size), weight(-4, num_heads), weight(0, num_heads)
    if is_delta:
        return RecurrentWeights(*common, weight(1, spec.value_size))
    return RecurrentWeights(*common, weight(1, width), weight(0, channels), weight(1, num_heads))


def check_recurrence(step_trial: StepTrial, operation: Operation) -> None:
    _, weights, spec, *_, to_rates = RecurrentArguments(*operation.arguments)
    target = step_trial.context.target
    context = step_trial.context.on(step_trial.gpu, target.shard, target.settings)
    trial = StateTrial(context, [CacheKey(spec.layer)], num_slots=2)
    made_up = {weights: random_recurrent_weights(trial, spec, is_delta=operation.name == "delta_rule")}
    if to_rates:
        made_up[to_rates] = trial.weight(trial.normal(*to_rates.shape, spread=to_rates.shape[1] ** -0.5))
    arguments = [made_up.get(each, each) for each in operation.arguments]
    num_heads = operation.result.width // spec.value_size
    for bucket, lengths in STEPS:
        numpy = trial.begin(bucket, lengths)
        rows: dict[Any, Floats] = {
            each: trial.normal(sum(lengths), each.width) for each in arguments if isinstance(each, Value)
        }
        padded = (
            trial.value(np.resize(rows[each], (bucket, each.width))) if each in rows else each for each in arguments
        )
        got = trial.run(operation.name, (bucket, operation.result.width), *padded)
        expected = getattr(numpy, operation.name)(*(rows.get(each, each) for each in arguments))
        # A token whose query is at right angles to its key has little but rounding, so heads are compared, not tokens.
        got, expected = (np.stack(np.hsplit(each[: len(expected)], num_heads)) for each in (got, expected))
        trial.compare(operation.name.replace("_", " "), got.reshape(num_heads, -1), expected.reshape(num_heads, -1))


CHECKS: Checks = dict.fromkeys(("delta_rule", "selective_scan"), check_recurrence)
