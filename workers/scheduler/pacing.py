"""How fast to compute prompts when the queue is more than the KV cache can hold.

At full speed they would fill the cache, and then stand still while padded steps of decodes outgrow it and preempt. At
the speed at which the cache turns over, they ride along with the decodes instead, and requests end at different times.
No block is set aside for an answer: a wrong guess at its length changes only the size of steps.
"""

import numpy as np

from shardline.workers.scheduler.slots import Slots

FIRST_TYPICAL_ANSWER = 128
"""The first estimate is short, so that little is held back before answers have been seen."""
REMEMBERED_ANSWERS = 64


class Pacer:
    """Estimates how fast the cache turns over.

    A request that no token can stop runs to its limit. Others are expected to answer as those before them did.
    """

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._typical_answer = float(FIRST_TYPICAL_ANSWER)

    def note_finish(self, slot: int) -> None:
        slots = self._slots
        if slots.may_stop[slot] and (length := int(slots.num_received[slot] - slots.prompt_length[slot])):
            self._typical_answer += (length - self._typical_answer) / REMEMBERED_ANSWERS

    def pace(self, num_waiting: int) -> int | None:
        """Returns the prompt tokens a step that keep the cache full, or None if it has room for the whole queue.

        Those that wait are taken to be like those that run. By Little's law, each prompt has to be replaced once in as
        many steps as its answer has tokens. A sliding window counts only for the tokens that it keeps.
        """
        slots = self._slots
        if not num_waiting or not len(running := slots.active()):
            return None
        prompts = np.maximum(slots.prompt_length[running] - slots.num_cached[running], 1)
        limits = slots.max_length[running] - slots.prompt_length[running]
        answers = np.where(slots.may_stop[running], np.minimum(limits, self._typical_answer), limits)
        answers[slots.hands_off[running]] = 1
        geometry, num_blocks = slots.cache.geometry, sum(part.pool.num_blocks for part in slots.cache.parts)
        capacity, held = num_blocks * geometry.block_size, geometry.tokens_held(prompts + answers / 2)
        if held.mean() * (len(running) + num_waiting) <= capacity:
            return None
        return int((prompts / answers).sum() * capacity / held.sum())
