"""Chat messages, and the token ids that the model's template makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.params.ignored import pass_over, passes_over_member
from shardline.cluster.api.params.images import RESULT_PATHS, ImagePart, any_image
from shardline.cluster.api.params.parameters import Items, Parameters, by_type
from shardline.cluster.api.params.text_model import TextModel
from shardline.cluster.api.params.tools import ToolCall, ToolParameters, fit_call_id
from shardline.cluster.api.params.unsupported import OffValues
from shardline.cluster.api.prompt_length import encode_up_to
from shardline.cluster.topology.defaults import RESERVED_VARIABLES
from shardline.models.replies.chat_prompt import THINKING_SWITCHES, ChatPrompt, takes_effort
from shardline.models.replies.outline import Calls, Outline
from shardline.models.replies.tool_formats.hermes import HERMES
from shardline.models.text.chat_template import ChatTemplate
from shardline.workers.media.items import MediaItem

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MarkImage = Callable[[str], str]
"""Returns the text that stands for the image at a URL."""
FILE_TYPES = ("document", "file", "input_file")
FILE_NOTE = "[A file was left out here, because you can read only text.]"
IMAGE_NOTE = "[An image was left out here, because you can read only text.]"


class TextPart(Parameters):
    # Clients send an answer back as they got it, with every member that it had.
    HARMLESS = frozenset({"cache_control", "annotations", "logprobs", "citations", "parsed", "parsed_output"})

    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


def as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("should be a string or a list of parts")
    return content


Text = Annotated[
    Items[Annotated[TextPart, by_type(TextPart)]],
    BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart]),
]


Part = Annotated[TextPart | ImagePart, by_type(TextPart, ImagePart)]
Content = Annotated[Items[Part], BeforeValidator(as_parts, json_schema_input_type=str | list[Part])]


def _with_notes_for_files(content: object) -> object:
    """Returns a tool's result with a note to the model in place of each file.

    An agent cannot take a result back, so a refusal would end its conversation for good.
    """

    def readable(part: object) -> object:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return {"type": "text", "text": f"The tool {name} is available."}
            case dict({"type": str(kind)}) if kind in FILE_TYPES and passes_over_member(TextPart, part, kind):
                return {"type": "text", "text": FILE_NOTE}
        return part

    return list(map(readable, content)) if isinstance(content, list) else content


ToolResult = Annotated[Content, BeforeValidator(_with_notes_for_files)]


def joined(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def as_content(parts: Sequence[TextPart | ImagePart], prefix: str = "") -> str | list[dict[str, Any]]:
    """Returns the parts as the content of a chat message, which is a string unless there are images."""
    if len(texts := [part for part in parts if isinstance(part, TextPart)]) == len(parts):
        return prefix + joined(texts)
    dumped = [part.model_dump(exclude_defaults=True) for part in parts]
    return [{"type": "text", "text": prefix}, *dumped] if prefix else dumped


class Message(Parameters):
    HARMLESS = frozenset({"annotations", "parsed"})
    NEUTRAL: ClassVar[OffValues] = {
        "audio": (),
        "function_call": (),
        "images": ([],),
        "partial": (False,),
        "prefix": (False,),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _may_be_a_result(cls, content: object, info: ValidationInfo) -> object:
        return _with_notes_for_files(content) if info.data.get("role") == "tool" else content

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant":
            if self.content is None:
                raise ValueError(f"a {self.role} message needs 'content'")
            if self.tool_calls or self.reasoning or self.reasoning_content:
                raise ValueError("only the assistant has tool calls and reasoning")
        elif self.has_images:
            raise ValueError("an image cannot come from the assistant")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool message needs 'tool_call_id', and no other takes one")
        return self

    @property
    def has_images(self) -> bool:
        return any_image(self.content or ())

    def for_template(self, id_length: int | None, text: TextModel, mark: MarkImage | None) -> dict[str, Any]:
        """Returns the message for a template. Templates ask whether a key is defined, so empty ones are left out."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning or self.reasoning_content,
            "tool_calls": [call.for_template(id_length) for call in self.tool_calls],
            "tool_call_id": self.tool_call_id and fit_call_id(self.tool_call_id, id_length),
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": self._text(text, mark), **given}

    def _text(self, text: TextModel, mark: MarkImage | None) -> str:
        """A line break lies between two texts, and nothing around an image."""
        if mark is None:
            return "\n".join(self._readable(part, text) for part in self.content or ())
        pieces = []
        for before, part in pairwise([None, *(self.content or ())]):
            if isinstance(part, TextPart):
                pieces.append("\n" * isinstance(before, TextPart) + part.text)
            elif part:
                pieces.append(mark(part.url))
        return "".join(pieces)

    def _readable(self, part: TextPart | ImagePart, text: TextModel) -> str:
        """Returns a part for a model that reads only text. Like a file, an image in a tool's result becomes a note."""
        if isinstance(part, TextPart):
            return part.text
        refusal = f"This model reads only text, so the type '{part.type}' is not supported. {text.why_no_vision}"
        if self.role != "tool":
            raise ApiError(400, refusal.strip(), param=RESULT_PATHS[part.type].partition("[")[0], code="invalid_value")
        pass_over(RESULT_PATHS[part.type], refusal.strip())
        return IMAGE_NOTE


