"""SmolVLM, SmolVLM2 and Idefics3: Llama behind a SigLIP tower."""

from dataclasses import replace

from shardline.models.config import ModelConfig
from shardline.models.families import llama
from shardline.models.families.family import Family
from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers.siglip import read_idefics3


def read_config(architecture: str, raw: RawConfig) -> ModelConfig:
    text = raw.text_only("tie_word_embeddings")
    text.require("model_type", "llama")
    defaults = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32, "num_attention_heads": 32}
    return replace(llama.read_config(architecture, text.with_defaults(**defaults)), stored_dtype=raw.stored_dtype())


FAMILY = Family(
    read_config,
    llama.NAMES,
    aliases=(("model.text_model.", "model."),),
    unused=(*llama.UNUSED, "model.vision_model.*", "model.connector.*"),
    read_vision=read_idefics3,
)
