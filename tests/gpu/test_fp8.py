"""FP8 weights and activations: the kernels against NumPy, and whole models against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.cluster.commands.build_bundle import build_bundle
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.nn.ops import Projection
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.models.sharding import Layout
from shardline.workers.backends.cuda.weights import quantize_rows
from shardline.workers.settings import AdapterSettings
from tests.gpu.kernel_harness import KernelHarness
from tests.gpu.logits_check import answer_on, largest_error, requests_for, settings_for
from tests.support.checkpoints.families import load_adapted, write_adapter, write_family
from tests.support.checkpoints.fp8 import FORMATS, quantise, widened_by_torch
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import Driver, logits_behind
from tests.support.reference import transformers as reference

PROMPTS = [range(3, 100), range(7, 9)]


@pytest.mark.parametrize("width", [16, 1040, 14336, 32768])
def test_rows_are_quantised_as_numpy_quantises_them(stream, width):
    harness = KernelHarness(stream, shard_of())
    gpu, matrix = harness.gpu, (harness.normal(16, width) * np.logspace(-6, 6, 16)[:, None]).astype(harness.element)
    quantized = {"data": gpu.allocate(matrix.size), "scale": gpu.allocate(64)}
    quantize_rows(harness.context, quantized, gpu.upload(matrix), *matrix.shape)
    expected, scales = fp8.quantize(matrix)
    np.testing.assert_allclose(gpu.read(quantized["scale"], (16, 1), np.float32), scales, rtol=1e-6)
    # A tie may go either way, as the kernel multiplies where NumPy divides.
    steps = gpu.read(quantized["data"], matrix.shape, np.uint8).astype(int) - expected.view(np.uint8)
    assert np.abs(steps).max() <= 1
    assert np.mean(steps != 0) < 0.03


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_value_is_widened_exactly(stream, dtype):
    harness = KernelHarness(stream, shard_of(), dtype)
    matrix = np.nan_to_num(np.arange(256, dtype=np.uint8).view(fp8.E4M3).astype(np.float32)).reshape(16, 16)
    weight = harness.weight_of(
        FP8_PER_ROW, {"data": matrix.astype(fp8.E4M3), "scale": np.full((16, 1), 0.5, np.float32)}
    )
    assert (harness.run("linear", (16, 16), harness.value(np.eye(16)), Projection(weight), None) == matrix.T / 2).all()


def divergence(model, recorded, requests, answers):
    """The mean Kullback-Leibler divergence from `model`, which is also the rise in loss to expect."""
    from scipy.special import log_softmax

    divergences = []
    for asked, answer in zip(requests, answers, strict=True):
        exact, ours = reference.logits_for(model, asked, answer), logits_behind(recorded, asked, answer)
        exact, ours = log_softmax(exact, axis=1), log_softmax(ours, axis=1)
        divergences.extend((np.exp(exact) * (exact - ours)).sum(axis=1))
    print(f"divergence {np.mean(divergences):.4f}")
    return np.mean(divergences)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensorrt_only": True, "max_step_tokens": 16}, {"layout": Layout(2), "max_step_tokens": 40}],
    ids=["own", "tensorrt", "tp2"],
)
def test_the_real_model_keeps_its_distribution(smol, greedy, num_gpus, options):
    requests = requests_for(case.prompt_ids for case in greedy)
    recorded, answers = answer_on(settings_for(smol.folder, quantization="fp8", **options), num_gpus, requests)
    assert divergence(reference.load_model(smol.folder), recorded, requests, answers) < 0.05


def test_an_fp8_bundle_computes_in_fp8(smol, greedy, tmp_path):
    pool = {"max_step_tokens": 64, "max_running": 16}
    build_bundle(ModelSpec(name="a", checkpoint=str(smol.folder), workers=pool), tmp_path / "bundle", True, print)
    requests, reports = requests_for(case.prompt_ids for case in greedy), []
    for quantization in (None, "none"):
        with Driver(settings_for(tmp_path / "bundle", quantization=quantization)) as driver:
            recorded, answers = driver.record_logits(), driver.ask(requests)
            reports.append(driver.rank.report)
        assert divergence(reference.load_model(smol.folder), recorded, requests, answers) < 0.05
    assert "150 matrices in FP8" in reports[0].detail
    assert reports[0].weight_bytes < 0.62 * reports[1].weight_bytes


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "gpt2", "adapter"])
def test_other_families_and_adapters_stay_close(tmp_path, name):
    requests, options = requests_for(PROMPTS), {"quantization": "fp8", "max_step_tokens": 32}
    if name == "adapter":
        folder = write_family(tmp_path / "base", "llama-yarn")
        model = load_adapted(folder, adapter := write_adapter(tmp_path / "adapter", folder), "float32")
        requests = [replace(each, adapter="a") for each in requests]
        options["adapters"] = (AdapterSettings("a", str(adapter)),)
    else:
        model = reference.load_model(folder := write_family(tmp_path, name))
    recorded, answers = answer_on(settings_for(folder, **options), 1, requests)
    assert largest_error(model, recorded, requests, answers) < 0.3


@pytest.mark.parametrize("format", FORMATS)
def test_fp8_checkpoints_are_computed_as_stored(tmp_path, format):
    """One layer is stored in FP8, and runs in it."""
    checkpoint = quantise(write_family(tmp_path / "original", "llama-yarn"), tmp_path / "fp8", format)
    requests = requests_for(PROMPTS)
    with Driver(settings_for(checkpoint.folder, max_step_tokens=32)) as driver:
        recorded, answers = driver.record_logits(), driver.ask(requests)
        assert "matrices in FP8" in driver.rank.report.detail
    model = reference.load_model(widened_by_torch(checkpoint, tmp_path / "wide").folder)
    assert largest_error(model, recorded, requests, answers) < 0.15
