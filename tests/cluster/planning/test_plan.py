import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardline.cluster.cli import app
from shardline.cluster.planning.gpus import GPU_TYPES
from shardline.cluster.planning.memory import RESERVED_BYTES
from shardline.cluster.topology.file import load_topology
from shardline.models.errors import InputError
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import ModelShard
from shardline.workers.kv_cache.sizing import size_cache
from tests.support.checkpoints.cache_kinds import write_config
from tests.support.shared_data import shared_data

LLAMA_8B = Path(__file__).parents[3] / "benchmarks/llama-3.1-8b"
GEMMA_12B = LLAMA_8B.with_name("gemma-3-12b")
PARAMETERS = 8_030_261_248
KV_BYTES_PER_TOKEN = 128 * 1024
H100_BYTES = 81_559 * 2**20


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def plan(*arguments):
    return json.loads(run(*arguments, "--json"))


def pool(*arguments):
    return plan(*arguments)["models"][0]["pools"][0]


def topology(folder, *models):
    path = folder / "topology.json"
    entries = [{"name": f"m{index}", "checkpoint": str(LLAMA_8B), **keys} for index, keys in enumerate(models)]
    path.write_text(json.dumps({"version": 1, "models": entries}))
    return path


@pytest.fixture
def llama_70b(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((LLAMA_8B / "config.json").read_text()) | sizes))
    return tmp_path


def test_weights_and_kv_are_the_published_sizes():
    (rank,) = pool(LLAMA_8B)["ranks"]
    assert (rank["weight_bytes"], rank["kv_bytes_per_token"]) == (2 * PARAMETERS, KV_BYTES_PER_TOKEN)


