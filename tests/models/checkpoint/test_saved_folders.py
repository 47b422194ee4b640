"""Each way of saving a checkpoint gives transformers' logits, or is refused by name."""

import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file

from shardline.cluster.commands.build_bundle import build_bundle
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.spec import ModelSpec
from shardline.models import hub
from shardline.models.bundle.manifest import Origin
from shardline.models.bundle.writing import write_manifest
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.weight_files import SINGLE_FILE
from shardline.models.errors import InputError, ShardlineError
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.network import count_parameters
from shardline.models.sharding import Layout, ModelShard
from shardline.models.text.tokenizer import Tokenizer
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.saved import (
    BAD_INDEXES,
    EDITED_CONFIGS,
    REFUSED,
    SERVED,
    embedding_decoder,
    lfs_pointer,
    open_rank,
    tying,
    with_config,
    write,
)
from tests.support.checkpoints.text import write_files, write_sentencepiece
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.processes import Replica
from tests.support.reference import transformers as reference


@dataclass
class FakeHub:
    """Serves a folder as a Hub repository to one node at a time."""

    root: Path
    repository: Path | None = None
    node: str = "first"

    def download(self, repo_id, revision, allow_patterns):
        snapshot = self.root / self.node / "c0ffee"
        for path in filter(Path.is_file, self.repository.rglob("*")):
            copy = snapshot / (name := path.relative_to(self.repository))
            if not copy.exists() and any(fnmatch(name, pattern) for pattern in allow_patterns):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
        return snapshot

    def read_header(self, repo_id, filename, revision):
        return SimpleNamespace(tensors=load_file(self.repository / filename))


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "nodes", tmp_path / "saved")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", fake.download)
    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", fake.read_header)
    hub._list_remote_tensors.cache_clear()
    return fake


def bundle_of(source, folder):
    build_bundle(ModelSpec(name="model", checkpoint=str(source), device="cpu"), folder, False, lambda _: None)
    return folder


def assert_logits_match(model, source):
    with Driver(ReplicaSettings(str(source), "cpu", cpu_threads=1)) as driver:
        recorded, asked = driver.record_logits(), request(range(30, 40), 2)
        [answer] = driver.ask([asked])
    expected = reference.logits_for(model, asked, answer)
    np.testing.assert_allclose(logits_behind(recorded, asked, answer), expected, atol=1e-3)


@pytest.mark.parametrize("name", SERVED)
def test_a_folder_its_hub_id_and_its_bundle_give_transformers_logits(tmp_path, fake_hub, name):
    SERVED[name](folder := fake_hub.repository)
    model = reference.load_model(folder)
    # `plan` sees only this config, before any weights are downloaded.
    planned = hub.open_checkpoint("team/model").config
    assert not list(fake_hub.root.rglob("*.safetensors"))
    for source in (folder, "team/model", bundle_of("team/model", tmp_path / "bundle")):
        assert hub.open_checkpoint(str(source)).config == planned
        assert_logits_match(model, source)


@pytest.mark.parametrize("name", SERVED)
def test_ranks_on_separate_nodes_read_what_a_single_rank_does(fake_hub, name):
    SERVED[name](folder := fake_hub.repository)
    *_, whole = open_rank(folder)
    layout = Layout(tp=2, pp=2)
    for source in (folder, "team/model"):
        seen = set()
        try:
            for rank in range(layout.size):
                fake_hub.node = f"node {rank}"
                seen |= {item for item in open_rank(source, layout, rank)[2].items() if item[0] != "the Hub commit"}
        except InputError as error:
            assert source != folder and SERVED[name] in BAD_INDEXES and "does not say so" in str(error)
        else:
            assert seen == set(whole.items())


@pytest.mark.parametrize("name", EDITED_CONFIGS)
def test_an_edited_config_means_what_it_does_to_transformers(tmp_path, name):
    EDITED_CONFIGS[name](tmp_path)
    assert_logits_match(reference.load_model(tmp_path), tmp_path)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, fake_hub, name):
    save, message = REFUSED[name]
    save(folder := fake_hub.repository)
    for attempt in (open_rank, lambda source: bundle_of(source, tmp_path / "bundle")):
        for source in (folder, "team/model"):
            with pytest.raises(InputError, match=message):
                attempt(source)


def test_a_head_beside_a_tied_embedding_is_served_by_four_processes(tmp_path):
    tying(True, "both", is_sharded=True)(tmp_path)
    asked = request(range(30, 40), 2)
    with Replica(ReplicaSettings(str(tmp_path), "cpu", cpu_threads=1, layout=Layout(2, 2))) as replica:
        fetch_logits = replica.record_logits()
        [answer] = replica.ask([asked])
        expected = reference.logits_for(reference.load_model(tmp_path), asked, answer)
        np.testing.assert_allclose(logits_behind(fetch_logits(), asked, answer), expected, atol=1e-3)


@pytest.mark.parametrize("stored", ["both", "embedding", "head"])
def test_memory_is_planned_for_the_tables_that_are_stored(fake_hub, stored):
    tying(True, stored, is_sharded=False)(fake_hub.repository)
    planned = count_parameters(Decoder(ModelShard.whole(hub.open_checkpoint("team/model").config)))
    assert planned == sum(each.numel() for each in load_file(fake_hub.repository / SINGLE_FILE).values())


@pytest.mark.parametrize(("stored", "shared"), [("copies", [True, True]), ("one row apart", [True, False])])
def test_a_rank_keeps_one_table_where_its_slice_of_the_head_is_a_copy(tmp_path, stored, shared):
    tying(True, stored, is_sharded=False)(tmp_path)
    decoders = [open_rank(tmp_path, Layout(tp=2), rank)[0] for rank in range(2)]
    assert [decoder.head == decoder.embedding for decoder in decoders] == shared


