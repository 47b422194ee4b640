"""What the readers of all towers have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.spec import PatchFormat

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
"""Pillow's numbers for its filters, which a processor's config uses too."""


@dataclass(frozen=True)
class VisionSources:
    decoder: ModelConfig
    raw: RawConfig
    processor: RawConfig
    """The keys of the checkpoint's image processor."""
    max_tokens: int
    """A picture that would take more tokens than this is scaled down, if the tower allows."""

    def tower_keys(self, defaults: Mapping[str, Any]) -> RawConfig:
        return RawConfig(self.raw.section("vision_config")).with_defaults(**defaults)

    def layers(self, raw: RawConfig, num_layers: str, num_heads: str, activation: str, eps: str) -> ModelConfig:
        """Returns the shape of a tower with layer norms and biases. The arguments name its keys."""
        hidden_size, heads = raw.positive("hidden_size", int), raw.positive(num_heads, int)
        head_size = raw.positive("head_dim", int, hidden_size // heads)
        if raw.positive("num_key_value_heads", int, heads) != heads or head_size % 4:
            raise InputError("config.json: a tower needs as many KV heads as heads, and a head size that 4 divides.")
        return ModelConfig(
            architecture=self.decoder.architecture,
            vocab_size=1,
            hidden_size=hidden_size,
            intermediate_size=raw.positive("intermediate_size", int),
            num_layers=raw.positive(num_layers, int),
            num_heads=heads,
            num_kv_heads=heads,
            head_size=head_size,
            max_positions=1,
            norm_eps=raw.positive(eps, float, 1e-6),
            rope=None,
            tied_embeddings=False,
            stored_dtype=self.decoder.stored_dtype,
            qkv_bias=True,
            mlp_bias=True,
            activation=raw.activation(activation, "gelu_pytorch_tanh"),
            norm="layer",
            overflows_float16=self.decoder.overflows_float16,
            task="embed",
        )

    def patch_format(self, size: int, **defaults: object) -> PatchFormat:
        """`defaults` are those of the family's processor, where it does not map bytes to the range from -1 to 1."""
        own = self.processor.with_defaults(**{"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | defaults)
        if not own.get("do_resize", bool, True):
            raise InputError("The image processor's do_resize false is not supported.")
        factor = own.positive("rescale_factor", float, 1 / 255) if own.get("do_rescale", bool, True) else 1.0
        means, deviations = own.listed("image_mean", float), own.listed("image_std", float)
        if not own.get("do_normalize", bool, True):
            means, deviations = [0.0] * 3, [1.0] * 3
        if len(means) != 3 or len(deviations) != 3 or not all(deviations):
            raise InputError("The image processor needs an image_mean, and an image_std above 0, for three channels.")
        shift = tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True))
        return PatchFormat(size, tuple(factor / deviation for deviation in deviations), shift)

    def size(self, section: str, key: str, default: int) -> int:
        return RawConfig(self.processor.section(section)).positive(key, int, default)

    def resampling(self, default: int) -> int:
        if (number := self.processor.count("resample", default)) > 5:
            raise InputError(f"The image processor's resample {number} is not one of Pillow's filters.")
        return number
