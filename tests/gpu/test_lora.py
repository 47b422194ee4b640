"""The adapters' kernels against NumPy, and adapters that come and go against PEFT."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.lora.peft import content_digest
from shardline.workers.backends.cuda.self_check.lora import LoraTrial
from shardline.workers.requests import SamplingParams
from shardline.workers.settings import AdapterSettings, LoraSettings
from shardline.workers.step_plan import Admission
from tests.gpu.kernel_harness import NO_HISTORY, KernelHarness
from tests.gpu.logits_check import LogitsCheck, answer_on, requests_for, settings_for
from tests.support.checkpoints.families import write_adapter, write_family
from tests.support.checkpoints.shapes import plan_of, shard_of

RANKS = ((16, 16, 16), (3, 0, 40), (0, 0, 0), (64, 1, 17))


def step_of(entries, bucket):
    """An entry is an adapter's number and a count of tokens."""
    admissions = [Admission(slot, SamplingParams(), NO_HISTORY, 0, each) for slot, (each, _) in enumerate(entries)]
    return plan_of([(0, length) for _, length in entries], bucket, admissions=admissions)


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs"),
    [("bfloat16", 9224, (512, 128, 128)), ("float16", 72, (1000, 8, 72)), ("bfloat16", 1027, (3, 515, 33))],
)
def test_each_token_gets_its_own_adapter(each_generation, stream, dtype, inputs, outputs):
    harness = KernelHarness(stream, shard_of(), dtype)
    trial = LoraTrial(harness, inputs, outputs, RANKS)
    for entries, bucket in [
        ([(4, 1)], 1),
        ([(1, 33), (2, 33), (0, 1), (3, 33), (4, 33)], 133),
        ([(number % 5, 1) for number in range(7, 40)], 64),
        ([(2, 2), (0, 1)], 4),
    ]:
        for has_addend in (False, True):
            trial.check(step_of(entries, bucket), has_addend, harness.tolerance)


def test_a_slot_keeps_nothing_of_the_adapter_before_and_spares_its_neighbours(stream):
    harness = KernelHarness(stream, shard_of())
    trial = LoraTrial(harness, 64, (40, 40, 40), ((32, 32, 32),) * 3)
    for ranks in ((0, 5, 0), (0, 0, 0), (32, 17, 32)):
        trial.load(2, ranks)
        trial.check(step_of([(1, 2), (2, 3), (3, 2)], 8), has_addend=False)


def test_three_adapters_and_the_plain_model_share_two_slots(tmp_path):
    base = write_family(tmp_path / "model", "phi3", num_hidden_layers=2)
    options = [{"r": 3}, {"r": 20}, {"target_modules": ["down_proj"], "layers_to_transform": [1]}]
    folders = [write_adapter(tmp_path / str(seed), base, seed, **own) for seed, own in enumerate(options)]
    sources = [AdapterSettings(each.name, str(each), digest=content_digest(each)) for each in folders]
    prompts = np.random.default_rng(0).integers(3, 500, (4, 40))
    requests = [replace(each, adapter=own) for each, own in zip(requests_for(prompts), [*sources, None], strict=True)]
    recorded, answers = answer_on(settings_for(base, lora=LoraSettings(2, 24)), 1, requests)
    for asked, answer, folder in zip(requests, answers, [*folders, None], strict=True):
        assert LogitsCheck(base, "bfloat16", folder).error_ratio(recorded, [asked], [answer]) < 2
