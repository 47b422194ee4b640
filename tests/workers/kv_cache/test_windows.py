"""Models with sliding windows give transformers' logits, although their blocks are freed and used again."""

from contextlib import ExitStack

import numpy as np
import pytest

from shardline.workers.settings import SpeculationSettings
from tests.support.checkpoints.families import WINDOW, write_draft, write_family
from tests.support.engine import faults
from tests.support.engine.in_process import logits_behind, request
from tests.support.engine.pairs import paired, start
from tests.support.reference import transformers as reference

PROMPT = np.random.default_rng(0).integers(3, 500, 8 * WINDOW + 7).tolist()
SLIDING, FULL = "sliding_attention", "full_attention"
# Gemma's groups are layers 1 and 4, 0 and 3, and 2 and 5, so a pipeline stage holds unequal numbers of them.
MODELS = {
    "gemma3": {"num_hidden_layers": 6, "head_dim": 64, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING]},
    "mistral": {},
}
# The cache is too small for one request to keep all its tokens in every layer, or for all requests to run together.
TIGHT = {"gemma3": 176, "mistral": 96}
# By name: the options of the prefill replica, if there is one, those of the other, and a counter that must have moved.
CASES = {
    "prefix hits": (None, {}, "cached_prompt_tokens"),
    "preemption": (None, {"max_kv_tokens": TIGHT}, "preemptions"),
    "speculation": (None, {"speculation": True}, "accepted_tokens"),
    "pipeline stages": (None, {"pp": 3}, "cached_prompt_tokens"),
    "pools of unequal TP": ({"tp": 2}, {"pp": 2}, "transfers_completed"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_family(tmp_path_factory.mktemp(name), name, **changes) for name, changes in MODELS.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", MODELS)
def test_logits_far_past_the_window(folders, tmp_path, name, case):
    folder, (of_prefill, options, counter) = folders[name], CASES[case]
    options = {"max_step_tokens": 16, **options}
    if "max_kv_tokens" in options:
        options["max_kv_tokens"] = TIGHT[name]
    if "speculation" in options:
        options["speculation"] = SpeculationSettings(
            draft=str(write_draft(tmp_path, folder, spread=0.001)), adaptive=False
        )
    rounds = [
        [request(PROMPT, 20, seed=1)],
        [request([*PROMPT[:150], 7, 8], 30, seed=2), request(PROMPT, 3, seed=3)],
        [request([token] * 9, 3 * WINDOW, seed=token) for token in range(4, 9)],
    ]
    model, replica = reference.load_model(folder), start(folder, "decode", **options)
    with ExitStack() as stack:
        pair = None
        if of_prefill is None:
            stack.enter_context(replica)
        else:
            pair = stack.enter_context(paired(start(folder, "prefill", max_step_tokens=16, **of_prefill), replica))
            assert pair.precheck().verdict == "PASS"
        fetch_logits = replica.record_logits()
        for asked in rounds:
            asked = pair.run_prefill(asked)[1] if pair else asked
            answers, recorded = replica.ask(asked), fetch_logits()
            for each, answer in zip(asked, answers, strict=True):
                assert each.num_generated + len(answer.token_ids) == each.max_tokens
                expected = reference.logits_for(model, each, answer)
                np.testing.assert_allclose(logits_behind(recorded, each, answer), expected, atol=1e-3)
        load = replica.load()
        assert getattr(load, counter) > 0
        assert (load.blocks_in_use, load.transfers_failed) == (0, 0)


@pytest.fixture(scope="module")
def gemma_pair(folders):
    with paired(start(folders["gemma3"], "prefill"), start(folders["gemma3"], "decode")) as pair:
        yield pair


@pytest.mark.parametrize(("group", "layer"), [(0, 4), (1, 3), (2, 5)])
def test_the_precheck_finds_a_fault_in_each_group(gemma_pair, group, layer):
    gemma_pair.decode.on(0, faults.flip_one_bit, group)
    report = gemma_pair.precheck()
    gemma_pair.decode.on(0, faults.mend)
    assert report.verdict == "MISMATCH"
    assert f"layer {layer}, V of head 1, token 5, element 9" in report.detail
    assert f"of cache group {group}." in report.detail


def test_only_the_blocks_that_a_window_needs_travel(gemma_pair):
    assert gemma_pair.precheck().verdict == "PASS"
    gemma_pair.prefill.on(0, faults.delay, "pack", 0)
    gemma_pair.generate([request(PROMPT, 2)])
    assert gemma_pair.prefill.on(0, faults.blocks_packed) == [13, 2, 2]
    gemma_pair.wait_until_no_block_is_in_use()
