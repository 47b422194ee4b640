"""Reads a multipart form."""

import math
from collections.abc import Iterable
from io import BytesIO
from itertools import count
from typing import Any

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from shardline.cluster.api.errors import ApiError

MAX_FIELDS, MAX_FIELD_BYTES = 64, 2**15


def read_form(content_type: str, pieces: Iterable[bytes]) -> dict[str, Any]:
    """Returns the fields as text, and the files as bytes. Names that end in `[]` give lists. Nothing goes to disk."""
    document: dict[str, Any] = {}
    numbers = count(1)

    def add(part: Field | File, value: str | bytes) -> None:
        if next(numbers) > MAX_FIELDS:
            raise _too_large()
        if (name := (part.field_name or b"").decode()).endswith("[]"):
            document.setdefault(name, []).append(value)
        elif value != "":
            document[name] = value

    def add_field(field: Field) -> None:
        if len(value := field.value or b"") > MAX_FIELD_BYTES:
            raise _too_large()
        add(field, value.decode())

    def add_file(file: File) -> None:
        assert isinstance(file.file_object, BytesIO)
        with file.file_object as buffer:
            add(file, buffer.getvalue())

    try:
        boundary, config = parse_options_header(content_type)[1].get(b"boundary"), {"MAX_MEMORY_FILE_SIZE": math.inf}
        parser = FormParser("multipart/form-data", add_field, add_file, boundary=boundary, config=config)
        for piece in pieces:
            parser.write(piece)
        parser.finalize()
        return {name.removesuffix("[]"): value for name, value in document.items()}
    except ValueError:
        message = "The body should be multipart/form-data in UTF-8, with the recording as its 'file'."
        raise ApiError(400, message, code="invalid_value") from None
    finally:
        document.clear()  # The parser is a cycle, which would keep the recording until the next garbage collection.


def _too_large() -> ApiError:
    message = f"A form may have {MAX_FIELDS} fields, and {MAX_FIELD_BYTES:,} bytes in each that is not a file."
    return ApiError(413, message, code="request_too_large")
