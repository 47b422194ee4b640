"""A checkpoint's Jinja chat template. It comes with the download and is not trusted, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.models.checkpoint import Checkpoint
from shardline.models.errors import InputError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        # Templates test these two with `is not none`, which an undefined name would pass.
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self.knows_developer_role = "'developer'" in source or '"developer"' in source

    def render(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        context = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(context)
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            raise InputError(f"The model's chat template refused these messages: {error}") from None


def load_chat_template(checkpoint: Checkpoint, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
    """None for a checkpoint without one. chat_template.jinja wins over tokenizer_config.json."""
    path = checkpoint.folder / "chat_template.jinja"
    if path.exists():
        try:
            return ChatTemplate(path.read_text(encoding="utf-8"), special_tokens)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None
    match checkpoint.read_json("tokenizer_config.json").get("chat_template"):
        case None:
            return None
        case str(source):
            return ChatTemplate(source, special_tokens)
        case list(named):
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(source)}:
                        return ChatTemplate(source, special_tokens)
    raise InputError(
        "tokenizer_config.json: 'chat_template' should be a template, or a list that has one named 'default'."
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter is for HTML: it sorts keys and escapes <, >, & and ', which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
