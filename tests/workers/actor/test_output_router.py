import asyncio
from operator import call

import numpy as np
import pytest

from shardline.workers.actor.output_router import LEASE_SECONDS, LeaseExpired, OutputRouter, first_request_id
from shardline.workers.requests import Finish, Output
from tests.support.server.fake_replicas import on_a_loop

NO_PREFIXES = np.empty(0, np.uint32)


def step(tokens, *finishes):
    return Output(np.array(list(tokens), np.int64), np.array(list(tokens.values()), np.int32), finishes)


def poll(router, session, cursor=0):
    return asyncio.run(router.poll(session, cursor, 0))


def test_each_gateway_gets_its_own_tokens_in_order():
    router = OutputRouter(call)
    left, right = router.open(), router.open()
    a, b = first_request_id(left) + 3, first_request_id(right) + 3
    router.deliver(step({a: 10, b: 20}))
    router.deliver(step({b: 21, a: 11}, Finish(b, "stop")))
    first, second = poll(router, left).output, poll(router, right).output
    assert (first.request_ids.tolist(), first.token_ids.tolist(), first.finishes) == ([a, a], [10, 11], ())
    assert (second.token_ids.tolist(), second.finishes) == ([20, 21], (Finish(b, "stop"),))


def test_mail_comes_again_until_it_is_acknowledged():
    router = OutputRouter(call)
    session = router.open()
    request = first_request_id(session)
    router.deliver(step({request: 1}))
    assert poll(router, session).output.token_ids.tolist() == [1]
    router.deliver(step({request: 2}))
    repeated = poll(router, session)
    assert repeated.output.token_ids.tolist() == [1, 2]
    router.deliver(step({request: 3}))
    assert poll(router, session, repeated.cursor).output.token_ids.tolist() == [3]


def test_a_waiting_poll_is_answered_by_its_first_token_and_by_no_other():
    async def scenario():
        router = OutputRouter(call)
        session, other = router.open(), router.open()
        waiting = asyncio.create_task(router.poll(session, 0, 3600))
        await asyncio.sleep(0)
        router.deliver(step({first_request_id(other): 6}))
        await asyncio.sleep(0)
        router.deliver(step({first_request_id(session): 7}))
        return await asyncio.wait_for(waiting, 30)

    assert asyncio.run(scenario()).output.token_ids.tolist() == [7]


@on_a_loop
async def test_tokens_are_pushed_only_when_none_are_pending_that_they_would_overtake():
    router, pushed = OutputRouter(call), []
    request = first_request_id(session := router.open())
    router.deliver(step({request: 1}))
    await router.poll(session, 0, 0, pushed.append)
    router.deliver(step({request: 2}))
    polled = await router.poll(session, 1, 0, pushed.append)
    assert (polled.output.token_ids.tolist(), pushed) == ([2], [])
    await router.poll(session, polled.cursor, 0, pushed.append)
    router.deliver(step({request: 3, first_request_id(session + 1): 4}))
    assert [(each.cursor, each.output.token_ids.tolist()) for each in pushed] == [(polled.cursor, [3])]
    assert (await router.poll(session, polled.cursor, 0)).output.token_ids.tolist() == []


def test_prefixes_reach_the_other_gateways_only():
    router = OutputRouter(call)
    sender, other = router.open(), router.open()
    router.expect(sender, [first_request_id(sender)], np.array([4, 5], np.uint32))
    assert poll(router, sender).prefixes == ()
    assert [keys.tolist() for keys in poll(router, other).prefixes] == [[4, 5]]


def test_a_silent_gateway_loses_its_box_and_its_unfinished_requests():
    now = 0.0
    router = OutputRouter(call, lambda: now)
    silent, polling = router.open(), router.open()
    ended, unfinished = first_request_id(silent), first_request_id(silent) + 1
    router.expect(silent, [ended, unfinished], NO_PREFIXES)
    router.expect(polling, [first_request_id(polling)], NO_PREFIXES)
    router.deliver(step({}, Finish(ended, "length")))
    now = LEASE_SECONDS - 1
    poll(router, polling)
    assert router.expire() == []
    now = LEASE_SECONDS + 1
    assert router.expire() == [unfinished]
    with pytest.raises(LeaseExpired):
        poll(router, silent)
    successor = router.open()
    router.deliver(step({unfinished: 9}))
    assert poll(router, successor).output.token_ids.tolist() == []
