"""Finds out what a chat template accepts, by rendering small sample conversations with it."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from shardline.models.errors import InputError
from shardline.models.text.chat_template import ChatTemplate

Message = dict[str, Any]

SAMPLE_NAME, SAMPLE_ARGUMENTS = "sample_tool", {"sample_key": "(sample value)"}
SAMPLE_SCHEMA = {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}}
SAMPLE_TOOL = {"name": SAMPLE_NAME, "description": "A tool.", "parameters": SAMPLE_SCHEMA}
SAMPLE_THOUGHT = "(sample thought)"


class TemplateProbe:
    """Answers questions about one template, either for conversations that offer tools or for those that do not.

    A sample is named by its turns. Each is a role, or "call" for an assistant message that holds only a call.
    """

    def __init__(self, template: ChatTemplate, has_tools: bool) -> None:
        self.template = template
        self._tools = [SAMPLE_TOOL] if has_tools else self.no_tools
        self._taken: dict[tuple[str, ...], bool] = {}
        # Nothing can be learnt from a template that fails even the simplest conversation.
        self._is_opaque = _text(0) not in self.instructions

    @cached_property
    def no_tools(self) -> list[Any] | None:
        """The value of `tools` when there are none. It is an empty list for a template that loops over it unchecked."""
        return [] if not self._render(_sample("user"), None) and self._render(_sample("user"), []) else None

    def takes(self, *turns: str) -> bool:
        """Returns whether the template renders these turns, and drops none of their texts."""
        if turns not in self._taken:
            texts = [_text(i) for i, turn in enumerate(turns) if turn != "call"]
            self._taken[turns] = self._shows(_sample(*turns), *texts)
        return self._taken[turns]

    @cached_property
    def takes_greeting(self) -> bool:
        """Whether the assistant may speak first. Some templates take any first message for the user's."""
        is_mistaken = self.render(_sample("assistant", "user")) == self.render(_sample("user", "user"))
        return self._is_opaque or (self.takes("assistant", "user") and not is_mistaken)

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self._shows(_changed(_sample("user", "assistant", "user"), content=""), _text(2))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return self._is_opaque or bool(self._render(_sample("user"), [{"name": "bare"}]))

    @cached_property
    def takes_type_lists(self) -> bool:
        return self._shows_parameter("key", {"type": ["string", "null"]}, "")

    @cached_property
    def takes_any_default(self) -> bool:
        """Whether the default of a parameter with a choice of values may be other than a string."""
        return self._shows_parameter("key", {"type": "integer", "enum": [1, 2], "default": 1}, "")

    @cached_property
    def drops_keyword_parameters(self) -> bool:
        """Whether the template mistakes a parameter that is named like a keyword of JSON Schema for that keyword."""
        schema = {"type": "string", "description": "(sample description)"}
        is_shown = [self._shows_parameter(name, schema, schema["description"]) for name in ("key", "description")]
        return is_shown == [True, False]

    @cached_property
    def needs_json_arguments(self) -> bool:
        """Whether the template writes a call only if its arguments are JSON text, and not a mapping."""
        sample = _sample("user", "call", "tool")
        return not self._render(sample, self._tools) and bool(self._render(_with_json_arguments(sample), self._tools))

    @cached_property
    def takes_parallel_calls(self) -> bool:
        calls = [_call(1), _call(2, "other_tool")]
        return self._shows(_changed(_sample("user", "call", "tool", "tool"), tool_calls=calls), "other_tool")

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """Whether the text of a message with calls is written ahead of them, in a later round of calls too."""
        sample = _sample("user", "call", "tool", "call", "tool")
        sample[3]["content"] = _text(3)
        _, _, after = self.render(sample).partition(_text(3))
        return self._is_opaque or SAMPLE_ARGUMENTS["sample_key"] in after

    @cached_property
    def needs_thinking_blocks(self) -> bool:
        """Whether the template shows reasoning only as a block of the content, and not from `reasoning_content`."""
        sample = _sample("user", "assistant")
        as_key = self.render(_changed(sample, reasoning_content=SAMPLE_THOUGHT))
        as_block = self.render(_changed(sample, content=thinking_blocks(SAMPLE_THOUGHT, _text(1))))
        # A template that knows no blocks may print the list as it is.
        return SAMPLE_THOUGHT not in as_key and SAMPLE_THOUGHT in as_block and repr(SAMPLE_THOUGHT) not in as_block

    @cached_property
    def takes_pictures(self) -> bool:
        """Whether a user's content may be a list of parts, with a picture among them."""
        prompt = self.render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _text(0)}]}])
        return _text(0) in prompt and repr(_text(0)) not in prompt

    @cached_property
    def reasoning_key(self) -> str:
        """The member of a message from which the template takes the reasoning before a call."""
        sample, keys = _sample("user", "call", "tool"), ("reasoning_content", "thinking")
        shown = (key for key in keys if SAMPLE_THOUGHT in self.render(_changed(sample, **{key: SAMPLE_THOUGHT})))
        return next(shown, keys[0])

    @cached_property
    def writes_calls(self) -> bool:
        return self.written_call() is not None

    def written_call(self, fit: "Fitting | None" = None) -> str | None:
        """Returns the prompt from the end of a question on, when a sample call answers it, if that call is written."""
        sample = self.with_own_arguments(_sample("user", "call", "tool"))
        _, _, after = self._render(fit(self, sample) if fit else sample, self._tools).partition(_text(0))
        return after if SAMPLE_ARGUMENTS["sample_key"] in after else None

    @cached_property
    def instructions(self) -> str:
        """The prompt for one question, which holds whatever the template says of tools."""
        return self.render(_sample("user"))

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the prompt, which is empty if the template refuses the messages."""
        return self._render(self.with_own_arguments(messages), self._tools)

    def with_own_arguments(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with the arguments of their calls in the form that the template takes."""
        return _with_json_arguments(messages) if self.needs_json_arguments else list(messages)

    def _render(self, messages: Sequence[Message], functions: Sequence[Mapping[str, Any]] | None) -> str:
        tools = functions and [{"type": "function", "function": function} for function in functions]
        try:
            return self.template.render(messages, add_generation_prompt=True, variables={"tools": tools})
        except InputError:
            return ""

    def _shows(self, messages: Sequence[Message], *texts: str) -> bool:
        prompt = self.render(messages)
        return self._is_opaque or all(text in prompt for text in texts)

    def _shows_parameter(self, name: str, schema: Mapping[str, Any], text: str) -> bool:
        prompt = self._render(_sample("user"), [SAMPLE_TOOL | {"parameters": {"properties": {name: schema}}}])
        return self._is_opaque or (prompt != "" and text in prompt)


