"""A model's LoRA adapters, each served under a name of its own by the model's replicas."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline.cluster.generation import Generation, Prompt, ServedModel
from shardline.models.checkpoint import Checkpoint
from shardline.models.replies.dialect import ChatOverrides


@dataclass(frozen=True)
class AdaptedModel:
    """Implements ServedModel."""

    name: str
    base: ServedModel

    @property
    def checkpoint(self) -> Checkpoint:
        return self.base.checkpoint

    @property
    def chat_overrides(self) -> ChatOverrides:
        return self.base.chat_overrides

    @property
    def max_seq_len(self) -> int:
        return self.base.max_seq_len

    def generate(self, prompt: Prompt) -> Generation:
        return self.base.generate(replace(prompt, adapter=self.name))


def with_adapters(model: ServedModel, adapters: Iterable[str]) -> dict[str, ServedModel]:
    """By served name."""
    return {model.name: model, **{name: AdaptedModel(name, model) for name in adapters}}
