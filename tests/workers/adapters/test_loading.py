"""Adapters that requests bring give PEFT's logits, through fewer slots than there are adapters."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from shardline.models.lora.peft import content_digest
from shardline.models.sharding import Layout
from shardline.workers.requests import AdapterSettings
from shardline.workers.settings import LoraSettings, ReplicaSettings
from tests.support.checkpoints.families import load_adapted, write_adapter
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica
from tests.support.reference import transformers as reference

PROMPT = list(range(20, 60))
OPTIONS = [
    {"r": 3, "use_rslora": True},
    {"r": 9},
    {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [3]},
]


def source_of(folder, name="tuned"):
    return AdapterSettings(name, str(folder), digest=content_digest(folder))


def settings_of(folder, **options):
    return ReplicaSettings(str(folder), "cpu", cpu_threads=1, max_kv_tokens=4096, **{"lora": LoraSettings(2)} | options)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [
        write_adapter(tmp_path_factory.mktemp("lora"), tiny.folder, seed, **own) for seed, own in enumerate(OPTIONS)
    ]


def assert_logits_match(replica, base, folders, prefill=lambda asked: asked):
    models = [reference.load_model(base), *(load_adapted(base, each) for each in folders)]
    sources = [None, *map(source_of, folders)]
    asked = prefill([replace(request(PROMPT, 4, seed=seed), adapter=each) for seed, each in enumerate(sources * 2)])
    recorded, answers = replica.record_logits()(), replica.ask(asked)
    for model, each, answer in zip(models * 2, asked, answers, strict=True):
        expected = reference.logits_for(model, each, answer)
        np.testing.assert_allclose(logits_behind(recorded, each, answer), expected, atol=1e-3)


@pytest.mark.parametrize("layout", [Layout(), Layout(3, 2)], ids=str)
def test_three_adapters_and_the_plain_model_share_two_slots(tiny, adapters, layout):
    with ThreadReplica(settings_of(tiny.folder, layout=layout)) as replica:
        assert_logits_match(replica, tiny.folder, adapters)


def test_on_a_hybrid_model_across_pools(tmp_path):
    base = write_recent_family(tmp_path / "model", "qwen3.5")
    folders = [write_adapter(tmp_path / str(seed), base, seed) for seed in range(2)]
    with paired(
        ThreadReplica(settings_of(base, layout=Layout(2)), "prefill"), ThreadReplica(settings_of(base))
    ) as pair:
        assert pair.precheck().verdict == "PASS"
        assert_logits_match(pair.decode, base, folders, lambda asked: pair.run_prefill(asked)[1])
        assert (pair.decode.load().transfers_completed, pair.decode.load().computed_prompt_tokens) == (6, 0)


def test_the_prefix_cache_goes_by_an_adapters_content_and_not_by_its_name(tiny, adapters):
    sources = [source_of(adapters[0], "sql"), source_of(adapters[1], "sql"), source_of(adapters[0], "renamed")]
    with Driver(settings_of(tiny.folder, lora=LoraSettings(1))) as driver:
        answers = [driver.ask([replace(request(PROMPT, 4), adapter=each)])[0] for each in sources]
    assert [answer.num_cached_tokens for answer in answers] == [0, 0, 32]
    assert answers[0].token_ids == answers[2].token_ids != answers[1].token_ids


def test_an_adapter_that_cannot_be_loaded_fails_only_its_own_requests(tiny, adapters, tmp_path):
    changed = source_of(shutil.copytree(adapters[2], tmp_path / "changed"))
    shutil.copytree(adapters[0], changed.checkpoint, dirs_exist_ok=True)
    cases = [
        (changed, "The adapter tuned cannot be loaded. Its files have changed since the topology was applied."),
        (source_of(adapters[1]), "has rank 9, and lora.max_rank is 8"),
        (AdapterSettings("gone", str(tmp_path / "gone"), digest="0"), "The adapter gone cannot be loaded."),
    ]
    with ThreadReplica(settings_of(tiny.folder, lora=LoraSettings(1, 8), layout=Layout(2))) as replica:
        sources = [*(source for source, _ in cases), source_of(adapters[0]), None]
        *failed, good, plain = replica.ask([replace(request(PROMPT, 4), adapter=each) for each in sources])
    assert all(message in answer.finish.error for (_, message), answer in zip(cases, failed, strict=True))
    assert len(good.token_ids) == len(plain.token_ids) == 4


def test_a_request_that_waits_for_a_slot_is_counted_and_can_be_cancelled(tiny, adapters):
    endless, held = (replace(request(PROMPT, 400), adapter=source_of(each)) for each in adapters[:2])
    with Driver(settings_of(tiny.folder, lora=LoraSettings(1))) as driver:
        driver.submit([endless, held])
        assert driver.outputs.get(timeout=60).request_ids.tolist() == [endless.id]
        assert driver.rank.load().waiting == 1
        driver.cancel([held, endless])
        assert [answer.finish.reason for answer in driver.collect([held, endless])] == ["cancelled"] * 2
        assert driver.rank.load().waiting == 0


def test_an_urgent_request_takes_the_slot_of_a_lower_class_which_then_goes_on(tiny, adapters):
    low, urgent = (replace(request(PROMPT, 300), adapter=source_of(each)) for each in adapters[:2])
    urgent = replace(urgent, max_tokens=2, priority=-1)
    with Driver(settings_of(tiny.folder, lora=LoraSettings(1))) as driver:
        driver.submit([low])
        first = driver.outputs.get(timeout=60).token_ids.tolist()
        assert len(driver.ask([urgent])[0].token_ids) == 2
        (rest,) = driver.collect([low])
        assert driver.rank.load().preemptions == 1
        (again,) = driver.ask([replace(request(PROMPT, 300), adapter=low.adapter)])
    assert first + rest.token_ids == again.token_ids
