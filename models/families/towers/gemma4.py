"""Gemma 4's tower. It scales every picture to the same number of tokens, and keeps its shape."""

from dataclasses import replace

from shardline.models.families.names import WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.reading import BICUBIC, VisionSources
from shardline.models.families.towers.sizing import FixedArea
from shardline.models.families.towers.spec import Averager, AxialRope, Markup, PositionTable, Vision

NAMES = WeightNames(
    embedding="model.vision_tower.patch_embedder.input_proj",
    positions="model.vision_tower.patch_embedder.position_embedding_table",
    final_norm="",
    head="",
    layer="model.vision_tower.encoder.layers.{}",
    attention_norm="input_layernorm",
    query="self_attn.q_proj.linear",
    key="self_attn.k_proj.linear",
    value="self_attn.v_proj.linear",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_output="self_attn.o_proj.linear",
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    gate="mlp.gate_proj.linear",
    up="mlp.up_proj.linear",
    down="mlp.down_proj.linear",
    mlp_output_norm="post_feedforward_layernorm",
)
DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
}


def read_gemma4(sources: VisionSources) -> Vision:
    raw = sources.tower_keys(DEFAULTS)
    layers = sources.layers(raw, "num_hidden_layers", "num_attention_heads", "hidden_activation", "rms_norm_eps")
    patches = sources.patch_format(raw.positive("patch_size", int), do_normalize=False)
    gain, shift = tuple(2 * each for each in patches.gain), tuple(2 * each - 1 for each in patches.shift)
    merge, side = raw.positive("pooling_kernel_size", int, 3), raw.positive("position_embedding_size", int, 10_240)
    num_tokens = min(sources.processor.positive("max_soft_tokens", int, 280), sources.max_tokens, side // merge)
    theta = RawConfig(raw.section("rope_parameters")).positive("rope_theta", float, 100.0)
    is_standardized = raw.get("standardize", bool, False)
    return Vision(
        tower=replace(layers, norm="rms", qkv_bias=False, mlp_bias=False, attention_scale=1.0),
        names=NAMES,
        patches=replace(patches, gain=gain, shift=shift, channels_last=True),
        merge=merge,
        connector=Averager(
            output="model.embed_vision.embedding_projection.weight",
            gain=layers.hidden_size**0.5,
            centre="model.vision_tower.std_bias" if is_standardized else None,
            spread="model.vision_tower.std_scale" if is_standardized else None,
        ),
        sizing=FixedArea(patches.size * merge, num_tokens * (patches.size * merge) ** 2),
        resampling=sources.resampling(BICUBIC),
        markup=Markup("<|image|>", "<|image>", "<image|>"),
        placeholder_id=sources.raw.count("pad_token_id", 0),  # The per-layer embeddings look this one up.
        has_embedding_bias=False,
        positions=PositionTable(side, by_axis=True),
        rope=AxialRope(theta, in_halves=True),
        clips=raw.get("use_clipped_linears", bool, False),
        sees_ahead="in_windows" if sources.raw.is_among("use_bidirectional_attention", "vision") else "nowhere",
    )
