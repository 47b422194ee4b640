"""What can be shown of the recurrent kernels without a GPU: their work lists, and what they refuse."""

import numpy as np

from shardline.workers.backends.cuda.step.recurrent_work import RecurrentWork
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
    assert runs == [[18, 2, 5, 129, 0], [1, 1, 5, 17, 3]]
    assert (stepped, chunks) == ([16, 1], [runs[0]] * 3 + [runs[1]])


def test_a_small_bucket_has_no_chunks():
    assert lists_of([1, 31], bucket=32) == ([], [31, 1], [])


def test_the_shortest_runs_are_stepped_through_when_the_chunks_have_no_room():
    runs, stepped, chunks = lists_of([20] * 150 + [1000], bucket=4096)
    assert (runs[0][3], len(runs), len(chunks), stepped) == (1000, 81, 96, [20] * 70)
