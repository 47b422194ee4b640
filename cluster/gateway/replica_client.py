"""A gateway's client of one replica: requests go out in batches, and all tokens come back through one long poll."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from ray.actor import ActorHandle
from ray.exceptions import ActorUnavailableError

from shardline.cluster.gateway.request import InflightRequest
from shardline.models.arrays import Ints
from shardline.workers.actor.local_rpc import Method, connect_local
from shardline.workers.actor.output_router import LEASE_SECONDS, PollResult, PrefixKeys, first_request_id
from shardline.workers.actor.poll_answer import unpack_answer
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import EngineStats, KvSource, Output, Request

RETRY_SECONDS = 0.1
BATCH_MEDIA_BYTES = 2**22
"""A replica starts on no request of a batch until all of it has come, so a burst of pictures goes in many batches."""


class ReplicaClient:
    def __init__(
        self,
        name: str,
        leader: "ActorHandle[Any]",
        session_id: int,
        shortcut: str,
        overhear: Callable[[PrefixKeys], None],
        note_load: Callable[[EngineStats], None],
    ) -> None:
        """Make a client of an open session. `overhear` is told the prefixes that other gateways send to the replica."""
        self.load = EngineStats()
        """The replica's load as of the last poll."""
        self._note_load = note_load
        self.inflight_requests: dict[int, InflightRequest] = {}
        self._name, self._leader = name, leader
        self._session_id, self._shortcut = session_id, shortcut
        self._overhear = overhear
        self._request_ids = itertools.count(first_request_id(session_id))
        self._others_requests = 0
        self._on_prefilled: dict[int, Callable[[], None]] = {}
        self._leases: set[int] = set()
        self._unsent: list[tuple[Request, PrefixKeys]] = []
        self._cancelled: list[int] = []
        self._has_unsent = asyncio.Event()
        self._first_unreceived = first_request_id(session_id)
        """Requests are sent in the order of their ids, so those below this one have reached the replica."""

    @property
    def num_requests(self) -> int:
        """The replica's unfinished requests: ours as of now, and other gateways' as of the last poll."""
        return len(self.inflight_requests) + self._others_requests

    @property
    def is_busy(self) -> bool:
        """Whether it has requests, or holds KV that a decode replica has yet to fetch."""
        return bool(self.inflight_requests or self._leases)

    @property
    def received_requests(self) -> list[InflightRequest]:
        """The unfinished requests that reached the replica while it was alive."""
        return [each for request_id, each in self.inflight_requests.items() if request_id < self._first_unreceived]

    def submit(
        self, inflight: InflightRequest, token_ids: Ints, prefixes: PrefixKeys, source: KvSource | None = None
    ) -> None:
        self._post(inflight, inflight.request(next(self._request_ids), token_ids, None, source), prefixes)

    def prefill(
        self, inflight: InflightRequest, token_ids: Ints, prefixes: PrefixKeys, carry_on: Callable[[int], None]
    ) -> None:
        """Submit a prompt.

        Unless its first token ends it, the request then leaves, and `carry_on` is given its lease.
        """
        lease = secrets.randbits(63)  # Request ids would not do: a rebuilt replica counts them from the start.
        request = inflight.request(next(self._request_ids), token_ids, lease, None)
        self._on_prefilled[request.id] = partial(carry_on, lease)
        self._post(inflight, request, prefixes)

    async def run(self, hangs_up: Callable[[], bool]) -> None:
        """Send and poll until `hangs_up`, which is asked after each poll, returns true.

        Raises when the connection is lost: `inflight_requests` then holds the requests that were under way.
        """
        tasks = [asyncio.create_task(self._send()), asyncio.create_task(self._receive(hangs_up))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()

    def _post(self, inflight: InflightRequest, request: Request, prefixes: PrefixKeys) -> None:
        self.inflight_requests[request.id] = inflight
        inflight.withdraw = partial(self._cancel, request.id)
        self._unsent.append((request, prefixes))
        self._has_unsent.set()

    def _cancel(self, request_id: int) -> None:
        del self.inflight_requests[request_id]
        self._on_prefilled.pop(request_id, None)
        self._send_cancel(request_id)

    def _send_cancel(self, request_id: int) -> None:
        self._leases.discard(request_id)
        self._cancelled.append(request_id)
        self._has_unsent.set()

    async def _send(self) -> NoReturn:
        """Send one batch at a time, because Ray may reorder calls to an async actor.

        There is no timer: a batch is what gathered during this turn of the event loop, or during the last call.
        """
        async with connect_local(self._shortcut, "send", self._leader.send.remote) as send:
            while True:
                await self._has_unsent.wait()
                unsent = self._take_batch()
                prefixes = np.concatenate([np.empty(0, np.uint32), *(keys for _, keys in unsent)])
                requests = [request for request, _ in unsent]
                next_id = requests[-1].id + 1 if requests else self._first_unreceived
                # A cancellation must not overtake its request.
                cancelled = [each for each in self._cancelled if each < next_id]
                self._cancelled = [each for each in self._cancelled if each >= next_id]
                if any((each := self.inflight_requests.get(request.id)) and each.has_moved for request in requests):
                    # A request might kill every replica before that can acknowledge it. So for one that has lost a
                    # replica already, a sign of life just before it is sent counts as the acknowledgement.
                    await send(self._session_id, [], prefixes[:0], [])
                    self._first_unreceived = next_id
                await send(self._session_id, requests, prefixes, cancelled)
                self._first_unreceived = next_id

    def _take_batch(self) -> list[tuple[Request, PrefixKeys]]:
        """Take the oldest unsent requests, at least one. The choices of a call share their media, which travel once."""
        media, num_bytes, count = set[MediaItem](), 0, 0
        for request, _ in self._unsent:
            new_bytes = sum(item.data.nbytes for item in request.media if item not in media)
            if num_bytes and new_bytes and num_bytes + new_bytes > BATCH_MEDIA_BYTES:
                break
            media.update(request.media)
            num_bytes, count = num_bytes + new_bytes, count + 1
        batch, self._unsent = self._unsent[:count], self._unsent[count:]
        if not self._unsent:
            self._has_unsent.clear()
        return batch

    async def _receive(self, hangs_up: Callable[[], bool]) -> None:
        cursor = 0
        async with connect_local(self._shortcut, "poll", self._leader.poll.remote) as poll:
            while not hangs_up():
                result = await self._poll(poll, cursor)
                self._hand_out(result.output)
                for prefixes in result.prefixes:
                    self._overhear(prefixes)
                # Early answers leave the cursor as it is. All that have come are read at once, so that a gateway that
                # is behind writes several tokens in each chunk.
                if result.cursor > cursor:
                    cursor = result.cursor
                    await asyncio.sleep(0)  # The clients get their tokens before the next poll is made.

    async def _poll(self, poll: Method, cursor: int) -> PollResult:
        async with asyncio.timeout(LEASE_SECONDS):
            while True:
                try:
                    answer = await poll(self._session_id, cursor)
                except ActorUnavailableError:
                    await asyncio.sleep(RETRY_SECONDS)
                else:
                    result, self.load = unpack_answer(answer)
                    self._note_load(self.load)
                    self._others_requests = max(0, self.load.running + self.load.waiting - len(self.inflight_requests))
                    return result

    def _hand_out(self, output: Output) -> None:
        """Give each request its part of the output. What belongs to a cancelled request is dropped."""
        for detail in output.extras:
            if inflight := self.inflight_requests.get(detail.request_id):
                inflight.note(detail)
        now = time.monotonic()
        for timing in output.timings:
            if inflight := self.inflight_requests.get(timing.request_id):
                inflight.note_timing(timing, self._name, now)
        for request_id, token_id in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
            if inflight := self.inflight_requests.get(request_id):
                inflight.add(token_id, now)
        for finish in output.finishes:
            if inflight := self.inflight_requests.pop(finish.request_id, None):
                self._on_prefilled.pop(finish.request_id, None)
                inflight.end(finish.reason, finish.error)
        if self._on_prefilled:
            for request_id in output.request_ids.tolist():
                if carry_on := self._on_prefilled.pop(request_id, None):
                    self._leases.add(request_id)
                    self.inflight_requests.pop(request_id).end_lease = partial(self._send_cancel, request_id)
                    carry_on()
