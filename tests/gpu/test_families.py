"""Every family, and adapters, on the GPU, against transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.sharding import Layout
from shardline.workers.settings import AdapterSettings
from tests.gpu.logits_check import LogitsCheck, answer_on, requests_for, settings_for
from tests.support.checkpoints.cpu_families import LONGROPE, write_cpu_family
from tests.support.checkpoints.families import FAMILIES, WINDOW, write_adapter, write_family

# The first takes two steps and ends past the window, and the second crosses it while decoding.
LONG = np.random.default_rng(0).integers(3, 500, 4 * WINDOW + 7).tolist()
LONG[40] = LONG[41] = LONG[70] = 2  # N-grams begin anew at this token.
PROMPTS = [LONG, LONG[5:WINDOW], LONG[-3:]]

DELTA_NET = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
SPARSE_DELTA_NET = DELTA_NET | {"indexer_head_dim": 64}
LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
MAMBA = {"head_dim": 64, "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512}
LONG_FACTORS = {key: np.repeat(LONGROPE[key], 8).tolist() for key in ("short_factor", "long_factor")}
# Every answer outgrows the original context, so transformers takes the long factors too.
PHI4 = {
    "hidden_size": 512,
    "head_dim": 128,
    "rope_parameters": LONGROPE | LONG_FACTORS,
    "original_max_position_embeddings": 8,
}
# By name: the family, and what gives it heads that the kernels take.
RECENT = {
    "qwen3.5": ("qwen3.5", DELTA_NET),
    "qwen3.5-moe": ("qwen3.5-moe", DELTA_NET | {"num_experts": 8, "shared_expert_intermediate_size": 32}),
    "qwen3-next": ("qwen3-next", DELTA_NET),
    "qwen4": ("qwen4", SPARSE_DELTA_NET),
    "qwen4-moe": ("qwen4-moe", SPARSE_DELTA_NET),
    "gpt-oss": ("gpt-oss", {"head_dim": 64}),
    "deepseek-v3": ("deepseek-v3", LATENT | {"n_routed_experts": 24}),
    "deepseek-v3.2": ("deepseek-v3.2", LATENT | {"n_routed_experts": 24, "index_head_dim": 32}),
    "glm-4.7-flash": ("glm-4.7-flash", LATENT | {"n_routed_experts": 16}),
    "gemma4": ("gemma4-moe", GEMMA4 | {"enable_moe_block": False}),
    "gemma4-moe": ("gemma4-moe", GEMMA4),
    "gemma4-e": ("gemma4-e", GEMMA4),
    "nemotron-h": ("nemotron-h", MAMBA),
    "nemotron-latent": ("nemotron-latent", MAMBA),
    "phi4-mini": ("phi4-mini", PHI4),
}


def short(value):
    return f"tp{value.tp}pp{value.pp}{'ep' * value.expert_parallel}" if isinstance(value, Layout) else None


@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        *((name, "bfloat16", Layout()) for name in FAMILIES),
        *((name, "bfloat16", Layout(2)) for name in ("qwen2", "gemma3", "gpt2", "qwen3-moe")),
        *((name, "float16", Layout()) for name in ("phi3", "gpt2", "qwen3-moe")),
        ("mixtral", "bfloat16", Layout(2, expert_parallel=True)),
        ("gemma3", "bfloat16", Layout(pp=2)),
    ],
    ids=short,
)
def test_logits_are_within_twice_transformers_own_error(tmp_path, num_gpus, name, dtype, layout):
    folder = write_family(tmp_path, name, **({"hidden_size": 384, "head_dim": 96} if name == "phi3" else {}))
    requests = requests_for(PROMPTS)
    recorded, answers = answer_on(settings_for(folder, dtype=dtype, layout=layout), num_gpus, requests)
    # Rounding sends the odd token to another expert, here as in transformers, and one such token would decide a sum.
    summarise = np.median if name in ("mixtral", "qwen3-moe") else np.sum
    assert LogitsCheck(folder, dtype).error_ratio(recorded, requests, answers, summarise) < 2


@pytest.mark.parametrize("layout", [Layout(), Layout(2), Layout(pp=2)], ids=short)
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
    family, changes = RECENT[name]
    write_cpu_family(folder, family, **changes)
    requests = requests_for(PROMPTS)
    recorded, answers = answer_on(settings_for(folder, dtype="bfloat16", **options), num_gpus, requests)
    config = Checkpoint(folder).config
    # Rounding changes the odd choice of experts or keys. The upper quartile still shows a fault in one of the requests.
    summarise = partial(np.quantile, q=(0.5, 0.75)) if config.experts or config.indexer else np.sum
    assert LogitsCheck(folder, "bfloat16").error_ratio(recorded, requests, answers, summarise) < 2


@pytest.mark.parametrize("name", RECENT)
def test_a_recent_family_is_within_twice_transformers_own_error(tmp_path, num_gpus, name):
    check_recent_family(tmp_path, num_gpus, name)


@pytest.mark.parametrize(("name", "layout"), [("qwen4-moe", Layout(2, 2)), ("gemma4-e", Layout(pp=2))], ids=short)
def test_a_recent_family_on_several_ranks(tmp_path, num_gpus, name, layout):
    check_recent_family(tmp_path, num_gpus, name, layout=layout)


@pytest.mark.parametrize("name", ["qwen4-moe", "gemma4-e"])
def test_a_recent_family_with_tensorrt_only(tmp_path, num_gpus, name):
    """Between them, these two have every dense operation of a decoder."""
    check_recent_family(tmp_path, num_gpus, name, tensorrt_only=True, max_running=4, max_step_tokens=4)
