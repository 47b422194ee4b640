"""The /v1/responses route."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.offload import offload
from shardline.cluster.api.openai.chat import ChatRequest, answer_chat
from shardline.cluster.api.openai.responses_format import ResponsesFormat
from shardline.cluster.api.openai.responses_items import AnyItem, MessageItem, ResultItem
from shardline.cluster.api.openai.responses_state import Recalled, StoredReply, recall, referenced_items
from shardline.cluster.api.openai.responses_tools import AnyTool, offered_tools
from shardline.cluster.api.output.reply import Reply
from shardline.cluster.api.params.conversation import Effort, Message, TemplateVariables
from shardline.cluster.api.params.ignored import IgnoredFields, pass_over
from shardline.cluster.api.params.images import any_image
from shardline.cluster.api.params.parameters import Items, ModelRequest, Omitted, Parameters, by_type
from shardline.cluster.api.params.sampling import SamplingParameters
from shardline.cluster.api.params.structured import NamedSchema, ResponseFormat
from shardline.cluster.api.params.tools import AUTO, AnyToolChoice
from shardline.cluster.api.params.truncation import kept_turns
from shardline.cluster.api.params.unsupported import GENERATING, OffValues
from shardline.cluster.api.prompting import GenerationRequest
from shardline.cluster.api.response_store import ResponseStore
from shardline.cluster.api.route import ApiCall, ApiRoute, ApiState

ANSWER_SHARE = 8
"""Truncation leaves room for `max_output_tokens`, but for no more than the context divided by this."""


def _as_items(items: object) -> object:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class BareFormat(Parameters):
    type: Literal["text", "json_object"]

    def as_chat(self) -> ResponseFormat:
        return ResponseFormat(type=self.type)


class FlatSchema(NamedSchema):
    """A JSON Schema format whose schema stands beside the type, and not under a key of its own as in chat."""

    type: Literal["json_schema"]

    def as_chat(self) -> ResponseFormat:
        return ResponseFormat(type=self.type, json_schema=self)


class TextOptions(Parameters):
    HINTS: ClassVar[OffValues] = {"verbosity": ("medium",)}

    format: Annotated[BareFormat | FlatSchema, by_type(BareFormat, FlatSchema)] | None = None


class ReasoningOptions(Parameters):
    HINTS: ClassVar[OffValues] = {"summary": ("auto",)}

    effort: Effort | None = None


class ResponsesChat(ChatRequest):
    """The chat request that a request for a response is converted to."""

    EFFORT_PARAM, MESSAGES_PARAM = "reasoning.effort", "input"


class ResponsesRequest(ModelRequest, SamplingParameters):
    HARMLESS = (GenerationRequest.HARMLESS - {"metadata"}) | {"stream_options"}
    NEUTRAL = GENERATING

    input: Annotated[
        Items[AnyItem], Field(min_length=1), BeforeValidator(_as_items, json_schema_input_type=str | list[AnyItem])
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[AnyTool] = Field(default_factory=list)
    tool_choice: AnyToolChoice = AUTO
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    cache_salt: str | None = Field(None, min_length=1)
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    metadata: dict[str, Any] | None = None
    stream: bool = False
    store: bool = True
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Items[str] = Field(default_factory=list)

    @field_validator("include")
    @classmethod
    def _wants_no_logprobs(cls, include: list[str]) -> list[str]:
        """Refuses logprobs. All else that can be included belongs to items that are never returned."""
        if "message.output_text.logprobs" in include:
            message = "'include' asks for logprobs, which this route does not return. Use /v1/chat/completions."
            raise ApiError(400, message, param="include", code="unsupported_parameter")
        return include

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.tools) or self.text.format is not None

    @property
    def has_images(self) -> bool:
        items = (item for item in self.input if isinstance(item, MessageItem | ResultItem))
        return any(any_image(item.content if isinstance(item, MessageItem) else item.output) for item in items)

    def as_chat(self, messages: list[dict[str, Any]]) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ResponsesChat.read(
            self.model_dump(include={"model", "cache_salt", "parallel_tool_calls", *SamplingParameters.model_fields})
            | {
                "messages": system + messages,
                "tools": [tool.as_chat() for tool in offered_tools(self.tools)],
                "tool_choice": self.tool_choice,
                "response_format": self.text.format and self.text.format.as_chat(),
                "reasoning_effort": self.reasoning.effort,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def settings(self) -> dict[str, Any]:
        choice = self.tool_choice
        repeated = {"model", "instructions", "max_output_tokens", "parallel_tool_calls", "metadata"}
        repeated |= {"previous_response_id", "truncation"}
        named = choice.mode if choice.name is None else {"type": "function", "name": choice.name}
        return self.model_dump(include=repeated) | {
            "tools": [tool.model_dump() for tool in self.tools if not isinstance(tool, Omitted)],
            "tool_choice": named,
        }


def respond(
    call: ApiCall[ResponsesRequest], recalled: Recalled | None = None, store: ResponseStore | None = None
) -> Reply:
    body = call.body
    messages = (recalled or Recalled()).messages(body.input)
    chat = ApiCall(body.as_chat(messages), call.model, call.text, call.limits)
    if body.truncation == "auto":
        kept, num_added = _fitting_turns(chat, body.max_output_tokens), len(chat.body.messages) - len(messages)
        chat = replace(chat, body=chat.body.model_copy(update={"messages": [chat.body.messages[i] for i in kept]}))
        messages = [messages[i - num_added] for i in kept[num_added:]]
    answer = answer_chat(chat, "input", "text.format", body.max_output_tokens)
    wire = ResponsesFormat(answer, body.settings() | {"store": store is not None}, offered_tools(body.tools))
    if store is not None:
        return StoredReply(answer, wire, body.stream, call.limits, store=store, messages=messages)
    if body.store and "store" in body.model_fields_set:
        pass_over("store", "This server stores no responses. Set 'store' to false.")
    return Reply(answer, wire, body.stream, call.limits)


def _fitting_turns(call: ApiCall[ChatRequest], max_tokens: int | None) -> list[int]:
    context = call.model.max_seq_len
    limit = context - min(max_tokens or context, max(context // ANSWER_SHARE, 1))

    def fits(messages: list[Message]) -> bool:
        try:
            return len(call.body.encode_chat(call.text, call.limits, messages, limit).token_ids) <= limit
        except ApiError as error:
            if error.code != "request_too_large":
                raise
            return False  # They are over a limit on images, which dropping turns mends too.

    return kept_turns(call.body.messages, fits)


class ResponsesRoute(ApiRoute[ResponsesRequest, Reply]):
    """The route, which fetches what a request refers to before it handles the request."""

    async def prepare(
        self, state: ApiState, call: ApiCall[ResponsesRequest], work_bytes: int, ignored: IgnoredFields
    ) -> Reply:
        body, limits = call.body, call.limits
        store = state.responses if body.store and limits.stored_bytes else None
        items = await offload(work_bytes, lambda: referenced_items(body.input))
        async with state.responses.turns if items or body.previous_response_id else nullcontext():
            recalled = await recall(state.responses, body.previous_response_id, items, limits.body_bytes - work_bytes)
            return await offload(
                work_bytes + recalled.size,
                lambda: ignored.during(lambda: respond(call, recalled, store)),
                has_grammar=body.may_need_grammar,
                has_images=call.has_images or (call.text.vision is not None and recalled.has_images),
            )


RESPONSES = ResponsesRoute("/v1/responses", ResponsesRequest, respond)
