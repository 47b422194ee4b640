"""The limits on headers, on bodies that are slow or many, and on connections that keep the server waiting."""

import asyncio
import http.client
import json
import select
import socket
from contextlib import ExitStack, suppress
from unittest.mock import patch

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.cluster.api.app import ALL_ROUTES, ROUTES
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.http_server import ACCEPTS_PER_TURN, STARTS_PER_TURN, copies_to_accept_on, http_server
from shardline.cluster.api.json_body import read_json
from shardline.cluster.api.limits import ApiLimits
from tests.support.server.fake_models import KEY, ScriptedModel, serving, wait_until

REQUEST = {"model": "smol", "prompt": "Hello"}
LIVE = b"GET /live HTTP/1.1\r\n\r\n"


def post(framing, path="/v1/completions"):
    return f"POST {path} HTTP/1.1\r\nx-api-key: {KEY}\r\n{framing}\r\n\r\n".encode()


@pytest.fixture
def connect(api):
    """A function that opens a connection and sends some bytes on it."""
    with ExitStack() as stack:

        def connect(data=b"", server=api):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            connection.sendall(data)
            return connection

        yield connect


def response_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while data := connection.recv(2**20):
            received += data
    return received


def readable(connections):
    return select.select(connections, [], [], 0)[0]


@pytest.mark.parametrize("size", [33_000, 10_000_000])
@pytest.mark.parametrize("shape", ["value", "name", "many", "url"])
def test_a_url_and_headers_over_the_limit_get_a_431(connect, shape, size):
    head = {
        "value": b"GET /live HTTP/1.1\r\nx: " + b"a" * size,
        "name": b"GET /live HTTP/1.1\r\n" + b"a" * size + b": x",
        "many": b"GET /live HTTP/1.1" + (b"\r\nx: " + b"a" * 99) * (size // 100),
        "url": b"GET /live?" + b"a" * size + b" HTTP/1.1",
    }[shape]
    status, body = response_on(connect(head + b"\r\n\r\n"))
    assert (status, body["error"]["code"]) == (431, "request_too_large") and "32,768 bytes" in body["error"]["message"]


def test_the_header_limit_holds_for_each_request_and_can_be_raised(connect, limit):
    connection = connect()
    for size, header_bytes in [(32_000, 2**15)] * 3 + [(1_000_000, 2**20)]:
        limit(header_bytes=header_bytes)
        connection.sendall(b"GET /live HTTP/1.1\r\nx: " + b"a" * size + b"\r\n\r\n")
        assert response_on(connection)[0] == 200


@pytest.mark.parametrize(
    ("start", "filler"),
    [(post("transfer-encoding: chunked") + b"1\r\n{\r\n0\r\nx: ", b"a"), (LIVE, LIVE)],
    ids=["trailer", "pipelined requests"],
)
def test_other_bytes_that_the_server_would_have_to_keep_end_the_connection(connect, start, filler):
    connection = connect(start)
    with pytest.raises(ConnectionError):
        connection.sendall(filler * (2**25 // len(filler)))


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /live HT", LIVE, LIVE + b"GET /li", post("content-length: 999999999") + b"{"],
    ids=["nothing", "half a head", "a request", "a request and a half", "a refused body"],
)
def test_a_connection_that_keeps_the_server_waiting_is_closed(connect, limit, sent):
    limit(idle_s=0.2)
    assert read_until_closed(connect(sent)).count(b"HTTP/1.1 ") == sent.count(b"\r\n\r\n")


def test_a_connection_that_waits_for_its_answer_is_not_idle(api, model, connect, limit):
    limit(idle_s=0.5, receive_s=0.5, idle_connections=1)
    model.say([])
    waiting = api.send("/v1/completions", REQUEST)
    wait_until(lambda: model.generations)
    assert read_until_closed(connect()) == b""
    assert not model.generations[0].closed and not readable([waiting.sock])
    waiting.close()


def test_the_oldest_idle_connections_make_room_for_new_ones(api, connect, limit):
    limit(idle_connections=3)
    connections = [connect(post("content-length: 9")), *(connect() for _ in range(4))]
    assert [read_until_closed(connection) for connection in connections[:2]] == [b"", b""]
    assert not readable(connections[2:])
    assert api.ask("/v1/completions", REQUEST)[0] == 200


def test_a_reader_that_has_stopped_reading_is_dropped(smol):
    model = ScriptedModel("smol", smol, max_seq_len=60_000)
    model.say([300] * 50_000, per_update=100)
    body = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    with serving([model], ApiLimits(idle_s=0.5)) as server:
        stalled = server.send("/v1/chat/completions", body | {"stream": True})
        wait_until(lambda: model.generations and model.generations[0].closed)
        stalled.close()
    assert model.generations[0].closed == "cancelled"


@pytest.mark.parametrize("route", ALL_ROUTES, ids=lambda route: route.path)
def test_a_body_that_does_not_arrive_in_time_gets_a_408(connect, limit, route):
    limit(receive_s=0.05)
    received = read_until_closed(connect(post("content-length: 9", route.path) + b"{"))
    assert received.startswith(b"HTTP/1.1 408") and b"limit of 0.05 s" in received


@pytest.mark.parametrize(
    "sent", [post("content-length: 101"), post("transfer-encoding: chunked") + b"65\r\n" + b" " * 101]
)
def test_a_body_over_the_limit_is_refused_before_its_end(connect, limit, sent):
    limit(body_bytes=100)
    assert response_on(connect(sent))[0] == 413


def test_a_client_that_sends_the_whole_of_a_refused_body_reads_the_refusal_and_goes_on(connect):
    connection = connect(post(f"content-length: {2**24}") + b" " * 2**24)
    assert response_on(connection)[0] == 413
    connection.sendall(LIVE)
    assert response_on(connection)[0] == 200


def test_the_largest_half_sent_body_makes_room_for_a_smaller_one(api, connect, limit):
    limit(body_bytes=10_000, receiving_bytes=25_000)
    body = json.dumps(REQUEST).encode().ljust(10_000)
    half_sent = {size: connect(post("content-length: 10000") + body[:size]) for size in (8000, 9000, 7000)}
    assert api.ask("/live")[0] == 200
    assert api.ask("/v1/completions", body[:5000])[0] == 200
    status, refusal = response_on(half_sent.pop(9000))
    assert (status, refusal["error"]["code"]) == (429, "overloaded")
    for size, connection in half_sent.items():
        connection.sendall(body[size:])
        assert response_on(connection)[0] == 200
    assert [api.ask("/v1/completions", body)[0] for _ in range(3)] == [200] * 3  # All the room has come back.


@pytest.mark.parametrize("item", [b"[],", b"{},", b'"",'])
def test_a_body_of_too_many_items_is_refused_unparsed_on_every_route(api, item):
    unfinished = b'{"model": "smol", "metadata": [' + item * 300_000
    for route in ROUTES:
        status, body = api.ask(route.path, unfinished)
        assert status == 413 and "262,144 strings, arrays and objects" in body["error"]["message"]


def test_json_inside_strings_counts_where_it_is_parsed(api, limit):
    limit(json_items=100)
    text = json.dumps({"a": [[]] * 45})
    call = {"id": "a", "function": {"name": "f", "arguments": text}}
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": text}
    for path, body, status in (
        ("/tokenize", {"prompt": text * 9}, 200),
        ("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]}, 200),
        ("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call, call]}]}, 413),
        ("/v1/responses", {"input": [item, item]}, 413),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": json.dumps({"enum": [[]] * 99})}}, 413),
    ):
        assert api.ask(path, {"model": "smol"} | body)[0] == status, body


def count_items(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_items, value.values()))
    return 1 + sum(map(count_items, value)) if isinstance(value, list) else int(isinstance(value, str))


TEXTS = st.text('[{"\\a')
DOCUMENTS = st.recursive(TEXTS | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(DOCUMENTS)
def test_items_are_counted_exactly_whatever_their_strings_hold(value):
    document = [[], value]
    raw, count = json.dumps(document).encode(), count_items(document)
    with patch("shardline.cluster.api.json_body.SLICE_BYTES", 7):
        assert read_json(raw, ApiLimits(json_items=count), list) == document
        with pytest.raises(ApiError, match="strings, arrays and objects"):
            read_json(raw, ApiLimits(json_items=count - 1), list)


def test_the_head_of_a_burst_reaches_the_model_before_its_tail_is_parsed_and_all_of_it_runs_at_once():
    count, parsed, parsed_at_submission = 20 * STARTS_PER_TURN, [], []
    all_running = asyncio.Barrier(count)

    async def app(scope, receive, send):
        parsed.append(scope["number"])
        for _ in range(3):
            await asyncio.sleep(0)
        parsed_at_submission.append(len(parsed))
        await all_running.wait()

    async def burst():
        served = http_server(app, ApiLimits).config.app
        async with asyncio.timeout(30):
            await asyncio.gather(*(served({"number": number}, None, None) for number in range(count)))

    asyncio.run(burst())
    assert parsed == list(range(count))
    assert parsed_at_submission[0] <= 4 * STARTS_PER_TURN


def test_a_few_turns_of_a_busy_loop_accept_a_whole_burst_of_connections():
    async def num_accepted(listener):
        server = http_server(None, ApiLimits)
        serving = asyncio.create_task(server.serve(copies_to_accept_on(listener)))
        while not server.started:
            await asyncio.sleep(0)
        with ExitStack() as clients:
            for _ in range(3 * ACCEPTS_PER_TURN):
                clients.enter_context(socket.create_connection(listener.getsockname()))
            for _ in range(6):
                await asyncio.sleep(0)
            count, server.should_exit = len(server.server_state.connections), True
            await serving
        return count

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert uvloop.run(num_accepted(listener)) == 3 * ACCEPTS_PER_TURN
