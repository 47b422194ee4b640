"""Reads what a gateway needs of one version's checkpoint, and stands in for a model until that has worked."""

import hashlib
from dataclasses import dataclass
from typing import NoReturn

from shardline.cluster.api.text_model import load_text_model
from shardline.cluster.generation import Prompt, Unavailable
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.problems import spell
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.hub import open_checkpoint
from shardline.models.replies.dialect import ChatOverrides


@dataclass(frozen=True)
class Opened:
    checkpoint: Checkpoint
    text_digest: str
    """Equal for two versions that would make the same tokens of a request, and the same text of an answer."""


def open_version(spec: ModelSpec) -> Opened:
    """Blocks, and leaves the tokenizer and the template loaded. Raises ShardlineError."""
    if problems := check_model(spec):
        raise InputError("\n".join(f"{spell(problem.place)}: {problem.text}" for problem in problems))
    checkpoint = open_checkpoint(spec.checkpoint, spec.revision)
    text = load_text_model(checkpoint, spec.chat_overrides)
    facts = (checkpoint.config.task, text.vocab_size, sorted(text.eos_token_ids), spec.chat_overrides)
    digest = hashlib.sha256(repr(facts).encode())
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        if (path := checkpoint.folder / name).is_file():
            digest.update(path.read_bytes())
    return Opened(checkpoint, digest.hexdigest())


@dataclass(frozen=True)
class Unopened:
    """Implements ServedModel."""

    name: str
    max_seq_len: int = 0
    chat_overrides = ChatOverrides()

    @property
    def checkpoint(self) -> NoReturn:
        raise self._refusal()

    def generate(self, prompt: Prompt) -> NoReturn:
        raise self._refusal()

    def _refusal(self) -> Unavailable:
        return Unavailable(f"{self.name} is starting, or could not be opened. See /cluster for the reason.")
