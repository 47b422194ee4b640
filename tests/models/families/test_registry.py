"""The index of families, and plug-ins."""

import asyncio
import os
import pkgutil
import re
import sys
import tomllib
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest

from shardline.cluster.control import replica as control
from shardline.cluster.control.plan import plan_replicas
from shardline.models import families
from shardline.models.errors import InputError, ShardlineError
from shardline.models.families import llama, registry
from shardline.models.families.registry import MODULES, find_family
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import Layout
from shardline.workers.engine.factory import make_rank
from shardline.workers.settings import RankPlacement, ReplicaSettings
from tests.support.checkpoints.recent_families import SMALL, write_random
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import logits_behind, request
from tests.support.engine.processes import Replica
from tests.support.engine.threads import threaded_replica
from tests.support.reference import transformers as reference
from tests.support.server.fake_replicas import SPEC

DOCS = Path(__file__).parents[3] / "docs"
GUIDE = (DOCS / "extending.md").read_text()
FILES = dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", GUIDE, re.DOTALL))
V1, V2, V3 = (f"shardline.families.v{version}" for version in (1, 2, 3))
LIKE_LLAMA = """
from dataclasses import replace
from shardline.models.plugin import LLAMA
FAMILY = replace(LLAMA, unused=("mine",))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would, where this process and its children find it."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def forget():
        registry._plugins.cache_clear()
        find_family.cache_clear()

    def install(module, source, groups):
        (site / f"{module}.py").write_text(source)
        (info := site / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        sections = (f"[{group}]\n{name} = {value}\n" for group in groups for name, value in groups[group].items())
        (info / "entry_points.txt").write_text("".join(sections))
        monkeypatch.syspath_prepend(site)  # Drops what importlib remembers of the folder.
        forget()

    yield install
    forget()
    for path in site.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_the_index_and_the_modules_agree_both_ways():
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    defined = {name for name in names if hasattr(pkgutil.resolve_name(f"{families.__name__}.{name}"), "FAMILY")}
    assert set(MODULES.values()) == defined
    for architecture, module in MODULES.items():
        assert find_family(architecture) is getattr(families, module).FAMILY


def test_a_built_in_family_that_fails_to_import_reports_that(monkeypatch):
    monkeypatch.setitem(MODULES, "BrokenForCausalLM", "absent")
    with pytest.raises(ShardlineError, match=r"failed to import: ModuleNotFoundError: .*families\.absent"):
        find_family("BrokenForCausalLM")


def test_a_plug_in_is_listed_without_being_imported(install):
    install("mine", LIKE_LLAMA, {V1: {"MineForCausalLM": "mine:FAMILY"}})
    with pytest.raises(InputError, match=r"Other is not supported. Supported: .*LlamaForCausalLM, MineForCausalLM"):
        find_family("Other")
    assert "mine" not in sys.modules
    assert find_family("MineForCausalLM").unused == ("mine",)


def test_no_plug_in_is_offered_for_an_architecture_whose_layers_are_missing():
    with pytest.raises(InputError, match=r"is not supported: Shardline has no compressed sparse attention[^.]*\.$"):
        find_family("DeepseekV4ForCausalLM")


def test_a_plug_in_overrides_a_built_in_family_and_no_other(install):
    install("mine", LIKE_LLAMA, {V1: {"LlamaForCausalLM": "mine:FAMILY"}})
    assert find_family("LlamaForCausalLM").unused == ("mine",)
    assert find_family("MistralForCausalLM").unused == llama.UNUSED
    assert find_family("LlamaForCausalLM").unused == ("mine",)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_library", "plug-in mine 1.0, failed to import: ModuleNotFoundError: .*absent_library"),
        ("1 / 0", "failed to import: ZeroDivisionError"),
        ("", "failed to import: AttributeError: .*FAMILY"),
        ("FAMILY = {}", "is a dict. The entry point must name a Family"),
    ],
)
def test_a_broken_plug_in_reports_its_error_and_does_not_fall_back(install, source, message):
    install("mine", source, {V1: {"LlamaForCausalLM": "mine:FAMILY"}})
    with pytest.raises(ShardlineError, match=message):
        find_family("LlamaForCausalLM")


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([V1, V1], "mine0 1.0 and mine1 1.0 each claim LlamaForCausalLM"),
        ([V3], "version 3 of the plug-in API, and this release has version 2. Upgrade Shardline"),
        (["shardline.families"], "declares no version .* belongs in the group shardline.families.v2"),
    ],
)
def test_a_claim_that_cannot_stand_is_refused_before_any_import(install, groups, message):
    for number, group in enumerate(groups):
        install(f"mine{number}", LIKE_LLAMA, {group: {"LlamaForCausalLM": f"mine{number}:FAMILY"}})
    with pytest.raises(ShardlineError, match=message):
        find_family("LlamaForCausalLM")
    assert not {"mine0", "mine1"} & sys.modules.keys()
    assert find_family("MistralForCausalLM").names == llama.NAMES


def test_a_plug_in_may_offer_several_versions_of_the_api(install):
    install("mine", LIKE_LLAMA, {V3: {"Mine": "mine:LATER"}, V2: {"Mine": "mine:FAMILY"}, V1: {"Mine": "mine:OLD"}})
    assert find_family("Mine").unused == ("mine",)


def site_from_a_controller():
    replica, start = control.Replica(plan_replicas(SPEC, "cuda")[0]), AsyncMock()
    replica.shards, replica.ranks = [Mock(start=Mock(remote=start))], (Mock(gpu=0),)
    asyncio.run(replica.start())
    return start.call_args.args[1]


def start_rank(tiny, site):
    settings = ReplicaSettings(str(tiny.folder), "cpu", max_kv_tokens=64)
    return make_rank(settings, Layout().ranks()[0], site, lambda line: None)


@pytest.mark.parametrize(
    ("here", "there", "message"),
    [
        (False, "mine 1.0", "has no plug-in for LlamaForCausalLM, and .* has the plug-in mine 1.0"),
        (True, None, "has the plug-in mine 1.0 for LlamaForCausalLM, and .* has no plug-in"),
        (True, "mine 2.0", "has the plug-in mine 1.0 for LlamaForCausalLM, and .* has the plug-in mine 2.0"),
    ],
)
def test_a_rank_refuses_another_family_than_its_launchers(install, tiny, here, there, message):
    if here:
        install("mine", LIKE_LLAMA, {V1: {"LlamaForCausalLM": "mine:FAMILY"}})
    with pytest.raises(InputError, match=message):
        start_rank(tiny, RankPlacement(plugins=frozenset({("LlamaForCausalLM", there)} if there else ())))


def test_a_site_carries_its_launchers_plug_ins_and_only_the_models_own_must_match(install, tiny):
    install("mine", LIKE_LLAMA, {V1: {"LlamaForCausalLM": "mine:FAMILY"}})
    site = site_from_a_controller()
    install("other", LIKE_LLAMA, {V1: {"MistralForCausalLM": "other:FAMILY"}})
    assert site.plugins == {("LlamaForCausalLM", "mine 1.0")}
    assert start_rank(tiny, site).report.max_seq_len == 64


def test_a_launcher_sees_an_upgrade_that_was_made_while_it_ran(install, tmp_path):
    install("mine", LIKE_LLAMA, {V1: {"LlamaForCausalLM": "mine:FAMILY"}})
    find_family("LlamaForCausalLM")
    upgraded = (tmp_path / "site/mine-1.0.dist-info").rename(tmp_path / "site/mine-2.0.dist-info")
    (upgraded / "METADATA").write_text("Name: mine\nVersion: 2.0\n")
    os.utime(upgraded.parent, (0, 0))  # importlib lists a folder again when its time differs.
    assert site_from_a_controller().plugins == {("LlamaForCausalLM", "mine 2.0")}


def write_starcoder2(folder):
    import torch
    from transformers import Starcoder2Config, Starcoder2ForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 8}
    torch.manual_seed(0)
    model = Starcoder2ForCausalLM(Starcoder2Config(**sizes, **heads, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def test_the_guides_example_matches_transformers_on_ranks_in_other_processes(install, tmp_path):
    groups = tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]
    install("shardline_starcoder2", FILES["shardline_starcoder2.py"], groups)
    folder, asked = write_starcoder2(tmp_path / "model"), request(range(20), 6, temperature=0, seed=1)
    with Replica(ReplicaSettings(str(folder), "cpu", layout=Layout(tp=2), max_kv_tokens=64)) as replica:
        recorded = replica.record_logits()
        [answer] = replica.ask([asked])
        logits = logits_behind(recorded(), asked, answer)
    expected = reference.logits_of(reference.load_model(folder), [*range(20), *answer.token_ids])
    np.testing.assert_allclose(logits, expected[19:-1], atol=1e-4)
    assert "shardline_starcoder2" not in sys.modules


def test_the_guides_example_with_the_newer_layers_matches_transformers(install, tmp_path):
    install("shardline_glm4", FILES["shardline_glm4.py"], {V2: {"Glm4MoeForCausalLM": "shardline_glm4:FAMILY"}})
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 2}
    folder = write_random(tmp_path / "model", "Glm4MoeForCausalLM", SMALL | experts | {"attention_bias": True})
    asked = request(range(20), 6, seed=1)
    with threaded_replica(ReplicaSettings(str(folder), "cpu", layout=Layout(tp=2), max_kv_tokens=64)) as replica:
        recorded = replica.record_logits()
        [answer] = replica.ask([asked])
    expected = reference.logits_for(reference.load_model(folder), asked, answer)
    np.testing.assert_allclose(logits_behind(recorded, asked, answer), expected, atol=1e-4)


def test_a_plug_in_that_leaves_out_the_names_of_a_part_is_told_which(install):
    install("mine", LIKE_LLAMA, {V2: {"Mine": "mine:FAMILY"}})
    with pytest.raises(InputError, match="The family of Mine must give 'sinks' among its weights' names"):
        Decoder(shard_of(architecture="Mine", has_sinks=True))


def test_the_table_of_models_lists_every_architecture():
    table = (DOCS / "models.md").read_text().partition("\n## ")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == set(MODULES)


def test_the_guide_lists_exactly_the_public_names():
    from shardline.models import plugin

    table = GUIDE.partition("## What is public")[2]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(plugin.__all__)
