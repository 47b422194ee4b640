"""The seam between the HTTP API, which speaks text, and whatever produces tokens."""

from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import ShardlineError
from shardline.models.hub import open_adapter
from shardline.models.lora.peft import Adapter
from shardline.models.replies.dialect import ChatOverrides
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import AdapterSettings, Finish, FinishReason, Logprobs, Pooled, SamplingParams

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="without an id")
"""The `x-request-id` of the HTTP request that is being served, for logs."""


class Unavailable(ShardlineError):
    """No replica of the model can take the request now. Routes answer 503."""


class Overloaded(ShardlineError):
    """Too many requests are waiting for the model. Routes answer 429."""


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    max_tokens: int
    sampling: SamplingParams
    stop_token_ids: frozenset[int]
    adapter: str | AdapterSettings | None = None
    second_segment: int | None = None
    """Where the second text begins, if an encoder is given a pair."""
    is_admitted: bool = False
    """Whether an earlier prompt or choice of the same request was let in, so that this one is never `Overloaded`."""
    call_id: int | None = None
    """A random number that the prompts and choices of one request share, by which replicas serve requests in turn."""
    cache_salt: str = ""
    priority: int = 0
    """Lower goes first."""
    is_repeated: bool = False
    """Whether an earlier choice of the request has the same prompt, so that its tokens are not logged again."""
    media: tuple[MediaItem, ...] = ()


@dataclass(frozen=True)
class Update:
    """Every token that has arrived since the last update. The last update of a generation has an ending."""

    token_ids: list[int]
    finish: Finish | None
    logprobs: Sequence[Logprobs] = ()
    """One for each of `token_ids`, if they were asked for. The first update with tokens has the prompt's too."""
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    pooled: Pooled | None = None
    """An encoder's answer, which comes in place of tokens."""


class Generation(Protocol):
    def __aiter__(self) -> AsyncIterator[Update]: ...

    def close(self, reason: FinishReason = "cancelled") -> None:
        """Cancel the request unless it has ended. Callers always close, and may do so twice. One that has its whole
        answer, as after a stop string, gives the reason."""


class ServedModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint on this node, with its config and tokenizer files. The weights may be absent."""

    @property
    def chat_overrides(self) -> ChatOverrides: ...

    @property
    def max_seq_len(self) -> int: ...

    def generate(self, prompt: Prompt) -> Generation:
        """Start a request at once, on the running event loop. Raises Unavailable or Overloaded."""


@dataclass(frozen=True)
class ModelView:
    """The base of a ServedModel that is another one in all but its name and what it adds to prompts."""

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


@dataclass(frozen=True)
class AdaptedModel(ModelView):
    """A LoRA adapter that its model's replicas serve under a name of its own."""

    adapter: str | AdapterSettings
    source: AdapterSettings

    @cached_property
    def changes_tower(self) -> bool:
        """The first call reads the adapter's files."""
        folder, vision = open_adapter(self.source.checkpoint, self.source.revision), self.checkpoint.vision
        return vision is not None and Adapter(folder, self.checkpoint.config).changes_tower(vision)

    def generate(self, prompt: Prompt) -> Generation:
        return self.base.generate(replace(prompt, adapter=self.adapter))


def adapts_tower(model: ServedModel) -> bool:
    """Returns whether the model is an adapter that changes the tower, which replicas cannot do. It may block."""
    if isinstance(model, AdaptedModel):
        return model.changes_tower
    return isinstance(model, ModelView) and adapts_tower(model.base)


def served_as(model: ServedModel, spec: ModelSpec) -> dict[str, ServedModel]:
    """Return the model and its adapters by the names under which they are served."""
    adapters = spec.served_adapters
    adapted = {each.name: AdaptedModel(each.name, model, adapters[each.name], each.settings) for each in spec.adapters}
    return {model.name: model, **adapted, **dict.fromkeys(spec.aliases, model)}
