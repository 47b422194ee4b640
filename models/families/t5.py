"""T5 1.1 and FLAN-T5: an encoder and a decoder with a gated MLP, and a bias on attention in place of positions."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.encoder_config import EncoderConfig
from shardline.models.errors import InputError
from shardline.models.families.family import Family
from shardline.models.families.names import CrossAttentionNames, WeightNames
from shardline.models.families.raw_config import RawConfig
from shardline.models.position_buckets import FARTHEST_BUCKET, NUM_BUCKETS


def _stack(name: str, mlp: str) -> WeightNames:
    return WeightNames(
        embedding="shared",
        final_norm=f"{name}.final_layer_norm",
        head="lm_head",
        layer=f"{name}.block.{{}}.layer",
        attention_norm="0.layer_norm",
        query="0.SelfAttention.q",
        key="0.SelfAttention.k",
        value="0.SelfAttention.v",
        attention_output="0.SelfAttention.o",
        mlp_norm=f"{mlp}.layer_norm",
        gate=f"{mlp}.DenseReluDense.wi_0",
        up=f"{mlp}.DenseReluDense.wi_1",
        down=f"{mlp}.DenseReluDense.wo",
        position_buckets=f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
    )


NAMES = replace(
    _stack("decoder", mlp="2"),
    encoder=_stack("encoder", mlp="1"),
    cross_attention=CrossAttentionNames(
        norm="1.layer_norm",
        query="1.EncDecAttention.q",
        key="1.EncDecAttention.k",
        value="1.EncDecAttention.v",
        output="1.EncDecAttention.o",
    ),
)


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    raw = raw.with_defaults(feed_forward_proj="relu")
    raw.require("feed_forward_proj", "gated-gelu", "gated-silu")
    for key, only in (("num_buckets", NUM_BUCKETS), ("max_distance", FARTHEST_BUCKET)):
        if raw.get(f"relative_attention_{key}", int, only) != only:
            raise InputError(f"config.json: relative_attention_{key} must be {only}.")
    hidden_size, num_heads, num_layers = (raw.positive(key, int) for key in ("d_model", "num_heads", "num_layers"))
    length, is_tied = raw.positive("n_positions", int, 512), raw.get("tie_word_embeddings", bool, True)
    return ModelConfig(
        architecture=architecture,
        vocab_size=raw.positive("vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=raw.positive("d_ff", int),
        num_layers=raw.positive("num_decoder_layers", int, num_layers),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=raw.positive("d_kv", int),
        max_positions=length,
        norm_eps=raw.positive("layer_norm_epsilon", float, 1e-6),
        rope=None,
        tied_embeddings=is_tied,
        stored_dtype=raw.stored_dtype(),
        activation="silu" if raw.is_among("feed_forward_proj", "gated-silu") else "gelu_tanh",
        attention_scale=1.0,
        overflows_float16=True,
        has_position_buckets=True,
        logit_scale=hidden_size**-0.5 if raw.get("scale_decoder_outputs", bool, is_tied) else 1.0,
        encoder=EncoderConfig(
            num_layers, raw.positive("d_ff", int), length, start_token=raw.count("decoder_start_token_id", 0)
        ),
    )


FAMILY = Family(read_config, NAMES, unused=("*coder.embed_tokens.weight",))  # These are copies of `shared`.