def test_speculation_counts_on_the_last_stage(tmp_path):
    eagle3 = {"method": "eagle3", "draft": str(LLAMA_8B.with_name("llama-3.1-8b-eagle3"))}
    variants = ({"speculation": each, "workers": {"pp": 2}} for each in (None, eagle3, {}))
    plain, drafting, looking_up = plan(topology(tmp_path, *variants))["models"]

    def added(model, key):
        pairs = zip(model["pools"][0]["ranks"], plain["pools"][0]["ranks"], strict=True)
        return [ours[key] - theirs[key] for ours, theirs in pairs]

    layer = 3 * 4096**2 + 2 * 4096 * (4096 + 2 * 1024) + 4096**2 + 3 * 4096 * 14_336 + 4 * 4096
    embedding, logits_in_fp8 = 128_256 * 4096, 32_000 * (4096 + 4)
    assert added(drafting, "weight_bytes") == [0, 2 * (layer + embedding) + logits_in_fp8]
    assert added(drafting, "kv_bytes_per_token") == [0, KV_BYTES_PER_TOKEN // 32]
    assert (drafting["quantization"], drafting["formats"], drafting["notes"]) == ("none", [], [])
    total, of_kv = (added(looking_up, f"estimated_{key}_bytes")[-1] for key in ("total", "kv"))
    assert total - of_kv == 1024 * 32_768 * 4


def test_a_tower_counts_on_the_first_stage_unless_it_is_left_out(tmp_path):
    keys = {"checkpoint": str(LLAMA_8B.with_name("qwen3-vl-8b"))}
    variants = keys, keys | {"images": False}, keys | {"workers": {"pp": 2}}
    whole, blind, staged = (each["pools"][0] for each in plan(topology(tmp_path, *variants))["models"])
    weights = [sum(rank["weight_bytes"] for rank in each["ranks"]) // 2 for each in (whole, blind, staged)]
    with_tower = 8_767_123_696 + 27 * 48 * (2 * 1152 + 1)  # It is Qwen3-VL-8B's size, and the padding of its MLPs.
    assert weights == [with_tower, 8_190_735_360, with_tower]  # The other is Qwen3-8B's.
    lost_bytes = (blind["estimated_kv_tokens"] - whole["estimated_kv_tokens"]) * whole["ranks"][0]["kv_bytes_per_token"]
    assert lost_bytes > 2 * (weights[0] - weights[1]) + 2**29  # The cache of its outputs takes 512 MiB.


def test_the_room_for_adapters_is_taken_from_the_cache(tmp_path):
    plain, adapted = (each["pools"][0] for each in plan(topology(tmp_path, {}, {"lora": {}}))["models"])
    lost_bytes = (plain["estimated_kv_tokens"] - adapted["estimated_kv_tokens"]) * KV_BYTES_PER_TOKEN
    assert lost_bytes == 8 * 2 * 167_772_160  # An adapter of rank 64 on every projection has this many parameters.


def test_the_cache_takes_what_is_left_in_whole_blocks():
    left = 0.96 * H100_BYTES - RESERVED_BYTES - 2 * PARAMETERS
    assert pool(LLAMA_8B)["estimated_kv_tokens"] == left // (16 * KV_BYTES_PER_TOKEN) * 16


def test_ranks_split_the_model_and_repeat_only_the_norms():
    report = plan(LLAMA_8B, "--tp", 2, "--pp", 3, "--replicas", 2)
    ranks = report["models"][0]["pools"][0]["ranks"]
    assert report["gpus"] == 12
    assert [(rank["first_layer"], rank["layers"]) for rank in ranks[::2]] == [(0, 11), (11, 11), (22, 10)]
    assert sum(rank["weight_bytes"] for rank in ranks) == 2 * (PARAMETERS + 65 * 4096)


def test_the_fullest_rank_limits_the_cache():
    totals = [rank["estimated_total_bytes"] / (0.96 * H100_BYTES) for rank in pool(LLAMA_8B, "--tp", 3)["ranks"]]
    assert 0.999 < max(totals) <= 1
    assert min(totals) < 0.8


def test_ranks_that_share_a_gpu_each_stay_within_their_share(tmp_path):
    report = plan(topology(tmp_path, {"workers": {"tp": 2, "pp": 2, "gpus_per_rank": 0.4}}))
    ranks = report["models"][0]["pools"][0]["ranks"]
    assert (report["gpus"], [rank["gpu"] for rank in ranks]) == (2, [0, 0, 1, 1])
    assert max(rank["estimated_total_bytes"] for rank in ranks) <= 0.4 * 0.96 * H100_BYTES


@pytest.mark.parametrize(("tp", "share", "gpus"), [(1, 1 / 3, [0, 0]), (3, 0.5, [0, 0, 1, 2, 2, 3])])
def test_a_stage_takes_a_part_of_one_gpu_or_whole_ones(tmp_path, tp, share, gpus):
    report = plan(topology(tmp_path, {"workers": {"tp": tp, "pp": 2, "gpus_per_rank": share}}))
    assert [rank["gpu"] for rank in report["models"][0]["pools"][0]["ranks"]] == gpus
    assert report["gpus"] == gpus[-1] + 1


@pytest.mark.parametrize(("max_seq_len", "max_kv_tokens"), [(None, None), (100, None), (None, 1000)])
def test_the_cache_is_sized_as_a_rank_sizes_it(tmp_path, max_seq_len, max_kv_tokens):
    path = topology(tmp_path, {"max_seq_len": max_seq_len, "kv_cache": {"max_tokens": max_kv_tokens}})
    settings = load_topology(path).models[0].replica_settings("worker", "cuda")
    config = open_checkpoint(str(LLAMA_8B)).config
    size = size_cache(
        settings, config, {ModelShard.whole(config): int(0.96 * H100_BYTES) - RESERVED_BYTES - 2 * PARAMETERS}
    )
    assert (pool(path)["estimated_kv_tokens"], pool(path)["estimated_max_seq_len"]) == (
        size.num_tokens,
        size.max_seq_len,
    )


def test_windows_let_more_and_longer_requests_run(tmp_path):
    lengths = ("--isl", 32_000, "--osl", 768)
    gemma = pool(GEMMA_12B, *lengths)
    assert (gemma["estimated_kv_tokens"] // 32_768, gemma["estimated_running"]) == (4, 21)
    assert "Requests of 32,768 tokens that run together: ~21." in run(GEMMA_12B, *lengths)
    keys = {"checkpoint": str(GEMMA_12B), "max_seq_len": 131_072, "kv_cache": {"max_tokens": 32_768}}
    small = pool(topology(tmp_path, keys))
    assert (small["estimated_kv_tokens"], small["estimated_max_seq_len"]) == (32_768, 131_072)


def test_every_model_and_pool_is_planned_for_its_device(tmp_path):
    path = topology(tmp_path, {"prefill": {"tp": 2}, "decode": {}, "kv_cache": {"max_tokens": 1000}}, {"device": "cpu"})
    report = plan(path)
    split, on_cpu = report["models"]
    assert [(pool["role"], pool["estimated_kv_tokens"]) for pool in split["pools"]] == [
        ("prefill", 992),
        ("decode", 992),
    ]
    assert (report["gpus"], on_cpu["pools"][0]["ranks"][0]["weight_bytes"]) == (3, 4 * PARAMETERS)
    assert "m1: float32 on CPUs" in run(path)


def test_an_unset_max_seq_len_is_what_fits():
    small = pool(LLAMA_8B, "--gpu-type", "l4")
    assert small["estimated_max_seq_len"] == small["estimated_kv_tokens"] < 131_072


def test_a_search_ranks_only_layouts_that_fit(llama_70b):
    layouts = plan(llama_70b, "--gpus", 12)["search"]["layouts"]
    assert all(layout["tp"] * layout["pp"] > 1 and layout["gpus"] <= 12 for layout in layouts)
    speeds = [layout["estimated_output_tokens_per_second"] for layout in layouts]
    assert speeds == sorted(speeds, reverse=True)
    replicas = {(layout["tp"], layout["pp"]): layout["replicas"] for layout in layouts}
    assert (replicas[4, 1], replicas[6, 1]) == (3, 1)  # The second node has only four GPUs.


@pytest.mark.parametrize(("kind", "key", "most"), [("two-shapes", "pp", 2), ("states", "tp", 3)])
def test_a_search_passes_over_layouts_that_the_model_does_not_allow(tmp_path, kind, key, most):
    """The last four of eight layers must be on one stage to share KV, and the other model has three key heads."""
    layouts = plan(write_config(tmp_path, kind), "--gpus", 4, "--isl", 8, "--osl", 8)["search"]["layouts"]
    assert max(layout[key] for layout in layouts) == most


def test_the_best_layout_is_written_with_the_other_keys_kept(tmp_path):
    source = topology(tmp_path, {"weights": "random", "workers": {"tp": 8, "max_running": 64}})
    best = plan(source, "--gpus", 4, "--isl", 512, "--osl", 128, "-o", tmp_path / "best.yaml")["search"]["layouts"][0]
    (model,) = load_topology(tmp_path / "best.yaml").models
    assert (model.workers.replicas, model.workers.tp, model.workers.pp) == (best["replicas"], best["tp"], best["pp"])
    assert (model.weights, model.workers.max_running, best["gpus"]) == ("random", 64, 4)


def test_estimates_are_labelled():
    text = run(LLAMA_8B, "--gpus", 8)
    assert "estimates from a roofline model, not measurements" in text
    assert "KV for ~" in text


def test_help_lists_every_gpu_type():
    text = "".join(run("--help").split())
    assert all(gpu.name in text for gpu in GPU_TYPES)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], r"does not fit on H100. A rank needs about 14\d.\d GB"),
        (["--tp", 2, "--max-seq-len", 131072], "131,072 tokens of KV"),
        (["--gpus", 2, "--gpu-type", "L4"], "No layout .* fits on 2 x L4"),
        (["--gpus", 8, "--isl", 131072], "add up to more than"),
        (["--gpus", 8, "--tp", 2], "chooses tp, pp and replicas itself"),
        (["--gpus", 8, "--device", "cpu"], "Use --device cuda"),
        (["--kv-dtype", "fp8", "--gpu-type", "A100-80GB"], "A100-80GB has no FP8"),
        (["--gpu-type", "T4"], "Use one of: H100"),
    ],
)
def test_what_cannot_be_planned_says_why_and_writes_nothing(llama_70b, flags, words):
    with pytest.raises(InputError, match=words):
        run(llama_70b, *flags, "-o", llama_70b / "out.yaml")
    assert not (llama_70b / "out.yaml").exists()


