"""The /v1/messages route of Anthropic's API, and the route that counts its tokens."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from starlette.responses import JSONResponse

from shardline.cluster.api.anthropic.messages_format import MessagesFormat
from shardline.cluster.api.errors import ANTHROPIC_PATH
from shardline.cluster.api.openai.chat import ChatRequest, answer_chat
from shardline.cluster.api.output.reply import Reply
from shardline.cluster.api.params.conversation import (
    TemplateVariables,
    Text,
    TextPart,
    ToolResult,
    as_content,
    as_parts,
    joined,
)
from shardline.cluster.api.params.images import ImagePart, any_image
from shardline.cluster.api.params.parameters import Items, ModelRequest, Omitted, Parameters, by_type
from shardline.cluster.api.params.sampling import SamplingParameters
from shardline.cluster.api.params.tools import ToolChoice, ToolName
from shardline.cluster.api.params.turns import Turns
from shardline.cluster.api.params.unsupported import GENERATING, OffValues
from shardline.cluster.api.prompt_length import check_countable
from shardline.cluster.api.prompting import Stop
from shardline.cluster.api.route import ApiCall, ApiRoute

BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with such a block. It is not for the model, and would spoil the cached prefix."""


class Cacheable(Parameters):
    """An object that may carry `cache_control`, which is ignored because prefixes are always cached."""

    HARMLESS = frozenset({"cache_control"})


class ToolUseBlock(Cacheable):
    HARMLESS = Cacheable.HARMLESS | {"caller"}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: ToolResult = Field(default_factory=list)
    is_error: bool = False


class ThinkingBlock(Cacheable):
    HARMLESS = Cacheable.HARMLESS | {"signature"}

    type: Literal["thinking"]
    thinking: str


def _is_vendors_block(tag: str) -> bool:
    """Returns whether only Anthropic can read such a block, which a conversation that began there may hold."""
    return tag in ("redacted_thinking", "server_tool_use") or tag.endswith("_tool_result")


AnyBlock = Annotated[
    TextPart | ImagePart | ToolUseBlock | ToolResultBlock | ThinkingBlock | Omitted,
    by_type(TextPart, ImagePart, ToolUseBlock, ToolResultBlock, ThinkingBlock, omits=_is_vendors_block),
]


class Turn(Parameters):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[AnyBlock], BeforeValidator(as_parts, json_schema_input_type=str | list[AnyBlock])]

    @model_validator(mode="after")
    def _blocks_suit_role(self) -> Self:
        foreign = ToolResultBlock if self.role == "assistant" else (ToolUseBlock, ThinkingBlock)
        for block in self.content:
            if isinstance(block, foreign):
                raise ValueError(f"a {block.type} block cannot come from the {self.role}")
        return self

    def add_to(self, turns: Turns) -> None:
        for block in self.content:
            match block:
                case ThinkingBlock():
                    turns.add_reasoning(block.thinking)
                case ToolUseBlock():
                    turns.add_call(block.id, block.name, block.input)
                case ToolResultBlock():
                    turns.add_result(block.tool_use_id, as_content(block.content, "Error: " * block.is_error))
        if (parts := [block for block in self.content if isinstance(block, TextPart | ImagePart)]) or not self.content:
            turns.add_content(self.role, as_content(parts))


class CustomTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    eager_input_streaming: bool = False

    def as_chat(self) -> dict[str, Any]:
        function = self.model_dump(include={"name", "description", "strict"}) | {"parameters": self.input_schema}
        return {"type": "function", "function": function}


class Choosing(Parameters):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_a_tool_if_needed(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool needs a name, and no other type takes one")
        return self

    def as_chat(self) -> ToolChoice:
        return ToolChoice(mode="required" if self.type in ("any", "tool") else self.type, name=self.name)


class Thinking(Parameters):
    HINTS: ClassVar[OffValues] = {"display": ("summarized",)}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(Parameters):
    type: Literal["json_schema"]
    document: dict[str, Any] = Field(alias="schema")


class OutputConfig(Parameters):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(ModelRequest, SamplingParameters):
    HARMLESS = frozenset({"metadata", "service_tier", "cache_control"})
    NEUTRAL: ClassVar[OffValues] = {
        **GENERATING,
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }
    HINTS: ClassVar[OffValues] = {"speed": ("standard",)}

    messages: Items[Turn] = Field(min_length=1)
    system: Text = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Items[Stop] = Field(default_factory=list)
    tools: Items[Annotated[CustomTool | Omitted, by_type(CustomTool, omits=bool)]] = Field(default_factory=list)
    tool_choice: Choosing = Choosing(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    cache_salt: str | None = Field(None, min_length=1)
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        blocks = (block for turn in self.messages for block in turn.content)
        return any(any_image(block.content if isinstance(block, ToolResultBlock) else [block]) for block in blocks)

    @property
    def own_tools(self) -> list[CustomTool]:
        """The tools that the client itself describes and runs."""
        return [tool for tool in self.tools if isinstance(tool, CustomTool)]

    def as_chat(self) -> ChatRequest:
        turns, form = Turns(), self.output_config.format
        if system := joined([part for part in self.system if not part.text.startswith(BILLING_LINE)]):
            turns.add_content("system", system)
        for turn in self.messages:
            turn.add_to(turns)
        return ChatRequest.read(
            self.model_dump(include={"model", "cache_salt", *SamplingParameters.model_fields})
            | {
                "messages": turns.messages,
                "continue_final_message": self.messages[-1].role == "assistant",
                "stop": self.stop_sequences,
                "tools": [tool.as_chat() for tool in self.own_tools],
                "tool_choice": self.tool_choice.as_chat(),
                "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
                "structured_outputs": form and {"json": form.document},
                "chat_template_kwargs": self._hints() | self.chat_template_kwargs,
            }
        )

    def _hints(self) -> dict[str, object]:
        """Returns the template variables for thinking and effort.

        Anthropic's clients send these to any model, so it is no error if the template ignores them.
        """
        hints: dict[str, object] = {"reasoning_effort": self.output_config.effort}
        if self.thinking is not None:
            hints |= {
                "enable_thinking": self.thinking.type != "disabled",
                "thinking_budget": self.thinking.budget_tokens,
            }
        return {name: value for name, value in hints.items() if value is not None}


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stream: bool = False

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.tools) or self.output_config.format is not None


def create_message(call: ApiCall[MessagesRequest]) -> Reply:
    chat = ApiCall(call.body.as_chat(), call.model, call.text, call.limits)
    answer = answer_chat(chat, format_param="output_config.format", at_most=call.body.max_tokens)
    eager_tools = {tool.name for tool in call.body.own_tools if tool.eager_input_streaming}
    return Reply(answer, MessagesFormat(answer, call.body.model, eager_tools), call.body.stream, call.limits)


def count_tokens(call: ApiCall[CountRequest]) -> JSONResponse:
    chat = call.body.as_chat()
    token_ids = chat.encode_chat(call.text, call.limits, chat.messages, call.max_countable).token_ids
    check_countable(len(token_ids), call.max_countable, "messages")
    return JSONResponse({"input_tokens": len(token_ids)})


MESSAGES = ApiRoute(ANTHROPIC_PATH, MessagesRequest, create_message)
COUNT_TOKENS = ApiRoute(f"{ANTHROPIC_PATH}/count_tokens", CountRequest, count_tokens)
