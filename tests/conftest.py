import os

import pytest

from shardline.models.checkpoint import Checkpoint
from shardline.models.hub import fetch_weights
from tests import reference
from tests.families import write_adapter


@pytest.fixture(scope="session")
def smol():
    """The real chat model. On a host with no network, SHARDLINE_TEST_MODEL names a folder that holds it."""
    return fetch_weights(os.environ.get("SHARDLINE_TEST_MODEL", reference.SMOL), None, set(), print)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Checkpoint(reference.write_llama(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_adapter(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny.folder)


@pytest.fixture(scope="session")
def greedy(smol):
    return reference.greedy_answers(smol.folder)
