"""The kernels of the gated delta rule and of Mamba2, against a float64 reference that takes one token at a time."""

import numpy as np
import pytest

from shardline.models.layer_configs import DeltaNet, Mamba
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import layer_spec
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.recurrent import launch
from shardline.workers.backends.cuda.self_check.recurrent import random_recurrent_weights
from shardline.workers.backends.cuda.self_check.states import StateStep, StateTrial
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.shapes import shard_of

EPS = 1e-6
TOLERANCES = {"bfloat16": 0.02, "float16": 0.003}
"""For the worst token of a request."""
MIXERS = {
    "delta net": DeltaNet((0,), 2, 4, 128, 128, 4),
    "narrow delta net": DeltaNet((0,), 3, 9, 64, 64, 3, gate="sigmoid"),
    "Mamba2": Mamba((0,), 2, 8, 128, 64, 4),
    "Mamba2 with one group": Mamba((0,), 1, 12, 64, 128, 2, has_conv_bias=False),
}


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def unit_rms(x, size):
    heads = x.reshape(len(x), -1, size)
    return (heads / np.sqrt(np.mean(heads**2, axis=2, keepdims=True) + EPS)).reshape(x.shape)


class Recurrence(StateTrial):
    """One layer, whose heads range from one that never forgets to one that does so within a token."""

    def __init__(self, stream, mixer, num_slots, dtype="bfloat16", step_tokens=512, max_guesses=0):
        self.is_delta, self.mixer, self.tolerance = isinstance(mixer, DeltaNet), mixer, TOLERANCES[dtype]
        shard = shard_of(**{"delta_net" if self.is_delta else "mamba": mixer}, max_guesses=max_guesses)
        settings = ReplicaSettings("", "cuda", dtype=dtype, max_running=num_slots, max_step_tokens=step_tokens)
        super().__init__(LaunchContext(stream, shard, settings), CacheKey(0), num_slots)
        self.spec = spec = layer_spec(shard.config, 0).mixer
        self.num_heads = heads = spec.num_groups * spec.heads_per_group
        self.width = heads * spec.value_size
        self.channels = 2 * spec.num_groups * spec.key_size + self.width
        weights = random_recurrent_weights(self, spec, self.is_delta)
        weights = weights._replace(log_rate=self.weight(np.linspace(-12, 3, heads)))
        self.weights = weights if self.is_delta or mixer.has_conv_bias else weights._replace(conv_bias=None)

    def inputs(self, num_tokens):
        """Each row ends with its betas and its steps, or in Mamba2 with its steps alone."""
        return self.normal(num_tokens, self.channels + self.width + (1 + self.is_delta) * self.num_heads)

    def check(self, steps):
        for slot, errors in enumerate(self.errors(steps)):
            assert errors.max() < self.tolerance, (slot, np.flatnonzero(~(errors < self.tolerance)))

    def errors(self, steps, inputs=None):
        """Returns the error of each slot's tokens. Each step is a bucket and a length for each slot."""
        lengths = np.array([each for _, each in steps])
        inputs, starts = inputs or [self.inputs(each) for each in lengths.sum(axis=0)], lengths.cumsum(axis=0) - lengths
        outputs, errors = [], []
        for (bucket, own_lengths), own_starts in zip(steps, starts, strict=True):
            self.begin(StateStep(bucket, own_lengths))
            rows = [each[start:][:length] for each, start, length in zip(inputs, own_starts, own_lengths, strict=True)]
            outputs.append(self._run_slots(bucket, rows))
        for slot, each in enumerate(inputs):
            got, expected = np.concatenate([step[slot] for step in outputs]), self._reference(each.astype(np.float64))
            errors.append(np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1).mean())
        return errors

    def check_guesses(self, num_steps):
        """In each step a slot sits out, prefills, decodes, guesses or starts again, and any number of guesses hold."""
        random, most = self.random, self.spec.max_guesses
        kept = [self.inputs(0) for _ in self.starts]
        for _ in range(num_steps):
            for slot in np.flatnonzero(random.random(len(kept)) < 0.1):
                self.restart(slot)
                kept[slot] = self.inputs(0)
            guesses = random.choice([0, 1, most, most, random.integers(most + 1)], len(kept)) * (self.starts > 0)
            guesses *= (runs := random.random(len(kept)) < 0.9)
            lengths = np.where(self.starts > 0, guesses + 1, random.choice([1, 3, 18, 23], len(kept))) * runs
            rejected = random.integers(guesses + 1) * random.integers(2, size=len(kept))
            bucket = max(lengths.sum(), random.choice([32, 64]))
            self.begin(StateStep(bucket, lengths, guesses, rejected))
            rows = [self.inputs(each) for each in lengths]
            for own, count in zip(rows, rejected, strict=True):
                if count and random.random() < 0.3:  # Not even NaN may outlast its rejection.
                    own[-1] = np.nan
            for slot, got in enumerate(self._run_slots(bucket, rows)):
                seen, finite = np.concatenate([kept[slot], rows[slot]]), np.isfinite(rows[slot][:, 0]).sum()
                if finite:
                    expected = self._reference(seen[: len(kept[slot]) + finite].astype(np.float64))
                    errors = np.linalg.norm(got[:finite] - expected[-finite:], axis=1)
                    assert errors.max() < self.tolerance * np.linalg.norm(expected, axis=1).mean(), (slot, errors)
                kept[slot] = seen[: self.starts[slot]]

    def _run_slots(self, bucket, rows):
        """Returns the outputs of each slot's rows."""
        ends = np.cumsum([len(each) for each in rows])
        padding = np.full((bucket - ends[-1], rows[0].shape[1]), np.nan)
        return np.split(self._run(np.concatenate([*rows, padding])), ends)[:-1]

    def _run(self, rows):
        shape, common = (len(rows), self.width), (self.weights, self.spec, EPS)
        if not self.is_delta:
            return self.run("selective_scan", shape, self.value(rows), *common)
        x, rates = map(self.value, np.split(rows, [self.channels + self.width], axis=1))
        return self.run("delta_rule", shape, x, *common, rates, self.mixer.gate)

    def _reference(self, x):
        spec, count = self.spec, len(x)
        conv, log_rate, step_bias, scale, bias, skip = (self.host_weights.get(each, 0) for each in self.weights)
        padded = np.pad(x[:, : self.channels], ((spec.conv_size - 1, 0), (0, 0)))
        mixed = bias + sum(tap * padded[index:][:count] for index, tap in enumerate(conv))
        *raw, values = np.split(mixed * sigmoid(mixed), np.array([1, 2]) * spec.num_groups * spec.key_size, axis=1)
        queries, keys = (each.reshape(count, -1, spec.key_size).repeat(spec.heads_per_group, axis=1) for each in raw)
        values, gates = values.reshape(count, self.num_heads, -1), x[:, self.channels :][:, : self.width]
        rates = steps = np.logaddexp(0, x[:, -self.num_heads :] + step_bias)
        if self.is_delta:
            queries, keys = (each / np.sqrt(np.vecdot(each, each) + 1e-6)[..., None] for each in (queries, keys))
            queries, rates = queries * spec.key_size**-0.5, sigmoid(x[:, -2 * self.num_heads : -self.num_heads])
        matrices, outputs = np.zeros((self.num_heads, spec.key_size, spec.value_size)), np.empty_like(values)
        for token, decay in enumerate(np.exp(-np.exp(log_rate) * steps)):
            matrices *= decay[:, None, None]
            recalled = (keys[token][:, None] @ matrices)[:, 0] if self.is_delta else 0
            matrices += keys[token][:, :, None] * (rates[token][:, None] * (values[token] - recalled))[:, None]
            outputs[token] = (queries[token][:, None] @ matrices)[:, 0]
        if self.is_delta:
            normed = unit_rms(outputs.reshape(count, -1), spec.value_size) * np.tile(scale, self.num_heads)
            return normed * sigmoid(gates) * (gates if self.mixer.gate == "silu" else 1)
        gated = (outputs + skip[:, None] * values).reshape(count, -1) * gates * sigmoid(gates)
        return unit_rms(gated, spec.heads_per_group * spec.value_size) * scale


