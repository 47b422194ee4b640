"""Disconnects, silence, overload, the key and the status routes."""

import socket
import threading
import tomllib
from pathlib import Path

import openai
import pytest

from shardline.cluster.api.app import ALL_ROUTES
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.output.choice import Choice
from shardline.cluster.served_model import Overloaded, Unavailable
from shardline.models.text.tokenizer import Tokenizer
from tests.support.server.fake_models import KEY, SECOND_KEY, ScriptedModel, serving, wait_until

REQUEST = {"model": "smol", "prompt": "Hello"}


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("said", [[], [300, 301]], ids=["queued", "running"])
def test_a_disconnect_closes_every_generation(api, model, said, stream, n):
    model.say(said)
    connection = api.send("/v1/completions", REQUEST | {"stream": stream, "n": n})
    wait_until(lambda: len(model.generations) == (n if said else 1))
    assert not any(generation.closed for generation in model.generations)
    connection.close()
    wait_until(lambda: all(generation.closed for generation in model.generations))


def test_a_disconnect_in_mid_body_starts_nothing(api, model):
    api.send("/v1/completions", b'{"model"', {"Authorization": f"Bearer {KEY}", "Content-Length": "99"}).close()
    assert api.ask("/v1/completions", REQUEST)[0] == 200
    assert len(model.generations) == 1


def test_a_silent_stream_gets_keep_alive_comments(api, model):
    model.say([])
    connection = api.send("/v1/completions", REQUEST | {"stream": True})
    response = connection.getresponse()
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    connection.close()


def test_a_reader_that_stalls_has_nothing_more_written_for_it_and_still_times_out(smol):
    """The answer would be some 60 MB. What is not yet written stays as tokens."""
    model = ScriptedModel("smol", smol, max_seq_len=60_000)
    model.say([300] * 50_000, per_update=100)
    body = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    with serving([model], ApiLimits(request_timeout_s=1.5)) as server:
        stalled = server.send("/v1/chat/completions", body | {"stream": True})
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        wait_until(lambda: model.generations and model.generations[0].closed)
        assert server.ask("/live")[0] == 200
        received = stalled.getresponse().read()
    assert model.generations[0].closed == "cancelled" and b"request_timeout" in received[-500:]
    assert len(received) < 2**23


def test_an_answer_that_takes_too_long_is_ended(smol, caplog):
    model = ScriptedModel("smol", smol)
    model.say([300])
    with serving([model], ApiLimits(request_timeout_s=0.05)) as server:
        status, body = server.ask("/v1/completions", REQUEST | {"n": 2}, {"x-api-key": KEY, "x-request-id": "order-7"})
        assert (status, body["error"]["code"]) == (504, "request_timeout")
        with pytest.raises(openai.APIError, match=r"limit of 0\.05 s"):
            list(server.client.completions.create(**REQUEST, stream=True))
    assert {generation.closed for generation in model.generations} == {"cancelled"}
    assert "Request order-7 failed" in caplog.text


def test_other_requests_are_served_while_a_huge_prompt_is_tokenized(api, monkeypatch):
    entered, released, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_for_long_texts(self, text, **options):
        if len(text) > 1000:
            entered.set()
            assert released.wait(30)
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", slow_for_long_texts)
    huge = api.send("/v1/completions", REQUEST | {"prompt": "word " * 10_000})
    assert entered.wait(30)
    assert api.ask("/v1/completions", REQUEST)[0] == 200
    released.set()
    assert huge.getresponse().status == 400
    huge.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("refusal", "status"), [(Overloaded("Too many."), 429), (Unavailable("No replica."), 503)])
