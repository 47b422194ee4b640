"""Every family, and adapters, on the GPU, against transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.sharding import Layout
from shardline.workers.settings import AdapterSettings
from tests.gpu.logits_check import LogitsCheck, answer_on, layout_id, requests_for, settings_for
from tests.support.checkpoints.families import FAMILIES, WINDOW, write_adapter, write_family
from tests.support.checkpoints.gpu_shapes import GPU_SHAPES
from tests.support.checkpoints.recent_families import write_recent_family

# The first takes two steps and ends past the window, and the second crosses it while decoding.
LONG = np.random.default_rng(0).integers(3, 500, 4 * WINDOW + 7).tolist()
LONG[40] = LONG[41] = LONG[70] = 2  # N-grams begin anew at this token.
PROMPTS = [LONG, LONG[5:WINDOW], LONG[-3:]]


@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        *((name, "bfloat16", Layout()) for name in FAMILIES),
        *((name, "bfloat16", Layout(2)) for name in ("qwen2", "gemma3", "gpt2", "qwen3-moe")),
        *((name, "float16", Layout()) for name in ("phi3", "gpt2", "qwen3-moe")),
        ("mixtral", "bfloat16", Layout(2, expert_parallel=True)),
        ("gemma3", "bfloat16", Layout(pp=2)),
    ],
    ids=layout_id,
)
def test_logits_are_within_twice_transformers_own_error(tmp_path, num_gpus, name, dtype, layout):
    folder = write_family(tmp_path, name, **({"hidden_size": 384, "head_dim": 96} if name == "phi3" else {}))
    requests = requests_for(PROMPTS)
    recorded, answers = answer_on(settings_for(folder, dtype=dtype, layout=layout), num_gpus, requests)
    # Rounding sends the odd token to another expert, here as in transformers, and one such token would decide a sum.
    summarise = np.median if name in ("mixtral", "qwen3-moe") else np.sum
    assert LogitsCheck(folder, dtype).error_ratio(recorded, requests, answers, summarise) < 2


@pytest.mark.parametrize("layout", [Layout(), Layout(2), Layout(pp=2)], ids=layout_id)
def test_adapters_share_a_batch_with_the_plain_model(tiny, tmp_path, num_gpus, layout):
    folders = {
        "everywhere": write_adapter(tmp_path / "everywhere", tiny.folder, r=3),
        "sparse": write_adapter(
            tmp_path / "sparse", tiny.folder, 1, target_modules=["v_proj"], layers_to_transform=[3]
        ),
    }
    adapters = tuple(AdapterSettings(name, str(folder)) for name, folder in folders.items())
    requests = [replace(each, adapter=name) for each, name in zip(requests_for(PROMPTS), [*folders, None], strict=True)]
    recorded, answers = answer_on(settings_for(tiny.folder, adapters=adapters, layout=layout), num_gpus, requests)
    for asked, answer in zip(requests, answers, strict=True):
        assert (
            LogitsCheck(tiny.folder, "bfloat16", folders.get(asked.adapter)).error_ratio(recorded, [asked], [answer])
            < 2
        )


def check_recent_family(folder, num_gpus, name, **options):
    family, changes = GPU_SHAPES[name]
    write_recent_family(folder, family, **changes)
    requests = requests_for(PROMPTS)
    recorded, answers = answer_on(settings_for(folder, dtype="bfloat16", **options), num_gpus, requests)
    config = Checkpoint(folder).config
    # Rounding changes the odd choice of experts or keys. The upper quartile still shows a fault in one of the requests.
    summarise = partial(np.quantile, q=(0.5, 0.75)) if config.experts or config.indexer else np.sum
    assert LogitsCheck(folder, "bfloat16").error_ratio(recorded, requests, answers, summarise) < 2


@pytest.mark.parametrize("name", GPU_SHAPES)
def test_a_recent_family_is_within_twice_transformers_own_error(tmp_path, num_gpus, name):
    check_recent_family(tmp_path, num_gpus, name)


@pytest.mark.parametrize(("name", "layout"), [("qwen4-moe", Layout(2, 2)), ("gemma4-e", Layout(pp=2))], ids=layout_id)
def test_a_recent_family_on_several_ranks(tmp_path, num_gpus, name, layout):
    check_recent_family(tmp_path, num_gpus, name, layout=layout)


@pytest.mark.parametrize("name", ["qwen4-moe", "gemma4-e"])
def test_a_recent_family_with_tensorrt_only(tmp_path, num_gpus, name):
    """Between them, these two have every dense operation of a decoder."""
    check_recent_family(tmp_path, num_gpus, name, tensorrt_only=True, max_running=4, max_step_tokens=4)
