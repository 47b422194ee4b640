"""Which quantisation configs are accepted, and what the refusal of the others says."""

import json

import pytest
from typer.testing import CliRunner

from shardline.cluster.cli import app
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.families.registry import MODULES
from tests.support.checkpoints.fp8 import compressed_tensors
from tests.support.checkpoints.text import CONFIG, write_files
from tests.support.shared_data import shared_data

GPTQ = {"quant_method": "gptq", "bits": 4}
INT4 = {"type": "int", "num_bits": 4}


@pytest.mark.parametrize(
    ("declared", "named", "nearest"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes", "4-bit AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 e5m2", "e4m3"),
        ({"quant_method": "awq", "version": "gemv"}, "version gemv", "gemm"),
        ({"quant_method": "awq", "zero_point": False}, "without zero points", "with zero points"),
        ({"quant_method": "awq", "group_size": 0}, "groups of 0", "128"),
        (GPTQ | {"bits": 8}, "gptq, 8 bits", "FP8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, "gptq, 3 bits", "4-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format marlin", "gptq_v2"),
        ({"quant_algo": "FP8_PB_WO"}, "modelopt FP8_PB_WO", "FP8"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_AWQ"}}},
            "NVFP4_AWQ",
            "NVFP4",
        ),
        (compressed_tensors("int-quantized", {"type": "int"}), "int8 weights with scales by channel", "FP8"),
        (compressed_tensors("marlin-24", INT4), "format marlin-24", "pack-quantized"),
        (compressed_tensors(weights={"strategy": "group", "group_size": 32}), "float8 .* by group", "FP8"),
        (compressed_tensors(weights={"symmetric": False}), "with zero points", "FP8"),
        (compressed_tensors("dense"), "format dense", "float-quantized"),
        (compressed_tensors(transform_config={"config_groups": {}}), "transform_config", "without transforms"),
        (compressed_tensors(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask", "without sparsity"),
    ],
)
def test_any_other_quantisation_is_refused_by_name_with_the_nearest_that_works(tmp_path, declared, named, nearest):
    with pytest.raises(InputError, match=rf"{named}\) are not supported. Use .*{nearest}"):
        _ = write_files(tmp_path, config=CONFIG | {"quantization_config": declared}).config


def plan(folder, *flags):
    return CliRunner().invoke(app, ["plan", str(folder), *flags], catch_exceptions=False).stdout


def test_plan_accepts_every_published_config_of_a_served_family():
    paths = sorted(shared_data("configs").glob("*/config.json"))
    served = [path.parent for path in paths if json.loads(path.read_text()).get("architectures", [""])[0] in MODULES]
    large = ("DeepSeek-V3.2", "Kimi-K2.5", "Super-120B-A12B-NVFP4", "gpt-oss-120b")
    planned = {}
    for folder in served:
        layout = ("--tp", "8") if folder.name.endswith(large) else ()
        planned[folder.name] = json.loads(plan(folder, "--gpu-type", "H200", "--json", *layout))["models"][0]
    assert not any("cannot stay packed" in note for each in planned.values() for note in each["notes"])
    assert "saves no memory" in plan(shared_data("configs/Qwen--Qwen3-14B-AWQ"), "--device", "cpu")


def test_the_published_declarations_of_other_families_are_read_too():
    folders = [path.parent for path in shared_data("configs").glob("*/config.json")]
    names = {folder.name: {each.name for each in Checkpoint(folder).quantization.formats} for folder in folders}
    assert names["nvidia--Qwen3.6-35B-A3B-NVFP4"] == {"FP8", "NVFP4"}
    assert names["moonshotai--Kimi-K2.5"] == {"INT4"} and names["moonshotai--Kimi-K3"] == {"MXFP4"}
    assert names["deepseek-ai--DeepSeek-V3.2"] == {"block FP8"} and names["openai--gpt-oss-20b"] == {"MXFP4"}
