import re

import pytest

from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.target import resolve_target
from shardline.models.errors import InputError

TWO_MODELS = """\
version: 1
models:
  - {name: a, checkpoint: ./checkpoints/small, device: cuda}
  - {name: b, checkpoint: ./checkpoints/small}
"""


@pytest.fixture(autouse=True)
def in_folder(folder, write, monkeypatch):
    write(TWO_MODELS)
    monkeypatch.chdir(folder)


def test_a_folder_is_served_under_the_name_as_typed(folder):
    (model,) = resolve_target("checkpoints/small/").models
    assert (model.name, model.checkpoint) == ("checkpoints/small/", str(folder / "checkpoints/small"))


def test_a_hub_id_stays_an_id():
    (model,) = resolve_target("HuggingFaceTB/SmolLM2-135M-Instruct").models
    assert model.name == model.checkpoint == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_flags_describe_the_model():
    (model,) = resolve_target(
        "checkpoints/small", name="x", tp=2, pp=3, replicas=4, device="cpu", max_seq_len=99
    ).models
    assert (model.name, model.device, model.max_seq_len) == ("x", "cpu", 99)
    assert model.pools() == {"worker": Pool(replicas=4, tp=2, pp=3)}


def test_the_device_flag_applies_to_every_model_of_a_file():
    assert [model.device for model in resolve_target("topology.yaml").models] == ["cuda", "auto"]
    assert [model.device for model in resolve_target("topology.yaml", device="cpu").models] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("target", "flags", "words"),
    [
        ("topology.yaml", {"tp": 1, "max_seq_len": 64}, "--max-seq-len, --tp cannot be used with a topology file"),
        ("topology.yaml", {"device": "gpu"}, "--device: 'gpu' is not allowed"),
        ("checkpoints/small", {"replicas": 0}, "--replicas: 0 is not allowed. Use 1 or more."),
        ("topology.yaml", {"kv_dtype": "int8"}, "--kv-dtype: 'int8' is not allowed. Use 'auto' or 'fp8'."),
        ("checkpoints/small", {"quantization": "fp8", "device": "cpu"}, "--quantization: fp8 quantization needs a GPU"),
        ("checkpoints/small", {"tp": 33}, "32 attention heads"),
        ("checkpoints/small", {"max_seq_len": 200_000}, "--max-seq-len: 200000 is more than the model's 131072"),
        ("checkpoints/small/config.json", {}, "Give the checkpoint's folder"),
        ("checkpoints", {}, "has no config.json"),
        ("absent.yml", {}, "There is no topology file absent.yml"),
        ("./absent", {}, "There is no folder"),
        ("x" * 300, {}, "File name too long"),
        ("", {}, "TARGET is empty"),
    ],
)
def test_a_wrong_target_or_flag_is_named(target, flags, words):
    with pytest.raises(InputError, match=re.escape(words)):
        resolve_target(target, **flags)


@pytest.mark.parametrize("target", ["checkpoints/small", "topology.yaml"])
def test_fp8_flags_reach_every_replica(target):
    for flags, expected in [(("fp8", "fp8"), ("fp8", "fp8")), (("none", "auto"), ("none", None))]:
        models = resolve_target(target, quantization=flags[0], kv_dtype=flags[1]).models
        settings = [model.replica_settings("worker", "cuda") for model in models]
        assert {(each.quantization, each.kv_dtype) for each in settings} == {expected}
