"""Properties that hold whatever the model's constants are tuned to."""

from dataclasses import replace
from pathlib import Path

import pytest

from shardline.cluster.planning.gpus import find_gpu_type
from shardline.cluster.planning.roofline import estimate_tokens_per_second
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.layer_configs import Experts, Window
from shardline.models.sharding import Layout

CONFIG = Checkpoint(Path(__file__).parents[3] / "benchmarks/llama-3.1-8b").config
H100 = find_gpu_type("H100")
LAYER_PARAMETERS = 6.98e9


def estimate(requests, isl, osl, gpu=H100, **layout):
    return estimate_tokens_per_second(CONFIG, Layout(**layout), gpu, requests, isl, osl)


def test_one_request_is_bound_by_reading_the_weights():
    assert 0.5 < estimate(1, 128, 512) / (H100.bandwidth / (2 * LAYER_PARAMETERS)) < 1


def test_long_prompts_are_bound_by_arithmetic():
    assert 0.3 < estimate(256, 2048, 1) * 2048 / (H100.flops / (2 * LAYER_PARAMETERS)) < 1


def test_batching_helps_until_the_cache_is_full():
    assert estimate(32, 128, 256) > 20 * estimate(1, 128, 256)
    assert estimate(10_000, 4000, 4000) == pytest.approx(estimate(1000, 4000, 4000), rel=0.05)


def test_tensor_parallelism_speeds_up_one_request_by_less_than_its_size():
    assert 1 < estimate(1, 128, 512, tp=4) / estimate(1, 128, 512) < 4


def test_a_pipeline_helps_a_crowd_and_not_one_request():
    assert estimate(1, 128, 512, pp=2) < estimate(1, 128, 512)
    assert estimate(2048, 128, 128, pp=2) > 1.5 * estimate(2048, 128, 128)


def test_one_request_reads_only_its_own_experts():
    def with_experts(per_token):
        experts = Experts(4, per_token, CONFIG.intermediate_size, tuple(range(CONFIG.num_layers)))
        config = replace(CONFIG, architecture="MixtralForCausalLM", experts=experts)
        return estimate_tokens_per_second(config, Layout(), H100, 1, 16, 512)

    assert with_experts(1) == pytest.approx(estimate(1, 16, 512), rel=0.01)
    assert with_experts(4) < with_experts(1) / 2.5


def test_a_window_bounds_the_cost_of_a_long_context():
    windowed = replace(CONFIG, window=Window(1024, tuple(range(CONFIG.num_layers))))
    assert estimate_tokens_per_second(windowed, Layout(), H100, 8, 128, 50_000) > 2 * estimate(8, 128, 50_000)


def test_a_request_that_cannot_fit_has_no_estimate():
    with pytest.raises(InputError, match="tokens of KV"):
        estimate(1, 100_000, 1, find_gpu_type("L4"))
