import shutil
from pathlib import Path

import pytest

LLAMA_8B = Path(__file__).parents[3] / "benchmarks/llama-3.1-8b"


@pytest.fixture
def folder(tmp_path):
    """Holds checkpoints/small, which has 32 heads, 32 layers and 131,072 positions, and no weights.

    checkpoints/eagle3 is a draft for it.
    """
    shutil.copytree(LLAMA_8B, tmp_path / "checkpoints/small")
    shutil.copytree(LLAMA_8B.with_name("llama-3.1-8b-eagle3"), tmp_path / "checkpoints/eagle3")
    return tmp_path


@pytest.fixture
def write(folder):
    def write(content):
        path = folder / "topology.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