def test_a_head_that_the_hub_did_not_tell_of_is_not_dropped(fake_hub, monkeypatch):
    tying(True, "both", is_sharded=False)(fake_hub.repository)
    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", mock.Mock(side_effect=OSError))
    with pytest.raises(ShardlineError, match="head beside its embedding"):
        open_rank("team/model")
    assert_logits_match(reference.load_model(fake_hub.repository), "team/model")


def test_added_tokens_come_from_the_hub_and_into_a_bundle(tmp_path, fake_hub):
    write(write_sentencepiece(fake_hub.repository).folder)
    write_files(fake_hub.repository, added_tokens={"<|a|>": 400})
    for source in ("team/model", str(bundle_of("team/model", tmp_path / "bundle"))):
        assert len(Tokenizer(hub.open_checkpoint(source)).encode("<|a|>", add_special_tokens=False)) == 1


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", SINGLE_FILE])
def test_a_link_whose_target_is_gone_is_named(tmp_path, name):
    (write(tmp_path) / name).unlink()
    (tmp_path / name).symlink_to("../../blobs/c0ffee")
    with pytest.raises(InputError, match=f"{name} is a link to ../../blobs/c0ffee"):
        open_rank(tmp_path)


def test_a_tied_config_opens_without_its_weights(tmp_path):
    lfs_pointer(tmp_path)
    assert Checkpoint(tmp_path).config.tied_embeddings
    (tmp_path / SINGLE_FILE).unlink()
    assert Checkpoint(tmp_path).config.tied_embeddings


def test_an_older_bundle_that_would_now_be_refused_opens_with_a_note(tmp_path):
    with_config(model_type="granite")(tmp_path / "checkpoint")
    write_manifest(tmp_path, Origin(built_by="shardline 0.1.0", checkpoint="model", commit=None), None)
    assert "model_type 'granite' does not go with" in hub.open_checkpoint(str(tmp_path)).notes[0]


def test_a_decoder_with_a_pooling_module_embeds_as_a_folder_and_in_a_bundle(tmp_path):
    embedding_decoder(tmp_path / "checkpoint")
    write_manifest(tmp_path, Origin(built_by="shardline 0.1.0", checkpoint="model", commit=None), None)
    assert {hub.open_checkpoint(str(each)).config.task for each in (tmp_path, tmp_path / "checkpoint")} == {"embed"}


def pooled_bundle(folder, **changes):
    embedding_decoder(folder / "checkpoint")
    write_files(folder / "checkpoint", config=Checkpoint(folder / "checkpoint").read_json("config.json") | changes)
    write_manifest(folder, Origin(built_by="shardline 0.1.0", checkpoint="model", commit=None), None)
    return folder


OWN_CODE = {"auto_map": {"AutoModel": "modeling.Bidirectional"}}


@pytest.mark.parametrize(("within", "changes"), [("", {}), ("", OWN_CODE), ("checkpoint", OWN_CODE)])
def test_a_decoder_with_a_pooling_module_generates_if_it_is_asked_to(tmp_path, within, changes):
    spec = ModelSpec(name="a", checkpoint=str(pooled_bundle(tmp_path, **changes) / within), task="generate")
    assert check_model(spec) == []
    with Driver(spec.replica_settings("worker", "cpu")) as driver:
        [answer] = driver.ask([request([5, 6, 7], 2)])
    assert len(answer.token_ids) == 2


@pytest.mark.parametrize(
    ("changes", "keys", "cause"),
    [
        ({}, {"kv_cache": {"max_tokens": 64}}, "has no KV cache"),
        ({}, {"workers": {"pp": 2}}, "has no pipeline stages"),
        (OWN_CODE, {}, "code of its own"),
        ({"is_causal": False}, {}, "is_causal false"),
    ],
)
def test_what_refuses_a_bundle_that_embeds_unasked_says_how_to_generate(tmp_path, changes, keys, cause):
    spec = ModelSpec(name="a", checkpoint=str(pooled_bundle(tmp_path, **changes)), **keys)
    [problem] = map(str, check_model(spec))
    assert cause in problem and "task: generate" in problem


def test_a_bundle_takes_no_overrides_beside_its_task(tmp_path):
    keys = {"task": "generate", "config_overrides": {"rms_norm_eps": 0.1}}
    [problem] = check_model(ModelSpec(name="a", checkpoint=str(pooled_bundle(tmp_path)), **keys))
    assert "whose config is fixed" in str(problem)


def test_a_bundle_is_built_for_the_task_that_is_asked_and_does_not_keep_it(tmp_path):
    spec = ModelSpec(
        name="a", checkpoint=str(pooled_bundle(tmp_path / "old", **OWN_CODE)), task="generate", device="cpu"
    )
    build_bundle(spec, tmp_path / "new", True, (lines := []).append)
    assert "Serve it with task: generate" in lines[0]
    assert hub.open_checkpoint(str(tmp_path / "new")).config.task == "embed"


def test_a_rank_loads_a_checkpoint_that_only_its_overrides_make_servable(tmp_path):
    with_config(hidden_act="unheard")(tmp_path)
    with Driver(ReplicaSettings(str(tmp_path), "cpu", config_overrides='{"hidden_act": "silu"}')) as driver:
        [answer] = driver.ask([request([5, 6, 7], 2)])
    assert len(answer.token_ids) == 2
