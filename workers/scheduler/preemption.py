"""How running requests rank, and which of them gives way to one that waits."""

import numpy as np

from shardline.models.arrays import Ints
from shardline.models.sharding import Owner
from shardline.workers.requests import Request
from shardline.workers.scheduler.queue import RequestQueue
from shardline.workers.scheduler.slots import Sequence, Slots


class PreemptionPolicy:
    def __init__(self, slots: Slots, queue: RequestQueue[Sequence]) -> None:
        self._slots, self._queue = slots, queue

    def in_order(self, rows: Ints) -> Ints:
        """Returns running slots in the queue's order, given them oldest first."""
        if self._queue.most_running:
            rows = rows[self._queue.order_of(self._slots.request_ids[rows].tolist())]
        if self._queue.runs_several_classes:
            rows = rows[np.argsort(self._slots.priority[rows], kind="stable")]
        return rows

    def last(self, owner: Owner) -> int:
        """Returns the slot that gives way when a running request needs one of an owner's blocks."""
        active = self._slots.active()
        return int(self.in_order(active[owner.owns(active)])[-1])

    def outranked_by(self, waiting: Request) -> int | None:
        """Returns the last slot of a lower class than a waiting request's that has what the request lacks."""
        if not self._queue.runs_below(waiting.priority):
            return None
        active = self._slots.active()
        return next(iter(self._useful_to(waiting, active[self._slots.priority[active] > waiting.priority])), None)

    def over_its_share(self, waiting: Request) -> int | None:
        """Returns the last slot in a waiting request's class whose call has more than its share.

        That call must have two more running than the request's own, or they would only change places.
        """
        slots, queue = self._slots, self._queue
        least = queue.num_running(waiting.id) + 2
        if queue.most_running < least or slots.leaving:
            return None
        active = slots.active()
        peers = self._useful_to(waiting, active[slots.priority[active] == waiting.priority])
        return next((slot for slot in peers if queue.num_running(slots.sequences[slot].request.id) >= least), None)

    def _useful_to(self, waiting: Request, rows: Ints) -> list[int]:
        """Returns these slots, last first. If the request lacks a penalty row, only those that have one count."""
        slots = self._slots
        ranked: list[int] = self.in_order(rows)[::-1].tolist()
        if waiting.sampling.adjusts_logits and not slots.has_penalty_row:
            return [slot for slot in ranked if slots.sequences[slot].request.sampling.adjusts_logits]
        return ranked