RAGGED = [
    (512, (1, 2, 16, 17, 64, 65, 200, 0)),
    (32, (1, 20, 0, 3, 1, 1, 1, 2)),
    (1, (0, 0, 0, 0, 1, 0, 0, 0)),
    (256, (129, 0, 63, 1, 5, 1, 1, 33)),
    (64, (1,) * 8),
]


@pytest.mark.parametrize("name", ["delta net", "Mamba2"])
def test_steps_that_mix_runs_and_decodes(stream, each_generation, name):
    Recurrence(stream, MIXERS[name], num_slots=8).check(RAGGED)


@pytest.mark.parametrize("name", ["narrow delta net", "Mamba2 with one group"])
def test_other_shapes_in_float16(stream, name):
    Recurrence(stream, MIXERS[name], num_slots=8, dtype="float16").check(RAGGED)


@pytest.mark.parametrize("name", ["delta net", "Mamba2"])
def test_each_kernel_goes_on_from_any_number_of_deferred_tokens(stream, name):
    """In every step the four slots are at different positions modulo 4."""
    decodes = [(4, (1, 1, 1, 1))] * 5
    steps = [(16, (1, 2, 3, 4)), *decodes, (128, (17, 17, 17, 17)), *decodes, (8, (2, 2, 2, 2)), *decodes]
    Recurrence(stream, MIXERS[name], num_slots=4).check(steps)


