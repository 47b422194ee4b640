"""Decides whether a decoder generates, embeds or reranks, from the topology's `task` or else from its files."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardline.models.config import ModelConfig
from shardline.models.errors import InputError
from shardline.models.families.raw_config import RawConfig

TASK_KEY = "shardline_task"
"""The topology's `task` is laid over config.json under this key."""
TASK_OF_MODULE = {"Pooling": "embed", "LogitScore": "rerank"}
"""The modules of sentence-transformers that make a decoder something other than a generator."""
HEADLESS = ("MistralModel", "Qwen3Model")
HOW_TO_GENERATE = "To have it generate text instead, set task: generate in its topology, or pass --task generate."
"""This ends the refusals of a decoder that embeds or reranks, since its files may have chosen that unasked."""

ReadJson = Callable[[str], Mapping[str, Any]]


def with_task(config: ModelConfig, raw: RawConfig, modules: object, read_json: ReadJson) -> ModelConfig:
    """`modules` is what modules.json holds. read_pooling checks it later, if the model does not generate."""
    listed = [each for each in modules if isinstance(each, dict)] if isinstance(modules, list) else []
    paths = {str(each.get("type")).rpartition(".")[2]: each.get("path") for each in listed}
    raw.require(TASK_KEY, "auto", "generate", "embed", "rerank", "transcribe")
    asked = raw.get(TASK_KEY, str, "auto")
    if config.encoder:
        if asked not in ("auto", served := config.served_task):
            raise InputError(f"The task of {config.architecture} is {served}, not {asked}. Leave task out.")
        return config
    if asked == "transcribe":
        raise InputError(f"{config.architecture} has no encoder of speech, and cannot transcribe. Leave task out.")
    if config.task != "generate":
        if asked not in ("auto", own := "embed" if config.task == "embed" else "rerank"):
            raise InputError(f"{config.architecture} is an encoder whose task is {own}, not {asked}. Leave task out.")
        return config
    usual = "embed" if config.architecture in HEADLESS else "generate"
    task = next((task for name, task in TASK_OF_MODULE.items() if name in paths), usual) if asked == "auto" else asked
    if task == "generate":
        return config
    if task == "embed":
        return replace(config, task="embed", is_pooled_decoder=True)
    if config.logit_cap:
        raise InputError(f"{config.architecture} caps its logits, which is not supported in a reranker.")
    tokens = _score_tokens(paths.get("LogitScore"), read_json)
    if not all(type(token) is int and 0 <= token < config.vocab_size for token in tokens):
        raise InputError(
            "A decoder reranks by the logits of two tokens: those in the config.json of a LogitScore module, or else "
            f"'yes' and 'no' in tokenizer.json. This checkpoint gives {tokens}, which are not in its vocabulary."
        )
    return replace(config, task="classify", is_pooled_decoder=True, num_labels=1, score_tokens=tokens)


def _score_tokens(module: object, read_json: ReadJson) -> tuple[Any, ...]:
    if module is not None:
        own = read_json(f"{module}/config.json")
        yes, no = own.get("true_token_id"), own.get("false_token_id")
        return (yes,) if no is None else (yes, no)
    vocabulary = RawConfig(read_json("tokenizer.json")).section("model").get("vocab")
    return tuple(vocabulary.get(word) if isinstance(vocabulary, dict) else None for word in ("yes", "no"))
