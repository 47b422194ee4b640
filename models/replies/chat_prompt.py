"""Renders a conversation as a prompt, with its tools, earlier calls and reasoning in the model's own format."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.models.replies.described import describe_tools, with_instructions
from shardline.models.replies.outline import Reasoning, ReasoningFormat, ReasoningTags
from shardline.models.replies.tool_formats.harmony import EFFORTS, Channels
from shardline.models.replies.tools import ToolFormat
from shardline.models.text.chat_template import ChatTemplate
from shardline.models.text.fitting import DISGUISE, fit_messages, fit_tools, in_call_order
from shardline.models.text.picture_marks import PictureMarks
from shardline.models.text.template_probe import Message, probe_template

THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The names that templates give to the variable that turns reasoning on and off."""


def takes_effort(template: ChatTemplate, reasoning_format: ReasoningFormat | None, effort: str) -> bool:
    """Returns whether the model can be asked for exactly this effort."""
    if isinstance(reasoning_format, Channels) and effort in EFFORTS:
        return False
    return template.reads("reasoning_effort") or (effort == "none" and any(map(template.reads, THINKING_SWITCHES)))


@dataclass(frozen=True)
class ChatPrompt:
    """All that a prompt is made from besides its messages."""

    template: ChatTemplate
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    pictures: PictureMarks | None = None

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool
    ) -> tuple[str, Reasoning | Channels | None]:
        """Returns the prompt, and the reasoning that a reply to it may begin with."""
        prompt = self._render(messages, add_generation_prompt)
        return prompt, self.reasoning_format.after(prompt) if self.reasoning_format else None

    def render_unfinished(self, messages: Sequence[Message]) -> tuple[str, Reasoning | Channels | None] | None:
        """Returns the same for a prompt that ends inside the last message, or None if that does not end in text."""
        *earlier, last = messages
        if "tool_calls" in last:
            return None
        tags, text = self.reasoning_format, last["content"].lstrip()
        is_reply = bool(earlier) and last["role"] == "assistant"
        if is_reply and isinstance(tags, ReasoningTags) and text.startswith(tags.opener) and tags.closer not in text:
            # Templates close or strip the reasoning in a message, so this is written after the opening of a new turn.
            prompt, opening = self._render(earlier, add_generation_prompt=True), tags.opener + tags.label
            for tag in (tags.closer, opening):
                if prompt.rstrip().endswith(tag):
                    prompt = prompt.rstrip().removesuffix(tag)
            return prompt + text, Reasoning(tags, has_begun=True, has_text=text.rstrip() != opening)
        mark = secrets.token_hex(16)
        marked = [*earlier, last | {"content": last["content"] + mark}]
        prompt, found, _ = self._render(marked, add_generation_prompt=False).partition(mark)
        return (prompt, tags.after(prompt, is_in_answer=bool(text)) if tags else None) if found else None

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        template, tool_format, variables = self.template, self.tool_format, self._variables()
        messages, takes_tools = in_call_order(messages), template.reads("tools")
        probe = probe_template(template, takes_tools and bool(self.tools))

        def render(fitted: Sequence[Message]) -> str:
            if self.pictures:
                fitted = [self.pictures.with_parts(probe, message) for message in fitted]
            prompt = template.render(fitted, add_generation_prompt=add_generation_prompt, variables=variables)
            return prompt.replace(DISGUISE, "")

        if takes_tools:
            variables["tools"] = fit_tools(probe, self.tools)
        if not probe.writes_calls or not (takes_tools or (tool_format and tool_format.describe)):
            return render(fit_messages(probe, describe_tools(messages, () if takes_tools else self.tools)))
        if tool_format is None:
            return render(fit_messages(probe, messages))
        if tool_format.describe and self.tools and not takes_tools:
            messages = with_instructions(messages, tool_format.describe([tool["function"] for tool in self.tools]))
        fitted = fit_messages(probe, messages)
        if tool_format.fit:
            fitted = tool_format.fit(probe, fitted)
        if probe.shows_text_before_calls and not tool_format.preamble:
            return render(fitted)
        mark = secrets.token_hex(16)
        marked = [_mark_first_call(message, f"{mark}{i}:") for i, message in enumerate(fitted)]
        return _restore_texts(render(marked), mark, fitted, tool_format)

    def _variables(self) -> dict[str, Any]:
        """Returns the variables, with reasoning and its effort set in this template's own terms."""
        variables = dict(self.variables)
        if "enable_thinking" in variables:
            variables = dict.fromkeys(THINKING_SWITCHES, variables["enable_thinking"]) | variables
        if isinstance(self.reasoning_format, Channels):
            effort = "none" if variables.get("enable_thinking") is False else str(variables.get("reasoning_effort"))
            if effort in EFFORTS:
                variables["reasoning_effort"] = EFFORTS[effort]
        return variables


def _mark_first_call(message: Message, mark: str) -> Message:
    """Returns a message that has calls and text with the mark before its first call's name, and without the text."""
    if "tool_calls" not in message or not message["content"] or not isinstance(message["content"], str):
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": mark + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _restore_texts(prompt: str, mark: str, messages: Sequence[Message], tool_format: ToolFormat) -> str:
    """Returns the prompt with the text of each marked message put back before its first call.

    A turn of its own for that text would teach the model to end its turn after announcing a call.
    """
    pieces, restored = re.split(rf"{mark}(\d+):", prompt), set()
    for i in range(1, len(pieces), 2):
        index, pieces[i] = int(pieces[i]), ""
        before, opener, after = pieces[i - 1].rpartition(tool_format.opener or "{")
        if opener and index not in restored:  # Some templates repeat the name in the call's result.
            restored.add(index)
            text = messages[index]["content"]
            text = tool_format.preamble(text) if tool_format.preamble else text + "\n" * before.endswith("\n")
            pieces[i - 1] = before + text + opener + after
    return "".join(pieces)
