"""The schema, the examples and the manual agree with the code."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from shardline.cluster.topology.document import Document
from shardline.cluster.topology.file import load_topology
from shardline.cluster.topology.schema import json_schema
from shardline.cluster.topology.section import Section
from shardline.cluster.topology.spec import Topology

ROOT = Path(__file__).parents[3]
SCHEMA = json.loads((ROOT / "topologies/schema.json").read_text())
EXAMPLES = sorted((ROOT / "topologies").glob("*.yaml"))


def test_the_published_schema_is_current():
    assert json_schema() == SCHEMA, "Run: python -m shardline.cluster.topology.schema > topologies/schema.json"
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", [*EXAMPLES, Path(__file__).with_name("version-1.yaml")], ids=lambda path: path.name)
def test_an_example_passes_the_schema_and_reads_as_yaml_does(path):
    plain = yaml.safe_load(path.read_text())
    Draft202012Validator(SCHEMA).validate(plain)
    assert Topology.model_validate(Document(path).data) == Topology.model_validate(plain)


@pytest.mark.parametrize("path", [path for path in EXAMPLES if "cpu" in path.name], ids=lambda path: path.name)
def test_a_cpu_example_suits_its_model(path):
    assert {model.device for model in load_topology(path).models} == {"cpu"}


@pytest.mark.parametrize(
    "keys", [{"tp": 2}, {"workers": {"tp": 0}}, {"prefill": {}}, {"workers": {}, "prefill": {}, "decode": {}}]
)
def test_the_schema_refuses_what_the_reader_refuses(keys):
    topology = {"version": 1, "models": [{"name": "a", "checkpoint": "b", **keys}]}
    assert not Draft202012Validator(SCHEMA).is_valid(topology)


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/topology.md").read_text()
    assert [
        key for section in Section.__subclasses__() for key in section.model_fields if f"`{key}`" not in manual
    ] == []