def test_a_refused_request_gives_its_status(api, model, refusal, status, stream):
    model.say([], refusal=refusal)
    with pytest.raises(openai.APIStatusError, match=str(refusal)) as caught:
        api.client.completions.create(**REQUEST | {"prompt": ["a", "b", "c"]}, stream=stream)
    assert caught.value.status_code == status
    assert ("retry-after" in caught.value.response.headers) == (status == 429)


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_that_cannot_start_fails_the_request_and_closes_the_others(api, model, stream):
    model.say([], refusal=Unavailable("No replica."), refuse_after=2)
    with pytest.raises(openai.APIError, match="No replica") as caught:
        list(api.client.completions.create(**REQUEST | {"prompt": ["a", "b", "c"]}, stream=stream))
    assert caught.value.code == "model_unavailable"
    assert [generation.closed for generation in model.generations] == ["cancelled"] * 2


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer", "Bearer é"])
def test_every_route_but_the_probes_needs_the_key(api, model, header):
    headers = {} if header is None else {"Authorization": header}
    for route in ALL_ROUTES:
        assert api.ask(route.path, REQUEST, headers)[0] == 401
    for path in ("/v1/models", "/v1/models/smol", "/cluster", "/openapi.json", "/live/../cluster", "//cluster"):
        assert api.ask(path, None, headers)[1]["error"]["code"] == "invalid_api_key"
    assert [api.ask(path, None, headers)[0] for path in ("/health", "/live")] == [200, 200]
    assert api.send("/metrics", None, headers).getresponse().status == 200
    assert not model.generations


@pytest.mark.parametrize("key", [KEY, SECOND_KEY])
def test_each_of_several_keys_is_accepted(api, key):
    for headers in ({"Authorization": f"Bearer {key}"}, {"x-api-key": key}):
        assert api.ask("/v1/models", None, headers)[0] == 200


def test_a_stop_string_closes_its_generation_as_complete(api, model):
    model.say(model.encode("one two three"))
    assert api.ask("/v1/completions", REQUEST | {"stop": "two"})[0] == 200
    assert model.generations[0].closed == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_an_unexpected_failure_is_logged_under_its_request_id_without_its_words(
    shared_api, monkeypatch, caplog, stream
):
    def quote_the_prompt(*_):
        raise KeyError(REQUEST["prompt"])

    shared_api.served["smol"].reset()
    monkeypatch.setattr(Choice, "advance", quote_the_prompt)
    with pytest.raises(openai.APIError, match="under the id order-7") as caught:
        list(shared_api.client.completions.create(**REQUEST, stream=stream, extra_headers={"x-request-id": "order-7"}))
    assert stream or (caught.value.status_code, caught.value.request_id) == (500, "order-7")
    assert "Request order-7 failed unexpectedly: KeyError" in caplog.text and "in quote_the_prompt" in caplog.text
    assert REQUEST["prompt"] not in caplog.text


def test_responses_carry_a_request_id(api):
    made = [api.client.completions.create(**REQUEST)._request_id for _ in range(2)]
    assert all(made) and made[0] != made[1]
    with pytest.raises(openai.AuthenticationError) as caught:
        api.client.with_options(api_key="wrong").models.list(extra_headers={"X-Request-Id": "mine-1"})
    assert caught.value.request_id == "mine-1"
    assert api.anthropic.messages.count_tokens(model="smol", messages=[{"role": "user", "content": "Hi"}])._request_id


def test_health_follows_the_models(api, model):
    model.healthy = False
    paths = ["/health", "/health?model=smol", "/health?model=bare", "/health?model=gpt", "/live"]
    assert [api.ask(path)[0] for path in paths] == [503, 503, 200, 404, 200]


def test_the_version_is_that_of_the_package(api):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert api.ask("/version") == (200, {"version": project["version"]})


def test_the_model_list_follows_the_fleet(api, tuned, monkeypatch):
    assert [card.id for card in api.client.models.list()] == list(api.served)
    assert api.client.models.retrieve(tuned.name).max_model_len == 256
    assert [entry["name"] for entry in api.ask("/cluster")[1]["models"]] == list(api.served)
    monkeypatch.setattr(api, "served", {})
    assert list(api.client.models.list()) == [] and api.ask("/health")[0] == 503
    with pytest.raises(openai.NotFoundError):
        api.client.models.retrieve("smol")
