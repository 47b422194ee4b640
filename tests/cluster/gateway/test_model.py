"""A gateway's side of a model, against replicas whose every token and death the test decides."""

from dataclasses import replace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.served_model import REQUEST_ID, Overloaded, Prompt, Unavailable
from shardline.cluster.topology.spec import Topology
from shardline.workers.actor.shard_actor import RankFailed
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import SamplingParams
from tests.support.server.fake_replicas import (
    PLANS,
    PROMPT,
    SPEC,
    Leader,
    model_with,
    on_a_loop,
    outcome,
    publish,
    settle,
)


@on_a_loop
async def test_one_turn_of_the_loop_makes_one_batch_in_order():
    model = await model_with(leader := Leader())
    generations = [model.generate(Prompt([token], 4, SamplingParams(), frozenset())) for token in range(3)]
    generations[1].close()
    generations[1].close()
    await settle()
    [(requests, cancelled)] = leader.batches
    assert [request.token_ids.tolist() for request in requests] == [[0], [1], [2]]
    assert cancelled == [requests[1].id]


@on_a_loop
async def test_a_burst_of_pictures_goes_in_several_batches_and_no_cancellation_overtakes_it(monkeypatch):
    monkeypatch.setattr("shardline.cluster.gateway.replica_client.BATCH_MEDIA_BYTES", 10)
    model = await model_with(leader := Leader())
    huge, *small = ((MediaItem.of(np.zeros(size, np.uint8), 0, 1),) for size in (11, 5, 5, 5))
    generations = [model.generate(replace(PROMPT, media=media)) for media in ((), huge, huge, (), *small)]
    generations[0].close()
    generations[-1].close()
    await settle()
    batches = [([request.id for request in requests], cancelled) for requests, cancelled in leader.batches]
    assert batches == [([0, 1, 2, 3], [0]), ([4, 5], []), ([6], [6])]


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


@pytest.mark.parametrize("error", [ConnectionResetError(), OSError("Too many open files"), RankFailed()], ids=repr)
@on_a_loop
async def test_a_request_is_resumed_whatever_has_broken_its_link(error):
    first, second = Leader(), Leader()
    first.send.remote = AsyncMock(side_effect=error)
    generation = (await model_with(first, second)).generate(PROMPT)
    await settle()
    await second.emit(10, reason="stop")
    assert await outcome(generation) == ([10], "stop")
    first.send.remote.assert_awaited_once()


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
async def test_a_replica_is_told_which_call_a_request_belongs_to():
    model = await model_with(leader := Leader())
    model.generate(replace(PROMPT, call_id=7))
    await settle()
    assert [each.call_id for each in leader.requests] == [7]


@on_a_loop
async def test_the_log_names_requests_that_move_or_fail_and_quotes_none(caplog):
    model = await model_with(first := Leader(), second := Leader())
    REQUEST_ID.set("order-7")
    model.generate(PROMPT)
    await settle()
    await first.die()
    await second.emit(reason="error", error="The grammar cannot be followed: after 'my secret'")
    assert caplog.messages[1:] == [
        "Request order-7 moves from worker-0 of m",
        "Request order-7 failed: The grammar cannot be followed",
    ]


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
    topology = Topology(version=1, gateways=2, models=[SPEC])
    model = await model_with(leader := Leader(), max_waiting=topology.waiting_per_gateway)
    for _ in range(2048):
        model.generate(PROMPT)
    with pytest.raises(Overloaded):
        model.generate(PROMPT)
    await settle()
    await leader.emit(10)
    model.generate(PROMPT)


@on_a_loop
async def test_a_prompt_follows_its_prefix_only_under_the_same_salt():
    model = await model_with(first := Leader(), second := Leader())
    for salt in "abba":
        model.generate(replace(PROMPT, token_ids=list(range(96)), cache_salt=salt))
        await settle()
    assert [[request.cache_salt for request in each.requests] for each in (first, second)] == [["a", "a"], ["b", "b"]]


@on_a_loop
async def test_a_prompt_follows_its_picture_and_keeps_it_when_it_resumes():
    model = await model_with(first := Leader(), second := Leader())
    dark, light = (MediaItem.of(np.full((2, 2, 3), shade, np.uint8), offset=3, length=40) for shade in (0, 255))
    for item in (dark, light, light, dark):
        model.generate(replace(PROMPT, token_ids=list(range(96)), media=(item,)))
        await settle()
    assert [[request.media for request in each.requests] for each in (first, second)] == [[(dark,)] * 2, [(light,)] * 2]
    await first.die()
    assert [request.media for request in second.requests[2:]] == [(dark,)] * 2
