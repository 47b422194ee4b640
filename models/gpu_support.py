"""Tells what a model that embeds or reranks needs that no GPU kernel computes, from its config alone."""

from shardline.models.checkpoint.task import HOW_TO_GENERATE
from shardline.models.config import ModelConfig
from shardline.models.errors import InputError


def missing_on_gpu(config: ModelConfig) -> list[str]:
    """Returns, in words, each thing that the model needs and the GPU backend lacks."""
    is_encoder = config.task != "generate" and not config.is_pooled_decoder
    needs = {
        "decoders that embed or rerank": config.is_pooled_decoder,
        "a bias by relative position": config.has_position_buckets,
        "RoPE or windows in an encoder": is_encoder and (config.rope or config.window),
    }
    return [words for words, is_needed in needs.items() if is_needed]


def check_gpu_support(config: ModelConfig) -> None:
    if missing := missing_on_gpu(config):
        otherwise = f" {HOW_TO_GENERATE}" if config.is_pooled_decoder else ""
        raise InputError(
            f"{config.architecture} runs only on the CPU, as there is no GPU kernel for: {', '.join(missing)}. "
            f"Use --device cpu.{otherwise}"
        )
