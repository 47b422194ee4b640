"""Reads a batch's requests in OpenAI's format: lines of JSON, with `custom_id`, `method`, `url` and `body`."""

import codecs
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson

from shardline.models.errors import InputError

ID_PREFIX = "batch_req_"
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank", "/v1/score")


@dataclass(frozen=True)
class RequestLine:
    id: str
    """The id of its record. It is a digest of the line, by which a later run knows that the line is answered."""
    number: int
    custom_id: str | None
    path: str = ""
    body: bytes = b""
    fault: str | None = None
    """Why the line cannot be sent, if it cannot."""


def read_requests(path: Path) -> Iterator[RequestLine]:
    """Yields the lines that are not blank. Only their custom ids are kept in memory."""
    first_uses: dict[str, int] = {}
    try:
        if not path.is_file():  # It is read twice, which a pipe does not allow.
            raise InputError(f"{path} is not a file. Give a JSONL file with a request on each line.")
        with path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if text := raw.removeprefix(codecs.BOM_UTF8).strip():
                    yield _read_line(text, number, first_uses)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _read_line(text: bytes, number: int, first_uses: dict[str, int]) -> RequestLine:
    def faulty(custom_id: str | None, fault: str) -> RequestLine:
        return RequestLine(_record_id(b"%d" % number + text), number, custom_id, fault=fault)

    try:
        request = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return faulty(None, f"It is not valid JSON: {error.msg}, at character {error.pos + 1}.")
    if not isinstance(request, dict) or not isinstance(custom_id := request.get("custom_id"), str):
        return faulty(None, "It should be an object with a string as its 'custom_id'.")
    if (first := first_uses.setdefault(custom_id, number)) != number:
        return faulty(custom_id, f"Line {first} has the same 'custom_id'. Give each request its own.")
    if request.get("method", "POST") != "POST":
        return faulty(custom_id, "'method' should be POST.")
    if request.get("url") not in PATHS:
        return faulty(custom_id, f"'url' should be one of {', '.join(PATHS)}.")
    if not isinstance(body := request.get("body"), dict):
        return faulty(custom_id, "'body' should be an object.")
    if body.get("stream") not in (None, False):
        return faulty(custom_id, "'stream' is not supported in a batch. Leave it out.")
    try:
        return RequestLine(_record_id(text), number, custom_id, request["url"], orjson.dumps(body))
    except orjson.JSONEncodeError:
        return faulty(custom_id, "'body' is nested too deeply.")


def _record_id(text: bytes) -> str:
    return ID_PREFIX + hashlib.sha256(text).hexdigest()[:32]
