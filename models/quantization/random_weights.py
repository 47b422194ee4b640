"""Makes up weights for checks and benchmarks: their spread, and their parts in the formats that a GPU keeps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.config import ModelConfig
from shardline.models.families.registry import find_family
from shardline.models.nn.weights import Weight
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import BYTE, NVFP4, Dense, Int4, Parts, Shape, WeightFormat
from shardline.models.quantization.gpu_formats import Gpu4Bit
from shardline.models.sharding import Split

FP8_RMS, INT4_RMS, FP4_RMS = 107.0, 4.6, 2.9
"""The root mean square of the random values, before they are scaled."""
NVFP4_SCALE = 100.0
DEVIATION = 0.02
ROUTED_DEVIATION = 32.0
"""The deviation of the residual stream as it enters a model with experts. Random attention adds much the same vector to
every token of a sequence. Unless a token's embedding outweighs that, all of them choose the same few experts."""


def random_spread(weight: Weight, config: ModelConfig) -> tuple[float, float]:
    """Returns the mean and the deviation of a random weight, which keep activations finite and routing even."""
    source, names = weight.sources[0], find_family(config.architecture).names
    gain = ROUTED_DEVIATION / (config.embedding_scale * DEVIATION) if config.experts else 1.0
    if source.name == f"{names.embedding}.weight":
        return 0.0, DEVIATION * gain
    if source.name == f"{names.final_norm}.weight" and config.tied_embeddings:  # It takes the gain out of the logits.
        return 1.0 / gain, DEVIATION / gain
    first, *others = source.axes
    is_scale = not others and first.split is Split.NONE and not source.name.endswith("bias")
    return float(is_scale), DEVIATION


def random_parts(format: WeightFormat, shape: Shape, random: np.random.Generator, deviation: float) -> Parts:
    """Returns a weight of about this standard deviation. Its scales differ enough for a wrong one to show."""
    plain = format.plain if isinstance(format, Gpu4Bit) else format
    specs = plain.parts(shape)
    if isinstance(format, Dense):
        return {"data": (random.standard_normal(shape, np.float32) * deviation).astype(specs["data"].dtype)}

    def scales(role: str, typical: float) -> NDArray[Any]:
        return (typical * random.uniform(0.4, 1.5, specs[role].shape)).astype(specs[role].dtype)

    data = random.integers(0, 256, specs["data"].shape, BYTE)
    if not isinstance(format, Gpu4Bit):  # As in real weights, nearly all values are in the last few binades.
        return {"data": ((data & 0x9F) + 0x58).view(fp8.E4M3), "scale": scales("scale", deviation / FP8_RMS)}
    if plain == NVFP4:
        row_scales = scales("row_scale", deviation / FP4_RMS / NVFP4_SCALE)
        return format.arrange({"data": data, "scale": scales("scale", NVFP4_SCALE), "row_scale": row_scales})
    parts = {"data": data, "scale": scales("scale", deviation / (INT4_RMS if isinstance(plain, Int4) else FP4_RMS))}
    if "zero" in specs:
        parts["zero"] = random.integers(6, 11, specs["zero"].shape, BYTE)
    if "order" in specs:  # Weights that take one input have one order.
        parts["order"] = np.random.default_rng(0).permutation(shape[1]).astype(np.int32)[None]
    return format.arrange(parts)
