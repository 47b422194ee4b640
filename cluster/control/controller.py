"""The Serve deployment that keeps one model's replicas alive and publishes its routing table.

It holds no state that the shards do not, so its successor adopts them while they go on serving.
"""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from shardline.cluster.control import placement
from shardline.cluster.control.pairing import Pairing
from shardline.cluster.control.plan import ReplicaPlan
from shardline.cluster.control.replica import Replica
from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.launch.serve_port import listen_on_node_address
from shardline.cluster.topology.spec import Transfer
from shardline.models.errors import ShardlineError

LONG_POLL_SECONDS = 5.0
MAX_BACKOFF_SECONDS = 60.0
STEADY_SECONDS = 60.0
"""A replica that has served for this long is not in a crash loop."""

logger = logging.getLogger("ray.serve")


class Controller:
    def __init__(self, model: str, plans: tuple[ReplicaPlan, ...], transfer: Transfer) -> None:
        listen_on_node_address()
        placement.release(model, keep={plan.stamp for plan in plans})
        self._entries = {plan.name: ReplicaEntry(plan) for plan in plans}
        self._life = self._version = uuid.uuid4().hex
        self._changed = asyncio.Event()
        self._pairing = Pairing(transfer, self._announce)
        self._keepers = [asyncio.ensure_future(job) for job in (*map(self._keep, plans), self._pairing.run())]

    async def table(self, known_version: str | None = None) -> RoutingTable:
        """Waits a while for a table other than the one that the caller knows."""
        if known_version == self._version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), LONG_POLL_SECONDS)
        return RoutingTable(self._version, tuple(self._entries.values()), self._pairing.reports, self._life)

    async def check_health(self) -> None:
        """Serve calls this, and replaces a controller that has stopped looking after a replica."""
        for keeper in self._keepers:
            if keeper.done():
                keeper.result()

    async def _keep(self, plan: ReplicaPlan) -> NoReturn:
        backoff = 0.0
        while True:
            replica, ready_at = Replica(plan), None
            try:
                await replica.place()
                self._publish(plan, ranks=replica.ranks)
                await replica.start()
                report = await replica.wait_until_ready(lambda line: self._publish(plan, progress=line))
                self._publish(plan, state="ready", report=report, leader=replica.shards[0])
                self._pairing.join(plan, replica.side)
                ready_at = time.monotonic()
                await replica.watch()
            except ShardlineError as error:
                logger.error(error)
                self._publish(
                    plan,
                    state="failed" if ready_at is None else "restarting",
                    progress="starting",
                    ranks=(),
                    leader=None,
                    restarts=self._entries[plan.name].restarts + 1,
                    error=error,
                )
            await replica.end()
            await self._pairing.leave(plan)
            if ready_at is not None and time.monotonic() - ready_at > STEADY_SECONDS:
                backoff = 0.0
            await asyncio.sleep(backoff)
            backoff = min(max(1.0, 2 * backoff), MAX_BACKOFF_SECONDS)

    def _publish(self, plan: ReplicaPlan, **changes: Any) -> None:
        entry = replace(self._entries[plan.name], **changes)
        if entry != self._entries[plan.name]:
            self._entries[plan.name] = entry
            self._announce()

    def _announce(self) -> None:
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()
