"""The envelope that OpenAI's chat and text completions share. Each route supplies the inside of a choice."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.responses import Response

from shardline.cluster.api.answer import Answer, Choice, Usage
from shardline.cluster.api.call import Call
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.prompting import GenerationRequest
from shardline.cluster.api.reply import PlainReply, StreamedReply

DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class Shape:
    id_prefix: str
    body_object: str
    chunk_object: str
    whole: Callable[[str], dict[str, Any]]
    """The members of a choice that carry its whole text."""
    piece: bytes
    """The members of a streamed choice, as JSON with %b for the quoted text."""
    opening: bytes | None = None
    """The members of the chunk that opens each streamed choice, if there is one."""


class OpenAiFormat:
    """A chunk is one substitution into bytes that were formatted once for the request."""

    def __init__(self, shape: Shape, model: str, include_usage: bool) -> None:
        self._shape, self._include_usage = shape, include_usage
        self._envelope = {"id": shape.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model}
        members = {**self._envelope, "object": shape.chunk_object} | ({"usage": None} if include_usage else {})
        # A model's name may hold a percent sign.
        self._head = b"data: " + orjson.dumps(members)[:-1].replace(b"%", b"%%")
        self._chunk = self._chunk_pattern(shape.piece)

    def body(self, choices: Sequence[Choice], texts: Sequence[str], usage: Usage) -> bytes:
        written = [
            {"index": choice.index, **self._shape.whole(text), "logprobs": None, "finish_reason": choice.finish_reason}
            for choice, text in zip(choices, texts, strict=True)
        ]
        return self._document(self._shape.body_object, written, usage)

    def opening(self, choices: Sequence[Choice]) -> bytes:
        if self._shape.opening is None:
            return b""
        pattern = self._chunk_pattern(self._shape.opening)
        return b"".join(pattern % (choice.index, b"null") for choice in choices)

    def chunk(self, choice: Choice, text: str) -> bytes:
        return self._chunk % (choice.index, orjson.dumps(text), orjson.dumps(choice.finish_reason))

    def closing(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return DONE
        return b"data: %b\n\n%b" % (self._document(self._shape.chunk_object, [], usage), DONE)

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (orjson.dumps(error.body()), DONE)

    def _chunk_pattern(self, members: bytes) -> bytes:
        return self._head + b',"choices":[{"index":%d,' + members + b',"logprobs":null,"finish_reason":%b}]}\n\n'

    def _document(self, kind: str, choices: list[dict[str, Any]], usage: Usage) -> bytes:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return orjson.dumps({**self._envelope, "object": kind, "choices": choices, "usage": counts})


def reply_as(shape: Shape, call: Call[GenerationRequest], answer: Answer) -> Response:
    wire = OpenAiFormat(shape, call.body.model, call.body.stream_options.include_usage)
    return StreamedReply(answer, wire, call.limits.silent_seconds) if call.body.stream else PlainReply(answer, wire)
