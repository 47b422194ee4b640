"""A gateway's side of a model, against replicas whose every token and death the test decides."""

import asyncio
import functools
from types import SimpleNamespace

import numpy as np
import pytest
from ray.exceptions import ActorDiedError, ActorUnavailableError

from shardline.cluster.control.plan import plan_replicas
from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.generation import Overloaded, Prompt, Unavailable
from shardline.cluster.topology.spec import ModelSpec, Pool
from shardline.workers.mailbox import Mailbox
from shardline.workers.requests import Ending, Load, Output, Sampling
from shardline.workers.settings import RankReport

SPEC = ModelSpec(name="m", checkpoint="unused", max_seq_len=100, workers=Pool(replicas=3))
PLANS = plan_replicas(SPEC, "cpu")
REPORT = RankReport("numpy", "", weight_bytes=0, num_blocks=64, max_seq_len=100, all_reduce_seconds=None)
PROMPT = Prompt([1, 2, 3], max_tokens=4, sampling=Sampling(), stop_token_ids=frozenset({99}))


class Leader:
    """Has the methods of a handle to rank 0."""

    def __init__(self):
        self.mailbox, self.batches, self.is_dead, self.answers_to_lose = Mailbox(), [], False, 0
        self.open_box, self.send, self.poll = (SimpleNamespace(remote=f) for f in (self._open, self._send, self._poll))

    @property
    def requests(self):
        return [request for requests, _ in self.batches for request in requests]

    async def emit(self, *token_ids, reason=None):
        request_id = self.requests[-1].id
        endings = (Ending(request_id, reason),) if reason else ()
        self.mailbox.deliver(Output(np.full(len(token_ids), request_id), np.array(token_ids, np.int32), endings))
        await settle()

    async def die(self):
        self.is_dead = True
        await settle()

    async def _open(self):
        if self.is_dead:
            raise ActorDiedError
        return self.mailbox.open()

    async def _send(self, box_id, requests, prefixes, cancelled):
        self.batches.append((requests, cancelled))

    async def _poll(self, box_id, cursor):
        mail = await self.mailbox.poll(box_id, cursor, 0)
        await asyncio.sleep(0)
        if self.is_dead:
            raise ActorDiedError
        if self.answers_to_lose and mail.cursor > cursor:
            self.answers_to_lose -= 1
            raise ActorUnavailableError("lost", None)
        return mail, Load(0, 0, 0, 0, 0, 0)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def on_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(asyncio.wait_for(test(), 60)))


async def publish(model, *leaders):
    entries = [ReplicaEntry(p, "ready", report=REPORT, leader=one) for p, one in zip(PLANS, leaders, strict=False)]
    model.update(RoutingTable("", tuple(entries)))
    await settle()


async def model_with(*leaders, num_gateways=1):
    model = RoutedModel(SPEC, None, num_gateways)
    await publish(model, *leaders)
    return model


async def outcome(generation):
    updates = [update async for update in generation]
    return [token for update in updates for token in update.token_ids], updates[-1].ending.reason


@on_a_loop
async def test_one_turn_of_the_loop_makes_one_batch_in_order():
    model = await model_with(leader := Leader())
    generations = [model.generate(Prompt([token], 4, Sampling(), frozenset())) for token in range(3)]
    generations[1].close()
    generations[1].close()
    await settle()
    [(requests, cancelled)] = leader.batches
    assert [request.token_ids.tolist() for request in requests] == [[0], [1], [2]]
    assert cancelled == [requests[1].id]


@on_a_loop
async def test_a_request_resumes_on_another_replica_where_it_stopped():
    model = await model_with(first := Leader(), second := Leader())
    generation = model.generate(PROMPT)
    await settle()
    await first.emit(10, 11)
    await first.die()
    [resumed] = second.requests
    assert (resumed.token_ids.tolist(), resumed.num_generated, resumed.max_tokens) == ([1, 2, 3, 10, 11], 2, 4)
    await second.emit(12, 13, reason="length")
    assert await outcome(generation) == ([10, 11, 12, 13], "length")


@on_a_loop
async def test_a_request_that_had_its_last_token_is_not_resumed():
    for tokens, reason in (([10, 99], "stop"), ([10, 11, 12, 13], "length")):
        model = await model_with(first := Leader(), second := Leader())
        generation = model.generate(PROMPT)
        await settle()
        await first.emit(*tokens)
        await first.die()
        assert (await outcome(generation), second.requests) == ((tokens, reason), [])


@on_a_loop
async def test_a_request_that_was_on_two_dying_replicas_fails():
    model = await model_with(first := Leader(), second := Leader(), third := Leader())
    generation = model.generate(PROMPT)
    await settle()
    await first.die()
    await second.die()
    assert (await outcome(generation), third.requests) == (([], "error"), [])


@on_a_loop
async def test_requests_wait_for_the_rebuilt_replica_unless_their_client_leaves():
    model = await model_with(first := Leader())
    await first.die()
    assert not model.is_healthy
    model.generate(PROMPT)
    model.generate(PROMPT).close()
    await publish(model, rebuilt := Leader())
    assert (model.is_healthy, len(rebuilt.requests)) == (True, 1)


@on_a_loop
async def test_a_lost_answer_loses_and_repeats_no_token():
    model = await model_with(leader := Leader())
    generation = model.generate(PROMPT)
    await settle()
    leader.answers_to_lose = 1
    await leader.emit(10)
    await leader.emit(99, reason="stop")
    assert (await outcome(generation), leader.answers_to_lose) == (([10, 99], "stop"), 0)


@on_a_loop
async def test_a_table_from_a_controller_that_has_yet_to_adopt_changes_nothing():
    model = await model_with(leader := Leader())
    model.update(RoutingTable("new", tuple(map(ReplicaEntry, PLANS))))
    model.generate(PROMPT)
    await settle()
    assert len(leader.requests) == 1


@on_a_loop
async def test_a_model_whose_replicas_cannot_start_is_unavailable():
    model = await model_with()
    model.update(RoutingTable("", tuple(ReplicaEntry(plan, "failed") for plan in PLANS)))
    with pytest.raises(Unavailable):
        model.generate(PROMPT)


@on_a_loop
async def test_gateways_share_a_limit_of_4096_waiting_requests():
    model = await model_with(leader := Leader(), num_gateways=2)
    for _ in range(2048):
        model.generate(PROMPT)
    with pytest.raises(Overloaded):
        model.generate(PROMPT)
    await settle()
    await leader.emit(10)
    model.generate(PROMPT)
