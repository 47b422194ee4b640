"""The rule for every object in a request.

A key is understood, or has no bearing on the answer, or is passed over and reported. One that would change the answer,
or that looks like a misspelling, is refused by name.
"""

import reprlib
from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import orjson
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.ignored import passes_over_member, place_members
from shardline.cluster.api.params.spelling import closest, meant_names
from shardline.cluster.api.params.unsupported import OffValues
from shardline.cluster.topology.tenant import Priority

Item = TypeVar("Item")
# Only the first fault is reported, and a list may have millions.
Items = Annotated[list[Item], Field(fail_fast=True)]


def _publish_keys(schema: dict[str, Any], parameters: "type[Parameters]") -> None:
    """Puts the rule in the OpenAPI description."""
    others: dict[str, object] = {
        key: {"description": "Has no bearing on the answer."} for key in sorted(parameters.HARMLESS)
    }
    for key, off in parameters.NEUTRAL.items():
        others.setdefault(key, {"description": "Not supported.", "enum": [*off, None]})
    others |= {key: {"description": "Has no effect."} for key in parameters.HINTS}
    schema["properties"] |= {key: value for key, value in others.items() if key not in schema["properties"]}


class Parameters(BaseModel):
    """The base of every object in a request. A key whose value is null counts as absent."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, json_schema_extra=_publish_keys)

    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    """Keys that have no bearing on the answer, whatever their value."""
    NEUTRAL: ClassVar[OffValues] = {}
    """Features that are not supported, with the values that leave them off."""
    HINTS: ClassVar[OffValues] = {}
    """Wishes that are passed over like unknown keys, with the values that ask for nothing."""

    @classmethod
    def read(cls, document: object) -> Self:
        try:
            parameters = cls.model_validate(document)
        except ValidationError as error:
            raise _describe(error) from None
        place_members(document)
        return parameters

    @model_validator(mode="before")
    @classmethod
    def _screen_keys(cls, document: object) -> object:
        if isinstance(document, cls):
            return document
        if not isinstance(document, dict):
            raise ValueError("should be a JSON object")
        fields = _keys(cls)
        for key, value in document.items():
            if key not in fields and key not in cls.HARMLESS and value is not None:
                cls._screen_other_key(document, key)
        return {key: value for key, value in document.items() if key in fields and value is not None}

    @classmethod
    def _screen_other_key(cls, document: dict[str, Any], key: str) -> None:
        value, neutral = document[key], cls.NEUTRAL.get(key) or cls.HINTS.get(key, ())
        # Python takes 0 for False, but `logprobs: 0` asks for something that `logprobs: false` does not.
        if any(value == off and isinstance(value, bool) == isinstance(off, bool) for off in neutral):
            return
        fix = f"Leave it out, or set it to {orjson.dumps(neutral[0]).decode()}." if neutral else "Leave it out."
        if key not in cls.NEUTRAL:
            # A key that stands beside the name that it resembles is another word, as `context` is beside `content`.
            if key not in cls.HINTS and (
                meant := [name for name in meant_names(key, _keys(cls)) if name not in document]
            ):
                fix = f"Did you mean '{closest(key, meant)}'?"
            elif passes_over_member(cls, document, key):
                return
        raise PydanticCustomError("unsupported_parameter", fix, {"key": key[:100]})


@cache
def _keys(schema: type[Parameters]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


class Omitted(Parameters):
    """Stands for an object of a type that was passed over, such as a tool that only its vendor can run."""

    type: str


def by_type(*schemas: type[Parameters], omits: Callable[[str], bool] = lambda tag: False) -> PlainValidator:
    """Reads an object as the schema that its `type` names, by default the first, or as `Omitted` if `omits` says so.

    Pydantic's own tagged unions would put the tag in the path of every fault.
    """
    named = {tag: schema for schema in schemas for tag in get_args(schema.model_fields["type"].annotation)}
    tags = frozenset(named)

    def read(document: Any) -> Parameters:
        tag = document.get("type") if isinstance(document, dict) else None
        if tag is not None and not (isinstance(tag, str) and tag in named):
            may_omit = isinstance(tag, str) and omits(tag) and not meant_names(tag, tags)
            if may_omit and passes_over_member(Omitted, document, tag):
                return Omitted(type=tag)
            raise ValueError(f"the type {reprlib.repr(tag)} is not supported. Supported: {', '.join(named)}")
        return (schemas[0] if tag is None else named[tag]).model_validate(document)

    return PlainValidator(read, json_schema_input_type=reduce(or_, schemas))


def _describe(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False)[0]
    is_unsupported = fault["type"] == "unsupported_parameter"
    path = (*fault["loc"], fault["ctx"]["key"]) if is_unsupported else fault["loc"]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    if is_unsupported:
        return ApiError(400, f"'{param}' is not supported. {fault['msg']}", param=param, code="unsupported_parameter")
    if fault["type"] == "missing":
        return ApiError(400, f"'{param}' is required.", param=param, code="missing_required_parameter")
    subject = f"'{param}'" if param else "The body"
    reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = f"{subject} is {reprlib.repr(fault['input'])}: {reason}."
    return ApiError(400, message, param=param or None, code="invalid_value")


class ModelRequest(Parameters):
    model: str
    priority: Priority | None = None

    @property
    def num_choices(self) -> int:
        """How many sequences the request gives its model."""
        return 1

    @property
    def may_need_grammar(self) -> bool:
        return False

    @property
    def has_images(self) -> bool:
        return False