@dataclass(frozen=True)
class EncodedChat:
    token_ids: list[int]
    media: tuple[MediaItem, ...]
    outline: Outline
    """That of the reply."""


def _leave_reserved_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise ValueError(f"may not set '{name}'")
    return variables


TemplateVariables = Annotated[dict[str, Any], AfterValidator(_leave_reserved_variables)]


def _over_defaults(asked: dict[str, Any], text: TextModel) -> dict[str, Any]:
    """Returns a request's variables and the model's defaults. A switch for thinking wins under any of its names."""
    replaced = () if asked.keys().isdisjoint(THINKING_SWITCHES) else THINKING_SWITCHES
    return {name: value for name, value in text.default_variables.items() if name not in replaced} | asked


class TemplateParameters(ToolParameters):
    EFFORT_PARAM: ClassVar[str] = "reasoning_effort"
    MESSAGES_PARAM: ClassVar[str] = "messages"
    """These two are what the client called the effort and the conversation."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    reasoning_effort: Effort | None = None

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            message = "'add_generation_prompt' opens a turn, and 'continue_final_message' does not. Give one of them."
            raise ApiError(400, message, param="add_generation_prompt", code="invalid_value")
        return self

    def encode_chat(self, text: TextModel, limits: ApiLimits, messages: list[Message], limit: int) -> EncodedChat:
        """The prompt may be cut short if it is over `limit`."""
        images = None
        if text.vision and any(message.has_images for message in messages):
            from shardline.cluster.api.images.prompts import RequestImages  # A server of text never loads Pillow.

            images = RequestImages(text.vision, limits, self.MESSAGES_PARAM)
        tokenizer, template = text.require_tokenizer("messages"), text.template
        if template is None:
            message = (
                "This model has no chat template, so it cannot take 'messages'. "
                "Use /v1/completions, or name one in the topology's chat_template."
            )
            raise ApiError(400, message, param="messages")
        calls = self._calls(text, template)
        id_length = text.tool_format.id_length if text.tool_format else None
        written = [message.for_template(id_length, text, images.add if images else None) for message in messages]
        variables = _over_defaults(self._effort_variables(text, template) | self.chat_template_kwargs, text)
        tools = [tool.for_template() for tool in self.offered_tools]
        chat = ChatPrompt(
            template, text.tool_format, text.reasoning_format, tools, variables, images.marks if images else None
        )
        if not self.continue_final_message:
            prompt, reasoning = chat.render(written, add_generation_prompt=self.add_generation_prompt)
        elif unfinished := chat.render_unfinished(written):
            prompt, reasoning = unfinished
        else:
            message = "The last message cannot be continued, since it does not end in text."
            raise ApiError(400, message, param="messages")
        if images:
            return EncodedChat(*images.encode(tokenizer, prompt, limit), Outline(reasoning, calls))
        return EncodedChat(
            encode_up_to(tokenizer, prompt, limit, add_special_tokens=False), (), Outline(reasoning, calls)
        )

    def _calls(self, text: TextModel, template: ChatTemplate) -> Calls | None:
        if not self.offered_tools:
            return None
        use = self.tool_use()
        if text.tool_format is None:
            if use.required and not template.reads("tools"):
                return Calls(HERMES, use)  # The prompt describes this format, and a grammar allows no other.
            message = (
                "'tools' cannot be used: this model's chat template writes calls in no format that is known. "
                "Set tool_parser or chat_template in the topology."
            )
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        return Calls(text.tool_format, use)

    def _effort_variables(self, text: TextModel, template: ChatTemplate) -> dict[str, Any]:
        effort = self.reasoning_effort
        if effort is None or (effort == "none" and text.reasoning_format is None):
            return {}
        if not takes_effort(template, text.reasoning_format, effort):
            message = f"A '{self.EFFORT_PARAM}' of '{effort}' is not supported by this model's template. Leave it out."
            pass_over(self.EFFORT_PARAM, message)
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}
