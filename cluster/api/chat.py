"""/v1/chat/completions."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field
from starlette.responses import Response

from shardline.cluster.api.call import Call, Route
from shardline.cluster.api.conversation import Message, TemplateParameters
from shardline.cluster.api.openai_format import Shape, reply_as
from shardline.cluster.api.parameters import Items
from shardline.cluster.api.prompting import GenerationRequest, check_limits, prepare_answer

SHAPE = Shape(
    id_prefix="chatcmpl-",
    body_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    piece=b'"delta":{"content":%b}',
    opening=b'"delta":{"role":"assistant","content":""}',
)


class ChatRequest(GenerationRequest, TemplateParameters):
    HARMLESS = GenerationRequest.HARMLESS | {"parallel_tool_calls"}
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.NEUTRAL,
        "add_special_tokens": (False,),
        "continue_final_message": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }

    messages: Items[Message] = Field(min_length=1)


def chat(call: Call[ChatRequest]) -> Response:
    check_limits(call, num_prompts=1)
    token_ids = call.body.encode_chat(call.text, call.body.messages)
    answer = prepare_answer(
        call, [token_ids], param="messages", default_max_tokens=call.model.max_seq_len, continues_prompt=False
    )
    return reply_as(SHAPE, call, answer)


CHAT = Route("/v1/chat/completions", ChatRequest, chat)
