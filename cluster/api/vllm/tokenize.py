"""The routes /tokenize and /detokenize, in vLLM's shapes. They give the ids that the generating routes would use."""

from typing import ClassVar

import orjson
from pydantic import Field
from starlette.responses import Response

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.params.conversation import Message, TemplateParameters
from shardline.cluster.api.params.parameters import Items, ModelRequest
from shardline.cluster.api.params.unsupported import OffValues
from shardline.cluster.api.prompt_length import check_countable, encode_up_to
from shardline.cluster.api.route import ApiCall, ApiRoute


class TokenizeRequest(ModelRequest, TemplateParameters):
    NEUTRAL: ClassVar[OffValues] = {"chat_template": (), "return_token_strs": (False,)}

    prompt: str | None = None
    messages: Items[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None

    @property
    def has_images(self) -> bool:
        return any(message.has_images for message in self.messages or ())


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]


def tokenize(call: ApiCall[TokenizeRequest]) -> Response:
    body, limit = call.body, call.max_countable
    if body.prompt is not None and body.messages is None:
        if name := min(body.model_fields_set & TemplateParameters.model_fields.keys(), default=None):
            message = f"'{name}' applies to 'messages', and not to 'prompt'. Leave it out."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
        tokenizer = call.text.require_tokenizer("prompt")
        token_ids = encode_up_to(tokenizer, body.prompt, limit, add_special_tokens=body.add_special_tokens is not False)
    elif body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            message = "'add_special_tokens' does not apply to 'messages', whose template writes them. Leave it out."
            raise ApiError(400, message, param="add_special_tokens", code="unsupported_parameter")
        token_ids = body.encode_chat(call.text, call.limits, body.messages, limit).token_ids
    else:
        raise ApiError(400, "Give either 'prompt' or 'messages'.", param="prompt", code="invalid_value")
    check_countable(len(token_ids), limit, "messages" if body.prompt is None else "prompt")
    return _json({"count": len(token_ids), "max_model_len": call.model.max_seq_len, "tokens": token_ids})


def detokenize(call: ApiCall[DetokenizeRequest]) -> Response:
    check_countable(len(call.body.tokens), call.max_countable, "tokens")
    call.text.check_token_ids(call.body.tokens, "tokens")
    return _json({"prompt": call.text.require_tokenizer("tokens").decode(call.body.tokens)})


def _json(document: object) -> Response:
    return Response(orjson.dumps(document), media_type="application/json")


TOKENIZE = ApiRoute("/tokenize", TokenizeRequest, tokenize, task=None)
DETOKENIZE = ApiRoute("/detokenize", DetokenizeRequest, detokenize, task=None)
