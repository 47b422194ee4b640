"""What a rank decides and checks on its GPU before it serves."""

from unittest import mock

import pytest

from shardline.models.errors import ShardlineError
from shardline.workers.backends.cuda import autotune
from shardline.workers.backends.cuda.runner import CudaRunner
from shardline.workers.backends.cuda.runtime.driver import Kernel
from shardline.workers.backends.cuda.tensorrt.network_ops import NetworkOps
from shardline.workers.settings import AdapterSettings
from tests.gpu.logits_check import LogitsCheck, requests_for, settings_for
from tests.support.checkpoints.families import write_adapter, write_family
from tests.support.checkpoints.gpu_shapes import DELTA_NET
from tests.support.engine.in_process import Driver
from tests.support.reference.speculation import write_model


@pytest.fixture
def tensorrt_keeps_nothing(monkeypatch):
    """So that a planted fault is reached on any GPU."""
    monkeypatch.setattr(autotune, "MEASURED", mock.Mock(get=lambda _: frozenset()))


@pytest.mark.usefixtures("tensorrt_keeps_nothing")
@pytest.mark.parametrize(
    ("family", "file", "right", "wrong", "message"),
    [
        (
            "llama-yarn",
            "gemm/skinny_mma.cu",
            "output_of(total(row),",
            "output_of(total(row) * (TOKENS == 8 ? 1.2f : 1.f),",
            "skinny mma .* 1 token ",
        ),
        ("llama-yarn", "gemm/skinny_mma.cu", "total(row + 8)", "total(row)", "skinny mma .* 1 token "),
        ("llama-yarn", "row_pass/row_pass.cu", "activate<KIND>(x.at[turn][i])", "x.at[turn][i]", "cuBLASLt .* tokens "),
        ("gpt2", "embedding/rows.cu", "].position :", "].slot :", "look-up by position kernel"),
        ("qwen3", "attention/rope.cuh", "scales[head >= NUM_HEADS]", "scales[head < NUM_HEADS]", "attention kernel"),
        ("mistral", "attention/decode.cu", ">= hidden", "> hidden", "sliding-window attention kernel"),
        ("mistral", "attention/prefill.cuh", ">= num_visible", "> num_visible", "sliding-window attention kernel"),
        ("mixtral", "moe/matmul.cuh", "activate(gate) * up", "activate(up) * gate", "experts' fused GEMV kernel"),
        (
            "mixtral",
            "moe/routing.cu",
            "own[i].share * values[j]",
            "values[j] * (gridDim.x > 99 ? 1 : own[i].share)",
            "experts' grouped .*GEMM kernel",
        ),
        ("llama-yarn", "sampling/draw.cuh", "position * GOLDEN", "GOLDEN", "sampling kernel"),
    ],
)
def test_a_wrong_kernel_fails_the_start(tmp_path, plant, family, file, right, wrong, message):
    plant(file, right, wrong)
    with pytest.raises(ShardlineError, match=message) as raised:
        Driver(settings_for(write_family(tmp_path / "model", family), max_step_tokens=320))
    assert "disagrees with NumPy" in str(raised.value)


@pytest.mark.usefixtures("hopper", "tensorrt_keeps_nothing")
def test_a_wrong_persistent_gemv_fails_the_start(tmp_path, plant):
    """The other models here are too small for it."""
    plant("gemm/gemv.cu", "[token][row + 8]", "[token][row]")
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1}
    with pytest.raises(ShardlineError, match=r"persistent GEMV.* disagrees with NumPy .* 1 token "):
        Driver(settings_for(write_family(tmp_path / "model", "llama-yarn", **sizes), max_step_tokens=8))


def test_a_wrong_mlp_in_tensorrt_fails_the_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(NetworkOps, "silu", NetworkOps.tanh)
    with pytest.raises(ShardlineError, match=r"TensorRT disagrees with NumPy .* try another TensorRT version"):
        Driver(settings_for(tiny.folder, tensorrt_only=True, max_step_tokens=1))


@pytest.mark.parametrize(("family", "quantization"), [("gemma3", "fp8"), ("mixtral", None)])
def test_every_kernel_in_a_graph_has_been_checked(tmp_path, monkeypatch, family, quantization):
    folder = write_family(tmp_path / "model", family)
    adapters = (AdapterSettings("a", str(write_adapter(tmp_path / "adapter", folder, target_modules=["q_proj"]))),)
    assert_all_checked(
        monkeypatch, settings_for(folder, max_step_tokens=320, quantization=quantization, adapters=adapters)
    )


@pytest.mark.parametrize("method", ["lookup", "eagle3", "mtp"])
def test_every_kernel_of_speculation_has_been_checked(tmp_path, monkeypatch, method):
    folder, speculation = write_model(tmp_path, "qwen3.5", "none", **DELTA_NET)
    assert_all_checked(
        monkeypatch, settings_for(folder, max_step_tokens=8, max_running=2, speculation=speculation[method])
    )


def assert_all_checked(monkeypatch, settings):
    variants, launched, before_capture = {}, set(), set()
    make, launch, open_cache = Kernel.__init__, Kernel.__call__, CudaRunner.open_cache

    def making(kernel, gpu, cubin, name, pdl=False):
        variants[kernel] = (name, cubin)
        make(kernel, gpu, cubin, name, pdl)

    def launching(kernel, *arguments, **options):
        launched.add(variants[kernel])
        launch(kernel, *arguments, **options)

    def opening(*arguments):
        before_capture.update(launched)
        launched.clear()
        return open_cache(*arguments)

    monkeypatch.setattr(Kernel, "__init__", making)
    monkeypatch.setattr(Kernel, "__call__", launching)
    monkeypatch.setattr(CudaRunner, "open_cache", opening)
    with Driver(settings):
        assert len(launched) > 10
        assert [name for name, _ in launched - before_capture] == []


def test_a_gpu_that_has_no_rule_is_timed_once_and_tensorrt_keeps_what_it_wins(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "MEASURED", {})
    really_time, timings = autotune.time_dense_operations, []

    def time_with_a_slow_size(*arguments):
        timings.append(really_time(*arguments))
        return {size: autotune.DenseSeconds(1.0, 0.99 if size == 4 else 0.9) for size in timings[-1]}

    monkeypatch.setattr(autotune, "time_dense_operations", time_with_a_slow_size)
    for _ in range(2):
        requests = requests_for([range(3, 23), range(7, 9), range(5)])
        with Driver(settings_for(tiny.folder, max_step_tokens=8)) as driver:
            recorded, answers = driver.record_logits(), driver.ask(requests)
            assert "matmuls: skinny mma GEMM at 1 to 8 tokens, TensorRT at 4 tokens" in driver.rank.report.detail
        assert LogitsCheck(tiny.folder, "bfloat16").error_ratio(recorded, requests, answers) < 2
    [timed] = timings
    assert list(timed) == [1, 4, 8]
    assert all(0 < seconds < 1 for both in timed.values() for seconds in both)
