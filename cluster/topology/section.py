"""The base class of a topology file's sections, and the kinds of values that they share."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
)


def as_number(value: object) -> object:
    """Returns "16" as 16, and anything else as it is. Pydantic does so for an int, but not for a choice of ints."""
    return int(whole[1]) if isinstance(value, str) and (whole := re.fullmatch(r"(\d{1,9})(\.0+)?", value)) else value


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} holds a line break or an invisible character. Remove it.")
    return text


def _label(text: str) -> str:
    """Returns the text if it is a valid label. Ray would read some other characters as operators."""
    if not re.fullmatch(r"[A-Za-z0-9]([\w./-]*[A-Za-z0-9])?", text, re.ASCII):
        raise ValueError(f"{text!r} is not a label. Use letters and digits, with any of . _ - / between them.")
    return text


def _origin(text: str) -> str:
    """Returns the text if it is an origin as browsers send them. Any other would never match."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._\[\]:-]+", text):
        raise ValueError(
            f"{text!r} is not an origin. Use lower case and no path, as in https://example.com:3000, or *."
        )
    return text


def _host(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?", text):
        raise ValueError(f"{text!r} is not a host. Use lower case and no scheme, as in example.com:8443.")
    return text


WebHost = Annotated[str, AfterValidator(_host)]
WebOrigin = Annotated[str, AfterValidator(_origin)]
Label = Annotated[str, AfterValidator(_label)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_printable)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, use_attribute_docstrings=True
    )
