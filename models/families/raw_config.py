"""Typed access to config.json, with errors that name the key."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from shardline.models.config import DType
from shardline.models.errors import InputError
from shardline.models.layer_configs import Activation, Window

Value = TypeVar("Value", int, float, bool, str)

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
LAYER_TYPES = ("full_attention", "sliding_attention")


class RawConfig:
    """The keys of a config.json.

    A key under `text_config` wins over the same key at the top. Null counts as absent, except in `is_null`.
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document, nested = document, document.get("text_config")
        levels = [document, nested] if isinstance(nested, Mapping) else [document]
        self._values = {key: value for level in levels for key, value in level.items() if value is not None}
        self._nulls = {key for level in levels for key in level} - self._values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_null(self, key: str) -> bool:
        return key in self._nulls

    def is_among(self, key: str, *values: object) -> bool:
        return self._values.get(key) in values

    def is_set_anywhere(self, key: str) -> bool:
        """Returns whether a flag is true at the top or under `text_config`."""
        return self.get(key, bool, False) or self._document.get(key) is True

    def with_defaults(self, **defaults: object) -> "RawConfig":
        """Returns this config with defaults, for a family whose checkpoints may leave those keys out."""
        return RawConfig(dict.fromkeys(self._nulls) | defaults | self._values)

    def with_values(self, **values: object) -> "RawConfig":
        return RawConfig(dict.fromkeys(self._nulls) | self._values | values | {"text_config": None})

    def text_only(self, *outer_keys: str) -> "RawConfig":
        """Returns `text_config` alone, with these keys from the top in place of its own. A flat config stays whole."""
        if not (nested := self.section("text_config")):
            return self
        return RawConfig({**nested, **{key: self._document.get(key) for key in outer_keys}})

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self._values.get(key, default)
        if value is None:
            raise InputError(f"config.json has no '{key}'.")
        if not _is_of_kind(value, kind):
            raise InputError(f"config.json: '{key}' should be of type {kind.__name__}, and is {value!r}.")
        return kind(value)

    def positive(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self.get(key, kind, default)
        if not float(value) > 0:
            raise InputError(f"config.json: '{key}' must be above 0, and is {value}.")
        return value

    def listed(self, key: str, kind: type[Value]) -> list[Value]:
        values = self._values.get(key, [])
        if not isinstance(values, list) or not all(_is_of_kind(value, kind) for value in values):
            raise InputError(f"config.json: '{key}' should be a list of {kind.__name__}, and is {values!r}.")
        return values

    def first(self, key: str, kind: type[Value]) -> Value:
        """Returns a value, or the first of a list of them."""
        is_listed = isinstance(self._values.get(key), list) and self._values[key]
        return self.listed(key, kind)[0] if is_listed else self.get(key, kind)

    def optional(self, key: str, kind: type[Value]) -> Value | None:
        """Returns a value above 0, or None if there is none."""
        return self.positive(key, kind) if key in self else None

    def count(self, key: str, default: int) -> int:
        """Returns a whole number that may be 0."""
        if (value := self.get(key, int, default)) < 0:
            raise InputError(f"config.json: '{key}' must be 0 or more, and is {value}.")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._values.get(key, {})
        if not isinstance(value, Mapping):
            raise InputError(f"config.json: '{key}' should be an object, and is {value!r}.")
        return value

    def require(self, key: str, *supported: str) -> None:
        """Refuses a value that changes the computation in a way the family does not implement."""
        if (value := self.get(key, str, supported[0])) not in supported:
            raise InputError(f"config.json: {key} '{value}' is not supported. Supported: {', '.join(supported)}.")

    def forbid(self, *keys: str) -> None:
        """Refuses options that the family does not implement, if they are switched on."""
        for key in keys:
            if value := self._values.get(key):
                raise InputError(f"config.json: {key} {value!r} is not supported. Supported: null or false.")

    def stored_dtype(self) -> DType:
        match self.get("dtype", str, self.get("torch_dtype", str, "float32")):
            case "bfloat16" | "float16" | "float32" as known:
                return known
            case other:
                raise InputError(
                    f"config.json: dtype '{other}' is not supported. Supported: bfloat16, float16, float32."
                )

    def activation(self, key: str, default: str) -> Activation:
        self.require(key, *ACTIVATIONS)
        return ACTIVATIONS[self.get(key, str, default)]

    def layers_of(self, kind: str, key: str, known: Sequence[str]) -> tuple[int, ...]:
        """Returns the layers of one kind, from a list that gives each layer one of the `known` kinds."""
        kinds = self.listed(key, str)
        if len(kinds) != self.positive("num_hidden_layers", int) or not set(kinds) <= set(known):
            raise InputError(f"config.json: {key} must give each layer one of {', '.join(known)}.")
        return tuple(layer for layer, each in enumerate(kinds) if each == kind)

    def window(
        self, usual_layers: range | list[int], default_size: int | None = None, *, reads_layer_types: bool = True
    ) -> Window | None:
        """Returns the sliding window, if any. Its layers are those of `layer_types`, or else `usual_layers`."""
        if self.is_null("sliding_window") or ("sliding_window" not in self and default_size is None):
            return None
        layers = tuple(usual_layers)
        if reads_layer_types and self.listed("layer_types", str):
            layers = self.layers_of("sliding_attention", "layer_types", LAYER_TYPES)
        return Window(self.positive("sliding_window", int, default_size), layers) if layers else None


def _is_of_kind(value: object, kind: type) -> bool:
    return type(value) is kind or (kind, type(value)) == (float, int)
