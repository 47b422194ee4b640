"""Whisper: an encoder of spectrograms and a decoder, both with learned positions, layer norms and biases."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.encoder_config import EncoderConfig
from shardline.models.errors import InputError
from shardline.models.families.family import Family
from shardline.models.families.names import CrossAttentionNames, WeightNames
from shardline.models.families.raw_config import RawConfig

ENCODER = WeightNames(
    embedding="model.encoder.conv{}",
    positions="model.encoder.embed_positions",
    final_norm="model.encoder.layer_norm",
    head="proj_out",
    layer="model.encoder.layers.{}",
    attention_norm="self_attn_layer_norm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    attention_output="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    gate=None,
    up="fc1",
    down="fc2",
)
NAMES = replace(
    ENCODER,
    embedding="model.decoder.embed_tokens",
    positions="model.decoder.embed_positions",
    final_norm="model.decoder.layer_norm",
    layer="model.decoder.layers.{}",
    encoder=ENCODER,
    cross_attention=CrossAttentionNames(
        norm="encoder_attn_layer_norm",
        query="encoder_attn.q_proj",
        key="encoder_attn.k_proj",
        value="encoder_attn.v_proj",
        output="encoder_attn.out_proj",
    ),
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw.forbid("scale_embedding")
    hidden_size, num_heads = raw.positive("d_model", int), raw.positive("decoder_attention_heads", int)
    if raw.positive("encoder_attention_heads", int) != num_heads:
        raise InputError("config.json: encoder_attention_heads must equal decoder_attention_heads.")
    return ModelConfig(
        architecture=architecture,
        vocab_size=raw.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=raw.positive("decoder_ffn_dim", int),
        num_layers=raw.positive("decoder_layers", int),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        max_positions=raw.positive("max_target_positions", int, 448),
        norm_eps=1e-5,
        rope=None,
        tied_embeddings=raw.get("tie_word_embeddings", bool, True),
        stored_dtype=raw.stored_dtype(),
        qkv_bias=True,
        lacks_key_bias=True,
        output_bias=True,
        mlp_bias=True,
        activation=raw.activation("activation_function", "gelu"),
        norm="layer",
        encoder=EncoderConfig(
            num_layers=raw.positive("encoder_layers", int),
            intermediate_size=raw.positive("encoder_ffn_dim", int),
            max_length=raw.positive("max_source_positions", int, 1500),
            num_mel_bins=raw.positive("num_mel_bins", int, 80),
        ),
    )


FAMILY = Family(read_config, NAMES)
