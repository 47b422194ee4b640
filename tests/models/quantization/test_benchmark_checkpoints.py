"""The benchmarks write what the reader, which outside libraries have checked, takes for the values that they mean."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks import quantizers, random_checkpoint
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.nn.weights import Weight
from tests.support.checkpoints.saved import open_rank

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
LLAMA = {"architectures": ["LlamaForCausalLM"], "vocab_size": 128, "num_hidden_layers": 1, "head_dim": 64, **SHAPE}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "num_local_experts": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}


def write_random(folder, config):
    (folder / "config").mkdir(parents=True)
    (folder / "config" / "config.json").write_text(json.dumps(config))
    random_checkpoint.write_checkpoint(folder / "config", folder / "random")
    return folder / "random"


def quantized_weights(folder):
    decoder, reader, _ = open_rank(folder)
    sources = (source for each in decoder.weights() if reader.is_quantized(each) for source in each.sources)
    return {source.name: reader.read(Weight((source,)), "float32") for source in sources}


@pytest.mark.parametrize("name", quantizers.FORMATS)
def test_quantised_matrices_are_near_the_originals(tmp_path, name):
    plain = write_random(tmp_path, LLAMA)
    tensors = {key: each for file in plain.glob("*.safetensors") for key, each in load_file(file).items()}
    config = Checkpoint(plain).read_json("config.json")
    weights = quantized_weights(quantizers.write_quantized(name, plain, config, tensors, tmp_path / name))
    assert len(weights) == 7
    for key, values in weights.items():
        assert np.std(values - tensors[key].astype(np.float32)) < 0.02 * (0.03 if "fp8" in name else 0.13)


@pytest.mark.parametrize(
    "changes", [*({"quantization_config": each} for _, each in quantizers.FORMATS.values()), GPT_OSS]
)
def test_random_matrices_have_the_spread_of_plain_ones(tmp_path, changes):
    weights = quantized_weights(write_random(tmp_path, LLAMA | changes))
    assert len(weights) >= 7
    assert all(0.012 < each.std() < 0.028 and abs(each.mean()) < 0.001 for each in weights.values())


@pytest.mark.parametrize("name", ["qwen3-30b-a3b-fp8", "qwen3.6-35b-a3b-fp8", "qwen3.8-27b-fp8"])
def test_fp8_configs_name_each_plain_matrix_in_full(name):
    """vLLM takes a module for quantised unless its whole name is listed, and then runs it with no scales."""
    checkpoint = Checkpoint(Path(random_checkpoint.__file__).parent / name)
    tensors = random_checkpoint.tensors_of(checkpoint)
    plain = {key.removesuffix(".weight") for key, each in tensors if each.dtype == "BF16" and len(each.shape) == 2}
    assert plain - {"model.embed_tokens"} <= set(checkpoint.quantization.section["modules_to_not_convert"])
