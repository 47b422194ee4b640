"""Loads what a gateway needs from a checkpoint to handle text: the tokenizer, template, formats and defaults."""

import asyncio
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.sampling import read_default_sampling
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.pooling import Pooling, read_pooling
from shardline.models.errors import InputError
from shardline.models.families.towers.spec import Vision
from shardline.models.replies.dialect import (
    NO_OVERRIDES,
    ChatOverrides,
    choose_reasoning_format,
    choose_tool_format,
)
from shardline.models.replies.outline import ReasoningFormat
from shardline.models.replies.tools import ToolFormat
from shardline.models.speech.vocabulary import SpeechVocabulary, read_speech_vocabulary
from shardline.models.text.chat_template import ChatTemplate, load_chat_template
from shardline.models.text.tokenizer import Tokenizer, load_tokenizer
from shardline.workers.requests import SamplingParams


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    vocab_size: int
    eos_token_ids: frozenset[int]
    default_sampling: SamplingParams
    default_variables: dict[str, object]
    """Variables for the template, unless a request sets them."""
    pooling: Pooling | None
    """How an encoder pools its tokens. It is None for a model that generates."""
    vision: Vision | None = None
    why_no_vision: str = ""
    speech: SpeechVocabulary | None = None

    def require_pooling(self) -> Pooling:
        assert self.pooling is not None, "A route for encoders is given no other model."
        return self.pooling

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            fix = (
                "Add one"
                if self.pooling or self.speech
                else "It serves only /v1/completions with token ids as the prompt"
            )
            message = f"'{param}' needs a tokenizer, and this model's checkpoint has no tokenizer.json. {fix}."
            raise ApiError(400, message, param=param)
        return self.tokenizer

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                message = f"'{param}' has token id {token_id}; the vocabulary runs from 0 to {self.vocab_size - 1}."
                raise ApiError(400, message, param=param, code="invalid_value")


_loaded: dict[tuple[Checkpoint, ChatOverrides], TextModel] = {}
_loading = threading.Lock()


def load_text_model(checkpoint: Checkpoint, overrides: ChatOverrides = NO_OVERRIDES) -> TextModel:
    """Returns the checkpoint's text model. The first call reads files and blocks, and later ones are cached."""
    with _loading:
        if (checkpoint, overrides) not in _loaded:
            _loaded[checkpoint, overrides] = _read(checkpoint, overrides)
        return _loaded[checkpoint, overrides]


async def fetch_text_model(checkpoint: Checkpoint, overrides: ChatOverrides) -> TextModel:
    return _loaded.get((checkpoint, overrides)) or await asyncio.to_thread(load_text_model, checkpoint, overrides)


def _read(checkpoint: Checkpoint, overrides: ChatOverrides) -> TextModel:
    vocab_size, eos_token_ids = checkpoint.config.vocab_size, checkpoint.eos_token_ids
    tokenizer, template = load_tokenizer(checkpoint), None
    if tokenizer is not None:
        template = load_chat_template(checkpoint, tokenizer.special_tokens, overrides.template)
        # Some chat fine-tunes name their end-of-turn token here and nowhere else.
        if (eos_id := tokenizer.special_id("eos_token")) is not None and eos_id < vocab_size:
            eos_token_ids |= {eos_id}
    if template is None and replace(overrides, generation_defaults="{}") != NO_OVERRIDES:
        raise InputError(
            "chat_template, chat_template_kwargs, tool_parser and reasoning_parser need a tokenizer and a chat "
            f"template, and {checkpoint.folder} has no {'chat template' if tokenizer else 'tokenizer.json'}."
        )
    tool_format = None if template is None else choose_tool_format(template, overrides.tool_parser)
    if tokenizer is not None and tool_format is not None:
        eos_token_ids |= {stop for stop in tokenizer.special_ids(tool_format.stop_tokens) if stop < vocab_size}
    return TextModel(
        tokenizer,
        template,
        tool_format,
        None if template is None else choose_reasoning_format(template, overrides.reasoning_parser),
        vocab_size,
        eos_token_ids,
        read_default_sampling(checkpoint, overrides.generation_defaults),
        json.loads(overrides.template_variables),
        None if checkpoint.config.task == "generate" else read_pooling(checkpoint),
        checkpoint.vision,
        checkpoint.why_no_vision,
        read_speech_vocabulary(checkpoint),
    )
