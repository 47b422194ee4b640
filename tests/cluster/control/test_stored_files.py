"""Which changes to a model's folders make a new version, and which make a replica refuse to serve under the old one."""

import asyncio
import json
import shutil
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from safetensors.numpy import load_file, save_file

from shardline.cluster.control.replica import Replica
from shardline.cluster.control.state_store import DesiredState
from shardline.cluster.control.stored_files import open_current
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.errors import ShardlineError
from shardline.models.sharding import Layout
from shardline.workers.actor import identity
from shardline.workers.loading import open_decoder
from shardline.workers.settings import RankPlacement
from tests.support.checkpoints.draft_heads import add_mtp, write_eagle3
from tests.support.checkpoints.encoders import write_encoder, write_modules
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.server.fake_replicas import PLANS


@pytest.fixture
def spec(tiny, tiny_adapter, tmp_path):
    folder, adapter = (
        shutil.copytree(*each) for each in [(tiny.folder, tmp_path / "m"), (tiny_adapter, tmp_path / "a")]
    )
    return ModelSpec(name="m", checkpoint=str(folder), adapters=[{"name": "a", "checkpoint": str(adapter)}])


def shift_tensor(path, word=""):
    tensors = load_file(path)
    last = max(name for name in tensors if word in name)
    tensors[last] = tensors[last] + 1
    save_file(tensors, path.with_name("next"), {"format": "pt"})
    path.with_name("next").rename(path)


def with_keys(**keys):
    return lambda path: path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def copy_over(path):
    shutil.copyfile(path, path.with_name("next")).rename(path)


def load(spec, progress=lambda _: None):
    settings = spec.replica_settings("worker", "cpu")
    rank, digests = identity.load_rank(settings, *Layout().ranks(), RankPlacement(), progress)
    rank.close()
    return digests


def differences(spec, change):
    """Whether the change makes another version, and whether a rank then reports other weights."""
    version, digests = DesiredState.as_stored(spec, "cpu").version, load(spec)
    change()
    return DesiredState.as_stored(spec, "cpu").version != version, load(spec) != digests


def fingerprint(*by_rank):
    replica = Replica(PLANS[0])
    replica.shards = [SimpleNamespace(digests=SimpleNamespace(remote=AsyncMock(return_value=each))) for each in by_rank]
    return asyncio.run(replica.fingerprint())


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("m/model.safetensors", shift_tensor, (True, True)),
        ("m/config.json", with_keys(rms_norm_eps=0.1), (True, True)),
        ("a/adapter_model.safetensors", shift_tensor, (True, True)),
        ("a/adapter_config.json", with_keys(lora_alpha=1), (True, True)),
        ("m/generation_config.json", with_keys(temperature=0.5), (True, False)),
        ("m/model.safetensors", copy_over, (False, False)),
        ("m/trainer_state.json", with_keys(epoch=2), (False, False)),
    ],
)
def test_a_change_to_a_file(spec, tmp_path, name, change, expected):
    assert differences(spec, lambda: change(tmp_path / name)) == expected


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_draft_head_and_its_files_are_part_of_the_version(tmp_path, method):
    """Otherwise the replicas that bring it would be refused for their fingerprint."""
    model = add_mtp(write_recent_family(tmp_path / "m", "qwen3.5"))
    draft = write_eagle3(tmp_path / "d", model) if method == "eagle3" else None
    plain = ModelSpec(name="m", checkpoint=str(model))
    spec = ModelSpec(name="m", checkpoint=str(model), speculation={"method": method, "draft": draft and str(draft)})
    assert load(spec) != load(plain)
    assert DesiredState.as_stored(spec, "cpu").version != DesiredState.as_stored(plain, "cpu").version
    assert differences(spec, lambda: shift_tensor((draft or model) / "model.safetensors", "norm")) == (True, True)


def test_an_encoders_weights_and_pooling_count(tmp_path):
    write_encoder(tmp_path)
    write_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    spec = ModelSpec(name="m", checkpoint=str(tmp_path))
    tensors = load_file(path := tmp_path / "model.safetensors")
    assert differences(spec, lambda: save_file({name: 2 * each for name, each in tensors.items()}, path)) == (
        True,
        True,
    )
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    assert differences(spec, lambda: write_modules(tmp_path, pooling)) == (True, True)


def test_a_file_that_is_replaced_during_the_load_fails_the_start(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "make_rank", lambda *_: shift_tensor(tmp_path / "m/model.safetensors"))
    with pytest.raises(ShardlineError, match=r"model\.safetensors changed while it was being loaded"):
        load(spec)


def test_a_hub_model_is_told_apart_by_its_commit_alone():
    spec = ModelSpec(name="m", checkpoint="team/model", revision="c0ffee")
    assert DesiredState.as_stored(spec, "cpu") == DesiredState(spec, "cpu")


def test_every_layout_has_one_fingerprint(spec, tiny):
    settings = spec.replica_settings("worker", "cpu")
    layouts = (Layout(), Layout(tp=2), Layout(pp=3), Layout(tp=2, pp=2))
    digests = [[open_decoder(settings, tiny, mapping, print)[-1] for mapping in each.ranks()] for each in layouts]
    assert len({fingerprint(*by_rank) for by_rank in digests}) == 1
    assert fingerprint(*digests[2][:2]) != fingerprint(*digests[2])


def test_ranks_that_read_different_files_are_refused():
    with pytest.raises(ShardlineError, match="read different files: embedding is 1 on rank 0, and 2 on rank 1"):
        fingerprint({"embedding": "1", "first": "3"}, {"embedding": "2", "last": "4"})


def test_the_checkpoint_that_gateways_open_has_the_config_overrides(spec):
    shorter = spec.model_copy(update={"config_overrides": {"max_position_embeddings": 77}})
    assert open_current(shorter).config.max_positions == 77
