"""A checkpoint's Jinja chat template. It comes with the download and is not trusted, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.vision import PROCESSOR_TEMPLATE
from shardline.models.errors import InputError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """Some checkpoints have a second template, `tool_source`, for conversations with tools."""
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now, own_list=_OwnList)
        try:
            trees = [environment.parse(text) for text in (source, tool_source) if text is not None]
            self._templates = [environment.from_string(_OwnListMaker().visit(tree)) for tree in trees]
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        # Templates test these two with `is not none`, which an undefined name would pass.
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._sources = source + (tool_source or "")
        self._names = {name.name for tree in trees for name in tree.find_all(nodes.Name)}

    def mentions(self, text: str) -> bool:
        return text in self._sources

    def reads(self, variable: str) -> bool:
        return variable in self._names

    def render(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        return self._render(
            list(map(_in_parts, messages)) if self._needs_parts else messages, add_generation_prompt, variables
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it drops a content that is a string, as some templates of models that take images do."""
        sample = {"role": "user", "content": "(sample text)"}
        try:
            return "(sample text)" not in self._render([sample], True, {}) and (
                "(sample text)" in self._render([_in_parts(sample)], True, {})
            )
        except InputError:
            return False

    def _render(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        context = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._templates[-1 if context["tools"] else 0].render(context)
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            raise InputError(f"The model's chat template refused these messages: {error}") from None


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def load_chat_template(
    checkpoint: Checkpoint, special_tokens: Mapping[str, str], path: Path | None = None
) -> ChatTemplate | None:
    """Returns the checkpoint's chat template, or None if it has none.

    `path` wins over chat_template.jinja, that over tokenizer_config.json, and that over the processor's.
    """
    if path is not None:
        return ChatTemplate(read_template(path), special_tokens)
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        tool_path = checkpoint.folder / "additional_chat_templates/tool_use.jinja"
        tool_source = read_template(tool_path) if tool_path.exists() else None
        return ChatTemplate(read_template(path), special_tokens, tool_source)
    own = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    match checkpoint.read_json(PROCESSOR_TEMPLATE).get("chat_template") if own is None else own:
        case None:
            return None
        case str(source):
            return ChatTemplate(source, special_tokens)
        case list(entries):
            named = {}
            for entry in entries:
                match entry:
                    case {"name": str(name), "template": str(source)}:
                        named[name] = source
            if "default" in named:
                return ChatTemplate(named["default"], special_tokens, named.get("tool_use"))
    raise InputError(
        "tokenizer_config.json: 'chat_template' should be a template, or a list that has one named 'default'."
    )


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


class _OwnList(list[object]):
    """A list that a template began itself, with `[]`."""


class _OwnListMaker(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return nodes.Call(nodes.Name("own_list", "load"), [], [], None, None).set_lineno(node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template change nothing that it is given. It may keep a queue of its own, as some of Kimi's do."""

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Returns JSON as models were trained on it. Jinja's own filter sorts keys and escapes <, >, & and '."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
