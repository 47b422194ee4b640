"""Whole models with latent attention on the GPU, with the head sizes of the published ones."""

from dataclasses import replace
from itertools import product

import numpy as np

from shardline.models.sharding import Layout
from shardline.workers.settings import AdapterSettings
from tests.gpu.logits_check import LogitsCheck, answer_on, requests_for, settings_for
from tests.support.checkpoints.cache_kinds import write_config
from tests.support.checkpoints.families import write_adapter
from tests.support.checkpoints.quantized import write_quantized
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.pairs import Pair, paired
from tests.support.engine.processes import Replica

PUBLISHED = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
PUBLISHED |= {"hidden_size": 256, "q_lora_rank": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
PUBLISHED |= {"n_routed_experts": 24, "initializer_range": 0.05}
SPARSE = PUBLISHED | {"index_head_dim": 128, "index_topk": 48}
PROMPTS = [np.random.default_rng(length).integers(3, 500, length).tolist() for length in (100, 45, 3, 20)]
DEALT = Layout(2, expert_parallel=True, data_parallel_attention=True)
SMALL_STEPS = {"dtype": "bfloat16", "max_step_tokens": 32, "max_running": 8, "max_seq_len": 256}


def assert_close(folder, recorded, requests, answers, adapter=None):
    """Rounding changes the odd choice of an expert or a token, here as in transformers. So medians are compared."""
    assert LogitsCheck(folder, "bfloat16", adapter).error_ratio(recorded, requests, answers, np.median) < 2


def test_data_parallel_attention_with_and_without_an_adapter(tmp_path, num_gpus):
    folder = write_recent_family(tmp_path / "model", "deepseek-v3.2", **SPARSE)
    adapter = write_adapter(tmp_path / "adapter", folder, target_modules=["q_b_proj", "o_proj"], lora_alpha=2)
    settings = settings_for(folder, layout=DEALT, adapters=(AdapterSettings("tuned", str(adapter)),), **SMALL_STEPS)
    plain, tuned = requests_for(PROMPTS), [replace(each, adapter="tuned") for each in requests_for(PROMPTS * 2)[4:]]
    recorded, answers = answer_on(settings, num_gpus, plain + tuned)
    assert_close(folder, recorded, plain, answers[:4])
    assert_close(folder, recorded, tuned, answers[4:], adapter)


def test_data_parallel_attention_passes_the_precheck_both_ways(tmp_path, num_gpus):
    folder = write_config(tmp_path, "latent", **SPARSE)
    options = {"loads_weights": False, "random_weights": True, "transfers_kv": True, "gpus_per_rank": 0.3}
    alone = settings_for(folder, **options, **SMALL_STEPS)
    with paired(Replica(alone, "alone", num_gpus), Replica(replace(alone, layout=DEALT), "dealt", num_gpus, 1)) as pair:
        for each, transport in product((pair, Pair(pair.decode, pair.prefill)), ("ipc", "nccl")):
            report = each.precheck(transport=transport)
            assert (report.verdict, report.transport) == ("PASS", transport), report


def test_kimi_k2_is_within_twice_transformers_own_error(tmp_path, num_gpus):
    """It is DeepSeek-V3 with one group of experts."""
    write_recent_family(tmp_path, "deepseek-v3", **PUBLISHED, n_group=1, topk_group=1)
    recorded, answers = answer_on(settings_for(tmp_path, **SMALL_STEPS), num_gpus, requests := requests_for(PROMPTS))
    assert_close(tmp_path, recorded, requests, answers)


def test_a_block_fp8_checkpoint_gives_the_logits_of_its_values(tmp_path, num_gpus):
    original = write_recent_family(tmp_path / "original", "deepseek-v3.2", **SPARSE)
    quantized, plain = (each.folder for each in write_quantized(original, tmp_path, "block fp8"))
    recorded, answers = answer_on(settings_for(quantized, **SMALL_STEPS), num_gpus, requests := requests_for(PROMPTS))
    assert_close(plain, recorded, requests, answers)
