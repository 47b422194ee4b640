"""/v1/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator
from starlette.responses import Response

from shardline.cluster.api.call import Call, Route
from shardline.cluster.api.openai_format import Shape, reply_as
from shardline.cluster.api.prompting import GenerationRequest, check_limits, prepare_answer

DEFAULT_MAX_TOKENS = 16

SHAPE = Shape(
    id_prefix="cmpl-",
    body_object="text_completion",
    chunk_object="text_completion",
    whole=lambda text: {"text": text},
    piece=b'"text":%b',
)


def _as_prompts(value: Any) -> list[str | list[int]]:
    """Checked by hand, since a union would report one fault for each of the four forms."""
    is_batch = isinstance(value, list) and len(value) > 0 and isinstance(value[0], (str, list))
    prompts: list[Any] = value if is_batch else [value]
    for prompt in prompts:
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            raise ValueError("should be a string, a list of token ids, or a list of either")
        if not prompt:
            raise ValueError("a prompt may not be empty")
    return prompts


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {**GenerationRequest.NEUTRAL, "suffix": ("",)}

    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    add_special_tokens: bool = True


def complete(call: Call[CompletionRequest]) -> Response:
    body = call.body
    check_limits(call, len(body.prompt))
    prompts = [
        call.text.require_tokenizer("prompt").encode(prompt, add_special_tokens=body.add_special_tokens)
        if isinstance(prompt, str)
        else prompt
        for prompt in body.prompt
    ]
    answer = prepare_answer(call, prompts, param="prompt", default_max_tokens=DEFAULT_MAX_TOKENS, continues_prompt=True)
    return reply_as(SHAPE, call, answer)


COMPLETIONS = Route("/v1/completions", CompletionRequest, complete)
