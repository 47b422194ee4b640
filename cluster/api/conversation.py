"""Chat messages, and the token ids that the model's template makes of them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.parameters import Items, Parameters
from shardline.cluster.api.text_model import TextModel

# Template variables that a request sets through parameters of their own.
RESERVED_VARIABLES = ("messages", "add_generation_prompt", "tools")


class TextPart(Parameters):
    HARMLESS = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("should be a string or a list of text parts")
    return content


class Message(Parameters):
    # Clients send an answer back as they got it, with every member that it had.
    HARMLESS = frozenset({"annotations", "parsed"})
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs 'content'")
        return self

    def for_template(self, knows_developer_role: bool) -> dict[str, str]:
        role = "system" if self.role == "developer" and not knows_developer_role else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content or ())}
        return message if self.name is None else {**message, "name": self.name}


class TemplateParameters(Parameters):
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _leaves_reserved_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in RESERVED_VARIABLES:
            if name in variables:
                raise ValueError(f"may not set '{name}'")
        return variables

    def encode_chat(self, text: TextModel, messages: list[Message]) -> list[int]:
        tokenizer, template = text.require_tokenizer("messages"), text.template
        if template is None:
            message = (
                "This model has no chat template, so it cannot take 'messages'. "
                "Use /v1/completions, or add chat_template.jinja to its checkpoint."
            )
            raise ApiError(400, message, param="messages")
        rendered = template.render(
            [message.for_template(template.knows_developer_role) for message in messages],
            add_generation_prompt=self.add_generation_prompt,
            variables=self.chat_template_kwargs,
        )
        return tokenizer.encode(rendered, add_special_tokens=False)