Fitting = Callable[[TemplateProbe, list[Message]], list[Message]]


@lru_cache(maxsize=256)
def probe_template(template: ChatTemplate, has_tools: bool) -> TemplateProbe:
    return TemplateProbe(template, has_tools)


def thinking_blocks(reasoning: str, text: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]


def _with_json_arguments(messages: Sequence[Message]) -> list[Message]:
    def as_text(call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _text(index: int) -> str:
    return f"(message {index})"


def _call(index: int, name: str = SAMPLE_NAME) -> dict[str, Any]:
    return {"id": f"{index:09}", "type": "function", "function": {"name": name, "arguments": SAMPLE_ARGUMENTS}}


def _sample(*turns: str) -> list[Message]:
    messages: list[Message] = []
    for i, turn in enumerate(turns):
        if turn == "call":
            messages.append({"role": "assistant", "content": "", "tool_calls": [_call(i)]})
        else:
            answered = {"tool_call_id": _call(i - 1)["id"], "name": SAMPLE_NAME} if turn == "tool" else {}
            messages.append({"role": turn, "content": _text(i), **answered})
    return messages


def _changed(sample: list[Message], **members: object) -> list[Message]:
    """Returns the sample with these members set in its second message."""
    return [sample[0], sample[1] | members, *sample[2:]]
