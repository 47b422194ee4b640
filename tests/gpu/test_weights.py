"""Weights that reach the GPU in many pieces have the values that the reader gives for each as a whole."""

import numpy as np
import pytest

from benchmarks.quantizers import FORMATS
from shardline.models.quantization.policy import formats_on_gpu
from shardline.models.sharding import Layout
from shardline.workers.backends.cuda import weights
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.saved import open_rank, write_random

# A piece has 128 rows. It may span two experts, and the last rank's vocabulary ends in padding.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 192, "vocab_size": 600, "head_dim": 64}
COUNTS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
CONFIG = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 3, "mlp_only_layers": [1], **SIZES, **COUNTS}


def assert_loads(stream, monkeypatch, folder, layout, quantization, tolerance):
    """Returns the names of the formats on the GPU."""
    monkeypatch.setattr(weights, "PIECE_BYTES", 1)
    decoder, reader, _ = open_rank(folder, layout, layout.size - 1)
    formats = formats_on_gpu(decoder, "bfloat16", quantization, reader.quantized_format)
    context = LaunchContext(stream, decoder.shard, ReplicaSettings(str(folder), "cuda", dtype="bfloat16"))
    for weight, at in weights.load_weights(context, formats, reader).items():
        specs = formats[weight].parts(weight.shape(decoder.shard))
        parts = {role: stream.gpu.read(at[role], spec.shape, spec.dtype) for role, spec in specs.items()}
        found = formats[weight].dequantize(parts).astype(np.float32)
        np.testing.assert_allclose(found, reader.read(weight, "float32"), rtol=tolerance, atol=1e-5)
    return {format.name for format in formats.values()}


@pytest.mark.parametrize("layout", [Layout(), Layout(2)], ids=["whole", "split"])
@pytest.mark.parametrize("format", FORMATS)
def test_packed_weights(stream, monkeypatch, tmp_path, format, layout):
    folder = write_random(tmp_path, CONFIG | {"quantization_config": FORMATS[format][1]})
    assert len(assert_loads(stream, monkeypatch, folder, layout, None, 0.005)) > 1


def test_weights_that_are_rounded_to_fp8(stream, monkeypatch, tmp_path, each_generation):
    assert "FP8" in assert_loads(stream, monkeypatch, write_random(tmp_path, CONFIG), Layout(2), "fp8", 0.07)
