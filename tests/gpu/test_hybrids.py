"""Whole hybrid models on the GPU, with the features that keep, copy or move their states."""

from functools import cache

import numpy as np
import pytest

from shardline.models.hub import open_checkpoint
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.settings import SpeculationSettings
from tests.gpu.logits_check import LogitsCheck, settings_for
from tests.support.checkpoints.gpu_shapes import GPU_SHAPES
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.in_process import Driver, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64}
# With three states for each attention layer, their pieces leave gaps in a block.
LAYERS = {"num_hidden_layers": 8, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
SHAPES = {
    "qwen3.5": HEADS | DELTA_NET | LAYERS | {"linear_value_head_dim": 64},
    "nemotron-h": HEADS | MAMBA | {"hybrid_override_pattern": "M*-M"},
}
PROMPT = np.random.default_rng(0).integers(3, 500, 150).tolist()
OPTIONS = {"max_step_tokens": 128, "max_seq_len": 256, "max_running": 8}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    shapes = SHAPES | {"qwen4-moe": GPU_SHAPES["qwen4-moe"][1]}
    return cache(lambda name: write_recent_family(tmp_path_factory.mktemp(name), name, **shapes[name]))


def upper_quartile(errors):
    return np.quantile(errors, 0.75)


def room_for(folder, num_states, num_tokens):
    geometry = CacheGeometry.of(open_checkpoint(str(folder), None).config, settings_for(folder, **OPTIONS))
    return settings_for(folder, **OPTIONS, max_kv_tokens=num_states * geometry.state_tokens + num_tokens)


@pytest.mark.parametrize("name", SHAPES)
def test_snapshots_and_preemption_leave_the_logits_as_they_were(folder_of, name):
    check = LogitsCheck(folder_of(name), "bfloat16")
    with Driver(room_for(folder_of(name), 4, 256)) as driver:
        recorded = driver.record_logits()

        def ask(*requests):
            answers = driver.ask(requests)
            assert check.error_ratio(recorded, requests, answers) < 2
            return answers

        (first,) = ask(request(PROMPT, 6, seed=1))
        (next_turn,) = ask(request([*PROMPT, *first.token_ids, *PROMPT[:30]], 8, seed=2))
        assert next_turn.num_cached_tokens == len(PROMPT) + 5
        ask(request(PROMPT[::-1], 8, seed=3))
        choices = ask(*(request(PROMPT[::-1], 6, seed=seed, temperature=1.0) for seed in (4, 5)))
        assert [each.num_cached_tokens for each in choices] == [128, 128]
        ask(*(request([seed] * 40, 30, seed=seed) for seed in range(6, 10)))
        assert driver.rank.load().preemptions > 0


@pytest.mark.parametrize("name", [*SHAPES, "qwen4-moe"])
def test_a_chat_that_speculates_keeps_its_logits_and_its_hits(folder_of, name):
    """Answers are drawn from two words, so lookup guesses all of them, and is often right."""
    check, speculation = LogitsCheck(folder_of(name), "bfloat16"), SpeculationSettings(max_tokens=4, adaptive=False)
    prompts, sampling = [PROMPT[:20], PROMPT[:3]], {"temperature": 10.0, "logit_bias": ((5, 100.0), (6, 88.0))}
    with Driver(settings_for(folder_of(name), **OPTIONS, max_kv_tokens=16384, speculation=speculation)) as driver:
        recorded = driver.record_logits()
        for turn in range(2):
            requests = [request(each, 20, seed=2 * turn + index, **sampling) for index, each in enumerate(prompts)]
            answers = driver.ask(requests)
            # In Qwen4, rounding changes the odd choice of experts or keys.
            assert check.error_ratio(recorded, requests, answers, np.sum if name in SHAPES else upper_quartile) < 2
            for prompt, answer in zip(prompts, answers, strict=True):
                assert not turn or answer.num_cached_tokens >= len(prompt) - 31 - speculation.max_tokens
                prompt += [*answer.token_ids, *PROMPT[:30]]
            driver.wait_until_idle()
        load = driver.rank.load()
    assert load.guessed_tokens > load.accepted_tokens > 10


def test_states_cross_from_prefill_to_decode(folder_of):
    settings = settings_for(folder_of("qwen3.5"), **OPTIONS, max_kv_tokens=16384, transfers_kv=True)
    with paired(ThreadReplica(settings, "prefill"), ThreadReplica(settings, "decode")) as pair:
        assert pair.precheck(transport="host").verdict == "PASS"
        recorded = pair.decode.record_logits()()
        _, requests = pair.run_prefill([request(PROMPT, 8, seed=1), request(PROMPT[5:2:-1], 8, seed=2)])
        answers = pair.decode.ask(requests)
        assert pair.decode.load().transfers_completed == 2
    assert LogitsCheck(folder_of("qwen3.5"), "bfloat16").error_ratio(recorded, requests, answers) < 2
