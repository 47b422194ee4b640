"""The benchmarks write what the reader, which outside libraries have checked, takes for the values that they mean."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import LlamaForCausalLM

from benchmarks import quantizers, random_checkpoint
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.nn.weights import Weight
from shardline.workers.backends.cpu import experts
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.saved import open_rank, write_random
from tests.support.engine.in_process import Driver, request

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
LLAMA = {"architectures": ["LlamaForCausalLM"], "vocab_size": 128, "num_hidden_layers": 1, "head_dim": 64, **SHAPE}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "num_local_experts": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}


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
        original = tensors[key].astype(np.float32)
        assert np.std(values - original) < original.std() * (0.03 if "fp8" in name else 0.13)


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


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_deep_dense_model_keeps_its_embedding_and_the_spread_of_its_logits(tmp_path, is_tied):
    folder = write_random(tmp_path, LLAMA | {"num_hidden_layers": 16, "tie_word_embeddings": is_tied})
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    output = model(torch.arange(128)[None], output_hidden_states=True)
    first, *_, last, _ = output.hidden_states
    assert torch.cosine_similarity(first, last, dim=-1).mean() > 0.5
    assert output.logits.std() == pytest.approx(0.02 * 128**0.5, rel=0.2)
    assert abs(output.logits[0].diagonal().mean()) < output.logits.std()


def test_the_tokens_of_one_prompt_spread_over_the_experts(tmp_path, monkeypatch):
    moe = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8, "num_experts_per_tok": 2}
    folder = write_random(tmp_path, LLAMA | moe | {"moe_intermediate_size": 16, "num_hidden_layers": 8})
    route, routed = experts.route, []
    monkeypatch.setattr(experts, "route", lambda *arguments: routed.append(route(*arguments)) or routed[-1])
    with Driver(ReplicaSettings(str(folder), "cpu", max_seq_len=256)) as driver:
        driver.ask([request(range(128), 1)])
    tokens_by_expert = np.bincount(routed[-1][0].ravel(), minlength=8)
    assert tokens_by_expert.sum() == 256
    assert tokens_by_expert.min() > 16  # An even share is 32, with a deviation of 5.
