"""`shardline build`, and serving what it wrote."""

import hashlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from shardline.cluster.batch import Model
from shardline.cluster.cli import app
from shardline.cluster.commands import build_bundle as building
from shardline.cluster.launch.signals import STOP_SIGNALS
from shardline.models import hub
from shardline.models.bundle.manifest import File
from shardline.models.checkpoint.reader import tensor_names, weight_files
from shardline.models.errors import InputError, ShardlineError
from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import Layout, ModelShard
from tests.support.checkpoints.encoders import write_encoder
from tests.support.checkpoints.text import TEMPLATE, write_files, write_sentencepiece
from tests.support.reference import transformers as reference

VERSION_1 = Path(__file__).with_name("bundle-version-1")
CHAT = [[{"role": "user", "content": "Hello world"}]]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("source"), chat_template=TEMPLATE).folder
    (folder / "optimizer.pt").touch()
    return reference.write_llama(folder, shard_size="1MB", num_hidden_layers=2)


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    build(source, "-o", folder := tmp_path_factory.mktemp("built") / "bundle", "--device", "cpu")
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "bundle")


def build(*arguments):
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        result = CliRunner().invoke(app, ["build", *map(str, arguments)], catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert result.exit_code == 0, result.output
    return result.output


def write_topology(folder, *models):
    (path := folder / "topology.json").write_text(json.dumps({"version": 1, "models": models}))
    return path


def chat(target, **options):
    with Model(target, device="cpu", **options) as model:
        [answer] = model.chat(CHAT, max_tokens=4, temperature=0, logprobs=True)
    return answer["choices"]


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_hub_model_becomes_a_bundle_that_answers_alike_with_no_network(source, tmp_path, monkeypatch):
    snapshot = tmp_path / "c0ffee"
    snapshot.mkdir()

    def download(repo_id, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            if not (snapshot / path.name).exists():
                (snapshot / path.name).symlink_to(path)  # As in the Hub's cache.
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    build("team/model", "-o", tmp_path / "new" / "first", "--device", "cpu")
    folder = (tmp_path / "new" / "first").rename(tmp_path / "moved")
    shutil.rmtree(snapshot)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["origin"]["checkpoint"], manifest["origin"]["commit"]) == ("team/model", "c0ffee")
    contents = {f"checkpoint/{path.name}": path.read_bytes() for path in source.iterdir() if path.suffix != ".pt"}
    assert manifest["files"] == {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in contents.items()
    }
    assert not any(path.is_symlink() for path in folder.rglob("*"))

    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(socket.socket, "connect", mock.Mock(side_effect=AssertionError))
    assert chat(folder) == chat(write_topology(tmp_path, {"name": "a", "checkpoint": "moved"})) == chat(source)


def test_a_quantised_bundle_is_smaller_and_says_what_it_does_not_save(built, tmp_path, capsys):
    note = "The weights are stored in FP8. A decoder on a GPU can keep them so."
    assert note in build(built, "-o", tmp_path / "fp8", "--quantize", "fp8", "--device", "cpu")
    plain, narrowed = (
        sum(path.stat().st_size for path in each.rglob("*.safetensors")) for each in (built, tmp_path / "fp8")
    )
    assert narrowed < plain / 2
    [expected], [answer] = chat(built), chat(tmp_path / "fp8")
    assert note in capsys.readouterr().err
    first, other = (each["logprobs"]["content"][0]["logprob"] for each in (expected, answer))
    assert 0 < abs(first - other) < 0.3
    assert "FP8 already" in build(tmp_path / "fp8", "-o", tmp_path / "again", "--quantize", "fp8", "--device", "cpu")
    assert (tmp_path / "again/manifest.json").read_text() == (tmp_path / "fp8/manifest.json").read_text()


def test_an_encoder_keeps_its_pooling(tmp_path):
    write_encoder(folder := tmp_path / "encoder")
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    write_files(folder, modules=[{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in kinds])
    write_files(folder / "1_Pooling", config={"pooling_mode": "max"})
    build(folder, "-o", tmp_path / "plain", "--device", "cpu")
    build(folder, "-o", tmp_path / "fp8", "--device", "cpu", "--quantize", "fp8")
    vectors = []
    for target in (folder, tmp_path / "plain", tmp_path / "fp8"):
        with Model(target, device="cpu", progress=False) as model:
            vectors.append(model.embed(["some words"])[0]["data"][0]["embedding"])
    assert vectors[0] == vectors[1] != vectors[2]
    assert vectors[2] == pytest.approx(vectors[0], abs=0.03)


def test_a_bundle_of_version_1_still_serves():
    """It is as the first release wrote it, less the plans, which are large. Never make it again."""
    bundle = hub.open_checkpoint(str(VERSION_1)).bundle
    assert (bundle.manifest.plans.engine_epoch, bundle.manifest.plans.gpus[0]) == (1, "sm_80")
    with Model(VERSION_1, device="cpu", progress=False) as model:
        [answer] = model.complete([[1, 2, 3]], max_tokens=2, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 2


def test_keys_that_a_later_release_adds_are_passed_over_and_a_newer_version_is_refused(bundle):
    edit_manifest(bundle, signature="added later")
    assert hub.open_checkpoint(str(bundle)).bundle
    edit_manifest(bundle, version=2, files="laid out otherwise")
    with pytest.raises(InputError, match=r"version 2, and this release reads up to version 1\. Upgrade"):
        hub.open_checkpoint(str(bundle))


@pytest.mark.parametrize(
    ("pattern", "harm", "message"),
    [
        ("checkpoint/tokenizer.json", Path.unlink, "is missing"),
        ("checkpoint/config.json", flip_last_bit, "does not match its checksum"),
        ("checkpoint/*.safetensors", Path.unlink, "is missing"),
        ("checkpoint/*.safetensors", lambda path: os.truncate(path, 1000), "has 1,000 bytes, not"),
        ("checkpoint/*.safetensors", flip_last_bit, "does not match its checksum"),
        ("manifest.json", Path.unlink, "is missing"),
        ("manifest.json", lambda path: os.truncate(path, 100), "is not JSON"),
        ("manifest.json", lambda path: edit_manifest(path.parent, version="one"), "gives no version"),
        ("manifest.json", lambda path: edit_manifest(path.parent, files={"a": {"size": 1}}), "is wrong at files > a"),
    ],
)
def test_a_damaged_file_is_named(bundle, pattern, harm, message):
    harm(path := max(bundle.glob(pattern)))
    with pytest.raises(InputError, match=f"{path} {message}"):
        Model(bundle, device="cpu")


def test_a_file_that_was_added_or_lies_outside_is_refused(bundle):
    (bundle / "checkpoint/.DS_Store").touch()
    (bundle / "README.md").touch()
    assert hub.open_checkpoint(str(bundle)).bundle
    (bundle / "checkpoint/chat_template.jinja").touch()
    with pytest.raises(InputError, match=r"chat_template\.jinja is not listed in manifest\.json"):
        hub.open_checkpoint(str(bundle))
    edit_manifest(bundle, files={"../other": {"size": 0, "sha256": "0" * 64}})
    with pytest.raises(InputError, match="not a path inside the bundle"):
        hub.open_checkpoint(str(bundle))


def test_weights_are_read_through_only_for_a_rank_and_once_on_a_node(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(File, "of", hashing := mock.Mock(side_effect=File.of))

    def hashed_by_ranks(count):
        hashing.reset_mock()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: hub.fetch_weights(str(bundle), None, names, print), range(count)))
        return sorted(path.name for (path,), _ in hashing.call_args_list if path.suffix == ".safetensors")

    checkpoint = hub.open_checkpoint(str(bundle))
    assert not any(path.suffix == ".safetensors" for (path,), _ in hashing.call_args_list)
    names = tensor_names(Decoder(ModelShard.of(checkpoint.config, Layout(pp=2).ranks()[0])))
    own = weight_files(checkpoint, names)
    assert len(own) < len(list(checkpoint.folder.glob("*.safetensors")))
    assert (hashed_by_ranks(4), hashed_by_ranks(1)) == (own, [])

    path = checkpoint.folder / own[0]
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(path))  # A cache that cannot be written.
        assert hashed_by_ranks(1) == hashed_by_ranks(1) == own
    before = path.stat()
    flip_last_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(InputError, match=f"{own[0]} does not match"):
            hashed_by_ranks(1)


@pytest.mark.parametrize("room", [0, 10])
def test_a_full_cache_neither_stops_a_bundle_nor_hides_damage(bundle, room):
    checkpoint = hub.open_checkpoint(str(bundle))
    names, limits = set(checkpoint.weight_files().index), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fetch():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # Files can be made, and writes fail.
        try:
            return hub.fetch_weights(str(bundle), None, names, lambda _: None)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert fetch() == fetch() == checkpoint
    flip_last_bit(min(checkpoint.folder.glob("*.safetensors")))
    with pytest.raises(InputError, match="does not match its checksum"):
        fetch()


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("absent")])
@pytest.mark.parametrize("is_made_meanwhile", [False, True])
def test_nothing_is_overwritten(source, tmp_path, monkeypatch, make, is_made_meanwhile):
    taken = tmp_path / "taken"
    if is_made_meanwhile:
        monkeypatch.setattr(building, "write_manifest", lambda *_: make(taken))
    else:
        make(taken)
    with pytest.raises(InputError, match="taken exists already"):
        build(source, "-o", taken, "--device", "cpu")
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (OSError(28, "No space left on device"), "failed: .* No space left"),
        (lambda *_: signal.raise_signal(signal.SIGTERM), "was interrupted"),
    ],
)
def test_a_build_that_fails_or_is_stopped_leaves_nothing(source, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(building, "write_manifest", mock.Mock(side_effect=fault))
    with pytest.raises(ShardlineError, match=message):
        build(source, "-o", tmp_path / "bundle", "--device", "cpu")
    assert list(tmp_path.iterdir()) == []


def test_without_gpu_packages_a_build_says_so_and_if_killed_leaves_no_bundle(source, tmp_path):
    script = (
        "import os, sys; sys.modules['cuda'] = None; os.fsync = lambda _: os.kill(os.getpid(), 9); "
        "from shardline.cluster.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "build", source, "-o", tmp_path / "bundle"], capture_output=True, text=True
    )
    assert "No engine plans are made, as the GPU packages are not installed" in done.stderr
    [draft] = tmp_path.iterdir()
    assert (done.returncode, draft.suffix) == (-signal.SIGKILL, ".part")
    assert f"{draft} is from another build" in build(source, "-o", tmp_path / "bundle", "--device", "cpu")


def test_what_cannot_be_bundled_is_refused(source, bundle, tmp_path, monkeypatch):
    def refusal(*arguments):
        with pytest.raises(ShardlineError) as caught:
            build(*arguments, "-o", tmp_path / "never")
        return str(caught.value)

    model = {"name": "a", "checkpoint": str(source)}
    assert "'int4' is not supported. Supported: fp8" in refusal(source, "--quantize", "int4")
    assert "a bundle holds one" in refusal(write_topology(tmp_path, model, model | {"name": "b"}))
    assert "has random weights" in refusal(write_topology(tmp_path, model | {"weights": "random"}))
    flip_last_bit(path := max(bundle.rglob("*.safetensors")))
    assert f"{path} does not match its checksum" in refusal(bundle)
    path.unlink()
    assert f"{path} is missing" in refusal(bundle / "checkpoint")
    monkeypatch.setattr(building, "_obstacle_to_plans", lambda: "the GPU packages are not installed")
    assert "plans cannot be made" in refusal(source, "--device", "cuda")
    assert not list(tmp_path.glob("*never*"))
