"""What changes from step to step, as the kernels read it: counts, tokens, rows to sample and the mixers' work lists.

They are written to pinned memory and copied to one fixed place on the device, so that a captured graph serves any mix
of prefill and decode.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import repeated
from shardline.models.nn.spec import AttentionSpec, layer_spec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.step.attention_work import AttentionShape, AttentionWork
from shardline.workers.backends.cuda.step.indexer_work import IndexerWork
from shardline.workers.backends.cuda.step.latent_work import LatentWork
from shardline.workers.backends.cuda.step.ngram_work import NgramWork
from shardline.workers.backends.cuda.step.own_rows import OwnRows
from shardline.workers.backends.cuda.step.recurrent_work import RecurrentWork
from shardline.workers.backends.cuda.step.speculation_work import SpeculationWork
from shardline.workers.backends.cuda.step.speculative_attention_work import attention_work
from shardline.workers.settings import ReplicaSettings
from shardline.workers.step_plan import StepPlan


@dataclass(frozen=True)
class StepLayout:
    max_tokens: int
    num_slots: int
    max_head_rows: int
    attention: Mapping[AttentionShape, AttentionWork]
    latent: LatentWork | None
    indexer: IndexerWork | None
    recurrent: RecurrentWork | None
    ngrams: NgramWork | None
    own_rows: OwnRows | None
    speculation: SpeculationWork | None

    @classmethod
    def of(cls, shard: ModelShard, settings: ReplicaSettings, num_multiprocessors: int) -> Self:
        config, sizes = shard.config, (settings.step_tokens, settings.num_slots)
        mixers = (layer_spec(config, layer).mixer for layer in shard.cached_layers)
        shapes = dict.fromkeys(AttentionShape.of(shard, each) for each in mixers if isinstance(each, AttentionSpec))
        max_context = settings.max_seq_len or config.max_positions
        budget = config.indexer.budget if config.indexer else None
        return cls(
            *sizes,
            settings.max_head_rows,
            {each: attention_work(number, each, settings, num_multiprocessors) for number, each in enumerate(shapes)},
            LatentWork(*sizes, len(shard.heads), budget, num_multiprocessors) if config.latent else None,
            IndexerWork(*sizes, max_context, config.indexer, 2 * num_multiprocessors) if config.indexer else None,
            RecurrentWork(*sizes) if config.delta_net or config.mamba else None,
            NgramWork(settings.num_slots) if config.ngram_tables else None,
            OwnRows(settings.step_tokens, shard.mapping.owner) if shard.mapping.owner.count > 1 else None,
            SpeculationWork(settings.num_slots) if settings.speculation else None,
        )

    @cached_property
    def _of_mixers(self) -> list[AttentionWork | LatentWork | IndexerWork | RecurrentWork | NgramWork]:
        lists = *self.attention.values(), self.latent, self.indexer, self.recurrent, self.ngrams
        return [each for each in lists if each]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The record of one step. Each of its rows mirrors a struct of the kernels."""
        return np.dtype(
            [
                ("counts", np.int32, 4),
                ("tokens", np.int32, (self.max_tokens, 3)),
                ("head_rows", np.int32, (self.max_head_rows, 1)),
                ("sampled_rows", np.int32, (self.num_slots, 3)),
                ("entries", np.int32, (self.max_head_rows, 4)),
                *(field for work in self._of_mixers for field in work.fields),
                *(self.own_rows.fields if self.own_rows else ()),
                *(self.speculation.fields if self.speculation else ()),
            ]
        )

    @property
    def position_lists(self) -> dict[str, int]:
        """The mixers' fields that move with a token's position, each with its width. Their rows are attention's own."""
        return {
            name: math.prod(shape[1:])
            for work in self.attention.values()
            for name, _, shape in work.fields
            if name in (work.field("rope_positions"), work.field("last_seen"))
        }

    def offset(self, field: str) -> int:
        return int(self.dtype.fields[field][1])  # type: ignore[index]

    def write(self, plan: StepPlan, record: NDArray[Any]) -> None:
        """Fill `record`, an array of one element of `dtype`."""
        masks = repeated(-1, len(plan.draw_slots))
        if len(plan.masked):
            masks = masks.copy()
            masks[plan.masked] = np.arange(len(plan.masked))
        lists = {
            "tokens": (plan.token_ids, plan.token_slots, plan.positions),
            "head_rows": (plan.head_rows,),
            "sampled_rows": (plan.draw_slots, plan.draw_positions, masks),
            "entries": (plan.first_rows, plan.slots, plan.starts, plan.lengths),
        }
        record["counts"][0] = [len(columns[0]) for columns in lists.values()]
        for field, columns in lists.items():
            record[field][0, : len(columns[0])].T[:] = columns
        attended = self.own_rows.write(plan, record) if self.own_rows else plan
        for work in self._of_mixers:
            work.write(attended, record)
        if self.speculation and plan.speculates:
            self.speculation.write(plan, record)
