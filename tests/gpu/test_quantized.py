"""Whole models whose weights stay packed, against transformers with the same weights dequantised."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.quantizers import FORMATS, write_quantized
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.nn.weights import Weight
from shardline.models.sharding import Layout
from shardline.models.text.tokenizer import Tokenizer
from shardline.workers.backends.cuda import programs
from shardline.workers.settings import AdapterSettings
from tests.gpu.logits_check import LogitsCheck, answer_on, largest_error, requests_for, settings_for
from tests.support.checkpoints.families import write_adapter
from tests.support.checkpoints.saved import open_rank
from tests.support.engine.in_process import Driver
from tests.support.reference import transformers as reference

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
REQUESTS = requests_for([range(3, 100), range(7, 9)])


def write_pair(folder, format):
    """Returns a quantised checkpoint, and a plain one of the values that the CPU reads from it."""
    plain = reference.write_llama(folder / "plain", num_hidden_layers=2, head_dim=64, **SHAPE)
    config, tensors = Checkpoint(plain).read_json("config.json"), load_file(plain / "model.safetensors")
    decoder, reader, _ = open_rank(quantized := write_quantized(format, plain, config, tensors, folder / format))
    sources = (source for weight in decoder.weights() for source in weight.sources)
    save_file({each.name: reader.read(Weight((each,)), "float32") for each in sources}, plain / "model.safetensors")
    return quantized, plain


def test_awq_takes_an_adapter_on_ranks_that_cut_its_groups(tmp_path, num_gpus):
    quantized, plain = write_pair(tmp_path, "awq")
    adapters = (AdapterSettings("a", str(adapter := write_adapter(tmp_path / "adapter", plain))),)
    settings = settings_for(quantized, layout=Layout(2), adapters=adapters, max_step_tokens=16)
    recorded, answers = answer_on(settings, num_gpus, requests := [replace(each, adapter="a") for each in REQUESTS])
    assert LogitsCheck(plain, "bfloat16", adapter).error_ratio(recorded, requests, answers) < 2


@pytest.mark.parametrize(
    ("format", "name", "step_tokens", "tolerance"), [("gptq", "INT4", 16, 0.05), ("block-fp8", "block FP8", 128, 0.15)]
)
def test_weights_stay_as_small_as_their_file(tmp_path, format, name, step_tokens, tolerance):
    quantized, plain = write_pair(tmp_path, format)
    with Driver(settings_for(quantized, max_step_tokens=step_tokens)) as driver:
        recorded, answers, report = driver.record_logits(), driver.ask(REQUESTS), driver.rank.report
    assert f"with 10 matrices in {name};" in report.detail
    assert report.weight_bytes < 1.05 * (quantized / "model.safetensors").stat().st_size
    assert largest_error(reference.load_model(plain), recorded, REQUESTS, answers) < tolerance


@pytest.mark.parametrize("format", FORMATS)
def test_the_real_model_keeps_its_perplexity(smol, tmp_path, monkeypatch, format):
    """It reads most of the manual, so that an edit there hardly moves the result.

    Every step is padded to one size, which spares compiling the kernels of the others.
    """
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import perplexity

    for buckets in ("TOKEN_BUCKETS", "ROW_BUCKETS"):
        monkeypatch.setattr(programs, buckets, (256,))
    windows = perplexity.cut_windows(Tokenizer(smol).encode(perplexity.prose_of_docs(), add_special_tokens=False), 48)
    wide, packed, share_of_file = perplexity.measure_packed(smol, format, windows, tmp_path)
    assert abs(np.mean(packed) - np.mean(wide)) < 0.01 and share_of_file < 1.05
