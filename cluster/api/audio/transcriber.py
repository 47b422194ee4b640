"""Turns a recording into text or segments. Each window is a request of its own, and several run side by side."""

import math
import secrets
import zlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from shardline.cluster.api.audio.parameters import AudioRequest
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.offload import LARGE_BYTES, offload
from shardline.cluster.api.params.sampling import SamplingParameters
from shardline.cluster.api.route import ApiCall
from shardline.cluster.served_model import Generation, Prompt, Update
from shardline.models.arrays import cdiv
from shardline.models.errors import ShardlineError
from shardline.models.speech.rules import TranscriptRules
from shardline.models.speech.segments import split_segments
from shardline.models.speech.spectrogram import HOP, SAMPLE_RATE, Samples, cut_at_pauses, log_mel
from shardline.models.speech.vocabulary import ENGLISH
from shardline.models.text.detokenizer import Detokenizer
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import SamplingParams

SpeechTask = Literal["transcribe", "translate"]
WINDOWS_UNDER_WAY = 16
NO_SAMPLES: Samples = np.empty(0, np.int16)


@dataclass(frozen=True)
class Segment:
    """The fields are those of `verbose_json`. The last three describe its whole window."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class RunningWindow(NamedTuple):
    samples: range
    generation: Generation
    no_speech: Generation | None


class Transcriber:
    def __init__(self, call: ApiCall[AudioRequest], task: SpeechTask) -> None:
        """It tokenizes the prompt, and refuses what the model cannot do."""
        body, self._model, self.task = call.body, call.model, task
        encoder, vocabulary = call.model.checkpoint.config.encoder, call.text.speech
        assert encoder is not None and vocabulary is not None
        self._encoder, self._vocabulary, self._tokenizer = encoder, vocabulary, call.text.require_tokenizer("file")
        self.language = (body.language or ("" if vocabulary.languages else ENGLISH)).lower()
        """It is empty until it has been detected."""
        if self.language not in (known := ["", *(vocabulary.languages or [ENGLISH])]):
            message = f"'language' is '{self.language[:20]}'. Leave it out, or give one of: {', '.join(known[1:])}."
            raise ApiError(400, message, param="language", code="invalid_value")
        if task == "translate" and not vocabulary.languages:
            message = f"The model '{body.model}' knows only English, and does not translate."
            raise ApiError(400, message, param="model", code="unsupported_model")
        context = self._tokenizer.encode(f" {body.prompt.strip()}".rstrip(), add_special_tokens=False)
        context = [each for each in context if each < vocabulary.end_of_text]
        self._opening = vocabulary.opening(context[max(0, len(context) + 1 - call.model.max_seq_len // 2) :])
        self._rules = TranscriptRules(
            vocabulary.suppressed,
            vocabulary.suppressed_first,
            vocabulary.end_of_text,
            vocabulary.first_timestamp,
            body.has_timestamps,
            vocabulary.latest_start,
        )
        stated = SamplingParameters.model_validate_json(call.model.chat_overrides.generation_defaults)
        self._is_scored = body.response_format == "verbose_json"
        defaults = SamplingParams(num_logprobs=0 if self._is_scored else None, transcript=self._rules)
        [self._sampling] = body.samplings(stated.over(defaults), 1)
        self._call_id = secrets.randbits(63)
        self._generations: list[Generation] = []
        self._under_way: deque[RunningWindow] = deque()
        self._is_admitted = False
        self.samples = NO_SAMPLES
        """The recording, which is set before `start`."""

    @property
    def held_bytes(self) -> int:
        """About how much memory the samples and the spectrograms under way take."""
        samples, (num_frames, num_bins) = self.samples, self._encoder.spectrogram_shape
        return samples.nbytes + min(cdiv(len(samples), num_frames * HOP), WINDOWS_UNDER_WAY) * num_frames * num_bins * 4

    async def start(self) -> None:
        """Detects the language if need be, and starts the first window. Raises Unavailable or Overloaded."""
        first, *later = await offload(LARGE_BYTES, lambda: cut_at_pauses(self.samples, self._encoder))
        self._waiting, spectrogram = deque(later), await self._spectrogram(first)
        if not self.language:
            codes = {token_id: code for code, token_id in self._vocabulary.languages.items()}
            among_languages = SamplingParams(allowed_token_ids=tuple(codes))
            detecting = self._generate([self._vocabulary.start], spectrogram, among_languages, 1)
            self.language = codes[(await self._whole(detecting)).token_ids[0]]
        self._under_way.append(self._begin(first, spectrogram))

    async def text(self) -> AsyncIterator[str]:
        """Yields the transcript piece by piece."""
        has_begun = False
        async for window in self._windows():
            detokenizer = Detokenizer(self._tokenizer, ())
            async for update in self._updates(window.generation):
                piece = "".join(map(detokenizer.push, update.token_ids))
                piece += detokenizer.flush() if update.finish else ""
                if piece := piece if has_begun else piece.lstrip():
                    has_begun = True
                    yield piece

    async def segments(self) -> AsyncIterator[Segment]:
        async for window in self._windows():
            whole = await self._whole(window.generation)
            no_speech = (await self._whole(window.no_speech)).logprobs[0].logprob if window.no_speech else -math.inf
            token_ids = [each for each in whole.token_ids if each != self._rules.end_of_text]
            parts, rest = split_segments(token_ids, self._rules.first_timestamp, window.samples)
            if rest:
                self._under_way.appendleft(self._begin(rest, await self._spectrogram(rest)))
            words = ([each for each in part.token_ids if each < self._rules.end_of_text] for part in parts)
            texts = list(map(self._tokenizer.decode, words))
            said = "".join(texts).encode()
            of_window = (
                sum(each.logprob for each in whole.logprobs) / len(whole.token_ids),
                len(said) / len(zlib.compress(said)),
                math.exp(no_speech),
            )
            for (samples, ids), text in zip(parts, texts, strict=True):
                times = window.samples.start // HOP, samples.start / SAMPLE_RATE, samples.stop / SAMPLE_RATE
                yield Segment(*times, text, list(ids), self._sampling.temperature, *of_window)

    def close(self) -> None:
        for generation in self._generations:
            generation.close()
        self.samples = NO_SAMPLES
        self._generations.clear()
        self._under_way.clear()

    async def _windows(self) -> AsyncIterator[RunningWindow]:
        """Yields them in order, and keeps the next ones running meanwhile."""
        while self._under_way or self._waiting:
            while self._waiting and len(self._under_way) < WINDOWS_UNDER_WAY:
                samples = self._waiting.popleft()
                self._under_way.append(self._begin(samples, await self._spectrogram(samples)))
            yield self._under_way.popleft()

    async def _spectrogram(self, window: range) -> MediaItem:
        samples, encoder = self.samples[window.start : window.stop].copy(), self._encoder
        return await offload(LARGE_BYTES, lambda: MediaItem.of(log_mel(samples, encoder), 0, encoder.max_length))

    def _begin(self, samples: range, spectrogram: MediaItem) -> RunningWindow:
        """The chance of silence is that of a token which a second request is made to draw. They share the encoder."""
        prompt = self._opening + self._vocabulary.instruction(self.language, self.task, self._rules.has_timestamps)
        sampling = replace(self._sampling, seed=(self._sampling.seed + samples.start) % 2**64)
        generation = self._generate(prompt, spectrogram, sampling, self._model.max_seq_len - len(prompt))
        probe = SamplingParams(allowed_token_ids=(self._vocabulary.no_speech,), num_logprobs=0)
        no_speech = self._generate(self._opening, spectrogram, probe, 1) if self._is_scored else None
        return RunningWindow(samples, generation, no_speech)

    def _generate(self, token_ids: list[int], item: MediaItem, sampling: SamplingParams, max_tokens: int) -> Generation:
        """A request that only chooses among some tokens stops at any, so that logs do not show it as cut short."""
        stops = frozenset(sampling.allowed_token_ids or [self._rules.end_of_text])
        prompt = Prompt(token_ids, max_tokens, sampling, stops, call_id=self._call_id, media=(item,))
        self._generations.append(generation := self._model.generate(replace(prompt, is_admitted=self._is_admitted)))
        self._is_admitted = True
        return generation

    async def _updates(self, generation: Generation) -> AsyncIterator[Update]:
        async for update in generation:
            if update.finish and update.finish.reason not in ("stop", "length"):
                raise ShardlineError(f"Transcription failed: {update.finish.error or 'the server cancelled it'}")
            yield update
        generation.close()
        self._generations.remove(generation)  # It holds its spectrogram.

    async def _whole(self, generation: Generation) -> Update:
        updates = [update async for update in self._updates(generation)]
        token_ids = [each for update in updates for each in update.token_ids]
        return Update(token_ids, updates[-1].finish, [each for update in updates for each in update.logprobs])
