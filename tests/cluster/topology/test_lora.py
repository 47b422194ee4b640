"""With the key lora, a model's adapters are told apart by their content, and are no part of its replicas."""

import shutil

import pytest

from shardline.cluster import applications
from shardline.cluster.control.state_store import DesiredState
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.pinning import pin_model
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.errors import InputError
from tests.support.checkpoints.encoders import write_encoder


@pytest.fixture
def spec_of(tiny, tiny_adapter):
    def spec_of(folder=tiny_adapter, digest=None, **keys):
        adapters = [{"name": "tuned", "checkpoint": str(folder), "digest": digest}]
        return ModelSpec(**{"name": "m", "checkpoint": str(tiny.folder), "lora": {}, "adapters": adapters, **keys})

    return spec_of


def test_new_files_make_a_new_spec_of_the_same_replicas(spec_of, tiny_adapter, tmp_path):
    def states():
        return [DesiredState.as_stored(pin_model(spec_of(folder, lora=lora)), "cpu") for lora in ({}, None)]

    folder = shutil.copytree(tiny_adapter, tmp_path / "adapter")
    before, listed = states()
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 9'))
    after, relisted = states()
    assert before != after and listed.version != relisted.version
    assert before.replicas == after.replicas == DesiredState.as_stored(spec_of(adapters=()), "cpu").replicas
    with pytest.raises(InputError, match=f"has the digest {after.spec.adapters[0].digest}"):
        pin_model(before.spec)


def test_under_a_serve_config_one_missing_adapter_leaves_the_others_their_digests(spec_of):
    keys = spec_of(device="cpu").model_dump(exclude_defaults=True)
    keys["adapters"] += ({"name": "absent", "checkpoint": "/absent"},)
    spec = applications.model(keys)._bound_deployment.init_args[0].spec
    assert [bool(adapter.digest) for adapter in spec.adapters] == [True, False]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora": {"max_rank": 2}}, "has rank 4, and lora.max_rank is 2"),
        ({"lora": None, "digest": "abc"}, "Only lora checks digests"),
    ],
)
def test_what_cannot_work_is_refused(spec_of, keys, words):
    [problem] = check_model(spec_of(**keys))
    assert words in problem.text


def test_an_encoder_is_refused(spec_of, tmp_path):
    [problem] = check_model(spec_of(checkpoint=str(write_encoder(tmp_path / "encoder").folder), adapters=()))
    assert problem.place == ("lora",)
