"""Sorts the output of one engine between the gateways that submitted its requests.

Each gateway opens a session, and numbers its requests from the session's id, so that the high bits of a request id say
where its tokens go. `deliver` runs on the engine's thread, and the rest on one event loop. Nothing runs for each token.

A gateway on the same machine gets each step's output straight from the engine's thread, as an early answer to its poll.
That happens only while nothing is pending for it, so its tokens stay in order.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardline.models.errors import ShardlineError
from shardline.workers.requests import Output

SESSION_SHIFT = 40
LEASE_SECONDS = 15.0
LOAD_SECONDS = 0.05
"""While the engine works, a gateway that has no tokens coming still hears of the load this often."""

PrefixKeys = NDArray[np.uint32]
"""Hashes of prompt prefixes. Gateways tell each other, through the replica, what it is likely to have cached."""


class LeaseExpired(ShardlineError):
    """The gateway did not poll in time. Its session is gone and its requests were cancelled."""


@dataclass(frozen=True, eq=False)
class PollResult:
    cursor: int
    """Passing this to the next poll acknowledges this result."""
    output: Output
    prefixes: tuple[PrefixKeys, ...]
    """The prefixes of the prompts that other gateways have submitted."""


Push = Callable[[PollResult], None]
"""Sends a result that needs no acknowledgement, since it is lost only with the session."""


@dataclass
class GatewaySession:
    renewed: float
    acknowledged: int = 0
    """The number of items that came before `pending[0]`."""
    pending: deque[Output | PrefixKeys] = field(default_factory=deque)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    unfinished: set[int] = field(default_factory=set)
    push: Push | None = None


def first_request_id(session_id: int) -> int:
    return session_id << SESSION_SHIFT


class OutputRouter:
    def __init__(
        self, on_loop: Callable[[Callable[[], None]], object], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`on_loop` has the event loop call a function, from any thread."""
        self._on_loop, self._clock = on_loop, clock
        self._sessions: dict[int, GatewaySession] = {}
        self._session_ids = itertools.count()

    def open(self) -> int:
        """Open a session and return its id. No id is used twice, so an expired session's late tokens reach nobody."""
        session_id = next(self._session_ids)
        self._sessions[session_id] = GatewaySession(self._clock())
        return session_id

    def close(self, session_id: int) -> None:
        """Close a session whose gateway has read all that it wanted, and will send nothing more."""
        self._sessions.pop(session_id, None)

    @property
    def num_open(self) -> int:
        """The number of open sessions. A draining replica can go once this is 0."""
        return len(self._sessions)

    def expect(self, session_id: int, request_ids: Iterable[int], prefixes: PrefixKeys) -> None:
        """Note requests that are about to be submitted, and pass their prefixes on to the other sessions."""
        sender = self._session(session_id)
        sender.unfinished.update(request_ids)
        for session in self._sessions.values():
            if session is not sender and len(prefixes):
                self._post(session, prefixes)

    def deliver(self, output: Output) -> None:
        request_ids = output.request_ids.tolist() + [each.request_id for each in output.finishes + output.extras]
        recipients = {request_id >> SESSION_SHIFT for request_id in request_ids}
        for session_id, session in self._sessions.copy().items():
            if session_id in recipients:
                part = output if len(recipients) == 1 else _part_of(output, session_id)
                for finish in part.finishes:
                    session.unfinished.discard(finish.request_id)
                if not session.pending and session.push:
                    session.push(PollResult(session.acknowledged, part, ()))
                else:
                    self._post(session, part)
            elif output.finishes or self._clock() - session.renewed > LOAD_SECONDS:
                self._on_loop(session.arrived.set)  # An empty answer still tells a gateway the replica's load.

    async def poll(self, session_id: int, cursor: int, wait_seconds: float, push: Push | None = None) -> PollResult:
        """Return everything after `cursor` as soon as there is any. A poll whose answer was lost can be repeated."""
        session = self._session(session_id)
        session.renewed, session.push = self._clock(), push
        while session.acknowledged < cursor:
            session.pending.popleft()
            session.acknowledged += 1
        if not session.pending:
            session.arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await session.arrived.wait()
        pending = session.pending.copy()
        return PollResult(
            session.acknowledged + len(pending),
            _joined([item for item in pending if isinstance(item, Output)]),
            tuple(item for item in pending if not isinstance(item, Output)),
        )

    def expire(self) -> list[int]:
        """Close the sessions whose lease has run out, and return their requests, which must be cancelled."""
        lapsed = [
            session_id
            for session_id, session in self._sessions.items()
            if self._clock() - session.renewed > LEASE_SECONDS
        ]
        return [each for session_id in lapsed for each in self._sessions.pop(session_id).unfinished.copy()]

    def _post(self, session: GatewaySession, item: Output | PrefixKeys) -> None:
        session.pending.append(item)
        self._on_loop(session.arrived.set)

    def _session(self, session_id: int) -> GatewaySession:
        if session_id not in self._sessions:
            raise LeaseExpired(f"The gateway was silent for more than {LEASE_SECONDS:.0f} s.")
        return self._sessions[session_id]


def _part_of(output: Output, session_id: int) -> Output:
    own = output.request_ids >> SESSION_SHIFT == session_id
    return Output(
        output.request_ids[own],
        output.token_ids[own],
        tuple(finish for finish in output.finishes if finish.request_id >> SESSION_SHIFT == session_id),
        tuple(extra for extra in output.extras if extra.request_id >> SESSION_SHIFT == session_id),
        tuple(timing for timing in output.timings if timing.request_id >> SESSION_SHIFT == session_id),
    )


def _joined(outputs: list[Output]) -> Output:
    if not outputs:
        return Output.of_finishes()
    return Output(
        np.concatenate([output.request_ids for output in outputs]),
        np.concatenate([output.token_ids for output in outputs]),
        tuple(finish for output in outputs for finish in output.finishes),
        tuple(extra for output in outputs for extra in output.extras),
        tuple(timing for output in outputs for timing in output.timings),
    )
