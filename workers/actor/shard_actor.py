"""The Ray actor that hosts one rank. It outlives the controller that made it, but not its Serve application."""

import asyncio
import gc
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.placement_group import get_current_placement_group, remove_placement_group

from shardline.models.errors import InputError, ShardlineError
from shardline.models.sharding import RankMapping
from shardline.workers.actor.identity import load_rank
from shardline.workers.actor.local_rpc import LocalRpcServer
from shardline.workers.actor.output_router import OutputRouter, PollResult, PrefixKeys
from shardline.workers.actor.poll_answer import PollAnswer, pack_answer
from shardline.workers.backends.collective_timing import CollectiveSpeeds, time_collectives
from shardline.workers.distributed.pmi_server import PmiServer
from shardline.workers.distributed.stall import TRACKER, CollectivePosition
from shardline.workers.engine.factory import AnyRank
from shardline.workers.engine.rank import Rank
from shardline.workers.kv_transfer.peer import TransferError
from shardline.workers.loading import Digests
from shardline.workers.requests import EngineStats, Request
from shardline.workers.settings import RankPlacement, RankReport, ReplicaSettings

POLL_SECONDS = 1.0
HOUSEKEEPING_SECONDS = 1.0
TRANSCEIVER_THREADS = 256
"""Threads are made as needed. Calls that wait for a stalled peer must not keep out those that end the wait."""
ORPHAN_SECONDS = 10.0
"""After this long without a controller's call, a shard asks Serve whether its application still exists."""
FIRST_ORPHAN_SECONDS = 60.0
"""The orphan timeout until a controller first calls `status`. A shard may be started ahead of Serve itself."""


class RankFailed(ShardlineError):
    """The replica will produce nothing more. Its requests can be resumed on another."""


@dataclass(frozen=True)
class RankLocation:
    node_id: str
    address: str
    pid: int
    gpu: int | None
    log_path: str
    """This is empty if Ray does not say where the rank logs."""


@dataclass(frozen=True)
class Fault:
    text: str
    is_input_error: bool
    time: float
    """When it happened. One rank's failure soon fails its peers too, and only the earliest names the cause."""


@dataclass(frozen=True)
class ShardStatus:
    progress: str
    report: RankReport | None
    """This is set once the rank is running."""
    fault: Fault | None
    stalled_seconds: float
    load: EngineStats = field(default_factory=EngineStats)
    num_gateways: int = 0
    """The number of gateways with an open session. Like the load, it is known to rank 0 alone."""
    collective: CollectivePosition = field(default_factory=CollectivePosition)
    """How far a starting rank has come."""


