"""The guesses that heads and draft models make on the GPU are those that NumPy makes from scratch."""

from dataclasses import replace

import pytest

from shardline.models.errors import ShardlineError
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from tests.support.checkpoints.gpu_shapes import GPU_SHAPES, SPARSE_DELTA_NET
from tests.support.checkpoints.vision import mrope
from tests.support.engine.in_process import Driver
from tests.support.engine.pairs import paired
from tests.support.engine.processes import Replica
from tests.support.reference.guesses import (
    assert_guesses_are_right,
    record_guesses,
    recorded_guesses,
    varied_requests,
    with_adapter_and_picture,
    write_with_drafter,
)

SMALL = {"dtype": "float16", "max_kv_tokens": 1024, "max_step_tokens": 40, "max_running": 8, "gpus_per_rank": 0.2}
TOLERANCE = 0.03
FP8_TOLERANCE = 0.25
"""Unless quantization is "none", a head's logits come from an FP8 copy of their weight."""
UNROUNDED = {"quantization": "none"}
MAX_TOKENS = 20


def settings_for(folder, drafter, **options):
    _, shape = GPU_SHAPES.get(drafter, (drafter, {}))
    model, speculation = write_with_drafter(folder, drafter, **shape)
    return ReplicaSettings(str(model), "cuda", speculation=speculation, max_seq_len=256, **SMALL | options)


def assert_right(settings, load, recorded, requests, answers):
    assert load.guessed_tokens > load.accepted_tokens > 5
    head = settings.speculation.head
    tolerance = FP8_TOLERANCE if head and settings.quantization != "none" else TOLERANCE
    assert_guesses_are_right(settings, recorded, requests, answers, tolerance, most_wrong=2 if head == "mtp" else 0)


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("eagle3", UNROUNDED),
        ("qwen3.5-moe", {}),
        ("draft", {}),
        ("deepseek-v3.2", UNROUNDED),
        ("qwen4", UNROUNDED),
        ("eagle3", {"kv_dtype": "fp8"}),
    ],
    ids=["eagle3", "qwen3.5", "draft", "deepseek", "qwen4", "fp8"],
)
def test_on_one_rank(tmp_path, drafter, options):
    settings, requests = settings_for(tmp_path, drafter, **options), varied_requests(MAX_TOKENS)
    with Driver(settings) as driver:
        record_guesses(driver)
        answers = driver.ask(requests)
        assert_right(settings, driver.rank.load(), recorded_guesses(driver), requests, answers)


@pytest.mark.parametrize(
    ("drafter", "layout"),
    [("eagle3", Layout(2, 2)), ("draft", Layout(2)), ("deepseek-v3", Layout(2, data_parallel_attention=True))],
    ids=["eagle3", "draft", "data-parallel"],
)
def test_on_several_ranks(tmp_path, num_gpus, drafter, layout):
    settings, requests = settings_for(tmp_path, drafter, layout=layout, **UNROUNDED), varied_requests(MAX_TOKENS)
    last_stage = range(layout.size - layout.tp, layout.size)
    with Replica(settings, num_gpus=num_gpus) as replica:
        for rank in last_stage:
            replica.on(rank, record_guesses)
        answers = replica.ask(requests)
        first, second = (replica.on(rank, recorded_guesses) for rank in last_stage)
        assert_right(settings, replica.load(), first, requests, answers)
    both = first.keys() & second.keys()  # Either may still have been at its last step.
    assert len(both) > MAX_TOKENS // 2 and all(first[key] == second[key] for key in both)


def test_with_an_adapter_and_after_a_picture(tmp_path):
    settings, requests = with_adapter_and_picture(tmp_path, SPARSE_DELTA_NET | mrope(3, 3, 2))
    settings = replace(settings, device="cuda", max_seq_len=256, **SMALL | UNROUNDED)
    with Driver(settings) as driver:
        record_guesses(driver)
        answers = driver.ask(requests)
        assert_right(settings, driver.rank.load(), recorded_guesses(driver), requests, answers)


def test_a_heads_cache_is_filled_by_a_prefill_replica(tmp_path, num_gpus):
    settings = settings_for(tmp_path, "eagle3", transfers_kv=True, **UNROUNDED)
    prefill = replace(settings, speculation=replace(settings.speculation, max_tokens=0), decode_guesses=3)
    with paired(Replica(prefill, "prefill", num_gpus), Replica(settings, "decode", num_gpus, 1)) as pair:
        assert pair.precheck(transport="host").verdict == "PASS"
        pair.decode.on(0, record_guesses)
        _, requests = pair.run_prefill(varied_requests(MAX_TOKENS))
        answers = pair.decode.ask(requests)
        assert pair.decode.load().computed_prompt_tokens == 0
        assert_right(settings, pair.decode.load(), pair.decode.on(0, recorded_guesses), requests, answers)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "is_head"),
    [
        ("passes.cu", "entry.position + 1 + pass", "entry.position + pass", False),
        ("passes.cu", "features.of_step + u64(entry.row)", "features.of_step + u64(row)", True),
        ("shift.cu", "sampled_ids[~id]", "sampled_ids[-id]", True),
    ],
    ids=["the noise", "the features", "the draws"],
)
def test_the_check_at_start_finds_a_fault(tiny, stream, plant, file, right, wrong, is_head):
    from shardline.workers.backends.cuda.graph.launch import LaunchContext
    from shardline.workers.backends.cuda.self_check.drafting import check_passes, check_shift
    from shardline.workers.backends.cuda.speculation.passes import DraftLogits

    plant(f"speculation/{file}", right, wrong)
    shard, settings = ModelShard.whole(tiny.config), ReplicaSettings(str(tiny.folder), "cuda")
    context = LaunchContext(stream, shard, replace(settings, speculation=SpeculationSettings(draft="any")))
    with pytest.raises(ShardlineError, match="drafting kernel"):
        check_shift(context)
        check_passes(context, DraftLogits(shard.config.vocab_size, shard.vocabulary_stride), is_head)
