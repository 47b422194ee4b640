"""The ways in which one model's tensors are published and saved all give a rank the same weights."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.pieces import Piece
from shardline.models.checkpoint.reader import tensor_names, weight_files
from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from tests.support.checkpoints.fp8 import load, save
from tests.support.checkpoints.quantized import BLOCK_FP8, by_transformers, write_quantized
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.checkpoints.saved import open_rank

# A matrix has several blocks of 128 and whole groups of 32, and a tp of 2 cuts some of each.
WIDE = {"hidden_size": 160, "vocab_size": 512, "shared_expert_intermediate_size": 96, "moe_intermediate_size": 96}
WIDE_QWEN = WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 16}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name, **options: write_recent_family(tmp_path_factory.mktemp(name), name, **options))


def assert_same_weights(folder, original):
    has_experts = Checkpoint(original).config.experts is not None
    for layout, rank in ((Layout(2), 1), (Layout(2, 2, expert_parallel=has_experts), 3)):
        (decoder, reader, _), (expected, plain, _) = (open_rank(each, layout, rank) for each in (folder, original))
        for weight, same in zip(decoder.weights(), expected.weights(), strict=True):
            np.testing.assert_allclose(reader.read(weight, "float32"), plain.read(same, "float32"), rtol=1e-6)
            np.testing.assert_array_equal(read_in_pieces(reader, decoder.shard, weight), reader.read(weight, "float32"))


def read_in_pieces(reader, shard, weight):
    """The pieces are cut at odd rows, and are read into memory that is not blank."""
    result = np.zeros(weight.shape(shard), np.float32)
    for piece in Piece.cut(shard, weight, len(result) // 3 + 1):
        rows = result[piece.first_row :][: piece.shape[0]]
        rows.fill(np.nan)
        reader.read_into(rows, piece)
    return result


def rewritten(original, folder, tensors, **changes):
    config = Checkpoint(original).read_json("config.json") | changes
    return save(folder, config, {name: each.contiguous().clone() for name, each in tensors.items()}).folder


@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen4-moe", "deepseek-v3", "nemotron-latent"])
def test_stacked_experts_and_a_whole_ngram_table(folder_of, name):
    stacked = folder_of(name, is_stacked=True, shard_size="100KB")
    assert not any(".experts.0." in each or "shard_" in each for each in load(stacked))
    assert any(".experts.0." in each for each in load(folder_of(name)))
    assert_same_weights(stacked, folder_of(name))


def test_a_stage_downloads_only_the_files_with_its_own_stacked_experts(folder_of):
    checkpoint = Checkpoint(folder_of("deepseek-v3", is_stacked=True, shard_size="100KB"))
    files = weight_files(checkpoint, tensor_names(open_rank(checkpoint.folder, Layout(pp=3), 2)[0]))
    places = checkpoint.read_json("model.safetensors.index.json")["weight_map"]
    assert places["model.layers.2.mlp.experts.gate_up_proj"] in files
    assert places["model.layers.1.mlp.experts.gate_up_proj"] not in files


def test_gemmas_experts_with_a_tensor_each_as_quantisers_save_them(folder_of, tmp_path):
    tensors = load(original := folder_of("gemma4-moe"))
    for name in [each for each in tensors if ".experts." in each]:
        module, kind = name.rsplit(".", 1)
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for number, matrix in enumerate(tensors.pop(name)):
            halves = zip(parts, matrix.chunk(len(parts)), strict=True)
            tensors |= {f"{module}.{number}.{part}.weight": each for part, each in halves}
    assert_same_weights(rewritten(original, tmp_path, tensors), original)


@pytest.mark.parametrize(
    ("name", "prefix", "others", "changes"),
    [
        ("qwen3.5-moe", "", ["mtp.fc.weight", "mtp.layers.0.mlp.experts.gate_up_proj"], {}),
        ("nemotron-h", "", ["mtp.layers.0.eh_proj.weight"], {}),
        ("gemma4-e", "", ["model.layers.7.self_attn.k_norm.weight", "model.audio_tower.output_proj.bias"], {}),
        ("deepseek-v3", "", ["model.layers.3.eh_proj.weight"], {"model_type": "kimi_k2"}),
        (
            "deepseek-v3",
            "language_model.",
            ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.bias"],
            {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]},
        ),
    ],
)
def test_published_tensors_that_serve_no_text_are_passed_over(folder_of, tmp_path, name, prefix, others, changes):
    tensors = {prefix + key: each for key, each in load(folder_of(name)).items()} | dict.fromkeys(others, torch.ones(2))
    assert_same_weights(rewritten(folder_of(name), tmp_path, tensors, **changes), folder_of(name))


@pytest.mark.parametrize(
    ("name", "sizes", "format"),
    [
        *(("qwen3.5-moe", WIDE_QWEN, format) for format in ("block fp8", "int4", "mixed modelopt")),
        *(("qwen3-next", WIDE_QWEN, format) for format in ("block fp8", "awq")),
        ("deepseek-v3.2", WIDE | {"q_lora_rank": 160, "kv_lora_rank": 160}, "block fp8"),
        ("nemotron-h", {"mamba_head_dim": 16}, "modelopt nvfp4"),
    ],
)
def test_a_quantised_checkpoint_is_read_as_the_plain_one_of_its_values(folder_of, tmp_path, name, sizes, format):
    quantized, plain = write_quantized(folder_of(name, **sizes), tmp_path, format)
    assert_same_weights(quantized.folder, plain.folder)


def test_stacked_experts_in_block_fp8(folder_of, tmp_path):
    plain = load(original := folder_of("qwen3.5-moe", is_stacked=True, **WIDE_QWEN))
    quantized = dict(plain)
    for name in [each for each in plain if ".experts." in each]:
        stored, values = zip(*(by_transformers((128, 128), matrix) for matrix in plain[name]), strict=True)
        plain[name] = torch.stack(values)
        for ending, key in (("", "weight"), ("_scale_inv", "weight_scale_inv")):
            quantized[name + ending] = torch.stack([each[key] for each in stored])
    folder = rewritten(original, tmp_path / "fp8", quantized, quantization_config=BLOCK_FP8)
    assert_same_weights(folder, rewritten(original, tmp_path / "plain", plain))


@pytest.mark.parametrize("is_stacked", [False, True], ids=["in parts", "whole"])
def test_an_ngram_table_in_fp8_has_one_scale(folder_of, tmp_path, is_stacked):
    plain = load(original := folder_of("qwen4-moe", is_stacked=is_stacked))
    quantized, scale = dict(plain), torch.tensor([0.003])
    for name in [each for each in plain if ".ngram_embedding." in each]:
        quantized[name] = (plain[name] / scale).to(torch.float8_e4m3fn)
        quantized[name.partition(".ngram_embedding.")[0] + ".ngram_embedding.weight_scale"] = scale
        plain[name] = quantized[name].float() * scale
    declared = BLOCK_FP8 | {"modules_to_convert": ["ngram_embedding"]}
    folder = rewritten(original, tmp_path / "fp8", quantized, quantization_config=declared)
    assert_same_weights(folder, rewritten(original, tmp_path / "plain", plain))


def test_gpt_oss_in_mxfp4_as_published(folder_of, tmp_path):
    """Any bytes are valid MXFP4, so they are random, and transformers says what they mean."""
    plain = load(original := folder_of("gpt-oss"))
    packed = dict(plain)
    torch.manual_seed(0)
    for name in [each for each in plain if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = rewritten(original, tmp_path / "mxfp4", packed, quantization_config={"quant_method": "mxfp4"})
    assert_same_weights(folder, rewritten(original, tmp_path / "plain", plain))
    with pytest.raises(InputError, match="weight_blocks, but no quantization_config says how to read it"):
        open_rank(rewritten(original, tmp_path / "undeclared", packed))


DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt-oss", lambda tensors: {DOWN: tensors[DOWN][:4]}, r"down_proj has shape \(4, 96, 64\), not 5 experts"),
        ("gpt-oss", lambda tensors: {DOWN: tensors[DOWN].mT}, r"down_proj\[0\] has shape \(64, 96\), not \(96, 64\)"),
        (
            "deepseek-v3",
            lambda _: {DOWN: torch.ones(12, 64, 32)},
            f"experts.0.down_proj.weight is stored beside {DOWN}",
        ),
        ("deepseek-v3", lambda _: {"model.layers.4.eh_proj.weight": torch.ones(2)}, "eh_proj.weight is left over"),
        (
            "qwen4-moe",
            lambda _: {"model.layers.2.ple.ple_embedding.layer_multipliers": torch.tensor([1, 3, 5])},
            r"layer_multipliers is not \[\d+, \d+, \d+\]",
        ),
    ],
)
def test_tensors_that_disagree_with_the_config_or_each_other_are_refused(folder_of, tmp_path, name, change, message):
    tensors = load(folder_of(name))
    with pytest.raises(InputError, match=message):
        open_rank(rewritten(folder_of(name), tmp_path, tensors | change(tensors)))
