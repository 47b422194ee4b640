"""What a rank refuses before it loads anything, and how it fetches its files."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.families import qwen3
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.ops import AttentionWeights
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.loading import open_weights
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.families import write_family
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.reference import transformers as reference


@pytest.fixture
def with_head_norms(monkeypatch):
    monkeypatch.setattr("shardline.models.nn.layers.find_family", lambda _: qwen3.FAMILY)


@pytest.mark.usefixtures("with_head_norms")
@pytest.mark.parametrize("norm", ["layer", "layer_without_bias"])
def test_layer_norms_on_heads_are_refused_and_not_taken_for_rms_norms(norm):
    with pytest.raises(InputError, match="norms on heads must be RMS norms"):
        Decoder(shard_of(norm=norm))


@pytest.mark.usefixtures("with_head_norms")
def test_a_family_whose_weights_would_be_ignored_is_refused(monkeypatch):
    monkeypatch.setattr("shardline.models.nn.attention.AttentionWeights", lambda *_: AttentionWeights())
    with pytest.raises(InputError, match=r"do not use, such as model.layers.0.self_attn.q_norm.weight"):
        open_weights(ReplicaSettings("", "cpu", random_weights=True), Decoder(shard_of()), print)


def test_a_norm_on_queries_alone_gives_the_logits_of_transformers(tmp_path, monkeypatch):
    import torch

    model = reference.load_model(write_family(tmp_path / "both", "qwen3"))
    for layer in model.model.layers:
        layer.self_attn.k_norm = torch.nn.Identity()
    model.save_pretrained(tmp_path / "queries")
    family = replace(qwen3.FAMILY, names=replace(qwen3.NAMES, key_norm=None))
    monkeypatch.setattr("shardline.models.nn.layers.find_family", lambda _: family)
    with Driver(ReplicaSettings(str(tmp_path / "queries"), "cpu", max_kv_tokens=256)) as driver:
        recorded, [answer] = driver.record_logits(), driver.ask([asked := request(range(3, 20), 4)])
    expected = reference.logits_for(model, asked, answer)
    np.testing.assert_allclose(logits_behind(recorded, asked, answer), expected, atol=5e-4)


def test_the_ranks_of_a_stage_download_different_files_at_one_time(tmp_path, monkeypatch):
    remote, snapshot = reference.write_llama(tmp_path / "remote", shard_size="500KB"), tmp_path / "c0ffee"
    shutil.copytree(remote, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    locks = {path.name: threading.Lock() for path in remote.glob("*.safetensors")}
    both_downloading, fetched = threading.Barrier(2, timeout=30), []

    def download(repo_id, revision, allow_patterns):
        """Locks a file while it is fetched, as the Hub's cache does. The first two end only if they overlap."""
        for name in locks.keys() & allow_patterns:
            with locks[name]:
                if not (snapshot / name).exists():
                    fetched.append(name)
                    if name in fetched[:2]:
                        both_downloading.wait()
                    (snapshot / name).symlink_to(remote / name)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    settings = ReplicaSettings("team/model", "cpu", layout=Layout(tp=2))
    decoders = [Decoder(ModelShard.of(Checkpoint(remote).config, each)) for each in settings.layout.ranks()]
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(lambda decoder: open_weights(settings, decoder, print), decoders))
    assert sorted(fetched) == sorted(locks)
