"""The kernels that resolve, accept and look up, against plain decoding in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.errors import ShardlineError
from shardline.models.layer_configs import Latent, Rope
from shardline.models.media_tokens import MediaTokens
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cpu.lookup import look_up
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.self_check.speculation import GuessingSteps, check_speculation
from shardline.workers.backends.cuda.self_check.step import StepTrial
from shardline.workers.requests import SamplingParams
from shardline.workers.settings import ReplicaSettings, SpeculationSettings
from shardline.workers.step_plan import NON_FINITE, Admission, CatchUp, DraftPlan
from tests.gpu.kernel_harness import NO_HISTORY
from tests.support.checkpoints.shapes import SMALL, plan_of

MAX_GUESSES = 10
VOCABULARY = 40


def trial_of(stream, layout=None, **changes):
    shard = ModelShard.of(replace(SMALL, vocab_size=VOCABULARY, **changes), (layout or Layout()).ranks()[-1])
    speculation = SpeculationSettings(MAX_GUESSES)
    settings = ReplicaSettings("", "cuda", max_running=256, max_step_tokens=256, speculation=speculation)
    return StepTrial(LaunchContext(stream, shard, settings))


def guessing(starts, rows, stops=(), **changes):
    """Returns the plan in which each of `rows` is a newly admitted request's last token and its guesses."""
    admissions = [Admission(slot, SamplingParams(), NO_HISTORY, 0, stop_token_ids=stops) for slot in range(len(rows))]
    entries = [(start, len(row)) for start, row in zip(starts, rows, strict=True)]
    plan = plan_of(entries, admissions=admissions, token_ids=np.concatenate(rows))
    return replace(plan, num_guesses=plan.lengths - 1, **changes)


def favouring(token_ids):
    return np.eye(VOCABULARY, dtype=np.float32)[np.concatenate(token_ids)]


def test_acceptance_ends_at_a_wrong_guess_a_stop_token_and_broken_logits(stream):
    rows = [[9, 1, 2, 3], [9, 1, 7, 3], [9], [9, 1, 5, 3], [9, 1, 2], [9, *range(10, 20)]]
    drawn = [[1, 2, 3, 4], [1, 2, 3, 4], [1], [1, 5, 3, 4], [1, 2, 3], range(10, 21)]
    plan, logits = guessing([7] * len(rows), rows, stops=(30, 5)), favouring(drawn)
    logits[plan.first_draws[4] + 1, 20] = np.nan
    trial = trial_of(stream)
    assert GuessingSteps(trial).run(plan, logits).num_accepted.tolist() == [3, 1, 0, 1, 1, 10]
    newest = trial.gpu.read(trial.context.step.slots.last_sampled, (len(rows),), np.int32)
    assert newest.tolist() == [4, 2, 1, 5, NON_FINITE, 20]


def test_each_row_draws_under_its_own_mask(stream):
    plan = guessing([3, 3], [[9], [9, 2, 7, 1]], masked=np.arange(1, 5, dtype=np.int32))
    trial, only = trial_of(stream), np.array([[1 << token, 0] for token in (2, 7, 6, 8)], np.uint32)
    trial.step.send_masks(only)
    result = GuessingSteps(trial).run(plan, favouring([[4] * 5]))
    assert (result.token_ids.tolist(), result.num_accepted.tolist()) == ([4, 2, 7, 6, 8], [0, 2])


@pytest.mark.parametrize("window", [50, 3000])
def test_lookup_follows_requests_beyond_its_window(stream, monkeypatch, window):
    """There are more requests than blocks. With 2 to 30 tokens to choose from, matches have every length."""
    monkeypatch.setattr("shardline.workers.settings.LOOKUP_WINDOW", window)
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", 4)
    steps, random, found = GuessingSteps(trial_of(stream)), np.random.default_rng(0), []
    texts = [random.integers(size, size=2 * window, dtype=np.int32) for size in (2, 2, 3, 5, 12, 30)]
    slots, starts = np.arange(len(texts), dtype=np.int32), np.array([1, *[window - 6, window + 30] * 2, 20], np.int32)
    oldest = np.maximum(starts - window, 0)
    unseen = np.concatenate([text[first:end] for text, first, end in zip(texts, oldest, starts, strict=True)])
    catch_up = CatchUp(slots, oldest, starts - oldest, unseen)
    for count in (MAX_GUESSES, 1, 4, 4):
        ends = starts + random.integers(1, 5, len(texts), np.int32)
        rows, drawn = ([text[s + by : e + by] for text, s, e in zip(texts, starts, ends, strict=True)] for by in (0, 1))
        result = steps.run(guessing(starts, rows, draft=DraftPlan(slots, count, catch_up=catch_up)), favouring(drawn))
        expected = [look_up(text[: end + 1][-window:], count) for text, end in zip(texts, ends, strict=True)]
        assert result.guesses.tolist() == [[0] * count if each is None else each.tolist() for each in expected]
        assert result.num_found.tolist() == [count * (each is not None) for each in expected]
        starts, catch_up, found = ends, None, [*found, *result.num_found]
    assert 0 < np.count_nonzero(found) < len(found)


def test_resolving_reaches_the_positions_of_a_model_that_takes_pictures(stream):
    trial = trial_of(stream, rope=Rope(1e4, axes=(0, 1, 2, 0) * 8), media=MediaTokens(16, sees_ahead="everywhere"))
    assert list(trial.context.step.layout.position_lists.values()) == [3, 1]
    check_speculation(trial, MAX_GUESSES)


def test_resolving_reaches_a_ranks_own_rows(stream):
    latent = {"architecture": "DeepseekV3ForCausalLM", "num_kv_heads": 8, "latent": Latent(64, 64, 16, 32)}
    check_speculation(trial_of(stream, Layout(2, data_parallel_attention=True), **latent), MAX_GUESSES)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "message"),
    [
        ("speculation/verify.cu", "round.position + j - token.position", "0", "resolving kernel"),
        ("speculation/verify.cu", "j <= accepted", "j < accepted", "accepting kernel"),
        ("speculation/lookup.cu", "start + j % period", "start", "lookup kernel"),
        ("sampling/draw.cuh", "guess < num_guesses", "guess < 0", "accepting kernel"),
    ],
)
def test_the_check_at_start_catches_a_wrong_kernel(stream, plant, file, right, wrong, message):
    plant(file, right, wrong)
    with pytest.raises(ShardlineError, match=message):
        check_speculation(trial_of(stream), MAX_GUESSES)
