"""Writes a transcript in each of OpenAI's formats."""

import html
import math
from collections.abc import Sequence

import orjson
from starlette.responses import PlainTextResponse, Response

from shardline.cluster.api.audio.parameters import ResponseFormat
from shardline.cluster.api.audio.transcriber import Segment, Transcriber
from shardline.cluster.api.offload import json_array


def event(document: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(document)


def text_response(format: ResponseFormat, text: str, seconds: float) -> Response:
    return PlainTextResponse(f"{text}\n") if format == "text" else _json({"text": text}, seconds)


def timed_response(
    format: ResponseFormat, segments: Sequence[Segment], source: Transcriber, seconds: float
) -> Response:
    spoken = [each for each in segments if each.text.strip()]
    if format == "srt":
        cues = (f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(spoken, 1))
        return PlainTextResponse("".join(cues))
    if format == "vtt":
        cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in spoken)
        return Response("WEBVTT\n\n" + "".join(cues), media_type="text/vtt")
    document = {
        "task": source.task,
        "language": source.language,
        "duration": seconds,
        "text": "".join(each.text for each in segments).strip(),
        "segments": json_array({"id": number} | vars(each) for number, each in enumerate(spoken)),
    }
    return _json(document, seconds)


def _json(document: dict[str, object], seconds: float) -> Response:
    usage = {"type": "duration", "seconds": math.ceil(seconds)}
    return Response(orjson.dumps(document | {"usage": usage}), media_type="application/json")


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
