"""Each kernel against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.workers.backends.cpu.sampling import sample, score
from shardline.workers.backends.cuda.kernels.embedding.launch import gather_head_rows
from shardline.workers.backends.cuda.runtime.driver import Gpu
from shardline.workers.backends.cuda.weights import fill_random
from shardline.workers.requests import SamplingParams
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.step_plan import IN_FLIGHT, NON_FINITE, Admission, LogprobsPlan
from tests.gpu.kernel_harness import NO_HISTORY, KernelHarness
from tests.support.checkpoints.shapes import plan_of, shard_of
from tests.support.reference.distributions import SAMPLINGS, assert_drawn_from, exact_probabilities


@pytest.fixture(autouse=True)
def few_patches_at_a_time(monkeypatch):
    monkeypatch.setattr("shardline.workers.backends.cuda.step.buffers.MAX_PATCHES", 1000)


def admit(samplings, history=NO_HISTORY, prompt_length=0):
    return [
        Admission(slot, sampling, history, prompt_length, penalty_row=2 - slot if sampling.adjusts_logits else None)
        for slot, sampling in enumerate(samplings)
    ]


def test_embedding_takes_own_ids_and_fed_back_ones(stream):
    harness = KernelHarness(stream, shard_of(tp=2, rank=1))
    own, hidden_size = harness.shard.vocabulary, harness.shard.config.hidden_size
    table = harness.normal(len(own), hidden_size)
    harness.gpu.write(harness.context.step.slots.last_sampled, np.array([0, own[7]], np.int32))
    harness.begin(plan_of([(0, 3), (9, 1)], token_ids=[own[0], own[0] - 1, own[-1], IN_FLIGHT]))
    expected = np.zeros((8, hidden_size), np.float32)
    expected[[0, 2, 3]] = table[[0, -1, 7]]
    assert (harness.run("embed", expected.shape, harness.weight(table)) == expected).all()

    gathered, whole = (harness.gpu.upload(rows.astype(harness.element)) for rows in (0 * expected, expected))
    gather_head_rows(harness.context, 4, gathered, whole, hidden_size)()
    assert (harness.gpu.read(gathered, (2, hidden_size), harness.element) == expected[[2, 3]]).all()


def test_random_weights_have_the_asked_spread(stream):
    harness, count = KernelHarness(stream, shard_of()), 1_000_003
    values = harness.gpu.allocate(2 * count)
    fill_random(harness.context, values, count, 7, 1.0, 0.25)
    got = harness.gpu.read(values, (count,), harness.element).astype(np.float64)
    assert (got.mean(), got.std()) == pytest.approx((1.0, 0.25), abs=0.002)


@pytest.mark.parametrize(("vocab_size", "tp"), [(128_256, 1), (50_257, 3)])
def test_sampling_picks_what_numpy_picks(stream, vocab_size, tp):
    harness = KernelHarness(stream, shard_of(tp=tp, vocab_size=vocab_size))
    kinds = [
        SamplingParams(),
        SamplingParams(temperature=1.0, top_k=1),
        SamplingParams(temperature=2.0, top_p=1e-9),
        *SAMPLINGS,
    ]
    samplings = [replace(kinds[row % len(kinds)], seed=2**64 - 1 - row) for row in range(128)]
    logits, positions = (harness.normal(128, vocab_size) * 3).astype(harness.element), list(range(1, 129))
    logits[0, [vocab_size - 1, 77]] = 50  # Of equal logits, the lowest id wins.
    logits[8, 5], logits[9, vocab_size - 1] = np.nan, np.inf
    expected = [
        sample(*each, None, at) for *each, at in zip(logits.astype(np.float32), samplings, positions, strict=True)
    ]
    assert (expected[0], expected[8], expected[9]) == (77, NON_FINITE, NON_FINITE)
    assert harness.sample(logits, admit(samplings), positions).tolist() == expected


def test_penalties_follow_the_tokens_sampled_on_the_device(stream):
    harness = KernelHarness(stream, shard_of(vocab_size=1001))
    samplings = [
        SamplingParams(repetition_penalty=1.7),
        SamplingParams(presence_penalty=0.83),
        SamplingParams(frequency_penalty=0.37, logit_bias=((1000, 4.5), (3, -100.0))),
    ]
    logits = np.repeat(harness.normal(1, 1001), 3, axis=0)
    history = np.argsort(-logits[0].astype(np.float32))[[0, 2, 1, 1, 3]].astype(np.int32)
    for _ in range(2):  # The second request in a slot must not inherit the first one's counts.
        admissions = admit(samplings, history, 2)
        counts = [penalty_state(admission, 1001) for admission in admissions]
        for step in range(20):
            got = harness.sample(logits, () if step else admissions)
            for row, sampling in enumerate(samplings):
                assert got[row] == sample(logits[row].astype(np.float32), sampling, counts[row], 5)
                counts[row][got[row]] += 1


def test_draws_follow_the_exact_distribution(stream):
    harness = KernelHarness(stream, shard_of(vocab_size=50), "float16", num_slots=2048)
    logits = harness.normal(50)
    for sampling in SAMPLINGS:
        admissions = admit([replace(sampling, seed=seed) for seed in range(2048)])
        rows = np.tile(logits, (2048, 1))
        draws = [harness.sample(rows, admissions, [position] * 2048) for position in range(1, 9)]
        assert_drawn_from(np.concatenate(draws), exact_probabilities(logits.astype(np.float32), sampling))


def test_masks_and_logprobs_match_numpy(stream):
    harness = KernelHarness(stream, shard_of(tp=3, vocab_size=50_257))
    logits = (harness.normal(6, 50_257) * 3).astype(harness.element)
    samplings = [replace(SAMPLINGS[row % 3], seed=row) for row in range(4)] + [SamplingParams()] * 2
    masked, masks = np.array([1, 2, 5], np.int32), harness.random.integers(0, 2**32, (3, 1571), np.uint32)
    masks[1] = np.eye(1, 1571, 1570, np.uint32)  # One token alone.
    rows, ids = np.array([5, 0, 3], np.int32), np.array([IN_FLIGHT, 50_256, IN_FLIGHT], np.int32)
    logprobs = LogprobsPlan(NO_HISTORY, rows, ids, 20, rows, rows)
    got = harness.sample(logits, admit(samplings), masks=masks, masked=masked, logprobs=logprobs)

    wide, mask_of = logits.astype(np.float32), dict(zip(masked, masks, strict=True))
    assert got.tolist() == [sample(wide[row], samplings[row], None, 5, mask_of.get(row)) for row in range(6)]
    assert got[2] == 1570 * 32
    expected = score(wide[rows], np.where(ids == IN_FLIGHT, got[rows], ids), 20)
    assert (harness.scores.top_ids == expected.top_ids).all()
    np.testing.assert_allclose(harness.scores.logprobs, expected.logprobs, atol=1e-4)
    np.testing.assert_allclose(harness.scores.top_logprobs, expected.top_logprobs, atol=1e-4)


def test_memory_is_counted_for_the_whole_process_until_it_is_freed(stream):
    before, other = stream.gpu.allocated_bytes, Gpu(0)
    other.allocate(1000)
    assert stream.gpu.allocated_bytes == other.allocated_bytes == before + 1000
    other.close()
    assert stream.gpu.allocated_bytes == before


def test_a_launch_that_does_not_fit_the_kernels_signature_is_refused(stream):
    harness = KernelHarness(stream, shard_of())
    kernel, values = (
        harness.context.kernel(harness.context.target.source("memory/memory.cu"), "fill_random"),
        harness.gpu.allocate(2),
    )
    with pytest.raises(TypeError, match="Argument 3 of the kernel fill_random must be a float, not 1"):
        kernel(stream, (1, 1), values, 1, 7, 1, 0.25)
    with pytest.raises(TypeError, match="takes 5 arguments, not 4"):
        kernel(stream, (1, 1), values, 1, 7, 1.0)
