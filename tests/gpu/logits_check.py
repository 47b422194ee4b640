"""Compares the logits of a replica on the GPU with transformers'."""

from dataclasses import replace

import numpy as np

from shardline.models.arrays import cdiv
from shardline.models.sharding import Layout
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.families import load_adapted
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.processes import Replica
from tests.support.reference import transformers as reference

TOKENS = 12


def layout_id(value):
    return f"tp{value.tp}pp{value.pp}{'ep' * value.expert_parallel}" if isinstance(value, Layout) else None


def settings_for(folder, **options):
    return ReplicaSettings(
        str(folder), "cuda", **{"max_kv_tokens": 4096, "max_running": 16, "max_step_tokens": 64} | options
    )


def requests_for(prompts):
    return [request(prompt, TOKENS, seed=seed) for seed, prompt in enumerate(prompts)]


def answer_on(settings, num_gpus, requests):
    """The logits, and the answers. Ranks take a GPU each where there are enough, and share otherwise."""
    if settings.layout.size == 1:
        with Driver(settings) as driver:
            return driver.record_logits(), driver.ask(requests)
    share = 1 / cdiv(settings.layout.size, num_gpus)
    with Replica(replace(settings, gpus_per_rank=share), num_gpus=num_gpus) as replica:
        fetch_logits, answers = replica.record_logits(), replica.ask(requests)
        return fetch_logits(), answers


def largest_error(model, recorded, requests, answers):
    """Of a request's logits, in proportion to `model`'s."""
    errors = []
    for asked, answer in zip(requests, answers, strict=True):
        assert len(answer.token_ids) == TOKENS
        exact = reference.logits_for(model, asked, answer)
        errors.append(np.linalg.norm(logits_behind(recorded, asked, answer) - exact) / np.linalg.norm(exact))
    print(f"errors {np.round(errors, 3)}")
    return np.max(errors)


class LogitsCheck:
    """Measures logits against transformers' in float32, in units of transformers' own error in the 16-bit type."""

    def __init__(self, folder, dtype, adapter=None):
        import torch

        self.exact, self.rounded = (
            load_adapted(folder, adapter, each) if adapter else reference.load_model(folder, each)
            for each in ("float32", dtype)
        )
        self.rounded.to("cuda" if torch.cuda.is_available() else "cpu")

    def error_ratio(self, recorded, requests, answers, summarise=np.sum):
        ours, theirs = [], []
        for asked, answer in zip(requests, answers, strict=True):
            exact = reference.logits_for(self.exact, asked, answer)
            ours.extend(np.square(logits_behind(recorded, asked, answer) - exact).sum(axis=1))
            theirs.extend(np.square(reference.logits_for(self.rounded, asked, answer) - exact).sum(axis=1))
        ratio = np.max(np.sqrt(summarise(ours) / summarise(theirs)))
        print(f"error against float32: {ratio:.2f} times transformers' own")
        return ratio
