"""What the kernel table says of whole models, before any start. It needs no GPU."""

from pathlib import Path

import pytest

from shardline.models.nn.decoder import Decoder
from shardline.models.quantization.formats import Dense
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.gpu_support import gpu_refusal
from shardline.workers.settings import ReplicaSettings
from tests.support.shared_data import shared_data

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
EMBEDS = '{"shardline_task": "embed"}'


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("Qwen--Qwen3.8-27B-FP8", 1),
        ("Qwen--Qwen3.6-35B-A3B-FP8", 2),
        ("Qwen--Qwen4-35B-A3B", 1),
        ("openai--gpt-oss-120b", 1),
        ("google--gemma-4-26B-A4B", 2),
        ("google--gemma-4-E4B-it", 1),
        ("deepseek-ai--DeepSeek-V3.2", 8),
        ("moonshotai--Kimi-K2.5", 8),
        ("zai-org--GLM-4.7-Flash", 1),
        ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4", 2),
        ("answerdotai--ModernBERT-base", 1),
    ],
)
def test_every_operation_of_a_published_model_has_a_kernel(name, tp):
    assert gpu_refusal(ReplicaSettings(str(shared_data("configs") / name), "cuda", layout=Layout(tp))) is None


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("Qwen--Qwen3-Embedding-8B", None),
        ("Qwen--Qwen3.5-9B", "delta_rule when it embeds or reranks"),
        ("google--gemma-3-12b-text", "head size must be one of"),
    ],
)
def test_a_decoder_embeds_or_is_refused_with_what_is_missing(name, missing):
    refusal = gpu_refusal(ReplicaSettings(str(shared_data("configs") / name), "cuda", config_overrides=EMBEDS))
    assert missing in refusal if missing else refusal is None


def test_random_weights_of_gpt_oss_are_packed_only_in_the_experts():
    settings = ReplicaSettings(str(BENCHMARKS / "gpt-oss-20b"), "cuda", random_weights=True)
    formats = programs_of(settings, Decoder(ModelShard.whole(settings.open_checkpoint().config))).formats
    packed = [weight.sources[0].name for weight, format in formats.items() if not isinstance(format, Dense)]
    assert len(packed) == 2 * 24 and all(".experts." in name for name in packed)
