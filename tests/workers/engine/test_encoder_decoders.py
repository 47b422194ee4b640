"""Whisper and T5 give transformers' logits, and no request reads another's input."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from shardline.cluster.planning.gpus import find_gpu_type
from shardline.cluster.planning.report import make_plan
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.cross_attention import CrossCache
from shardline.workers.media.items import MediaItem
from shardline.workers.settings import LoraSettings, ReplicaSettings, SpeculationSettings
from shardline.workers.speculation.draft_model import check_draft
from tests.support.checkpoints import encoder_decoders as models
from tests.support.checkpoints.encoder_decoders import FIRST_TIMESTAMP, RULES, asking, speech, text
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.threads import ThreadReplica

TURBO = Path(__file__).parents[3] / "benchmarks/whisper-large-v3-turbo"
INPUTS = {"whisper": speech, "t5": text}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: getattr(models, f"write_{name}")(tmp_path_factory.mktemp(name)))


@pytest.fixture
def encoder_runs():
    with mock.patch.object(CrossCache, "store", autospec=True, side_effect=CrossCache.store) as store:
        yield store


def settings_of(folder, **options):
    return ReplicaSettings(str(folder), "cpu", cpu_threads=1, **{"max_step_tokens": 23} | options)


def assert_logits_match(replica, requests):
    fetch_logits, model = replica.record_logits(), models.load(replica.settings.checkpoint)
    answers = replica.ask(requests)
    for asked, answer in zip(requests, answers, strict=True):
        assert answer.finish.reason == "length"
        got = logits_behind(fetch_logits(), asked, answer)
        np.testing.assert_allclose(got, models.logits_for(model, asked, answer), atol=3e-4)
    return answers


@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2), Layout(pp=2)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
def test_logits_are_those_of_transformers(folder_of, name, layout):
    lengths = (4, 1, 140 if name == "t5" else 60)  # T5's longest goes past the last bucket of distances.
    requests = [asking(INPUTS[name](seed), length, 8, seed=seed) for seed, length in enumerate(lengths)]
    with ThreadReplica(settings_of(folder_of(name), layout=layout)) as replica:
        assert_logits_match(replica, requests)


def test_only_the_same_input_is_a_hit_in_either_cache(folder_of, encoder_runs):
    with ThreadReplica(settings_of(folder_of("whisper"), max_running=2)) as replica:

        def num_cached(*seeds):
            requests = [asking(speech(each), 40, 2, seed=index) for index, each in enumerate(seeds)]
            return assert_logits_match(replica, requests)[0].num_cached_tokens, encoder_runs.call_count

        assert num_cached(0, 0) == (0, 1)
        assert num_cached(1) == (0, 2)
        assert num_cached(0) == (32, 2)
        assert num_cached(2) == (0, 3)
        assert num_cached(1) == (32, 4)  # Its prefix has outlasted its input.


@pytest.mark.parametrize("name", INPUTS)
def test_answers_survive_preemption_and_more_inputs_than_the_cache_holds(folder_of, name):
    requests = [asking(INPUTS[name](seed), 3, 60 - 5 * seed, seed=seed) for seed in range(7)]
    with ThreadReplica(settings_of(folder_of(name), max_running=3, max_kv_tokens=112, max_seq_len=64)) as replica:
        assert_logits_match(replica, requests)
        assert replica.load().preemptions


def test_a_transcript_follows_the_rules_of_transformers(folder_of):
    """Random logits favour the timestamps, which are half of the vocabulary, until few of them are left."""
    requests = [asking(speech(seed), 3, 40, seed=seed, transcript=RULES) for seed in range(4)]
    with Driver(settings_of(folder_of("whisper"))) as driver:
        recorded, answers = driver.record_logits(), driver.ask(requests)
        [plain] = driver.ask([asking(speech(0), 3, 40, seed=9, transcript=replace(RULES, has_timestamps=False))])
    for asked, answer in zip(requests, answers, strict=True):
        scores = models.transcript_scores(asked, answer, logits_behind(recorded, asked, answer))
        assert answer.token_ids == scores.argmax(axis=1).tolist()
        assert 2 < sum(each >= FIRST_TIMESTAMP for each in answer.token_ids) < 38
    assert max(plain.token_ids) <= RULES.end_of_text


def test_the_decoder_may_keep_its_own_cache_in_fp8(folder_of):
    asked, folder = asking(speech(0), 20, 4), folder_of("whisper")
    with Driver(settings_of(folder, kv_dtype="fp8")) as driver:
        recorded, [answer] = driver.record_logits(), driver.ask([asked])
    errors = logits_behind(recorded, asked, answer) - (exact := models.logits_for(models.load(folder), asked, answer))
    assert 1e-4 < np.linalg.norm(errors) / np.linalg.norm(exact) < 0.05


def test_a_wrong_input_ends_only_its_own_request(folder_of):
    unknown_id, too_long = (MediaItem.of(np.full(n, id, np.int32), 0, n) for n, id in ((3, models.VOCAB), (513, 1)))
    wrong = [request([0], 2), *(asking(each, 1, 2) for each in (unknown_id, too_long, speech(0)))]
    with Driver(settings_of(folder_of("t5"))) as driver:
        *refused, served = driver.ask([*wrong, asking(text(2), 1, 2)])
    assert all("one input for its encoder" in each.finish.error for each in refused)
    assert len(served.token_ids) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transfers_kv": True}, "separate pools"),
        ({"speculation": SpeculationSettings()}, "cannot speculate"),
        ({"lora": LoraSettings()}, "no LoRA adapters"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(folder_of, options, cause):
    with pytest.raises(InputError, match=cause):
        Driver(settings_of(folder_of("whisper"), **options))


def test_an_encoder_decoder_is_refused_as_a_draft(folder_of):
    checkpoint = settings_of(folder_of("whisper")).open_checkpoint()
    with pytest.raises(InputError, match="needs an encoder's input"):
        check_draft(checkpoint, checkpoint)


def test_a_plan_counts_the_inputs_and_runs_as_many_requests_as_they_leave_room_for():
    """whisper-large-v3 keeps 1,500 keys and values of 1,280 numbers for each of 32 layers."""
    model = {"name": "a", "checkpoint": str(TURBO), "config_overrides": {"decoder_layers": 32}}
    plan = make_plan(Topology.model_validate({"version": 1, "models": [model]}), find_gpu_type("H100"), 2048)
    [pool], of_input = plan.models[0].pools, 2 * 1500 * 1280 * 32 * 2
    assert (pool.ranks[0].input_bytes_per_request, plan.models[0].notes) == (of_input, [])
    assert 200 < pool.estimated_running < 80e9 / of_input
    assert 0.95 < pool.ranks[0].estimated_total_bytes / find_gpu_type("H100").memory <= 0.96
    [problem] = check_model(ModelSpec.model_validate(model | {"prefill": {}, "decode": {}}))
    assert problem.place == ("prefill",)
