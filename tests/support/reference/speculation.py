"""Models that can speculate by every method, and a conversation that uses all that agents do at once."""

import itertools
import json
import string
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline.workers.settings import SpeculationSettings
from tests.support.checkpoints.draft_heads import Tensors, add_mtp, make_guessable, write_eagle3
from tests.support.checkpoints.families import SHAPE, write_family
from tests.support.checkpoints.recent_families import write_recent_family
from tests.support.engine.in_process import Driver, request
from tests.support.engine.pairs import paired
from tests.support.engine.threads import ThreadReplica
from tests.support.reference.features import SCHEMA

END = SHAPE["eos_token_id"]
OPENING = [11, 12, 13]
TOOL_CALL = f'start: TEXT "<" %json {json.dumps(SCHEMA)}\nTEXT: /[^<]{{24,30}}/'
"""Free text, in which many guesses are allowed, and then a call, in which few are."""
SHARES = {"all": (1, 1), "some": (0.02, 0.95), "none": (0, 0.1)}
"""The least and the greatest share of a greedy request's guesses that hold."""


def write_model(folder, family, holding, has_mtp=True, **shape):
    """Returns a model's folder, and its speculation by each method, with three guesses of which `holding` hold."""
    model = write_recent_family(folder / "model", family, **shape)
    eagle3 = write_eagle3(folder / "eagle3", model, holding)
    size = Tensors(model).config.hidden_size
    draft = Tensors(write_family(folder / "draft", "mistral", num_hidden_layers=1, hidden_size=size))
    if holding != "none":
        make_guessable(draft, holding)
        draft.save()
    _write_tokenizer(add_mtp(model, holding) if has_mtp else model)
    methods = {
        "lookup": {},
        "draft": {"draft": str(draft.folder)},
        "eagle3": {"head": "eagle3", "draft": str(eagle3)},
        "mtp": {"head": "mtp"},
    }
    return model, {name: SpeculationSettings(3, adaptive=False, **options) for name, options in methods.items()}


def _write_tokenizer(folder):
    special, letters = ["<pad>", "<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [*itertools.product(string.ascii_lowercase, repeat=2)][: SHAPE["vocab_size"] - len(special + letters)]
    tokenizer = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate([*special, *letters, *map("".join, pairs)])}, pairs)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))


def repeated_text(ask, opening=OPENING):
    """Returns a prompt that holds what the model tends to answer, so that lookup finds its guesses too."""
    [answer] = ask([request(opening, 30)])
    return [*opening, *answer.token_ids, *opening]


def converse(ask, prompt, **options):
    """Returns the requests of two turns and their answers. The `options` are for one request, such as an adapter."""
    stops, long_prompt = (END, *prompt[20:24]), np.random.default_rng(0).integers(3, 500, 70).tolist()
    first = [
        request(prompt, 24, stops, seed=1),
        request(prompt, 24, stops, min_tokens=19, num_logprobs=2, seed=2),
        request(prompt, 60, [END], grammar=LLMatcher.grammar_from_lark(TOOL_CALL), seed=3),
        request(prompt, 22, temperature=0.9, top_p=0.95, banned_runs=(tuple(prompt[8:10]),), seed=4),
        request(prompt[-2:], 22, frequency_penalty=4.0, logit_bias=((5, 12.0), (6, 12.0)), num_logprobs=0, seed=5),
        replace(request(prompt, 21, repetition_penalty=1.1, seed=6), **options),
        replace(request(long_prompt, 9, seed=7), priority=-1),
    ]
    answers = ask(first)
    second = [request([*prompt, *answers[0].token_ids, *OPENING], 12, seed=8)]
    return first + second, answers + ask(second)


@contextmanager
def with_separate_pools(settings):
    """Yields an `ask` that goes through a prefill and a decode replica, and the second of them."""

    def ask(requests):
        held, continued = pair.run_prefill(requests)
        answers = pair.decode.ask(continued)
        for first, answer in zip(pair.prefill.on(0, Driver.collect, held), answers, strict=True):
            answer.token_ids[:0], answer.logprobs = first.token_ids, first.logprobs | answer.logprobs
            answer.num_cached_tokens = first.num_cached_tokens
        pair.prefill.on(0, Driver.cancel, held)
        return answers

    decode, asked = replace(settings, transfers_kv=True), settings.speculation
    of_prefill = replace(asked, max_tokens=0) if asked.head else None
    prefill = replace(decode, speculation=of_prefill, decode_guesses=asked.max_tokens)
    with paired(ThreadReplica(prefill, "prefill"), ThreadReplica(decode, "decode")) as pair:
        assert pair.precheck(transport="host").verdict == "PASS"
        yield ask, pair.decode
        assert pair.decode.load().computed_prompt_tokens == 0
