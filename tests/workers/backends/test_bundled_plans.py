"""Plans are really built, with no GPU. Loading stops where a rank would hand them to TensorRT."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from shardline.cluster.commands.build_bundle import build_bundle
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.errors import InputError
from shardline.models.nn.network import network_of
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda import bundled_plans, loading
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.tensorrt.engines import TensorRtEngines
from shardline.workers.loading import open_decoder
from tests.support.checkpoints.draft_heads import write_eagle3
from tests.support.checkpoints.encoders import write_encoder
from tests.support.checkpoints.families import write_family

L40S, H100 = ("NVIDIA L40S", 89), ("NVIDIA H100", 90)
FROM_THE_BUNDLE = "engine plans from the bundle"


def build(folder, checkpoint, pool=(), as_fp8=False, **keys):
    """Returns the settings of a replica that serves the bundle."""
    model = ModelSpec(name="a", checkpoint=str(checkpoint), workers={"max_step_tokens": 4, **dict(pool)}, **keys)
    with mock.patch.object(bundled_plans, "count_gpus", return_value=0):
        build_bundle(model, folder, as_fp8, print)
    return replace(model.replica_settings("worker", "cuda"), checkpoint=str(folder))


def load(settings, gpu=L40S, rank=0):
    """The plans that a rank on this GPU hands to TensorRT if that runs all it can, and what the rank reports."""
    checkpoint, mapping, said = settings.open_checkpoint(), settings.layout.ranks()[rank], []
    if checkpoint.config.task == "generate":
        network, reader, _ = open_decoder(settings, checkpoint, mapping, print)
    else:
        network, reader = network_of(ModelShard.of(checkpoint.config, mapping)), None
    stream, group = mock.Mock(), mock.MagicMock(mapping=mapping, gather=lambda value: [value])
    stream.gpu.name, stream.gpu.capability = gpu
    on_gpu = dict.fromkeys(("Collectives", "configure_nccl", "load_weights", "check_subgraphs"), mock.DEFAULT)
    with (
        mock.patch.multiple(loading, **on_gpu),
        mock.patch.object(LaunchContext, "compile"),
        mock.patch.object(TensorRtEngines, "load") as load_engines,
    ):
        loaded = loading.LoadedNetwork(
            stream, replace(settings, tensorrt_only=True), network, reader, group, None, said.append
        )
    [note] = set(said) - {"loading weights", "checking kernels"}
    assert loaded.detail.endswith(note)
    return set(load_engines.call_args.args[1].values()), note


def stored(folder):
    return {path.read_bytes() for path in folder.glob("plans/*")}


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "bundle"
    return folder, build(folder, tiny.folder)


def with_target(built, folder, **changes):
    path = shutil.copytree(built[0], folder / "copy") / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"plans": manifest["plans"] | changes if changes else None}))
    return replace(built[1], checkpoint=str(path.parent))


def test_a_rank_takes_the_plans_that_fit_its_settings(built):
    folder, settings = built
    assert len(plans := stored(folder)) == 6
    assert load(settings) == (plans, FROM_THE_BUNDLE)
    taken, note = load(replace(settings, max_step_tokens=8))
    assert (len(taken & plans), note) == (5, "3 of 8 engines are rebuilt, as the bundle was built with other settings")
    assert load(replace(settings, dtype="float16"))[0] == set()


def test_plans_from_a_gpu_serve_one_of_the_same_name(built, tmp_path):
    assert load(with_target(built, tmp_path, gpus=[L40S[0]])) == (stored(built[0]), FROM_THE_BUNDLE)


@pytest.mark.parametrize(
    ("changes", "gpu", "reason"),
    [
        ({"gpus": ["sm_80", "sm_89"]}, H100, "plans are for sm_80, sm_89 (this is NVIDIA H100, sm_90)"),
        ({"gpus": ["NVIDIA H200"]}, H100, "plans are for NVIDIA H200 (this is NVIDIA H100"),
        ({"engine_epoch": 0}, L40S, "plans are for engine epoch 0 (this is"),
        ({"tensorrt": "TensorRT-RTX 1.4.0"}, L40S, "plans are for TensorRT-RTX 1.4.0 (this is"),
        ({}, L40S, "the bundle has no plans"),
    ],
)
def test_on_any_mismatch_no_plan_is_taken_and_the_rank_says_why(built, tmp_path, changes, gpu, reason):
    plans, note = load(with_target(built, tmp_path, **changes), gpu)
    assert plans == set()
    assert reason in note


def test_a_damaged_plan_is_named(built, tmp_path):
    settings = with_target(built, tmp_path, gpus=["sm_89"])
    path = max(tmp_path.rglob("*.plan"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(InputError, match=f"{path} does not match its checksum"):
        load(settings)


def test_every_rank_of_a_layout_with_adapters_finds_all_its_plans(tiny, tiny_adapter, tmp_path):
    adapters, pool = [{"name": "tuned", "checkpoint": str(tiny_adapter)}], {"tp": 2, "pp": 2, "max_step_tokens": 1}
    settings = build(tmp_path / "bundle", tiny.folder, pool, adapters=adapters)
    taken, notes = zip(*(load(settings, rank=rank) for rank in range(4)), strict=True)
    assert (set().union(*taken), set(notes)) == (stored(tmp_path / "bundle"), {FROM_THE_BUNDLE})


@pytest.mark.parametrize(("family", "is_fp8"), [("gemma3", True), ("gpt2", False)])
def test_an_fp8_bundle_has_plans_for_what_it_will_compute_in(tmp_path, family, is_fp8):
    folder = write_family(tmp_path / family, family)
    settings = build(tmp_path / "bundle", folder, {"max_step_tokens": 1}, as_fp8=True)
    assert load(settings) == (stored(tmp_path / "bundle"), FROM_THE_BUNDLE)
    assert (load(replace(settings, quantization="none"))[1] != FROM_THE_BUNDLE) == is_fp8


def test_a_bundle_has_the_plans_of_a_draft_head(tiny, tmp_path):
    speculation = {"method": "eagle3", "draft": str(write_eagle3(tmp_path / "draft", tiny.folder))}
    settings = build(
        tmp_path / "bundle", tiny.folder, {"max_step_tokens": 1}, speculation=speculation, tensorrt_only=True
    )
    assert load(settings) == (stored(tmp_path / "bundle"), FROM_THE_BUNDLE)


def test_an_encoder_finds_all_its_plans(tmp_path):
    write_encoder(tmp_path / "encoder")
    settings = build(tmp_path / "bundle", tmp_path / "encoder", {"max_step_tokens": 16}, max_seq_len=16)
    assert load(settings) == (stored(tmp_path / "bundle"), FROM_THE_BUNDLE)
    assert stored(tmp_path / "bundle")
