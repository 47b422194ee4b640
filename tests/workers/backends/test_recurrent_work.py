"""What can be shown of the recurrent kernels without a GPU: their work lists, and what they refuse."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.errors import InputError
from shardline.models.layer_configs import DeltaNet, Mamba
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import select_kernels
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.step.recurrent_work import RecurrentWork
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.decoders import decoder_of
from tests.support.checkpoints.shapes import plan_of


def lists_of(lengths, bucket):
    work = RecurrentWork(max_tokens=4096, num_slots=256)
    record = np.zeros(1, work.fields)
    work.write(plan_of([(5, length) for length in lengths], bucket), record)
    num_entries, num_runs, num_chunks = record["recurrent_counts"][0]
    entries = record["recurrent_entries"][0, :num_entries]
    return (
        entries[:num_runs].tolist(),
        entries[num_runs:, 3].tolist(),
        record["recurrent_chunks"][0, :num_chunks].tolist(),
    )


def test_long_runs_are_cut_into_chunks_and_the_other_entries_are_stepped_through():
    runs, stepped, chunks = lists_of([1, 17, 129, 16], bucket=192)
    assert runs == [[18, 2, 5, 129, 0, 0], [1, 1, 5, 17, 3, 0]]
    assert (stepped, chunks) == ([16, 1], [runs[0]] * 3 + [runs[1]])


def test_a_small_bucket_has_no_chunks():
    assert lists_of([1, 31], bucket=32) == ([], [31, 1], [])


def test_the_shortest_runs_are_stepped_through_when_the_chunks_have_no_room():
    runs, stepped, chunks = lists_of([20] * 150 + [1000], bucket=4096)
    assert (runs[0][3], len(runs), len(chunks), stepped) == (1000, 81, 96, [20] * 70)


def files_for(bucket, mixer):
    if isinstance(mixer, DeltaNet):
        decoder = decoder_of("llama", architecture="Qwen3_5ForCausalLM", delta_net=mixer)
    else:
        decoder = decoder_of("llama", architecture="NemotronHForCausalLM", mamba=mixer, mlp_layers=(1,))
    target = Target(decoder.shard, settings := ReplicaSettings("", "cuda"), 90)
    forward = replace(programs_of(settings, decoder).base.forward, buckets=[bucket])
    sources = select_kernels([forward], target, frozenset()).sources
    return sorted(each.file.removeprefix("recurrent/") for each in sources if each.file.startswith("recurrent/"))


def test_a_delta_net_is_one_kernel_in_a_small_step():
    assert files_for(32, DeltaNet((0,), 2, 4, 128, 128, 4)) == ["decode.cu"]
    assert files_for(32, Mamba((0,), 2, 8, 128, 64, 4)) == ["decode.cu", "gated_norm.cu"]


@pytest.mark.parametrize(
    ("mixer", "reason"),
    [
        (DeltaNet((0,), 2, 4, 96, 128, 4), "not 96 and 128"),
        (DeltaNet((0,), 2, 4, 128, 128, 1), "taps, not 1"),
        (Mamba((0,), 1, 64, 128, 64, 4), "2048 wide, not 4096"),
        (Mamba((0,), 2, 6, 128, 64, 4), "multiple of 4 heads, not 6"),
        (Mamba((0,), 64, 1024, 128, 128, 4), "so raise kv_cache.block_size"),
    ],
)
def test_other_shapes_are_refused_with_the_reason(mixer, reason):
    with pytest.raises(InputError, match=reason):
        files_for(32, mixer)
