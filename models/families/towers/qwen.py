"""The towers of Qwen2.5-VL, and of Qwen3-VL and the families after it. They read a picture at about its own size.

The decoder's RoPE has an axis each for time, height and width, on which a picture's tokens have their own positions.
"""

import math
from dataclasses import replace

from shardline.models.errors import InputError
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.reading import BICUBIC, VisionSources
from shardline.models.families.towers.sizing import AreaRange
from shardline.models.families.towers.spec import AxialRope, Markup, Merger, PositionTable, Vision

NAMES = WeightNames(
    embedding="visual.patch_embed.proj",
    positions="visual.pos_embed.weight",
    final_norm="visual.merger.norm",
    head="",
    layer="visual.blocks.{}",
    attention_norm="norm1",
    query="attn.qkv",
    key="attn.qkv",
    value="attn.qkv",
    attention_output="attn.proj",
    mlp_norm="norm2",
    gate=None,
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)
QWEN2_5_NAMES = replace(
    NAMES, positions=None, final_norm="visual.merger.ln_q", gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"
)
ALIASES = (("model.language_model.", "model."), ("model.visual.", "visual."))
UNUSED = ("*visual.*",)
"""The decoder has no use for the tower's tensors, which are read apart."""
MARKUP = Markup("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|>", "<|vision_end|>")
DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
QWEN2_5_DEFAULTS = DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "patch_size": 14,
    "hidden_act": "silu",
    "fullatt_block_indexes": [7, 15, 23, 31],
}
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


def read_qwen2_5(sources: VisionSources) -> Vision:
    raw = sources.tower_keys(QWEN2_5_DEFAULTS)
    vision, sections = _read(sources, raw), _sections(sources, [16, 24, 24])
    if sum(sections) != _num_pairs(sources):
        raise InputError(f"config.json: mrope_section must add up to {_num_pairs(sources)}, and is {sections}.")
    return replace(
        vision,
        tower=replace(vision.tower, norm="rms"),
        has_embedding_bias=False,
        names=QWEN2_5_NAMES,
        connector=Merger(hidden="visual.merger.mlp.0", output="visual.merger.mlp.2"),
        window=max(1, raw.positive("window_size", int, 112) // vision.token_side),
        full_layers=tuple(raw.listed("fullatt_block_indexes", int)),
        rope_axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)),
    )


def read_qwen3(sources: VisionSources) -> Vision:
    raw = sources.tower_keys(DEFAULTS | {"deepstack_visual_indexes": [8, 16, 24]})
    vision, layers = _read_later(sources, raw, [24, 20, 20]), raw.listed("deepstack_visual_indexes", int)
    if layers != sorted(set(layers) & set(range(vision.tower.num_layers))):
        raise InputError(f"config.json: deepstack_visual_indexes must be rising layers of the tower, and is {layers}.")
    modules = (f"visual.deepstack_merger_list.{index}" for index in range(len(layers)))
    mergers = (replace(_merger(module), norm=f"{module}.norm") for module in modules)
    return replace(vision, deepstack=tuple(zip(layers, mergers, strict=True)))


def read_qwen3_5(sources: VisionSources) -> Vision:
    return _read_later(sources, sources.tower_keys(DEFAULTS), [11, 11, 10])


def _read_later(sources: VisionSources, raw: RawConfig, usual_sections: list[int]) -> Vision:
    """The axes take turns among the pairs, until height and width have had their number."""
    sections = _sections(sources, usual_sections)
    axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(_num_pairs(sources)))
    positions = PositionTable(math.isqrt(raw.positive("num_position_embeddings", int, 2304)))
    return replace(_read(sources, raw), positions=positions, rope_axes=axes)


def _read(sources: VisionSources, raw: RawConfig) -> Vision:
    patch_size, merge = raw.positive("patch_size", int), raw.positive("spatial_merge_size", int, 2)
    unit, own = patch_size * merge, sources.processor
    max_area = own.positive("max_pixels", int, sources.size("size", "longest_edge", 1280 * 28**2))
    max_area = max(unit**2, min(max_area, sources.max_tokens * unit**2))
    min_area = own.positive("min_pixels", int, sources.size("size", "shortest_edge", 56**2))
    frames = raw.positive("temporal_patch_size", int, 2)
    return Vision(
        tower=sources.layers(raw, "depth", "num_heads", "hidden_act", "layer_norm_eps"),
        names=NAMES,
        patches=replace(sources.patch_format(patch_size, **CLIP_COLOURS), frames=frames),
        merge=merge,
        connector=_merger("visual.merger"),
        sizing=AreaRange(unit, min(min_area, max_area), max_area),
        resampling=sources.resampling(BICUBIC),
        markup=MARKUP,
        placeholder_id=sources.raw.count("image_token_id", 151_655),
        rope=AxialRope(RawConfig(raw.section("rope_parameters")).positive("rope_theta", float, 10_000.0)),
    )


def _merger(module: str) -> Merger:
    return Merger(hidden=f"{module}.linear_fc1", output=f"{module}.linear_fc2")


def _num_pairs(sources: VisionSources) -> int:
    rope = sources.decoder.rope
    return ((rope and rope.size) or sources.decoder.head_size) // 2


def _sections(sources: VisionSources, usual: list[int]) -> list[int]:
    own = RawConfig(sources.raw.section("rope_scaling") or sources.raw.section("rope_parameters"))
    if len(sections := own.listed("mrope_section", int) or usual) != 3:
        raise InputError(f"config.json: mrope_section must have three numbers, and is {sections}.")
    return sections