class ShardActor:
    """The host of one rank. Its methods run on its event loop, and a new controller may repeat any of them."""

    def __init__(self, application: str, mapping: RankMapping) -> None:
        self._application = application
        self._mapping = mapping
        self._router = OutputRouter(asyncio.get_event_loop().call_soon_threadsafe)
        self._pmi_server: PmiServer | None = None
        self._starting: asyncio.Task[None] | None = None
        self._rank: AnyRank | None = None
        self._digests: Digests = {}
        self._transceiver_threads = ThreadPoolExecutor(TRANSCEIVER_THREADS, "transceiver")
        self._progress = "starting"
        self._fault: Fault | None = None
        self._orphan_check_at = time.monotonic() + FIRST_ORPHAN_SECONDS
        self._local_rpc = LocalRpcServer(self.send, streaming=[self.poll])
        self._tasks = [asyncio.ensure_future(_repeat(chore)) for chore in (self._expire_leases, self._end_if_orphaned)]
        if mapping.rank == 0:
            self._tasks.append(asyncio.ensure_future(self._local_rpc.serve()))

    # For the controller.

    async def locate(self) -> RankLocation:
        return RankLocation(
            node_id=ray.get_runtime_context().get_node_id(),
            address=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            gpu=gpu_ordinal(ray.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES")),
            log_path=_log_path(),
        )

    async def host_rendezvous(self, nodes: Sequence[str]) -> tuple[str, int]:
        self._pmi_server = self._pmi_server or PmiServer(ray.util.get_node_ip_address(), nodes)
        return self._pmi_server.address

    async def start(self, settings: ReplicaSettings, placement: RankPlacement) -> None:
        self._starting = self._starting or asyncio.create_task(self._start_rank(settings, placement))

    async def time_collectives(self, settings: ReplicaSettings, placement: RankPlacement) -> CollectiveSpeeds:
        """This takes the place of `start`, and cannot be repeated."""
        return await asyncio.to_thread(time_collectives, settings, self._mapping, placement)

    async def status(self) -> ShardStatus:
        self._orphan_check_at = time.monotonic() + ORPHAN_SECONDS
        rank = self._rank
        if rank and rank.failure and not self._fault:
            self._fault = Fault(rank.failure, False, time.time())
        report = rank.report if rank else None
        status = ShardStatus(self._progress, report, self._fault, 0.0, collective=TRACKER.position())
        if rank is None or self._mapping.rank != 0:
            return status
        return replace(
            status, stalled_seconds=rank.stalled_seconds(), load=rank.load(), num_gateways=self._router.num_open
        )

    async def digests(self) -> Digests:
        """Return the digests of the weights that the running rank has loaded."""
        self._working_rank()
        return self._digests

    # For gateways, on rank 0.

    async def open_session(self) -> tuple[int, str]:
        """Return a new session's id, and the address of the local socket for `send` and `poll`."""
        self._working_rank()
        return self._router.open(), self._local_rpc.address

    async def close_session(self, session_id: int) -> None:
        self._router.close(session_id)

    async def send(self, session_id: int, requests: list[Request], prefixes: PrefixKeys, cancelled: list[int]) -> None:
        rank = self._working_rank()
        self._router.expect(session_id, (request.id for request in requests), prefixes)
        if requests:
            rank.submit(requests)
        if cancelled:
            rank.cancel(cancelled)

    async def poll(
        self, session_id: int, cursor: int, answer_early: Callable[[object], None] | None = None
    ) -> PollAnswer:
        push = partial(self._push, answer_early) if answer_early else None
        return self._with_load(await self._router.poll(session_id, cursor, POLL_SECONDS, push))

    async def load(self) -> EngineStats:
        return self._working_rank().load()

    # For other replicas and the precheck, through ShardPeer.

    async def transceive(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rank = self._working_rank()
        assert isinstance(rank, Rank), "Only prefill and decode replicas are joined, and an encoder has neither."
        call = partial(getattr(rank.transceiver, method), *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._transceiver_threads, call)

    def _working_rank(self) -> AnyRank:
        if self._rank is None or self._rank.failure:
            raise RankFailed("The rank is not running.")
        return self._rank

    def _with_load(self, result: PollResult) -> PollAnswer:
        """A rank that fails ends its requests with errors. They are withheld, so that the gateway resumes them."""
        return pack_answer(result, self._working_rank().load())

    def _push(self, answer_early: Callable[[object], None], result: PollResult) -> None:
        try:
            answer_early(self._with_load(result))
        except RankFailed as error:
            answer_early(error)

    async def _start_rank(self, settings: ReplicaSettings, placement: RankPlacement) -> None:
        def note_progress(line: str) -> None:
            self._progress = line

        try:
            rank, self._digests = await asyncio.to_thread(load_rank, settings, self._mapping, placement, note_progress)
            gc.freeze()  # Or a full collection would walk all that was loaded, and hold up a step.
            rank.start(self._router.deliver)
            self._rank = rank
        except Exception as error:
            traceback.print_exc()
            text = str(error) if isinstance(error, ShardlineError) else f"{type(error).__name__}: {error}"
            self._fault = Fault(text, isinstance(error, InputError), time.time())

    async def _expire_leases(self) -> None:
        if self._rank and (abandoned := self._router.expire()):
            self._rank.cancel(abandoned)

    async def _end_if_orphaned(self) -> None:
        if time.monotonic() > self._orphan_check_at:
            self._orphan_check_at = time.monotonic() + ORPHAN_SECONDS
            if await asyncio.to_thread(is_gone, self._application) and (group := get_current_placement_group()):
                remove_placement_group(group)  # This ends every rank of the replica, this one too.


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    """Run a piece of housekeeping for ever. Nobody awaits this, so a failure is logged and then retried."""
    while True:
        await asyncio.sleep(HOUSEKEEPING_SECONDS)
        try:
            await chore()
        except Exception:
            traceback.print_exc()


def _log_path() -> str:
    """Return this worker's error log. The name is private to Ray, and only messages use it, so it may be missing."""
    try:
        return str(ray._private.worker.global_worker.get_err_file_path())
    except Exception:
        return ""


@dataclass(frozen=True)
class ShardPeer:
    """A Peer that is a shard actor. Large results, such as the host transport's, go through Ray's object store."""

    shard: Any

    def ask(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(call: Future[Any]) -> None:
            match call.exception():
                case None:
                    answer.set_result(call.result())
                case RayTaskError() as error if isinstance(error.cause, TransferError):
                    answer.set_exception(error.cause)
                case RayTaskError() as error:
                    answer.set_exception(TransferError(str(error.cause)))
                case _:
                    answer.set_exception(TransferError("A rank's process has ended, or cannot be reached."))

        self.shard.transceive.remote(method.__name__, args, kwargs).future().add_done_callback(pass_on)
        return answer


def gpu_ordinal(assigned: Sequence[int | str], visible: str | None) -> int | None:
    """Return CUDA's ordinal for the GPU that Ray assigned, which Ray names as CUDA_VISIBLE_DEVICES does."""
    if not assigned:
        return None
    return visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])


def is_gone(application: str) -> bool:
    from ray import serve  # A second of start-up that a supervised shard never needs.

    try:
        return application not in serve.status().applications
    except ActorDiedError:
        return True
    except RayError:
        return False  # Serve's own controller is restarting.
