"""Models and step plans that exist only as numbers."""

from dataclasses import replace

import numpy as np

from shardline.models.config import ModelConfig
from shardline.models.layer_configs import Rope
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.step_plan import StepPlan

SMALL = ModelConfig(
    architecture="LlamaForCausalLM",
    vocab_size=1000,
    hidden_size=64,
    intermediate_size=96,
    num_layers=3,
    num_heads=8,
    num_kv_heads=2,
    head_size=64,
    max_positions=1 << 17,
    norm_eps=1e-5,
    rope=Rope(500_000.0),
    tied_embeddings=False,
    stored_dtype="bfloat16",
)


def shard_of(tp=1, pp=1, rank=0, **changes):
    return ModelShard.of(replace(SMALL, **changes), Layout(tp, pp).ranks()[rank])


def plan_of(entries, bucket=None, block_table=None, admissions=(), token_ids=None, num_groups=1):
    """Entry i, a pair (start, length), is in slot i and samples. Every cache group gets the same block table."""
    starts, lengths = np.array(entries, np.int32).T
    slots = np.arange(len(entries), dtype=np.int32)
    table = [(slot, index, block) for slot, row in enumerate(block_table or ()) for index, block in enumerate(row)]
    new_blocks = [(group, *entry) for group in range(num_groups) for entry in table]
    return StepPlan(
        slots=slots,
        starts=starts,
        lengths=lengths,
        token_ids=np.zeros(lengths.sum(), np.int32) if token_ids is None else np.array(token_ids, np.int32),
        sampled=slots,
        bucket=bucket or int(lengths.sum()),
        admissions=tuple(admissions),
        new_blocks=np.array(new_blocks, np.int32).reshape(-1, 4),
    )
