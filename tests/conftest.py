import os
from pathlib import Path

import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.hub import fetch_weights
from tests.support.checkpoints.families import write_adapter
from tests.support.reference import transformers as reference

TESTS = Path(__file__).parent
os.environ["USE_HUB_KERNELS"] = "0"  # The reference is transformers' own code, not kernels that it would download.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps each module in one process, and likewise all tests that share the server or the GPU.

    The order keeps both of `make test`'s processes busy. The test hosts take longest, so they go first. The shared
    server lives from its first use to the end, and would slow other servers, so it follows them. Its tests often wait,
    and meanwhile the other process runs those of the models and the workers, which take about as long.
    """
    sharing = {item.path for item in items if "_shared_server" in item.fixturenames}
    turns = {"deployment": 0, "cluster": 1}
    items.sort(key=lambda item: (turns.get(item.path.relative_to(TESTS).parts[0], 2), item.path in sharing))
    for item in items:
        own = "gpu" if item.path.parent.name == "gpu" else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group("server" if item.path in sharing else own))


@pytest.fixture(scope="session")
def smol():
    """The real chat model. On a host with no network, SHARDLINE_TEST_MODEL names a folder that holds it."""
    return fetch_weights(os.environ.get("SHARDLINE_TEST_MODEL", reference.SMOL), None, set(), print)


@pytest.fixture(scope="session")
def smolvlm():
    """The real model that takes images."""
    return fetch_weights("HuggingFaceTB/SmolVLM-256M-Instruct", None, set(), print)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Checkpoint(reference.write_llama(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_adapter(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny.folder)


@pytest.fixture(scope="session")
def greedy(smol):
    return reference.greedy_answers(smol.folder)