@pytest.mark.parametrize(
    ("name", "max_guesses", "dtype"),
    [
        ("delta net", 3, "bfloat16"),
        ("Mamba2", 4, "bfloat16"),
        ("narrow delta net", 15, "float16"),
        ("Mamba2 with one group", 1, "float16"),
    ],
)
def test_only_the_guesses_that_were_accepted_stay_in_a_state(stream, name, max_guesses, dtype):
    Recurrence(stream, MIXERS[name], num_slots=4, dtype=dtype, max_guesses=max_guesses).check_guesses(24)


def test_a_block_verifies_the_guesses_of_several_entries_in_turn(stream, monkeypatch):
    monkeypatch.setattr(launch, "MAX_DECODE_WAVES", 1)
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", 2)
    Projecting(stream, MIXERS["delta net"], 72, max_guesses=3).check_guesses(12)


def test_more_runs_than_the_chunks_have_room_for_and_more_entries_than_the_grids_have_rows(stream, monkeypatch):
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", 2)
    lengths = [17 + slot % 3 for slot in range(70)]
    recurrence = Recurrence(stream, MIXERS["delta net"], len(lengths), step_tokens=1280)
    recurrence.check([(1280, lengths), (128, [1] * len(lengths)), (32, [1] * 30 + [0] * 40)])


class Projecting(Recurrence):
    """Its rows end with the input of the matmul that gives the betas and the steps."""

    def __init__(self, stream, mixer, hidden_size, max_guesses=0):
        super().__init__(stream, mixer, num_slots=8, max_guesses=max_guesses)
        self.to_rates = self.weight(self.normal(2 * self.num_heads, hidden_size, spread=hidden_size**-0.5))

    def inputs(self, num_tokens):
        return self.normal(num_tokens, self.channels + self.width + self.to_rates.shape[1])

    def _run(self, rows):
        x, hidden = map(self.value, np.split(rows, [self.channels + self.width], axis=1))
        arguments = x, self.weights, self.spec, EPS, hidden, self.mixer.gate, self.to_rates
        return self.run("delta_rule", (len(rows), self.width), *arguments)

    def _reference(self, x):
        x, hidden = np.split(x, [self.channels + self.width], axis=1)
        return super()._reference(np.hstack([x, hidden @ self.host_weights[self.to_rates]]))


@pytest.mark.parametrize(("name", "hidden_size"), [("delta net", 5120), ("narrow delta net", 72)])
def test_rates_that_are_still_to_be_projected(stream, name, hidden_size):
    Projecting(stream, MIXERS[name], hidden_size).check(RAGGED)


def test_a_token_that_repeats_is_corrected_for(stream):
    """Equal keys with betas near 1 are the hardest case for the substitution, since every update undoes the last."""
    recurrence = Recurrence(stream, MIXERS["narrow delta net"], num_slots=1, dtype="float16")
    inputs = np.tile(recurrence.inputs(1), (300, 1))
    inputs[:, -2 * recurrence.num_heads : -recurrence.num_heads] = 6
    assert recurrence.errors([(512, [300])], [inputs])[0].max() < 0.02


def test_a_request_with_nan_harms_no_other(stream):
    recurrence = Recurrence(stream, MIXERS["delta net"], num_slots=4)
    inputs = [recurrence.inputs(each) for each in (31, 2, 71, 2)]
    inputs[1][:], inputs[2][:] = np.nan, np.nan
    with np.errstate(invalid="ignore"):
        errors = recurrence.errors([(128, (30, 1, 70, 1)), (4, (1, 1, 1, 1))], inputs)
    assert errors[0].max() < recurrence.tolerance and errors[3].max() < recurrence.tolerance


@pytest.mark.parametrize("mixer", [DeltaNet((0,), 1, 2, 128, 128, 4), Mamba((0,), 1, 4, 128, 64, 4)])
def test_the_error_does_not_grow_over_32k_tokens(stream, mixer):
    recurrence = Recurrence(stream, mixer, num_slots=1, step_tokens=4096)
    (errors,) = recurrence.errors([(4096, [4096])] * 8 + [(1, [1])] * 4)
    print(f"mean error of the first and last 1,024 tokens: {errors[:1024].mean():.4f}, {errors[-1024:].mean():.4f}")
    assert errors.max() < 2 * recurrence.tolerance and errors[-1024:].mean() < recurrence.tolerance / 3
