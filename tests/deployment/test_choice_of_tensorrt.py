"""Which TensorRT `make serve` and the image install. Scripts stand in for nvidia-smi, Python and pip."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "nvidia-smi": 'case $1 in *driver_version) echo 580.1;; *) echo "$CAP";; esac',
    "pip": 'echo "$*" >> "$LOG"; case $* in *-tensorrt*) exit "$TENSORRT_STATUS";; esac',
    "python3": '[ "$1" = -c ] || { mkdir -p "$3/bin"; cp "$BIN/pip" "$BIN/shardline" "$3/bin"; }',
    "shardline": 'echo "served by $0"',
}


@pytest.fixture
def run(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name, script in SCRIPTS.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def run(command, **variables):
        """Returns what the command printed, and the extras that pip has been asked for so far."""
        env = {"PATH": f"{programs}:{os.defpath}", "BIN": str(programs), "LOG": str(tmp_path / "log")} | variables
        said = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
        return said.stdout, re.findall(r"\[(.*)\]", (tmp_path / "log").read_text())

    return run


@pytest.mark.parametrize(
    ("capability", "arguments", "status", "asked", "server", "words"),
    [
        ("9.0", "", "0", ["cu13-tensorrt"], ".venv/cu13-tensorrt/bin", "has not been run"),
        ("10.0", "", "1", ["cu13-tensorrt", "cu13"], ".venv/bin", "TensorRT did not install"),
        ("8.9", "", "0", ["cu13"], ".venv/bin", "has been run"),
        ("12.1", "", "0", ["cu13"], ".venv/bin", "has been run"),
        ("9.0", "EXTRA=cu13", "0", ["cu13"], ".venv/bin", "has been run"),
    ],
)
def test_make_serve_takes_a_library_that_lists_the_gpu_and_chooses_once(
    run, capability, arguments, status, asked, server, words
):
    first, second = (run(f"make serve {arguments}", CAP=capability, TENSORRT_STATUS=status) for _ in range(2))
    assert words in first[0]
    for said, extras in (first, second):
        assert f"served by {server}/shardline" in said
        assert extras == asked


@pytest.mark.parametrize(
    ("extra", "status", "asked", "words"),
    [
        ("auto", "0", ["cu13-tensorrt"], "has not been run"),
        ("auto", "1", ["cu13-tensorrt", "cu13"], "has been run"),
        ("cu12", "0", ["cu12"], ""),
        ("", "0", [], ""),
    ],
)
def test_the_image_takes_tensorrt_where_it_installs(run, extra, status, asked, words):
    dockerfile = (ROOT / "helm/Dockerfile").read_text().replace("\\\n", "")
    said, extras = run(
        re.search(r"RUN --mount=target=/source (.*)", dockerfile)[1], EXTRA=extra, TENSORRT_STATUS=status
    )
    assert extras == asked
    assert words in said