@pytest.mark.parametrize("models", [[{}, {}], [{"prefill": {}, "decode": {}}], [{"workers": {"gpus_per_rank": 0.5}}]])
def test_a_search_refuses_what_it_would_have_to_drop(tmp_path, models):
    with pytest.raises(InputError, match="--gpus lays out one"):
        run(topology(tmp_path, *models), "--gpus", 2)


def test_planning_needs_neither_ray_nor_cuda():
    script = "import runpy, sys; sys.modules['cuda'] = None; runpy.run_module('shardline.cluster.cli', {}, '__main__')"
    command = [sys.executable, "-X", "importtime", "-c", script, "plan", LLAMA_8B, "--gpus", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "pydantic" in packages and "Layouts for 2" in result.stdout
    assert not packages & {"ray", "cuda", "tensorrt", "tensorrt_rtx", "mpi4py"}


def test_a_pool_that_scales_is_planned_at_its_max(tmp_path):
    path = topology(tmp_path, {"workers": {"replicas": {"max": 3}, "tp": 2}})
    assert (pool(path)["min_replicas"], pool(path)["replicas"], plan(path)["gpus"]) == (1, 3, 6)
    assert "worker: 1 to 3 x (tp=2" in run(path)
    with pytest.raises(InputError, match="chooses a fixed number"):
        run(path, "--gpus", 8)


def test_fp8_halves_the_projections_and_the_cache(tmp_path):
    (model,) = plan(LLAMA_8B, "--quantization", "fp8", "--kv-dtype", "fp8", "-o", tmp_path / "fp8.yaml")["models"]
    (rank,) = model["pools"][0]["ranks"]
    projections, rows = 32 * 4096 * (6144 + 4096 + 3 * 14336), 32 * (6144 + 4096 + 2 * 14336 + 4096)
    assert rank["weight_bytes"] == 2 * PARAMETERS - projections + 4 * rows
    assert rank["kv_bytes_per_token"] == KV_BYTES_PER_TOKEN // 2
    assert "bfloat16 with FP8 layers and FP8 KV on H100" in run(tmp_path / "fp8.yaml")


def test_a_checkpoint_in_fp8_is_planned_so_unless_it_is_widened(llama_70b):
    (llama_70b / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert plan(llama_70b)["models"][0]["quantization"] == "fp8"
    assert plan(llama_70b, "--device", "cpu")["models"][0]["quantization"] == "none"
    with pytest.raises(InputError, match="does not fit"):
        run(llama_70b, "--quantization", "none")


def test_fp8_keeps_to_layouts_whose_matrices_suit_it(tmp_path):
    config = json.loads((LLAMA_8B / "config.json").read_text()) | {"intermediate_size": 14344}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"--quantization: .* multiple of 16"):
        run(tmp_path, "--quantization", "fp8")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "96 matrices of a rank cannot stay packed" in plan(tmp_path)["models"][0]["notes"][0]


@pytest.mark.parametrize("gpu", ["H100", "A100-40GB"])
def test_4_bit_weights_are_planned_at_the_size_of_their_file(gpu):
    (model,) = plan(LLAMA_8B.with_name("qwen3-14b-awq"), "--gpu-type", gpu)["models"]
    in_layers, in_tables = 40 * 5120 * (7168 + 5120 + 3 * 17408), 2 * 151_936 * 5120
    file_bytes = in_layers * (1 / 2 + 2.5 / 128) + 2 * in_tables
    assert 1 < model["pools"][0]["ranks"][0]["weight_bytes"] / file_bytes < 1.01
    assert (model["formats"], model["notes"]) == (["INT4"], [])


def test_a_hybrid_models_states_take_their_room_from_the_cache():
    model = plan(shared_data("configs/Qwen--Qwen3.6-35B-A3B-FP8"), "--isl", 1000, "--osl", 1000)["models"][0]
    (own,) = model["pools"]
    (rank,) = own["ranks"]
    # 30 layers keep 32 matrices of 128 x 128 and 3 inputs of 8,192 channels, and 10 keep 2 KV heads of 256.
    # Each matrix also has room for 3 keys, 3 updates, and a decay for each row.
    assert rank["state_bytes_per_request"] == 30 * (32 * (128 + 7) * 128 + 3 * 8192) * 4
    assert rank["kv_bytes_per_token"] == 10 * 2 * 2 * 256 * 2
    each = rank["state_bytes_per_request"] + 2000 * rank["kv_bytes_per_token"]
    assert own["estimated_running"] == pytest.approx(rank["estimated_kv_bytes"] / each, rel=0.02)


def test_an_ngram_table_takes_host_memory_and_none_of_the_gpus():
    [model] = plan(LLAMA_8B.with_name("qwen4-35b-a3b-fp8"), "--quantization", "fp8")["models"]
    assert "pins 21.1 GB of host memory" in model["notes"][-1]
    assert 35e9 < model["pools"][0]["ranks"][0]["weight_bytes"] < 38e9


def test_the_plan_says_what_no_gpu_kernel_can_run(tmp_path):
    config = json.loads((shared_data("configs/Qwen--Qwen3-0.6B") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 80}))
    assert "No GPU kernel can run this model's attention" in plan(tmp_path)["models"][0]["notes"][-1]


def test_data_parallel_attention_adds_up_the_caches_of_deepseek_on_eight_h200s(tmp_path):
    def pool_with(**keys):
        checkpoint, workers = shared_data("configs/deepseek-ai--DeepSeek-V3.2"), {"tp": 8, "expert_parallel": True}
        model = {"checkpoint": str(checkpoint), "workers": workers | keys}
        return pool(topology(tmp_path, model), "--gpu-type", "H200")

    copied, dealt, token_bytes = pool_with(), pool_with(data_parallel_attention=True), 61 * (576 + 128) * 2
    for each, heads, num_copies in ((copied, 16, 8), (dealt, 128, 1)):
        assert {(rank["heads"], rank["kv_bytes_per_token"]) for rank in each["ranks"]} == {(heads, token_bytes)}
        held = sum(rank["estimated_kv_bytes"] for rank in each["ranks"])
        assert held == num_copies * each["estimated_kv_tokens"] * token_bytes
        assert each["estimated_max_seq_len"] == 163_840
    assert dealt["estimated_kv_tokens"] > 5 * copied["estimated_kv_tokens"]
