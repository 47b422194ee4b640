"""What an encoder-decoder cannot be combined with. The topology's check and each rank both ask here."""

from collections.abc import Iterator

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.workers.settings import ReplicaSettings


def encoder_decoder_refusals(settings: ReplicaSettings, config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Yields each key of the topology that must go, with the reason."""
    for key, is_set, cause_and_fix in (
        ("prefill", settings.transfers_kv, "cannot have separate pools. Use workers in place of prefill and decode"),
        ("speculation", settings.speculation, "cannot speculate. Remove speculation"),
        ("adapters", settings.adapters, "takes no LoRA adapters. Merge the adapter into the checkpoint"),
        ("lora", settings.lora, "takes no LoRA adapters. Remove lora"),
        ("quantization", settings.quantization == "fp8", "is not quantised to FP8. Leave quantization out"),
    ):
        if config.encoder and is_set:
            yield key, f"{config.architecture} is an encoder-decoder, which {cause_and_fix}."


def check_encoder_decoder(settings: ReplicaSettings, config: ModelConfig) -> None:
    for _, refusal in encoder_decoder_refusals(settings, config):
        raise InputError(refusal)
