"""The audio routes with the real whisper-tiny, and completions with the real flan-t5-small."""

import gc
import tracemalloc
from contextlib import closing

import numpy as np
import openai
import pytest

from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.batch.local import LocalModel
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.speech.spectrogram import SAMPLE_RATE
from tests.support.checkpoints import encoder_decoders
from tests.support.checkpoints.encoder_decoders import T5, T5_PROMPTS, WHISPER
from tests.support.server.fake_models import KEY, ScriptedModel, serving, wait_until
from tests.support.speech import FIRST, FRENCH, SECOND, file_of, silence, spoken

END, FIRST_TIMESTAMP = 50257, 50364


@pytest.fixture(scope="module")
def shared_server():
    def local(name, checkpoint):
        return closing(LocalModel(ModelSpec(name=name, checkpoint=checkpoint, device="cpu"), print))

    with (
        local("whisper", WHISPER) as whisper,
        local("t5", T5) as t5,
        serving([whisper, t5, ScriptedModel("scripted", whisper.checkpoint, 448)], None) as server,
    ):
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.limits = ApiLimits()
    shared_server.served["scripted"].reset()
    return shared_server


@pytest.fixture
def scripted(server):
    return server.served["scripted"]


@pytest.fixture(scope="module")
def by_transformers(shared_server):
    """Returns a function that gives the greedy text and segments. The samples are padded, as a short window is."""
    from transformers import WhisperProcessor

    folder = shared_server.served["whisper"].checkpoint.folder
    model, processor = encoder_decoders.load(folder), WhisperProcessor.from_pretrained(WHISPER)

    def transcribe(samples, prompt=None, **options):
        features = processor(samples / 2**15, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        prompt_ids = prompt and processor.get_prompt_ids(prompt, return_tensors="pt")
        output = model.generate(features, prompt_ids=prompt_ids, return_segments=True, **options)
        return processor.decode(output["sequences"][0], skip_special_tokens=True).strip(), output["segments"][0]

    return transcribe


def transcribe(server, file, model="scripted", **fields):
    file = file if isinstance(file, bytes) else file_of(file)
    return server.client.audio.transcriptions.create(model=model, file=("any name", file), **fields)


def refusal(server, file, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        transcribe(server, file, **fields)
    return caught.value


def test_a_transcript_is_the_greedy_text_of_transformers_whole_and_streamed(server, by_transformers):
    expected, _ = by_transformers(samples := spoken(FIRST), language="en")
    assert "test" in expected
    answer = transcribe(server, samples, "whisper")
    assert (answer.text, answer.usage.seconds) == (expected, np.ceil(len(samples) / SAMPLE_RATE))
    *deltas, done = transcribe(server, samples, "whisper", stream=True)
    assert len(deltas) > 1 and "".join(each.delta for each in deltas) == done.text == expected
    assert "test" in transcribe(server, file_of(samples, "mp4", 44_100, "stereo"), "whisper", response_format="text")


def test_segments_have_the_tokens_and_times_of_transformers(server, by_transformers):
    samples = np.concatenate([spoken(FIRST), silence(12), spoken(SECOND)])
    text, segments = by_transformers(samples, "A day at home.", language="en", return_timestamps=True)
    answer = transcribe(server, samples, "whisper", response_format="verbose_json", prompt="A day at home.")
    assert (answer.text, answer.language, answer.duration) == (text, "en", len(samples) / SAMPLE_RATE)
    assert len(segments) == 2
    for got, expected in zip(answer.segments, segments, strict=True):
        assert (got.start, got.end) == pytest.approx(
            (float(expected["start"]), min(float(expected["end"]), answer.duration))
        )
        assert -1 < got.avg_logprob < 0 < got.no_speech_prob < 0.5


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_another_language_is_detected_and_translated(server, by_transformers):
    samples = spoken(FRENCH, "fr")
    answer = server.client.audio.translations.create(model="whisper", file=file_of(samples))
    assert answer.text == by_transformers(samples, language="fr", task="translate")[0]
    assert transcribe(server, samples, "whisper", response_format="verbose_json").language == "fr"


def test_subtitles_have_a_cue_for_each_segment_of_each_window(server, scripted):
    first, second = (scripted.encode(each) for each in (" One.", " Two <3"))
    scripted.say([FIRST_TIMESTAMP, *first, *[FIRST_TIMESTAMP + 75] * 2, *second, FIRST_TIMESTAMP + 1100, END])
    srt, vtt = (transcribe(server, silence(40), language="en", response_format=each) for each in ("srt", "vtt"))
    assert srt.split("\n\n") == [
        "1\n00:00:00,000 --> 00:00:01,500\nOne.",
        "2\n00:00:01,500 --> 00:00:22,000\nTwo <3",
        "3\n00:00:24,140 --> 00:00:25,640\nOne.",
        "4\n00:00:25,640 --> 00:00:40,000\nTwo <3",
        "",
    ]
    assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne.\n\n00:00:01.500 --> 00:00:22.000\nTwo &lt;3\n")


def test_an_hour_is_transcribed_in_one_call_that_is_admitted_once(server, scripted):
    scripted.say([*scripted.encode(" Word."), END])
    text = transcribe(server, file_of(silence(3600), "flac"), language="en").text
    prompts = [each.prompt for each in scripted.generations]
    assert text == " ".join(["Word."] * len(prompts)) and len(prompts) == 149
    assert [each.is_admitted for each in prompts] == [False] + [True] * 148
    assert len({each.call_id for each in prompts}) == 1


def test_a_client_that_leaves_ends_all_its_windows(server, scripted):
    scripted.say(scripted.encode(" Word."))
    with transcribe(server, silence(70), language="en", stream=True) as stream:
        assert next(stream).delta.startswith("Word")
    wait_until(lambda: [each.closed for each in scripted.generations] == ["cancelled"] * 3)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "klingon"}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[0]"),
        ({"include": ["logprobs"]}, "include"),
        ({"temperature": 3}, "temperature"),
        ({"model": "t5"}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    error = refusal(server, silence(1), **fields)
    assert (error.status_code, error.param) == (400, param)


def test_bad_files_and_those_over_a_limit_never_reach_the_model(server, scripted):
    server.limits = ApiLimits(audio_bytes=100_000, audio_s=5, body_bytes=1000)
    for file, status, code in (
        (b"RIFF" + bytes(5000), 400, "invalid_audio"),
        (b"", 400, "invalid_audio"),
        (file_of(silence(6), "flac"), 400, "audio_too_long"),
        (file_of(silence(4)), 413, "request_too_large"),
    ):
        error = refusal(server, file)
        assert (error.status_code, error.code) == (status, code)
    for content_type, body in (("application/json", b"{}"), ("multipart/form-data; boundary=a", b"--a\r\n\xff")):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": content_type}
        assert server.ask("/v1/audio/transcriptions", body, headers)[0] == 400
    assert not scripted.generations


def test_recordings_under_way_are_limited_in_memory(server, scripted):
    server.limits = ApiLimits(held_audio_bytes=1000)
    scripted.say(scripted.encode(" Word."))
    with transcribe(server, silence(1), language="en", stream=True, extra_body={"priority": 3}):
        assert refusal(server, silence(1)).status_code == 429
    wait_until(lambda: scripted.generations[0].closed)
    assert scripted.generations[0].prompt.priority == 3
    scripted.say([END])
    assert transcribe(server, silence(1), language="en").text == ""


def test_a_recording_is_freed_without_a_garbage_collection(server, scripted):
    file = file_of(silence(3), "wav", 192_000)
    scripted.say([END])
    transcribe(server, silence(1), language="en")
    gc.disable()
    tracemalloc.start()
    try:
        assert transcribe(server, file, language="en").text == ""
        assert refusal(server, file[20:]).code == "invalid_audio"
        scripted.say(scripted.encode(" Word."))
        transcribe(server, file, language="en", stream=True).close()
        forms = [tracemalloc.Filter(True, "*/python_multipart/*"), tracemalloc.Filter(True, "*/audio/form.py")]
        wait_until(lambda: sum(each.size for each in tracemalloc.take_snapshot().filter_traces(forms).traces) < 2**19)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_detecting_the_language_is_not_an_answer_cut_short(server, scripted):
    scripted.say([english := END + 2, END])
    transcribe(server, silence(1))
    assert [english in each.stop_token_ids for each in scripted.prompts] == [True, False]


def test_a_speech_model_says_that_it_does_not_chat(server):
    assert server.client.models.retrieve("whisper").task == "transcribe"
    status, body = server.ask("/v1/completions", {"model": "whisper", "prompt": "Hello"})
    assert status == 400 and "use /v1/audio/transcriptions" in body["error"]["message"]


def test_t5_completes_with_the_greedy_text_of_transformers(server):
    from transformers import AutoTokenizer

    folder = server.served["t5"].checkpoint.folder
    model, tokenizer = encoder_decoders.load(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(T5_PROMPTS, padding=True, return_tensors="pt")
    expected = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16), skip_special_tokens=True)
    _, answer = server.ask("/v1/completions", {"model": "t5", "prompt": T5_PROMPTS, "temperature": 0})
    assert [each["text"] for each in answer["choices"]] == expected and "Haus" in expected[0]
    assert answer["usage"]["prompt_tokens"] == inputs.attention_mask.sum()
    cut = {"model": "t5", "prompt": "a b " * 600, "truncate_prompt_tokens": -1, "max_tokens": 2}
    assert server.ask("/v1/completions", cut)[1]["usage"]["prompt_tokens"] == 512
    for fields, code in (
        ({"echo": True}, "unsupported_parameter"),
        ({"prompt": "a b " * 600}, "context_length_exceeded"),
    ):
        assert server.ask("/v1/completions", {"model": "t5", "prompt": "a"} | fields)[1]["error"]["code"] == code
