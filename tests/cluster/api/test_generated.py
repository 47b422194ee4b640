"""Requests that schemathesis makes from the server's own OpenAPI document.

To explore further: SHARDLINE_TEST_EXAMPLES=300 SHARDLINE_TEST_SEED=1 pytest tests/cluster/api/test_generated.py
"""

import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from shardline.cluster.api.app import ALL_ROUTES, ROUTES
from tests.support.checkpoints.chat import DIALECTS
from tests.support.server.fake_models import KEY

EXAMPLES = int(os.environ.get("SHARDLINE_TEST_EXAMPLES", 20))
SEED = int(os.environ.get("SHARDLINE_TEST_SEED", 0))
# For a parameter that cannot be left out.
PLAIN = {
    "messages": [{"role": "user", "content": "Hi"}],
    "prompt": "Hi",
    "input": "Hi",
    "tokens": [5],
    "query": "Hi",
    "queries": "Hi",
    "documents": ["Hi"],
    "max_tokens": 5,
}
REPLY = '<think>Hm.</think>So.<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def document(shared_api):
    return schemathesis.openapi.from_url(f"{shared_api.url}/openapi.json", headers={"x-api-key": KEY})


def for_each_case(operation, mode, check):
    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(mode), st.randoms(use_true_random=True))
    def run(case, random):
        check(case, random)

    run()


def send(case):
    response = case.call(headers={"x-api-key": KEY})
    assert response.status_code < 500, response.text
    return response


def blamed(body, error):
    """The parameter of the body. Anthropic's errors name it only in their message."""
    limits = [key for key in body if key.startswith("max_") and body[key] != PLAIN["max_tokens"]]
    if limits and "maximum context length" in error["message"]:
        return limits[0]
    found = re.match(r"\w+", error.get("param") or "") or re.search(r"(?<=')\w+", error["message"])
    return found and found[0]


def send_until_answered(case, models):
    """A body with thirty random parameters is nearly always refused. So, like a user, this mends what each refusal
    names and tries again, which takes a case as far into its handler as it can go."""
    body, plain = case.body, dict(PLAIN)
    body["model"] = models.pop()
    while (response := send(case)).status_code != 200:
        name = blamed(body, response.json()["error"])
        if name in plain:
            body[name] = plain.pop(name)
        elif name in body and name not in (*PLAIN, "model"):
            del body[name]
        elif models:
            body["model"] = models.pop()
        else:
            return False
    return True


@pytest.mark.parametrize("path", [route.path for route in ROUTES])
def test_no_body_is_a_server_error_and_most_are_answered_once_mended(api, document, path):
    def mend(case, random):
        answered.append(send_until_answered(case, random.sample(list(api.served), len(api.served))))

    def send_to_a_model(case, random):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = random.choice(list(api.served))
        send(case)

    for model in api.served.values():
        said = model.encode(REPLY) if model.name in DIALECTS else [300, 301]
        model.say([*said, 2] * model.max_seq_len, per_update=100)  # Enough for a request that ignores EOS.
    answered, operation = [], document[path]["POST"]
    for_each_case(operation, GenerationMode.POSITIVE, mend)
    for_each_case(operation, GenerationMode.NEGATIVE, send_to_a_model)
    assert sum(answered) > len(answered) / 2


def test_no_other_operation_gives_a_server_error(api, document):
    operations = [result.ok() for result in document.get_all_operations()]
    assert {each.path for each in operations if each.method == "post"} == {route.path for route in ALL_ROUTES}
    for operation in operations:
        if operation.method != "post":
            for_each_case(operation, GenerationMode.POSITIVE, lambda case, _: send(case))
