"""/v1/chat/completions. The other routes that take messages put them in its terms."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, model_validator

from shardline.cluster.api.answer import Answer
from shardline.cluster.api.call import Call, Route
from shardline.cluster.api.chat_format import ChatFormat
from shardline.cluster.api.conversation import Message, TemplateParameters
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.parameters import Items
from shardline.cluster.api.prompting import GenerationRequest, Question, check_limits, prepare_answer
from shardline.cluster.api.reply import Reply
from shardline.workers.requests import MAX_LOGPROBS


class ChatRequest(GenerationRequest, TemplateParameters):
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.NEUTRAL,
        "add_special_tokens": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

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


def answer_chat(call: Call[ChatRequest], param: str = "messages", format_param: str | None = None) -> Answer:
    """The two names are what the route calls its messages and its output format."""
    body = call.body
    check_limits(call, num_prompts=1)
    token_ids, outline = body.encode_chat(call.text, body.messages)
    return prepare_answer(
        call,
        [Question(token_ids)],
        param=param,
        format_param=format_param,
        default_max_tokens=call.model.max_seq_len,
        continues_prompt=body.continue_final_message,
        num_logprobs=body.top_logprobs if body.logprobs else None,
        outline=outline,
    )


def chat(call: Call[ChatRequest]) -> Reply:
    answer = answer_chat(call)
    return Reply(answer, ChatFormat(call, answer), call.body.stream, call.limits)


CHAT = Route("/v1/chat/completions", ChatRequest, chat)
