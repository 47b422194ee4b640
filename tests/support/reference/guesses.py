"""Checks the guesses of a head or a draft model, since a wrong one never shows in an answer.

Each guess is compared with what the same network draws after it has read the whole text afresh, in one step on NumPy.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from shardline.models.sharding import Layout
from shardline.workers.backends.cpu.network import CpuNetwork
from shardline.workers.backends.cpu.sampling import sample
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.kv_cache.geometry import CacheGeometry
from shardline.workers.loading import open_decoder
from shardline.workers.media.rope_runs import ALL_TEXT, rope_positions
from shardline.workers.sampling.penalties import penalty_state
from shardline.workers.settings import AdapterSettings, RankPlacement, ReplicaSettings, SpeculationSettings
from shardline.workers.step_plan import NO_MEDIA, Admission, MediaPlan, StepPlan
from tests.support.checkpoints.draft_heads import add_mtp, write_eagle3
from tests.support.checkpoints.families import write_adapter, write_draft, write_family
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.checkpoints.vision import IMAGE_ID, drawing, question, write_vision_family
from tests.support.engine.in_process import Driver, request

LONGEST = 256


def write_with_drafter(folder, drafter, **shape):
    """Returns a model, and speculation with three guesses, of which some hold. A family's name stands for its MTP."""
    fixed = partial(SpeculationSettings, max_tokens=3, adaptive=False)
    if drafter == "draft":
        model = write_family(folder / "model", "mistral", num_hidden_layers=2)
        return model, fixed(draft=str(write_draft(folder / "draft", model, 0.01)))
    if drafter == "eagle3":
        model = write_family(folder / "model", "qwen3", num_hidden_layers=4)
        layer = {"num_attention_heads": 6}
        return model, fixed(head="eagle3", draft=str(write_eagle3(folder / "draft", model, "some", layer=layer)))
    return add_mtp(write_recent_family(folder, drafter, **shape), "some"), fixed(head="mtp")


def varied_requests(max_tokens=30):
    """The first prompt takes several chunks, while the others decode."""
    prompt = np.random.default_rng(0).integers(3, 200, 50)
    return [
        request(prompt, max_tokens, seed=1),
        request(prompt[-3:], max_tokens, seed=2, temperature=0.8, top_p=0.9),
        request(prompt[-1:], max_tokens, seed=3, temperature=1.0, presence_penalty=0.5),
    ]


def with_adapter_and_picture(folder, text=()):
    """Returns the settings of a model with MTP, and requests with an adapter, a picture and neither."""
    model = write_vision_family(folder / "model", "qwen4", text)
    adapter = write_adapter(folder / "adapter", model, r=8, lora_alpha=64, target_modules=["o_proj"])
    plain, adapted, _ = varied_requests(12)
    options = {"max_tokens": 12, "seed": 3, "logit_bias": ((IMAGE_ID, -100),)}
    requests = [plain, replace(adapted, adapter="tuned"), question(model, (3, drawing(0), 2), **options).request]
    speculation = SpeculationSettings(max_tokens=3, head="mtp", adaptive=False)
    adapters = (AdapterSettings("tuned", str(adapter)),)
    return ReplicaSettings(str(add_mtp(model, "some")), "cpu", speculation=speculation, adapters=adapters), requests


def record_guesses(driver):
    """From now on, keeps each round's guesses by their request's seed and the position of the token before them."""
    runner, seeds, positions = driver.rank.runner, {}, {}
    driver.guesses, sample_step = {}, runner.sample

    def note(plan, result):
        seeds.update({admission.slot: admission.sampling.seed for admission in plan.admissions})
        for index, entry in enumerate(plan.sampled if plan.speculates else ()):
            slot, has_slack = plan.slots[entry], plan.slack is not None and plan.slack[entry]
            first = positions[slot] + 1 if has_slack else plan.draw_positions[plan.first_draws[index]]
            positions[slot] = int(first + result.num_accepted[index])
        for slot, guesses in zip(plan.slots[plan.draft.entries], result.guesses, strict=True) if plan.draft else ():
            driver.guesses[seeds[slot], positions[slot]] = guesses.tolist()
        return result

    def sample_and_record(plan, masks):
        step = sample_step(plan, masks)
        return SimpleNamespace(is_done=step.is_done, result=lambda: note(plan, step.result()))

    runner.sample = sample_and_record


def recorded_guesses(driver):
    return driver.guesses


class Guess(NamedTuple):
    token: int
    logits: np.ndarray
    position: int
    known: list
    """The request's tokens when it was made."""


