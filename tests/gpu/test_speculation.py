"""Speculating on the GPU gives the answers of plain decoding on the CPU, up to rounding."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from shardline.models.sharding import Layout
from shardline.workers.backends.devices import count_gpus
from shardline.workers.settings import AdapterSettings, ReplicaSettings
from tests.support.checkpoints.families import write_adapter
from tests.support.checkpoints.gpu_shapes import DELTA_NET, LATENT
from tests.support.engine.in_process import Driver, request
from tests.support.engine.processes import Replica
from tests.support.reference.speculation import (
    OPENING,
    SHARES,
    converse,
    repeated_text,
    with_separate_pools,
    write_model,
)

METHODS = ("lookup", "draft", "eagle3", "mtp")
LIMITS = {"max_step_tokens": 48, "max_kv_tokens": 16384, "max_seq_len": 112, "max_running": 8, "cpu_threads": 1}
EVERY_EXPERT = {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
"""Each token takes all experts, since rounding would change the odd choice of one."""
SHAPES = {"qwen3.5": DELTA_NET, "deepseek-v3": LATENT | EVERY_EXPERT}
HALF_REPEATED = [16, 17, 18]
"""After this opening, about half of the answer repeats its prompt, as lookup needs."""
ROUNDING = 0.1
"""In float16, no logit of these models moves by more."""


@contextmanager
def alone(settings):
    with Driver(settings) as driver:
        yield driver.ask, driver.rank


@contextmanager
def over(layout, settings):
    with Replica(replace(settings, layout=layout), num_gpus=count_gpus()) as replica:
        yield replica.ask, replica


DEPLOYMENTS = {
    "alone": alone,
    "pools": with_separate_pools,
    "tp2": partial(over, Layout(2)),
    "tp2pp2": partial(over, Layout(2, 2)),
    "dp2": partial(over, Layout(2, data_parallel_attention=True)),
}
# Qwen3.5 has recurrent states, and DeepSeek has latent attention. Steps overlap unless there are several stages.
CASES = [
    *(("qwen3.5", holding, method, "alone") for holding in SHARES for method in METHODS),
    *(("qwen3.5", "some", method, deployment) for deployment in ("pools", "tp2pp2") for method in METHODS),
    ("qwen3.5", "some", "draft", "tp2"),
    ("deepseek-v3", "some", "mtp", "dp2"),
]


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    @cache
    def start(family, holding):
        folder = tmp_path_factory.mktemp(family)
        model, speculation = write_model(folder, family, holding, **SHAPES[family])
        adapter = write_adapter(folder / "adapter", model, target_modules=["o_proj"])
        settings = ReplicaSettings(str(model), "cpu", adapters=(AdapterSettings("tuned", str(adapter)),), **LIMITS)
        ask = owner.enter_context(Driver(settings)).ask
        return replace(settings, device="cuda", dtype="float16", gpus_per_rank=0.2), speculation, ask

    with ExitStack() as owner:
        yield start


def with_logprobs(asked):
    return replace(asked, sampling=replace(asked.sampling, num_logprobs=3))


def resumed(asked, generated, **changes):
    token_ids = np.append(asked.token_ids, generated).astype(np.int32)
    return replace(asked, id=request([], 0).id, token_ids=token_ids, num_generated=len(generated), **changes)


def assert_is_plain(ask_plain, asked, answer):
    """Plain decoding may differ only in a near tie. It is then made to go on from the answer's token."""
    tokens, length, logprobs = answer.token_ids, 0, {}
    while length < len(tokens):
        [plain] = ask_plain([resumed(asked, tokens[:length])])
        logprobs |= plain.logprobs
        for expected in plain.token_ids:
            length += 1
            assert length <= len(tokens), "The answer ends too soon."
            if (token := tokens[length - 1]) != expected:
                bias = dict(asked.sampling.logit_bias)
                bias |= {token: bias.get(token, 0) + ROUNDING, expected: bias.get(expected, 0) - ROUNDING}
                favoured = replace(asked.sampling, logit_bias=tuple(bias.items()))
                [tied] = ask_plain([resumed(asked, tokens[: length - 1], sampling=favoured, max_tokens=length)])
                assert tied.token_ids == [token], f"Token {length - 1} with seed {asked.sampling.seed} is wrong."
                break
        else:
            assert (length, answer.finish.reason) == (len(tokens), plain.finish.reason)
    positions = range(len(asked.token_ids), len(asked.token_ids) + len(tokens))
    assert sorted(answer.logprobs) == list(positions)
    got, expected = ([[value for _, value in of[at].top] for at in positions] for of in (answer.logprobs, logprobs))
    print(f"seed {asked.sampling.seed}: logprobs err by up to {np.abs(np.subtract(got, expected)).max():.3f}")
    np.testing.assert_allclose(got, expected, atol=ROUNDING)


@pytest.mark.parametrize(("family", "holding", "method", "deployment"), CASES)
def test_answers_are_those_of_plain_decoding(plain_model, family, holding, method, deployment):
    settings, speculation, ask_plain = plain_model(family, holding)
    opening = HALF_REPEATED if (holding, method) == ("some", "lookup") else OPENING
    prompt, (least, most) = repeated_text(ask_plain, opening), SHARES[holding]
    with DEPLOYMENTS[deployment](replace(settings, speculation=speculation[method])) as (ask, replica):
        ask([request(prompt, 24)])
        first = replica.load()
        requests, answers = converse(lambda each: ask(list(map(with_logprobs, each))), prompt, adapter="tuned")
        load = replica.load()
    for asked, answer in zip(requests, answers, strict=True):
        assert_is_plain(ask_plain, with_logprobs(asked), answer)
    assert least * first.guessed_tokens <= first.accepted_tokens <= most * first.guessed_tokens
    assert load.guessed_tokens > first.guessed_tokens
    assert holding == "none" or load.accepted_tokens > first.accepted_tokens > 0
    assert answers[-1].num_cached_tokens > 0
    assert load.blocks_in_use == 0
