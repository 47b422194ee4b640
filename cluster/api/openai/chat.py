"""The /v1/chat/completions route. The other routes that take messages convert their requests to this one's."""

from collections import Counter
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.openai.openai_format import OpenAiFormat
from shardline.cluster.api.output.answer import Answer
from shardline.cluster.api.output.choice import Choice, Delta
from shardline.cluster.api.output.logprobs import chat_logprobs
from shardline.cluster.api.output.reply import Reply
from shardline.cluster.api.params.conversation import Message, TemplateParameters
from shardline.cluster.api.params.parameters import Items
from shardline.cluster.api.params.tools import new_call_id
from shardline.cluster.api.params.unsupported import GENERATING, OffValues
from shardline.cluster.api.prompting import (
    GenerationRequest,
    TokenizedPrompt,
    check_limits,
    prepare_answer,
    tokenizing_limit,
    truncated,
)
from shardline.cluster.api.route import ApiCall, ApiRoute
from shardline.cluster.served_model import adapts_tower
from shardline.workers.requests import MAX_LOGPROBS


class ChatFormat(OpenAiFormat):
    ID_PREFIX, BODY_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    PLAIN_PIECE = b'"delta":{"content":%b}'
    HAS_ONE_PROMPT = True

    def __init__(self, call: ApiCall[GenerationRequest], answer: Answer) -> None:
        super().__init__(call, answer)
        self._num_calls: Counter[int] = Counter()

    def whole(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        members = self._members(choice, delta)
        for call in members.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if members else "", "refusal": None, **members}}

    def piece(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        return {"delta": self._members(choice, delta) or {"content": ""}}

    def logprobs(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        scores = [score for score in delta.scores if score.token_id not in choice.prompt.stop_token_ids]
        return chat_logprobs(scores, self._call.text.require_tokenizer("messages"), choice.options.num_logprobs)

    def opening(self) -> bytes:
        members = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choices = self._answer.choices
        return b"".join(self._event([{"index": choice.index, **members}], has_usage=False) for choice in choices)

    def _members(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        content = reasoning = ""
        calls: dict[int, dict[str, Any]] = {}
        for part in delta.parts:
            self._num_calls[choice.index] += part.kind == "call"
            index = self._num_calls[choice.index] - 1
            match part.kind:
                case "text":
                    content += part.text
                case "reasoning":
                    reasoning += part.text
                case "call":
                    function = {"name": part.text, "arguments": ""}
                    calls[index] = {
                        "index": index,
                        "id": new_call_id("call_"),
                        "type": "function",
                        "function": function,
                    }
                case "arguments":
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += part.text
        # Clients are split between the two names for reasoning.
        members = {"content": content, "reasoning": reasoning, "reasoning_content": reasoning}
        return {key: value for key, value in {**members, "tool_calls": list(calls.values())}.items() if value}


class ChatRequest(GenerationRequest, TemplateParameters):
    NEUTRAL: ClassVar[OffValues] = {**GENERATING, "add_special_tokens": (False,)}

    messages: Items[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs': true.", param="top_logprobs", code="invalid_value")
        return self

    @property
    def may_need_grammar(self) -> bool:
        return super().may_need_grammar or bool(self.tools)

    @property
    def has_images(self) -> bool:
        return any(message.has_images for message in self.messages)


def _check_with_images(call: ApiCall[ChatRequest]) -> None:
    for name in ("truncate_prompt_tokens", "prompt_logprobs"):
        if getattr(call.body, name) is not None:
            message = f"'{name}' cannot be used with images. Leave it out."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
    if adapts_tower(call.model):
        message = (
            f"The adapter '{call.body.model}' changes the vision tower, which is not supported, so it takes only text. "
            "For images, merge it into the model, and serve the result as a checkpoint."
        )
        raise ApiError(400, message, param="model", code="unsupported_model")


def answer_chat(
    call: ApiCall[ChatRequest], param: str = "messages", format_param: str | None = None, at_most: int | None = None
) -> Answer:
    """Returns the answer to a chat, not yet started. Errors name the messages `param` and the format `format_param`.

    `at_most` limits the answer's tokens. Unlike the body's `max_tokens`, it shrinks to what the context has room for.
    """
    body = call.body
    check_limits(call)
    if call.has_images:
        _check_with_images(call)
    chat = body.encode_chat(call.text, call.limits, body.messages, tokenizing_limit(call))
    return prepare_answer(
        call,
        [TokenizedPrompt(truncated(call, chat.token_ids, param), media=chat.media)],
        param=param,
        format_param=format_param,
        default_max_tokens=at_most or call.model.max_seq_len,
        continues_prompt=body.continue_final_message,
        num_logprobs=body.top_logprobs if body.logprobs else None,
        outline=chat.outline,
    )


def chat(call: ApiCall[ChatRequest]) -> Reply:
    answer = answer_chat(call)
    return Reply(answer, ChatFormat(call, answer), call.body.stream, call.limits)


CHAT = ApiRoute("/v1/chat/completions", ChatRequest, chat)
