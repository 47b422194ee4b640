"""The FP8 KV cache on the CPU, and what is refused."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shardline.models.errors import InputError
from shardline.models.quantization.fp8 import E4M3
from shardline.workers.backends.cpu.kv_pool import CpuPool
from shardline.workers.backends.cuda.kv.pool import GpuPool
from shardline.workers.kv_cache.dtype import from_kv_dtype, to_kv_dtype
from shardline.workers.kv_transfer.precheck_pattern import Label, fill
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.families import write_family
from tests.support.checkpoints.fp8 import with_kv_scales
from tests.support.checkpoints.shapes import shard_of
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.reference import transformers as reference


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.001, "v_proj.v_scale": 0.0003}], ids=["plain", "scaled"])
def test_logits_are_those_of_transformers_with_keys_and_values_rounded(tiny, tmp_path, scales):
    """The checkpoint has scales for layer 1, which are so small that many cells saturate."""
    import torch
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, layer, *rest, **options):
            pairs = zip((keys, values), scales.values() if scales and layer == 1 else (1, 1), strict=True)
            rounded = ((each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for each, scale in pairs)
            return super().update(*rounded, layer, *rest, **options)

    with Driver(
        ReplicaSettings(str(with_kv_scales(tiny.folder, tmp_path, scales)), "cpu", kv_dtype="fp8", max_step_tokens=16)
    ) as driver:
        recorded = driver.record_logits()
        [answer] = driver.ask([asked := request(range(5, 45), 6, seed=1)])
        assert {view.cells.itemsize for view in driver.rank.runner.pool.views.values()} == {1}
    model, tokens = reference.load_model(tiny.folder), [*range(5, 45), *answer.token_ids[:-1]]
    with torch.no_grad():
        rounded = model(torch.tensor([tokens]), past_key_values=RoundingCache()).logits[0, -6:].numpy()
    got, unrounded = logits_behind(recorded, asked, answer), reference.logits_of(model, tokens)[-6:]
    assert np.linalg.norm(got - rounded) < 0.3 * np.linalg.norm(unrounded - rounded)


def test_values_beyond_the_range_saturate():
    values = np.array([465, -1e30, np.inf, 0.3, 2**-9], np.float32)
    assert from_kv_dtype(to_kv_dtype(values, E4M3)).tolist() == [448, -448, 448, 0.3125, 2**-9]


def test_the_precheck_fills_fp8_cells_with_numbers():
    pool = CpuPool(shard_of(), ReplicaSettings("", "cpu", kv_dtype="fp8"), 1)
    fill(pool, {0: Label(group=0, seed=7)})
    bits = pool.memory
    assert len(np.unique(bits)) == 128
    assert np.isfinite(from_kv_dtype(bits.view(E4M3))).all()


def test_huge_key_biases_are_refused_by_name(tmp_path):
    path = write_family(tmp_path, "qwen2") / "model.safetensors"
    settings, tensors = ReplicaSettings(str(tmp_path), "cpu", kv_dtype="fp8"), load_file(path)
    tensors["model.layers.1.self_attn.q_proj.bias"][3] = 300
    save_file(tensors, path)
    with Driver(settings) as driver:
        assert len(driver.ask([request([1, 2, 3], 2)])[0].token_ids) == 2
    tensors["model.layers.1.self_attn.k_proj.bias"][3] = -170
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"layers.1.self_attn.k_proj.bias adds up to 170 .* Leave kv_cache.dtype out"):
        Driver(settings)


def test_a_kv_scale_of_zero_is_refused_by_name(tiny, tmp_path):
    with pytest.raises(InputError, match=r"layers.1.self_attn.kv_scale is 0.0, which cannot scale a KV cache"):
        Driver(ReplicaSettings(str(with_kv_scales(tiny.folder, tmp_path, {"kv_scale": 0})), "cpu", kv_dtype="fp8"))


def test_a_gpu_without_fp8_is_refused_by_name():
    ampere = SimpleNamespace(name="NVIDIA A100", capability=80)
    with pytest.raises(InputError, match=r"needs compute capability 8.9 or more, and NVIDIA A100 has 8.0"):
        GpuPool(ampere, shard_of(), ReplicaSettings("", "cuda", kv_dtype="fp8"), 1)
