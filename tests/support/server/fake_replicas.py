"""Replicas, as a gateway sees them, whose every token and death a test decides."""

import asyncio
import functools
from operator import call
from types import SimpleNamespace

import numpy as np
from ray.exceptions import ActorDiedError, ActorUnavailableError, RpcError

from shardline.cluster.control.plan import plan_replicas
from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.gateway.traffic import Traffic
from shardline.cluster.served_model import Prompt
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.spec import ModelSpec
from shardline.workers.actor.output_router import OutputRouter
from shardline.workers.actor.poll_answer import pack_answer
from shardline.workers.requests import EngineStats, Finish, Output, SamplingParams, Timing
from shardline.workers.settings import RankReport

SPEC = ModelSpec(name="m", checkpoint="unused", max_seq_len=100, workers=Pool(replicas=3))
PLANS = plan_replicas(SPEC, "cpu")
REPORT = RankReport("numpy", "", weight_bytes=0, num_blocks=64, max_seq_len=100, all_reduce_seconds=None)
PROMPT = Prompt([1, 2, 3], max_tokens=4, sampling=SamplingParams(), stop_token_ids=frozenset({99}))


class Leader:
    """Has the methods of a handle to rank 0."""

    def __init__(self):
        self.mailbox, self.batches, self.is_dead, self.answers_to_lose = OutputRouter(call), [], False, 0
        self.load, self.is_cut_off = EngineStats(), False
        self.open_session, self.send, self.poll = (
            SimpleNamespace(remote=f) for f in (self._open, self._send, self._poll)
        )
        self.close_session = SimpleNamespace(remote=self._close)

    @property
    def requests(self):
        return [request for requests, _ in self.batches for request in requests]

    @property
    def cancelled(self):
        return [request_id for _, cancelled in self.batches for request_id in cancelled]

    async def emit(self, *token_ids, reason=None, error="", extras=(), seconds=None):
        """For the newest request. `extras` are functions of its id, and `seconds` are those of a Timing."""
        request_id = self.requests[-1].id
        finishes = (Finish(request_id, reason, error),) if reason else ()
        owners, extras = np.full(len(token_ids), request_id), tuple(detail(request_id) for detail in extras)
        timings = (Timing(request_id, *seconds),) if seconds else ()
        self.mailbox.deliver(Output(owners, np.array(token_ids, np.int32), finishes, extras, timings))
        await settle()

    async def die(self):
        self.is_dead = True
        await settle()

    async def _open(self):
        if self.is_dead:
            raise ActorDiedError
        return self.mailbox.open(), "\0on another machine"

    async def _close(self, session_id):
        self.mailbox.close(session_id)

    async def _send(self, session_id, requests, prefixes, cancelled):
        if self.is_dead or self.is_cut_off:
            await asyncio.Future()
        self.batches.append((requests, cancelled))

    async def _poll(self, session_id, cursor):
        mail = await self.mailbox.poll(session_id, cursor, 0)
        await asyncio.sleep(0)
        if self.is_dead:
            raise ActorDiedError
        if self.answers_to_lose and mail.cursor > cursor:
            self.answers_to_lose -= 1
            raise ActorUnavailableError("lost", None)
        return pack_answer(mail, self.load)


class Store(dict):
    """Stands in for KvStore."""

    is_down = False

    async def put(self, namespace, key, value, _):
        self[namespace, key] = value

    async def get(self, namespace, key, _):
        return super().get((namespace, key))

    async def delete(self, namespace, key, _):
        self.pop((namespace, key), None)

    async def get_all(self, namespace, _):
        if self.is_down:
            raise RpcError("down")
        return {key: value for (space, key), value in self.items() if space == namespace}


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60)))


async def publish(model, *leaders):
    entries = [ReplicaEntry(p, "ready", report=REPORT, leader=one) for p, one in zip(PLANS, leaders, strict=False)]
    model.update(RoutingTable("", tuple(entries)))
    await settle()


async def model_with(*leaders, max_waiting=100):
    model = RoutedModel(SPEC, None, Traffic(max_waiting))
    await publish(model, *leaders)
    return model


async def outcome(generation):
    updates = [update async for update in generation]
    return [token for update in updates for token in update.token_ids], updates[-1].finish.reason
