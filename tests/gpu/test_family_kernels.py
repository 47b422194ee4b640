"""The kernels that only some families use, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.config import Experts
from shardline.models.nn.spec import MoESpec
from shardline.models.sharding import Layout, ModelShard
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.shapes import SMALL, plan_of, shard_of


def test_look_ups_follow_positions(stream):
    harness = KernelHarness(stream, shard_of(pp=2))
    table = harness.normal(20, 1048)
    harness.begin(plan_of([(17, 3), (0, 1), (5, 2)]))
    got = harness.run("look_up", (8, 1048), harness.weight(table), "position")
    assert (got[:6] == table[[17, 18, 19, 0, 5, 6]]).all()
    assert (got[6:] == 0).all()


@pytest.mark.parametrize(
    ("experts", "hidden_size", "layout", "activation", "dtype"),
    [
        (Experts(128, 8, 24, (0,)), 136, Layout(), "silu", "bfloat16"),
        (Experts(8, 2, 1104, (0,)), 72, Layout(2), "gelu", "float16"),
        (Experts(70, 3, 72, (0,), renormalises=False), 1032, Layout(2, 1, True), "gelu_tanh", "float16"),
        (Experts(5, 5, 8, (0,)), 8, Layout(4, 1, True), "silu", "bfloat16"),
    ],
)
def test_experts_under_any_routing(each_generation, stream, experts, hidden_size, layout, activation, dtype):
    """On the last rank. Padding holds NaN, as does one real token, and every launch finds what the last one left."""
    mixtral = replace(SMALL, architecture="MixtralForCausalLM")
    config = replace(mixtral, hidden_size=hidden_size, experts=experts, activation=activation)
    harness = KernelHarness(stream, shard := ModelShard.of(config, layout.ranks()[-1]), dtype)
    own, width = len(shard.experts), len(shard.expert_intermediate)
    spec = MoESpec(experts.per_token, experts.renormalises, activation)
    gate_up = harness.weight(harness.normal(own * 2 * width, hidden_size, spread=hidden_size**-0.5))
    down = harness.weight(harness.normal(own * hidden_size, width))
    # With favour, every token chooses the last expert.
    steps = [(1, 1, 0), (3, 4, 0), (16, 16, 9), (30, 32, 0), (64, 64, 9), (290, 512, 9), (1000, 1024, 0), (7, 256, 0)]
    for count, bucket, favour in steps:
        x, scores = harness.normal(bucket, hidden_size), harness.normal(bucket, experts.count)
        scores[::2] = np.rint(scores[::2])  # Ties, and zeros of both signs.
        scores[:, -1] += favour
        scores = scores.astype(harness.element).astype(np.float32)
        expected = harness.numpy.moe(x[:count], scores[:count], gate_up, down, spec)
        healthy = slice(count - (count > 3))
        x[healthy.stop :], scores[healthy.stop :] = np.nan, np.nan
        harness.begin(plan_of([(0, count)], bucket))
        runs = [
            harness.run("moe", x.shape, harness.value(x), harness.value(scores), gate_up, down, spec) for _ in range(2)
        ]
        np.testing.assert_array_equal(*runs)
        errors = np.linalg.norm(runs[0][healthy] - expected[healthy], axis=1)
        assert (errors <= harness.tolerance * np.linalg.norm(expected[healthy], axis=1)).all()
        assert (runs[0][count:] == 0).all()
