"""Whisper and T5 on the GPU, whose start compares each of their kernels with NumPy."""

import numpy as np
import pytest

from shardline.models.sharding import Layout
from tests.gpu.logits_check import answer_on, settings_for
from tests.gpu.recorded_model import serving_recorded
from tests.support.checkpoints import encoder_decoders as models
from tests.support.checkpoints.encoder_decoders import RULES, T5, T5_PROMPTS, WHISPER, asking, speech, text
from tests.support.engine.in_process import logits_behind
from tests.support.speech import FIRST, FRENCH, file_of, spoken

ENGLISH_ID, FRENCH_ID = 50259, 50265


def assert_within_twice_the_error_of_transformers(folder, dtype, recorded, requests, answers):
    import torch

    exact, rounded = models.load(folder), models.load(folder, dtype).to("cuda" if torch.cuda.is_available() else "cpu")
    ours = theirs = 0.0
    for asked, answer in zip(requests, answers, strict=True):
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
    assert {answer.finish.reason for answer in answers} == {"length"}
    assert_within_twice_the_error_of_transformers(folder, dtype, recorded, requests, answers)
    for asked, answer in zip(requests, answers, strict=True):
        scores = models.transcript_scores(asked, answer, logits_behind(recorded, asked, answer))
        assert answer.token_ids == scores.argmax(axis=1).tolist()


def test_t5_is_within_twice_the_error_of_transformers(tmp_path, num_gpus, monkeypatch):
    monkeypatch.setattr("shardline.workers.backends.cuda.programs.ENCODER_BUCKETS", (64,))  # It spares engines.
    folder = models.write_t5(tmp_path, d_model=128, d_kv=64, d_ff=128, n_positions=160)
    requests = [asking(text(seed), length, 12, seed=seed) for seed, length in enumerate((1, 1, 140, 1, 3))]
    recorded, answers = answer_on(settings_for(folder, max_running=3), num_gpus, requests)
    assert {answer.finish.reason for answer in answers} == {"length"}
    assert_within_twice_the_error_of_transformers(folder, "bfloat16", recorded, requests, answers)


def assert_close_to_transformers(model):
    folder = model.checkpoint.folder
    assert_within_twice_the_error_of_transformers(folder, "bfloat16", model.logits, model.requests, model.answers)


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_the_real_whisper_detects_transcribes_and_translates():
    with serving_recorded(WHISPER) as (model, client):
        heard = client.audio.transcriptions.create(model="real", file=file_of(spoken(FIRST))).text
        translated = client.audio.translations.create(model="real", file=file_of(spoken(FRENCH, "fr"))).text
    print(heard, translated)
    assert "test" in heard
    assert [detection.token_ids for detection in model.answers[::2]] == [[ENGLISH_ID], [FRENCH_ID]]
    assert_close_to_transformers(model)


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_the_real_t5_completes():
    with serving_recorded(T5) as (model, client):
        answer = client.completions.create(model="real", prompt=T5_PROMPTS, temperature=0)
    print(texts := [each.text for each in answer.choices])
    assert "Haus" in texts[0]
    assert_close_to_transformers(model)
