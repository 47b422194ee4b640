"""`shardline doctor` on this machine, and `plan` with its measurements. tests/deployment has it on two hosts."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardline.cluster.cli import app
from shardline.cluster.doctor import run
from shardline.cluster.doctor.run import check_kernels, spanning_model
from shardline.cluster.launch import preflight
from shardline.cluster.topology.spec import ModelSpec
from shardline.cluster.topology.target import resolve_target
from shardline.models.errors import InputError

LLAMA_8B = Path(__file__).parents[3] / "benchmarks/llama-3.1-8b"


@pytest.fixture(scope="module")
def output():
    command = [sys.executable, "-m", "shardline.cluster.cli", "doctor", "--device", "cpu", "--json"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def plan(*flags):
    arguments = ["plan", LLAMA_8B, "--json", *flags]
    return json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)


def test_this_machine_passes_with_two_ranks_and_their_all_reduce_is_timed(output):
    report = json.loads(output)
    passed = [each["check"] for each in report["checks"] if each["verdict"] == "PASS"]
    assert (report["verdict"], passed) == ("PASS", ["libraries", "shared memory", "memlock", "collectives", "model"])
    [replica] = report["collectives"]
    assert (replica["tp"], replica["pp"], replica["speeds"]["send_gbps"]) == (2, 1, None)
    assert min(replica["speeds"]["all_reduce_us"], replica["speeds"]["all_reduce_gbps"]) > 0


def test_a_missing_gpu_fails_with_its_fix_and_starts_no_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = CliRunner().invoke(app, ["doctor", "--device", "cuda"], catch_exceptions=False)
    assert result.exit_code == 1
    assert re.search(r"(?s)driver +this machine +FAIL .*\n +Fix: Check nvidia-smi.*model +all +SKIP", result.stdout)


def test_a_folder_that_cannot_be_written_is_a_failure_in_the_table(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "SCRATCH", tmp_path / "absent")
    monkeypatch.setattr(run, "private_ray", nullcontext)
    monkeypatch.setattr("shardline.cluster.doctor.layouts.check_layouts", lambda *_: pytest.fail("Ranks were started."))
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 1
    assert re.search(r"node +this machine +FAIL .*absent: No such file.*\n +Fix: ", result.stdout)


def test_a_model_that_no_gpu_can_run_fails_the_doctor_and_is_refused_before_ray_starts(tmp_path, monkeypatch):
    config = json.loads((LLAMA_8B / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 80}))
    assert list(check_kernels(ModelSpec(name="m", checkpoint=str(LLAMA_8B)))) == []
    [finding] = check_kernels(ModelSpec(name="m", checkpoint=str(tmp_path)))
    assert finding.verdict == "FAIL" and re.match("No GPU kernel can run .* attention .*not 80", finding.detail)
    monkeypatch.setattr(preflight, "choose_device", lambda _: "cuda")
    with pytest.raises(InputError, match=r"attention .*not 80"):
        preflight.check_this_machine(resolve_target(str(tmp_path)))


@pytest.mark.parametrize(
    ("device", "gpus_by_node", "expected"),
    [
        ("auto", [0, 8, 4], (4, 2, 1)),
        ("cpu", [0, 8, 4], (2, 3, 1)),
        ("auto", [0], (2, 1, 1)),
        ("cuda", [8] * 16, (8, 8, 2)),
    ],
)
def test_without_a_topology_the_layout_spans_the_nodes(device, gpus_by_node, expected):
    pool = spanning_model(device, gpus_by_node).workers
    assert (pool.tp, pool.pp, pool.replicas) == expected


@pytest.mark.parametrize(
    ("figure", "fast", "slow", "slowed"),
    [("all_reduce_us", 5, 500, (2, 1)), ("all_reduce_gbps", 2000, 10, (2, 1)), ("send_gbps", 400, 1, (1, 2))],
)
def test_plan_takes_the_worst_of_each_figure_for_the_layouts_that_need_it(output, tmp_path, figure, fast, slow, slowed):
    report = json.loads(output)
    [replica] = report["collectives"]
    report["collectives"] = [replica | {"device": "cuda", "speeds": {figure: value}} for value in (fast, slow)]
    (tmp_path / "doctor.json").write_text(json.dumps(report))
    guessed, measured = plan("--gpus", 2), plan("--gpus", 2, "--measurements", tmp_path / "doctor.json")
    assert (guessed["measured"], measured["measured"]) == ({}, {figure: slow})
    before, after = (
        {(each["tp"], each["pp"]): each["estimated_first_token_ms"] for each in result["search"]["layouts"]}
        for result in (guessed, measured)
    )
    assert after.pop(slowed) > 1.5 * before.pop(slowed)
    assert after == before


def test_plan_refuses_measurements_that_it_cannot_use(output, tmp_path):
    files = {
        "cpus": output,
        "shared": output.replace('"cpu"', '"cuda"').replace('rank": 1.0', 'rank": 0.5'),
        "text": "a",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, flags, cause in [
        ("cpus", ["--gpus", 2], "no measurement between GPUs"),
        ("shared", ["--gpus", 2], "no measurement between GPUs"),
        ("text", ["--gpus", 2], "not the output of `shardline doctor --json`"),
        ("absent", ["--gpus", 2], "cannot be read"),
        ("cpus", [], "Add --gpus"),
    ]:
        with pytest.raises(InputError, match=cause):
            plan("--measurements", tmp_path / name, *flags)
