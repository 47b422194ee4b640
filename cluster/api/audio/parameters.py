"""The parameters of the audio routes, which come as a multipart form."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.params.sampling import SamplingParameters

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]


class AudioRequest(ModelRequest, SamplingParameters):
    model_config = ConfigDict(strict=False)  # A form has only text.
    HARMLESS = frozenset({"user", "chunking_strategy"})
    NEUTRAL = dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "to_language"), ())

    file: bytes = Field(strict=True)
    language: str | None = None
    prompt: str = ""
    response_format: ResponseFormat = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(default_factory=list)
    stream: bool = False

    @model_validator(mode="after")
    def _streams_only_text(self) -> Self:
        if self.stream and self.has_timestamps:
            message = f"'{self.response_format}' cannot be streamed. Ask for json or text, or leave 'stream' out."
            raise ApiError(400, message, param="stream", code="unsupported_parameter")
        return self

    @property
    def has_timestamps(self) -> bool:
        return self.response_format not in ("json", "text")