class PlainDrafter:
    """The network that drafts for a replica with these settings, whole and on the CPU."""

    def __init__(self, settings):
        asked, plain = settings.speculation, {"device": "cpu", "layout": Layout(), "dtype": None, "quantization": None}
        settings = replace(settings, **plain) if asked.head else ReplicaSettings(asked.draft, "cpu")
        self._settings, [mapping] = settings, settings.layout.ranks()
        self._decoder, reader, _ = open_decoder(settings, settings.open_checkpoint(), mapping, lambda _: None)
        self._token_ids, self._config = reader.draft_token_ids, self._decoder.shard.config
        self._network = CpuNetwork(settings, self._decoder, reader, MpiGroup(mapping, RankPlacement()))
        width = CacheGeometry.of(self._config, settings).table_width(LONGEST)
        self._network.open_cache(8 * width, LONGEST)
        groups, indices = np.divmod(blocks := np.arange(self._network.pool.layout.num_groups * width), width)
        self._network.add_blocks(np.column_stack([groups, 0 * blocks, indices, blocks]))

    def follow(self, recorded, asked, answer):
        """Yields each of a request's guesses, with the logits that it should have been drawn from."""
        text = [*asked.token_ids.tolist(), *answer.token_ids]
        if self._decoder.draft_head:
            self._read(replace(asked, token_ids=np.array(text, np.int32), max_tokens=1, num_generated=0, source=None))
        logits_of = self._head_logits if self._decoder.draft_head else self._model_logits
        for (seed, newest), guesses in recorded.items():
            if seed == asked.sampling.seed and newest < len(text):
                known = text[: newest + 1]
                for position, pair in enumerate(zip(guesses, logits_of(known, guesses), strict=True), newest + 1):
                    yield Guess(*pair, position, known)

    def draws(self, guess, asked, tolerance):
        """Whether the guess is drawn, once its logit has been raised by `tolerance` times the spread of the logits."""
        admission = Admission(0, asked.sampling, np.array(guess.known), len(asked.token_ids) - asked.num_generated)
        logits, penalties = guess.logits.copy(), penalty_state(admission, self._config.vocab_size)
        if self._token_ids is not None:
            logits, penalties = np.full(self._config.vocab_size, -1e9), None
            logits[self._token_ids] = guess.logits
        logits[guess.token] += tolerance * guess.logits.std()
        # Rounding also moves a token at the edge of top_p in or out.
        top_p, edges = asked.sampling.top_p, 1 + np.array([0, -1, 1]) * tolerance / 50
        samplings = (replace(asked.sampling, top_p=each) for each in (top_p * edges if top_p < 1 else [1.0]))
        return any(sample(logits, each, penalties, guess.position) == guess.token for each in samplings)

    def _read(self, whole):
        """Has the model compute a text's features in one step, with the request's adapter and pictures."""
        room = {"max_step_tokens": LONGEST, "max_seq_len": LONGEST, "max_kv_tokens": 4 * LONGEST, "transfers_kv": False}
        with Driver(replace(self._settings, prefix_cache=False, **room)) as driver:
            driver.ask([whole])
            self._features = driver.rank.runner._drafter.features
            self._network.rope_runs[0] = next(iter(driver.rank.runner._network.rope_runs.values()))
        assert len(self._features) == len(whole.token_ids)

    def _model_logits(self, known, guesses):
        ops = self._ops([*known, *guesses[:-1]])
        hidden = self._decoder.forward(ops, None)[-len(guesses) :]
        return self._decoder.logits(ops, hidden)[:, : self._config.vocab_size]

    def _head_logits(self, known, guesses):
        head, features = self._decoder.draft_head, self._features[: len(known) - 1]
        for index in range(len(guesses)):
            ops = self._ops([*known[1:], *guesses[:index]])
            last = head.forward(ops, features)[-1:]
            features = np.concatenate([features, head.features(ops, last)])
            yield head.logits(ops, last)[0, : head.config.vocab_size]

    def _ops(self, token_ids):
        slots, starts, lengths = np.array([[0], [0], [len(token_ids)]], np.int32)
        entries = slots, starts, lengths, np.array(token_ids, np.int32)
        axes = rope_positions(self._network.rope_runs.get(0, ALL_TEXT), np.arange(len(token_ids), dtype=np.int32))
        plan = StepPlan(*entries, slots, len(token_ids), (), np.empty((0, 4), np.int32))
        return self._network.ops_for(replace(plan, media=MediaPlan((), np.full(len(axes), NO_MEDIA), axes, None)))


def assert_guesses_are_right(settings, recorded, requests, answers, tolerance=1e-4, most_wrong=0):
    """Returns the guesses by their request's seed.

    `most_wrong` of a request's guesses may be wrong, where rounding can change a choice of experts or keys.
    """
    reference, by_seed = PlainDrafter(settings), {}
    for asked, answer in zip(requests, answers, strict=True):
        guesses = by_seed[asked.sampling.seed] = list(reference.follow(recorded, asked, answer))
        wrong = [(len(each.known), each.position) for each in guesses if not reference.draws(each, asked, tolerance)]
        assert len(guesses) >= len(answer.token_ids) // 2
        assert len(wrong) <= most_wrong, f"Of {len(guesses)} guesses with seed {asked.sampling.seed}, wrong are {wrong}"
    return by_seed
