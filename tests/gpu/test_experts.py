"""The kernels of a mixture of experts, against NumPy."""

from unittest import mock

import numpy as np
import pytest

from shardline.models.quantization import fp8
from shardline.workers.backends.cpu import experts
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernel_table import select
from shardline.workers.backends.cuda.kernels.moe.launch import MoeFusedGemv, MoeGemv, MoeMma, MoeWgmma
from shardline.workers.backends.cuda.kernels.moe.operands import Mixture
from shardline.workers.backends.cuda.programs import TOKEN_BUCKETS
from shardline.workers.backends.cuda.self_check.experts import FP8_TOLERANCE, MixtureTrial, check_moe
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.mixtures import MIXTURES

# The real tokens, the bucket, and whether every token chooses the last expert. That one gets tiles of every width.
GEMM_STEPS = [(7, 16, False), (50, 64, True), (90, 128, True), (150, 192, True), (270, 320, True), (3, 256, False)]
STEPS = {
    MoeFusedGemv: [(1, 1, False), (3, 4, False), (4, 4, True)],
    MoeGemv: [(3, 4, False), (16, 16, True), (30, 32, False)],
    MoeWgmma: GEMM_STEPS,
    MoeMma: GEMM_STEPS[1::3],
}
TOLERANCES = {"bfloat16": (0.008, 0.012), "float16": (0.001, 0.002)}
"""For the median row, and for the worst."""
MAIN_FORMATS = ["f16, sliced, biased", "block FP8, shared", "MXFP4, clamped", "INT4, sliced, shared"]
SUBNORMAL_ROW = 1e-3
"""A row whose norm is less than this has lost bits in float16."""


def trial_of(stream, name):
    shard, dtype, operation = MIXTURES[name]
    settings = ReplicaSettings("", "cuda", dtype=dtype, max_running=4, max_step_tokens=320, max_seq_len=512)
    return MixtureTrial(LaunchContext(stream, shard, settings), operation), operation


def round_inner_rows_to_fp8(monkeypatch, element):
    def rounded(inner, spec, activate=experts._activate):
        values, scales = fp8.quantize(activate(inner, spec).astype(element))
        return fp8.values_of(values) * scales

    monkeypatch.setattr(experts, "_activate", rounded)


def check_steps(trial, row, tolerances=None):
    """Padding holds NaN, as does one real token, and every launch finds what the last one left."""
    typical, worst = tolerances or TOLERANCES[trial.context.target.dtype]
    for count, bucket, is_favoured in STEPS[row]:
        x, scores, shares = trial.inputs(bucket)
        scores[::2] = np.rint(scores[::2])  # Ties, and zeros of both signs.
        scores[:, -1] = 9 if is_favoured else scores[:, -1]
        healthy = slice(count - (count > 3))
        expected = trial.expected(x[healthy], scores[healthy], shares[healthy])
        x[healthy.stop :], scores[healthy.stop :], shares[healthy.stop :] = np.nan, np.nan, np.nan
        first, second = (trial.launch(row, x, scores, shares, count) for _ in range(2))
        np.testing.assert_array_equal(first, second)
        errors, sizes = (np.linalg.norm(each, axis=1) for each in (first[healthy] - expected, expected))
        np.testing.assert_array_less(errors := errors / (sizes + SUBNORMAL_ROW), worst, f"{count} tokens")
        assert np.median(errors) < typical
        assert (first[count:] == 0).all()


@pytest.mark.parametrize("name", MIXTURES)
def test_the_fused_gemv_matches_numpy(stream, name):
    check_steps(trial_of(stream, name)[0], MoeFusedGemv)


@pytest.mark.parametrize("name", [*MAIN_FORMATS, "NVFP4, no gate, 512 experts"])
def test_the_grouped_gemv_matches_numpy(stream, name):
    check_steps(trial_of(stream, name)[0], MoeGemv)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.usefixtures("hopper")
def test_the_wgmma_gemm_matches_numpy(stream, monkeypatch, name):
    (trial, operation), tolerances = trial_of(stream, name), None
    assert MoeWgmma.refusal(operation, trial.context.target, 1) is None
    if Mixture(operation, trial.shard).down.is_fp8:
        round_inner_rows_to_fp8(monkeypatch, trial.element)
        tolerances = 0.025, FP8_TOLERANCE  # A value that lies between two of FP8 may fall to either.
    check_steps(trial, MoeWgmma, tolerances)


@pytest.mark.parametrize("each_generation", ["as Ampere"], indirect=True)
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_experts_on_a_gpu_with_no_wgmma_or_fp8(each_generation, stream, name):
    trial, _ = trial_of(stream, name)
    for row in (MoeMma, MoeFusedGemv, MoeGemv) if name == "block FP8, shared" else (MoeMma,):
        check_steps(trial, row)


@pytest.mark.parametrize("name", ["short blocks of FP8, groups", *MAIN_FORMATS[1:3]])
def test_the_check_at_start_tries_each_kernel_that_serves(stream, monkeypatch, name):
    trial, operation = trial_of(stream, name)
    monkeypatch.setattr(trial, "compare", compare := mock.Mock(wraps=trial.compare))
    check_moe(trial, operation)
    serving = {select(operation, trial.context.target, size).name for size in TOKEN_BUCKETS}
    assert {call.args[0] for call in compare.mock_calls} == {f"experts' {each}" for each in serving}
