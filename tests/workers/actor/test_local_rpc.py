import asyncio
import os
import pickle
import resource
from contextlib import asynccontextmanager
from unittest import mock

import numpy as np
import pytest
import uvloop

from shardline.workers.actor.local_rpc import LARGE_BYTES, LocalRpcServer, connect_local
from shardline.workers.actor.output_router import LeaseExpired
from tests.support.server.fake_replicas import on_a_loop


async def double(values):
    return 2 * values


async def refuse():
    raise LeaseExpired("Too late.")


async def crash():
    raise RuntimeError("A bug.")


async def ray_fallback(*_):
    return "from afar"


@asynccontextmanager
async def shortcut_to(*methods, streaming=()):
    server = LocalRpcServer(*methods, streaming=streaming)
    serving = asyncio.create_task(server.serve())
    await asyncio.sleep(0)
    yield server.address
    serving.cancel()
    await asyncio.wait([serving])


@on_a_loop
async def test_calls_of_any_size_are_answered_in_turn():
    async with shortcut_to(double) as address, connect_local(address, "double", ray_fallback) as call:
        for size in (0, 3, 2_000_000, 1):
            assert np.array_equal(await call(np.arange(size)), 2 * np.arange(size))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_large_read_only_arrays_go_beside_the_pickle_and_arrive_as_they_were(run):
    async def echo(arrays):
        return arrays

    async def there_and_back(arrays):
        async with shortcut_to(echo) as address, connect_local(address, "echo", ray_fallback) as call:
            return await call(arrays)

    random = np.random.default_rng(0)
    first, second = (np.frombuffer(random.bytes(3 << 18), np.uint8).reshape(512, 512, 3) for _ in range(2))
    sent = [first, np.arange(LARGE_BYTES), second.T, first[:2], second[::2], first]
    with mock.patch("pickle.loads", wraps=pickle.loads) as loads:
        received = run(there_and_back(sent))
    assert len(loads.call_args_list[0].kwargs["buffers"]) == 2
    assert all(np.array_equal(*pair) for pair in zip(sent, received, strict=True))
    assert received[0] is received[-1]
    assert received[1].flags.writeable


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_early_answers_from_a_thread_come_in_order_however_far_the_caller_is_behind(run):
    messages, calls, has_sent = [bytes([number]) * 10 ** (number % 7) for number in range(50)], [], asyncio.Event()

    async def stream(last, answer_early):
        calls.append(answer_early)
        await asyncio.to_thread(lambda: [answer_early(each) for each in messages])
        has_sent.set()
        return last

    async def scenario():
        async with shortcut_to(streaming=[stream]) as address, connect_local(address, "stream", ray_fallback) as call:
            first = await call("end")
            await has_sent.wait()
            answers = [first] + [await call("unsent") for _ in messages]
            assert await call("again") == messages[0]
        return answers

    assert run(asyncio.wait_for(scenario(), 60)) == [*messages, "end"]
    assert len(calls) == 2
    calls[0](b"The caller has gone, so this is dropped.")


@on_a_loop
async def test_a_call_that_waits_holds_up_no_other_caller():
    event = asyncio.Event()
    async with shortcut_to(event.wait, double) as address, connect_local(address, "wait", ray_fallback) as wait:
        waiting = asyncio.ensure_future(wait())
        async with connect_local(address, "double", ray_fallback) as call:
            assert (await call(2), waiting.done()) == (4, False)
        event.set()
        assert await waiting


@on_a_loop
async def test_a_refusal_reaches_the_caller_as_it_was_raised():
    async with shortcut_to(refuse) as address, connect_local(address, "refuse", ray_fallback) as call:
        for _ in range(2):
            with pytest.raises(LeaseExpired, match="Too late"):
                await call()


@on_a_loop
async def test_every_call_fails_once_the_other_end_has_gone():
    async with shortcut_to(crash) as address, connect_local(address, "crash", ray_fallback) as call:
        for _ in range(3):
            with pytest.raises(ConnectionError):
                await call()


@on_a_loop
async def test_a_shortcut_that_is_not_here_is_not_taken():
    async with shortcut_to(double) as address:
        pass
    async with connect_local(address, "double", ray_fallback) as call:
        assert await call(2) == "from afar"


@on_a_loop
async def test_a_process_that_may_open_no_more_files_calls_from_afar():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with shortcut_to(double) as address:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            async with connect_local(address, "double", ray_fallback) as call:
                assert await call(2) == "from afar"
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@on_a_loop
async def test_neither_end_deals_with_another_user(monkeypatch):
    async with shortcut_to(double) as address:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        async with connect_local(address, "double", ray_fallback) as call:
            assert await call(2) == "from afar"
        reader, writer = await asyncio.open_unix_connection(address)
        assert await reader.read() == b""
        writer.close()
