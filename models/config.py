"""The one description of a model's shape that everything else reads, whatever its config.json called things."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from shardline.models.errors import InputError

DType = Literal["bfloat16", "float16", "float32"]
Value = TypeVar("Value", int, float, bool, str)


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. The fields after `kind` matter to the kinds that stretch the context."""

    theta: float
    kind: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_positions: int = 0


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    stored_dtype: DType

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"config.json has {self.num_heads} attention heads, "
                f"which is not a multiple of its {self.num_kv_heads} key-value heads."
            )
        if self.head_size % 2:
            raise InputError(f"config.json gives a head size of {self.head_size}; rotary embeddings need an even one.")


class RawConfig:
    """Typed access to config.json. A key under `text_config` wins over the same key at the top; null is absent."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        nested = document.get("text_config")
        levels = [document, nested] if isinstance(nested, Mapping) else [document]
        self._values = {key: value for level in levels for key, value in level.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self._values.get(key, default)
        if value is None:
            raise InputError(f"config.json has no '{key}'.")
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InputError(f"config.json: '{key}' should be of type {kind.__name__}, and is {value!r}.")
        return kind(value)

    def positive(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self.get(key, kind, default)
        if not float(value) > 0:
            raise InputError(f"config.json: '{key}' must be above 0, and is {value}.")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._values.get(key, {})
        if not isinstance(value, Mapping):
            raise InputError(f"config.json: '{key}' should be an object, and is {value!r}.")
        return value

    def require(self, key: str, *supported: str) -> None:
        """Refuse a value that changes the computation in a way the family does not implement."""
        if (value := self.get(key, str, supported[0])) not in supported:
            raise InputError(f"config.json: {key} '{value}' is not supported. Supported: {', '.join(supported)}.")

    def stored_dtype(self) -> DType:
        match self.get("dtype", str, self.get("torch_dtype", str, "float32")):
            case "bfloat16" | "float16" | "float32" as known:
                return known
            case other:
                raise InputError(
                    f"config.json: dtype '{other}' is not supported. Supported: bfloat16, float16, float32."
                )

    def rope(self, default_theta: float) -> Rope:
        """Read either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
        theta = self.positive("rope_theta", float, default_theta)
        theta = RawConfig(self.section("rope_parameters")).positive("rope_theta", float, theta)
        raw = RawConfig(self.section("rope_scaling") or self.section("rope_parameters"))
        theta = raw.positive("rope_theta", float, theta)
        if raw.get("partial_rotary_factor", float, self.get("partial_rotary_factor", float, 1.0)) != 1.0:
            raise InputError("config.json: a partial_rotary_factor other than 1 is not supported.")
        match raw.get("rope_type", str, raw.get("type", str, "default")):
            case "default":
                return Rope(theta)
            case "linear":
                return Rope(theta, "linear", raw.positive("factor", float))
            case "llama3":
                return Rope(
                    theta,
                    "llama3",
                    raw.positive("factor", float),
                    raw.positive("low_freq_factor", float),
                    raw.positive("high_freq_factor", float),
                    raw.positive("original_max_position_embeddings", int),
                )
            case other:
                raise InputError(
                    f"config.json: RoPE type '{other}' is not supported. Supported: default, linear, llama3."
                )
