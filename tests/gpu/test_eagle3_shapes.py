"""EAGLE-3 drafts whose layer is unlike their model's make NumPy's guesses on the GPU."""

import pytest

from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.draft_heads import write_eagle3
from tests.support.checkpoints.gpu_shapes import GPU_SHAPES
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.in_process import Driver
from tests.support.reference.guesses import assert_guesses_are_right, record_guesses, varied_requests

FP8_TOLERANCE = 0.25
WIDER = {"model_type": "qwen3", "hidden_size": 96, "head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
DRAFTS = {
    "gpt-oss": {"layer": {"use_sliding_window": True, "sliding_window": 9}, "norm_before_fc": True},
    "qwen3.5": {"form": "speculators", "layer": WIDER, "target_hidden_size": 64, "fc_norm": True, "norm_output": True},
    "deepseek-v3": {"form": "torch", "eagle_config": {"use_aux_hidden_state": False}, "draft_vocab_size": 509},
}


@pytest.mark.parametrize("name", DRAFTS)
def test_guesses_are_those_of_numpy(tmp_path, name):
    model = write_recent_family(tmp_path / "model", name, **GPU_SHAPES[name][1])
    draft = write_eagle3(tmp_path / "draft", model, **DRAFTS[name])
    speculation = SpeculationSettings(max_tokens=2, draft=str(draft), head="eagle3", adaptive=False)
    small = {"max_seq_len": 256, "max_kv_tokens": 4096, "max_step_tokens": 40, "max_running": 8, "gpus_per_rank": 0.2}
    settings = ReplicaSettings(str(model), "cuda", dtype="float16", speculation=speculation, **small)
    with Driver(settings) as driver:
        record_guesses(driver)
        answers = driver.ask(requests := varied_requests(10))
        assert_guesses_are_right(settings, driver.guesses, requests, answers, FP8_TOLERANCE)
