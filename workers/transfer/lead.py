"""What rank 0's transceiver does for its whole replica, by way of the engine."""

import threading
from functools import partial

import numpy as np

from shardline.workers.engine import Engine
from shardline.workers.requests import Ints
from shardline.workers.transfer.peer import Deadline
from shardline.workers.transfer.transceiver import LinkId, Transceiver
from shardline.workers.transfer.transport import KvPool, Parcel


class LeadTransceiver(Transceiver):
    def __init__(self, pool: KvPool, tensor_digests: dict[str, str], engine: Engine) -> None:
        super().__init__(pool, tensor_digests)
        self._engine = engine
        self._expiries: dict[tuple[int, ...], threading.Timer] = {}

    def post_everywhere(self, link: LinkId, parcel: Parcel, seconds: float) -> None:
        self._engine.run_on_all_ranks(partial(Transceiver.post, link=link, parcel=parcel, seconds=seconds), self)

    # On a prefill replica.

    def open_leases(self, leases: tuple[int, ...], seconds: float) -> list[Ints | None]:
        """The blocks behind each lease that still holds. They are freed in `seconds` at the latest."""
        self._expiries[leases] = expiry = threading.Timer(seconds, self.close_leases, [leases])
        expiry.daemon = True
        expiry.start()
        return [None if (held := self._engine.leases.get(lease)) is None else held.blocks for lease in leases]

    def close_leases(self, leases: tuple[int, ...]) -> list[bool]:
        """Whether each lease has held until now, which means that its blocks were intact when they were read."""
        if expiry := self._expiries.pop(leases, None):
            expiry.cancel()
        found = [self._engine.leases.get(lease) for lease in leases]
        self._engine.cancel(held.request_id for held in found if held)
        return [held is not None for held in found]

    # For the precheck.

    def borrow_blocks(self, borrower: str, most: int, seconds: float) -> Ints:
        """At least one block, in rising order, which no request gets until `return_blocks`."""
        deadline, blocks = Deadline(seconds), list[int]()

        def has_borrowed() -> bool:
            lent = self._engine.ask_scheduler(lambda scheduler: scheduler.slots.pool.lend(borrower, most))
            blocks.extend(deadline.result(lent, "the engine"))
            return bool(blocks)

        deadline.poll(has_borrowed, "a free KV block")
        return np.sort(np.array(blocks, np.int32))

    def is_serving(self) -> bool:
        return bool(self._engine.load.running)

    def return_blocks(self, borrower: str) -> None:
        """Only once no rank can write to them any more: after `zero`, or after `disconnect`, on all ranks."""
        self._engine.ask_scheduler(lambda scheduler: scheduler.slots.pool.take_back(borrower)).result()
