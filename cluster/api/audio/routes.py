"""The /v1/audio/transcriptions and /v1/audio/translations routes.

The libraries for forms and for audio are imported at the first recording, so that other models do not pay for them.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.cluster.api.audio.formats import event, text_response, timed_response
from shardline.cluster.api.audio.parameters import AudioRequest
from shardline.cluster.api.audio.transcriber import SpeechTask, Transcriber
from shardline.cluster.api.batch_memory import BatchMemory
from shardline.cluster.api.body import RawBody
from shardline.cluster.api.connection import while_connected, within
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.offload import offload
from shardline.cluster.api.output.events import EventStream
from shardline.cluster.api.params.ignored import IgnoredFields
from shardline.cluster.api.route import ApiCall, ApiRoute, ApiState
from shardline.models.errors import InputError
from shardline.models.speech.spectrogram import SAMPLE_RATE, Samples

UPLOADS_AT_ONCE = 4
"""A gateway receives this many forms of the greatest size together. Beyond that, the largest is refused."""
SEGMENT_WORK_BYTES = 64
TASKS: dict[str, SpeechTask] = {"transcriptions": "transcribe", "translations": "translate"}
DONE = b"data: [DONE]\n\n"

# A small file can be slow to decode, so recordings have threads of their own.
_decoders = ThreadPoolExecutor(max_workers=4, thread_name_prefix="recordings")


class TranscriptReply(Response):
    memory: BatchMemory
    """The route sets it."""

    def __init__(self, call: ApiCall[AudioRequest], task: SpeechTask) -> None:
        super().__init__()
        self._limits, self._transcriber = call.limits, Transcriber(call, task)
        self._file, self._body = call.body.file, call.body.model_copy(update={"file": b""})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """All that comes before the first token comes before the headers, so that a refusal gets its own status."""
        limits, transcriber = self._limits, self._transcriber
        with closing(self), ExitStack() as held:
            async with within(limits.request_timeout_s):
                with self.memory.holding_audio(len(self._file), limits):
                    transcriber.samples = await asyncio.get_running_loop().run_in_executor(_decoders, self._decode)
                held.enter_context(self.memory.holding_audio(transcriber.held_bytes, limits))
                await transcriber.start()
                whole = None if self._body.stream else await self._whole(len(transcriber.samples) / SAMPLE_RATE)
            if whole:
                await whole(scope, receive, send)
            else:
                stream = EventStream(send, limits.silent_seconds)
                await stream.run(b"", partial(self._stream, stream), lambda error: event(error.body()) + DONE)

    def close(self) -> None:
        """Lets go of the recording, which an error's traceback would keep until the next garbage collection."""
        self._file = b""
        self._transcriber.close()

    def _decode(self) -> Samples:
        from shardline.models.speech.recording import RecordingTooLong, decode_recording

        file, self._file = self._file, b""
        try:
            return decode_recording(file, self._limits.audio_s)
        except InputError as error:
            code = "audio_too_long" if isinstance(error, RecordingTooLong) else "invalid_audio"
            raise ApiError(400, str(error), param="file", code=code) from None

    async def _whole(self, seconds: float) -> Response:
        transcriber, format = self._transcriber, self._body.response_format
        if not self._body.has_timestamps:
            return text_response(format, "".join([piece async for piece in transcriber.text()]), seconds)
        segments = [each async for each in transcriber.segments()]
        write = partial(timed_response, format, segments, transcriber, seconds)
        return await offload(SEGMENT_WORK_BYTES * len(segments), write)

    async def _stream(self, stream: EventStream) -> bytes:
        pieces = []
        async with within(self._limits.request_timeout_s):
            async for piece in self._transcriber.text():
                pieces.append(piece)
                await stream.write(event({"type": "transcript.text.delta", "delta": piece}))
        return event({"type": "transcript.text.done", "text": "".join(pieces)}) + DONE


class AudioRoute(ApiRoute[AudioRequest, TranscriptReply]):
    """Its bodies are far larger than others, so they have room of their own."""

    MEDIA_TYPE = "multipart/form-data"

    def receive(self, state: ApiState, request: Request, limits: ApiLimits) -> AbstractAsyncContextManager[RawBody]:
        sizes = {"body_bytes": limits.audio_bytes, "receiving_bytes": UPLOADS_AT_ONCE * limits.audio_bytes}
        return state.uploads.receive(request, limits.model_copy(update=sizes))

    def work_to_read(self, raw: RawBody) -> int:
        return raw.size

    def read(self, request: Request, raw: RawBody, limits: ApiLimits) -> AudioRequest:
        from shardline.cluster.api.audio.form import read_form

        return self.schema.read(read_form(request.headers.get("content-type", ""), raw.pieces))

    async def prepare(
        self, state: ApiState, call: ApiCall[AudioRequest], work_bytes: int, ignored: IgnoredFields
    ) -> Response:
        reply = await offload(len(call.body.prompt), lambda: self.handle(call))
        reply.memory = state.batches
        return reply


TRANSCRIPTIONS, TRANSLATIONS = (
    AudioRoute(f"/v1/audio/{name}", AudioRequest, partial(TranscriptReply, task=task), task="transcribe")
    for name, task in TASKS.items()
)
