"""Prompts with pictures give transformers' logits, and no two pictures share anything."""

import shutil
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shardline.cluster.commands.build_bundle import build_bundle
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.vision import WITHOUT_TOWER
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.tower import CpuTower
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.draft_heads import write_eagle3
from tests.support.checkpoints.vision import (
    IMAGE_ID,
    VISION_FAMILIES,
    Reference,
    drawing,
    question,
    write_vision_family,
)
from tests.support.engine.in_process import Driver, logits_behind
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica

WIDE, TALL, TINY = drawing(0), drawing(1, 37, 70), drawing(2, 9, 5)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_vision_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def reference_of(folder_of):
    return cache(lambda name: Reference(folder_of(name)))


@pytest.fixture
def tower_runs():
    with mock.patch.object(CpuTower, "_encode", autospec=True, side_effect=CpuTower._encode) as encode:
        yield encode


def settings_of(folder, **options):
    """A step is shorter than most pictures."""
    return ReplicaSettings(
        str(folder), "cpu", cpu_threads=1, **{"max_step_tokens": 23, "max_kv_tokens": 2048} | options
    )


def assert_logits_match(reference, replica, questions):
    fetch_logits = replica.record_logits()
    answers = replica.ask([each.request for each in questions])
    for each, answer in zip(questions, answers, strict=True):
        assert answer.finish.reason == "length"
        got = logits_behind(fetch_logits(), each.request, answer)
        np.testing.assert_allclose(got, reference.logits_for(each, answer), atol=3e-4)
    return answers


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, Layout(tp)) for name in VISION_FAMILIES for tp in (1, 2)),
        *((name, Layout(pp=2)) for name in ("qwen3-vl", "gemma4-e", "gemma3")),
    ],
    ids=str,
)
def test_logits_are_those_of_transformers(folder_of, reference_of, name, layout):
    prompts = [(5, WIDE, 3, TALL, 6), (30,), (40, TINY, 2)]
    questions = [question(folder_of(name), parts, seed=seed) for seed, parts in enumerate(prompts)]
    with ThreadReplica(settings_of(folder_of(name), layout=layout)) as replica:
        assert_logits_match(reference_of(name), replica, questions)


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "gemma3"])
def test_only_the_same_picture_is_a_hit_in_either_cache(folder_of, reference_of, tower_runs, name):
    other = WIDE.copy()
    other.paste("black", (40, 30, 43, 33))
    with ThreadReplica(settings_of(folder_of(name))) as replica:

        def num_cached(*parts):
            [answer] = assert_logits_match(reference_of(name), replica, [question(folder_of(name), parts)])
            return answer.num_cached_tokens

        assert (num_cached(20, WIDE, 40), tower_runs.call_count) == (0, 1)
        assert num_cached(20, WIDE, 40) > 64
        assert (num_cached(20, other, 40) <= 16, tower_runs.call_count) == (True, 2)
        assert (num_cached(7, WIDE, 2), tower_runs.call_count) == (0, 2)
        assert num_cached(7, WIDE, 1) == (32 if name == "gemma3" else 48)  # The hit ends within the picture.


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4"])
def test_answers_survive_preemption_and_a_small_cache_of_tower_outputs(folder_of, reference_of, monkeypatch, name):
    monkeypatch.setattr("shardline.models.media_tokens.USUAL_CACHE_ROWS", 0)
    questions = [
        question(folder_of(name), (3, drawing(seed), 2), 50, seed=seed, logit_bias=((IMAGE_ID, -100),))
        for seed in range(5)
    ]
    with ThreadReplica(settings_of(folder_of(name), max_kv_tokens=288, max_seq_len=160)) as replica:
        assert_logits_match(reference_of(name), replica, questions)
        assert replica.load().preemptions


def test_guesses_after_a_picture_change_no_token(folder_of, tmp_path):
    folder = folder_of("qwen3-vl")
    asked, eagle3 = question(folder, (3, WIDE, 2), 40).request, str(write_eagle3(tmp_path, folder))
    with Driver(settings_of(folder)) as driver:
        [plain] = driver.ask([asked])
    for method in ({}, {"draft": str(folder)}, {"head": "eagle3", "draft": eagle3}):
        with Driver(settings_of(folder, speculation=SpeculationSettings(3, adaptive=False, **method))) as driver:
            driver.rank.runner.steps_in_flight = 2
            assert driver.ask([asked])[0].token_ids == plain.token_ids
            assert driver.rank.load().guessed_tokens


def test_with_separate_pools_only_prefill_runs_the_tower(folder_of, tower_runs):
    settings = settings_of(folder_of("qwen3-vl"), transfers_kv=True)
    asked, again = (question(folder_of("qwen3-vl"), (5, WIDE, 3), 8, temperature=1.0).request for _ in range(2))
    with paired(ThreadReplica(settings, "prefill"), ThreadReplica(settings, "decode")) as pair:
        assert pair.precheck().verdict == "PASS"
        [token_ids] = pair.generate([asked])
        assert (tower_runs.call_count, pair.decode.load().transfers_completed) == (1, 1)
        assert pair.decode.ask([replace(again, cache_salt="alone")])[0].token_ids == token_ids


@pytest.mark.parametrize("lack", ["tower", "processor", "setting"])
def test_a_model_that_cannot_see_still_serves_text_and_says_why(folder_of, reference_of, tmp_path, lack):
    folder = shutil.copytree(folder_of("qwen3.5"), tmp_path / "copy")
    if lack == "tower":
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name: each for name, each in tensors.items() if "visual" not in name}, path)
    elif lack == "processor":
        (folder / "preprocessor_config.json").unlink()
    settings = settings_of(folder, config_overrides=WITHOUT_TOWER * (lack == "setting"))
    reason = {"tower": "has no tower", "processor": "no preprocessor_config.json", "setting": "images to false"}[lack]
    assert reason in settings.open_checkpoint().notes[0]
    assert settings.open_checkpoint().config.media is None is not Checkpoint(folder_of("qwen3.5")).config.media
    with ThreadReplica(settings) as replica:
        assert_logits_match(reference_of("qwen3.5"), replica, [question(folder, (9,))])
        [refused] = replica.ask([question(folder_of("qwen3.5"), (2, TINY)).request])
    assert "no tower" in refused.finish.error


def test_a_step_runs_the_tower_within_its_budget(folder_of):
    folder = folder_of("gemma3")
    questions = [question(folder, (2, drawing(seed), 1), 1) for seed in range(5)]
    with Driver(settings_of(folder, max_step_tokens=160)) as driver:
        driver.rank.runner.forward = forward = mock.Mock(wraps=driver.rank.runner.forward)
        answers = driver.ask([each.request for each in questions])
    plans = [call.args[0] for call in forward.call_args_list]
    assert [len(plan.media.encodings) for plan in plans] == [2, 2, 1]  # Each picture has 36 tokens.
    assert all(answer.finish.reason == "length" for answer in answers)


def test_a_bundle_holds_the_tower(folder_of, reference_of, tmp_path):
    spec = ModelSpec(name="eyes", checkpoint=str(folder_of("smolvlm")), device="cpu", images=False)
    build_bundle(spec, tmp_path / "bundle", as_fp8=False, say=print)
    with ThreadReplica(settings_of(tmp_path / "bundle")) as replica:
        assert_logits_match(reference_of("smolvlm"), replica, [question(folder_of("smolvlm"), (2, TALL, 1))])
