"""SigLIP, which reads squares of one size. SmolVLM cuts a picture into such tiles, and Gemma 3 squeezes it into one."""

import math
from dataclasses import replace

from shardline.models.errors import InputError
from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.reading import BILINEAR, LANCZOS, VisionSources
from shardline.models.families.towers.sizing import Square, Tiles
from shardline.models.families.towers.spec import Averager, Markup, Merger, PositionTable, Vision

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
IDEFICS3_DEFAULTS = DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
AROUND = "<fake_token_around_image>"
IDEFICS3_MARKUP = Markup("<image>", f"{AROUND}<global-img>", AROUND, before_tile=AROUND + "<row_{}_col_{}>")
GEMMA3_MARKUP = Markup("<start_of_image>", "\n\n<start_of_image>", "<end_of_image>\n\n")


def read_idefics3(sources: VisionSources) -> Vision:
    raw, merge = sources.tower_keys(IDEFICS3_DEFAULTS), sources.raw.positive("scale_factor", int, 2)
    connector = Merger(output="model.connector.modality_projection.proj")
    vision = _read(sources, raw, "model.vision_model", merge, connector, IDEFICS3_MARKUP)
    tile = raw.positive("image_size", int)
    _check_size(tile, sources.size("max_image_size", "longest_edge", 364))
    # The copy of the whole picture takes one tile's tokens.
    most_across = max(1, math.isqrt(max(0, sources.max_tokens // (tile // vision.token_side) ** 2 - 1)))
    longest_edge = min(sources.size("size", "longest_edge", 4 * 364), most_across * tile)
    return replace(
        vision,
        sizing=Tiles(longest_edge, tile, sources.processor.get("do_image_splitting", bool, True)),
        resampling=sources.resampling(LANCZOS),
        placeholder_id=sources.raw.count("image_token_id", 128_257),
    )


def read_gemma3(sources: VisionSources) -> Vision:
    raw, module = sources.tower_keys(DEFAULTS), "multi_modal_projector"
    side = raw.positive("image_size", int)
    for edge in ("height", "width"):
        _check_size(side, sources.size("size", edge, 224))
    if sources.processor.get("do_pan_and_scan", bool, False):
        raise InputError("The image processor's do_pan_and_scan is not supported.")
    tokens_across = math.isqrt(sources.raw.positive("mm_tokens_per_image", int, 256))
    merge = max(1, side // raw.positive("patch_size", int) // tokens_across)
    connector = Averager(
        output=f"{module}.mm_input_projection_weight",
        is_transposed=True,
        norm_scale=f"{module}.mm_soft_emb_norm.weight",
    )
    vision = _read(sources, raw, "vision_tower", merge, connector, GEMMA3_MARKUP)
    return replace(vision, placeholder_id=sources.raw.count("image_token_index", 262_144), sees_ahead="everywhere")


def _read(
    sources: VisionSources, raw: RawConfig, module: str, merge: int, connector: Merger | Averager, markup: Markup
) -> Vision:
    side, patch_size = raw.positive("image_size", int), raw.positive("patch_size", int)
    if side // patch_size % merge or side < patch_size:
        raise InputError(f"config.json: a tower's {side // patch_size} patches a side cannot be merged by {merge}.")
    names = WeightNames(
        embedding=f"{module}.embeddings.patch_embedding",
        positions=f"{module}.embeddings.position_embedding.weight",
        final_norm=f"{module}.post_layernorm",
        head="",
        layer=module + ".encoder.layers.{}",
        attention_norm="layer_norm1",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        gate=None,
        up="mlp.fc1",
        down="mlp.fc2",
    )
    return Vision(
        tower=sources.layers(raw, "num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps"),
        names=names,
        patches=sources.patch_format(patch_size),
        merge=merge,
        connector=connector,
        sizing=Square(side),
        resampling=sources.resampling(BILINEAR),
        markup=markup,
        placeholder_id=0,
        positions=PositionTable(side // patch_size),
    )


def _check_size(of_tower: int, of_processor: int) -> None:
    if of_tower != of_processor:
        raise InputError(f"The tower reads squares of {of_tower} pixels, and its processor makes {of_processor}.")
