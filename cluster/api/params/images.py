"""An image among the parts of a message."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from shardline.cluster.api.params.parameters import Parameters
from shardline.cluster.api.params.unsupported import OffValues

DETAIL: OffValues = {"detail": ("auto", "high", "original")}
RESULT_PATHS = {
    "image_url": "messages[].content[].image_url",
    "input_image": "input[].output[].input_image",
    "image": "messages[].content[].content[].image",
}
"""Where each protocol has an image in a tool's result, by the part's type."""


class ImageUrl(Parameters):
    HINTS: ClassVar[OffValues] = DETAIL

    url: str


class ImageSource(Parameters):
    HARMLESS = frozenset({"type", "media_type", "file_id"})

    data: str | None = None
    url: str = ""


class ImagePart(Parameters):
    """It takes the forms of chat, Responses and Messages. A model that reads only text may pass it over unread."""

    HARMLESS = frozenset({"cache_control", "file_id"})
    HINTS: ClassVar[OffValues] = DETAIL

    type: Literal["image_url", "input_image", "image"]
    image_url: str | ImageUrl = ""
    source: ImageSource | None = None

    @property
    def url(self) -> str:
        if self.source:
            return self.source.url if self.source.data is None else f"data:;base64,{self.source.data}"
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


def any_image(parts: Iterable[object]) -> bool:
    return any(isinstance(part, ImagePart) for part in parts)
