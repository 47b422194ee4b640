"""The steps that a draft head or a draft model runs, as they follow from the model's own. Both backends run these."""

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.step_plan import NO_MEDIA, NO_NEW_BLOCKS, CatchUp, MediaPlan, StepPlan


def next_token_ids(plan: StepPlan, drawn: Ints) -> Ints:
    """Returns the token after each row of a step, which a head reads. After a row that draws, that is its draw."""
    assert plan.draft is not None and plan.draft.next_token_ids is not None
    token_ids = np.empty_like(plan.token_ids)
    token_ids[:-1] = plan.token_ids[1:]
    token_ids[plan.first_rows + plan.lengths - 1] = plan.draft.next_token_ids
    token_ids[plan.head_rows[: len(drawn)]] = drawn
    return token_ids


def catch_up_plan(catch_up: CatchUp, bucket: int) -> StepPlan:
    entries = catch_up.slots, catch_up.starts, catch_up.lengths, catch_up.token_ids
    return StepPlan(*entries, catch_up.slots[:0], bucket, (), NO_NEW_BLOCKS)


def pass_plan(plan: StepPlan, starts: Ints, token_ids: Ints, bucket: int) -> StepPlan:
    """Returns a pass in which each of a step's drafting entries has a row of `token_ids`, and draws from the last.

    After a picture, RoPE's positions are not the tokens' own, but they stay as far from them as in the step.
    """
    assert plan.draft is not None
    entries, media = plan.draft.entries, None
    num_entries, length = token_ids.shape
    if plan.media and plan.media.rope_positions is not None and plan.draft.next_token_ids is not None:
        axes = plan.media.rope_positions[plan.first_rows[entries]] + (starts - plan.starts[entries])[:, None]
        media = MediaPlan((), np.full_like(entries, NO_MEDIA), axes, None)
    lengths, sampled = np.full_like(entries, length), np.arange(num_entries, dtype=np.int32)
    return StepPlan(
        plan.slots[entries], starts, lengths, token_ids.ravel(), sampled, bucket, (), NO_NEW_BLOCKS, media=media
    )
