"""Whisper and T5 on the GPU, whose start compares each of their kernels with NumPy."""

import numpy as np
import pytest

from shardline.models.sharding import Layout
from tests.gpu.logits_check import answer_on, settings_for
from tests.support.checkpoints import encoder_decoders as models
from tests.support.checkpoints.encoder_decoders import RULES, asking, speech, text
from tests.support.engine.in_process import logits_behind


def assert_within_twice_the_error_of_transformers(folder, dtype, recorded, requests, answers):
    import torch

    exact, rounded = models.load(folder), models.load(folder, dtype).to("cuda" if torch.cuda.is_available() else "cpu")
    ours = theirs = 0.0
    for asked, answer in zip(requests, answers, strict=True):
        assert answer.finish.reason == "length"
        logits = models.logits_for(exact, asked, answer)
        ours += np.square(logits_behind(recorded, asked, answer) - logits).sum()
        theirs += np.square(models.logits_for(rounded, asked, answer) - logits).sum()
    print(f"error against float32: {(ratio := np.sqrt(ours / theirs)):.2f} times transformers' own")
    assert ratio < 2


@pytest.mark.parametrize(("dtype", "tp"), [("bfloat16", 1), ("float16", 2)])
def test_whisper_is_within_twice_the_error_of_transformers(tmp_path, num_gpus, dtype, tp):
    """There are more inputs than the cache holds, and two requests share one."""
    folder = models.write_whisper(tmp_path, head_size=64)
    requests = [
        asking(speech(seed % 5), length, 20, seed=seed, transcript=RULES)
        for seed, length in enumerate((4, 1, 90, 3, 3, 4))
    ]
    settings = settings_for(folder, dtype=dtype, layout=Layout(tp), max_running=3)
    recorded, answers = answer_on(settings, num_gpus, requests)
    assert_within_twice_the_error_of_transformers(folder, dtype, recorded, requests, answers)
    for asked, answer in zip(requests, answers, strict=True):
        scores = models.transcript_scores(asked, answer, logits_behind(recorded, asked, answer))
        assert answer.token_ids == scores.argmax(axis=1).tolist()


def test_t5_is_within_twice_the_error_of_transformers(tmp_path, num_gpus, monkeypatch):
    monkeypatch.setattr("shardline.workers.backends.cuda.programs.ENCODER_BUCKETS", (64,))  # It spares engines.
    folder = models.write_t5(tmp_path, d_model=128, d_kv=64, d_ff=128, n_positions=160)
    requests = [asking(text(seed), length, 12, seed=seed) for seed, length in enumerate((1, 1, 140, 1, 3))]
    recorded, answers = answer_on(settings_for(folder, max_running=3), num_gpus, requests)
    assert_within_twice_the_error_of_transformers(folder, "bfloat16", recorded, requests, answers)
