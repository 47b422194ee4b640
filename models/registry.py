"""Finds the family of an architecture, importing only the one that is asked for."""

from importlib import import_module

from shardline.models.errors import InputError
from shardline.models.family import Family

MODULES = {
    "Gemma3ForCausalLM": "gemma3",
    "Gemma3ForConditionalGeneration": "gemma3",
    "GPT2LMHeadModel": "gpt2",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Phi3ForCausalLM": "phi3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def find_family(architecture: str) -> Family:
    if architecture not in MODULES:
        raise InputError(f"The architecture {architecture} is not supported. Supported: {', '.join(MODULES)}.")
    family: Family = import_module(f"shardline.models.families.{MODULES[architecture]}").FAMILY
    return family
