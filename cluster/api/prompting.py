"""The parameters that all generating routes share, and the answer that they and a route's prompts call for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from shardline.cluster.api.answer import Answer, Choice
from shardline.cluster.api.call import Call
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.parameters import Items, ModelRequest, Parameters
from shardline.cluster.api.sampling import SamplingParameters
from shardline.cluster.generation import Prompt
from shardline.models.detokenizer import Detokenizer


class StreamOptions(Parameters):
    HARMLESS = frozenset({"include_obfuscation"})
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationRequest(ModelRequest, SamplingParameters):
    HARMLESS = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
    )
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "min_tokens": (0,),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "store": (False,),
        "top_logprobs": (0,),
        "use_beam_search": (False,),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default_factory=list)
    stop_token_ids: Items[int] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _one_token_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "'max_tokens' and 'max_completion_tokens' differ. Give one of them."
            raise ApiError(400, message, param="max_tokens", code="invalid_value")
        return self


def check_limits(call: Call[GenerationRequest], num_prompts: int) -> None:
    """To be called before the prompts are tokenized, which is the costly part."""
    body, limits = call.body, call.limits
    for param, what, count, limit in (
        ("n", "choices for a prompt", body.n, limits.n),
        ("prompt", "choices in all", num_prompts * body.n, limits.choices),
        ("stop", "stop strings", len(body.stop), limits.stop_strings),
    ):
        if count > limit:
            message = f"'{param}' asks for {count} {what}; the limit is {limit}."
            raise ApiError(400, message, param=param, code="invalid_value")


def prepare_answer(
    call: Call[GenerationRequest],
    prompts: Sequence[Sequence[int]],
    *,
    param: str,
    default_max_tokens: int,
    continues_prompt: bool,
) -> Answer:
    """`param` is what the route calls its prompt. An answer that continues its prompt keeps its leading space."""
    body, text = call.body, call.text
    tokenizer = text.require_tokenizer("stop") if body.stop else text.tokenizer
    text.check_token_ids(body.stop_token_ids, "stop_token_ids")
    stop_token_ids = frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else text.eos_token_ids)
    choices: list[Choice] = []
    for token_ids in prompts:
        max_tokens = _fit_in_context(call, len(token_ids), param, default_max_tokens)
        text.check_token_ids(token_ids, param)
        for sampling in body.samplings(text.default_sampling, body.n):
            prompt = Prompt(token_ids, max_tokens, sampling, stop_token_ids)
            detokenizer = None if tokenizer is None else Detokenizer(tokenizer, token_ids if continues_prompt else ())
            choices.append(Choice(len(choices), prompt, detokenizer, body.stop))
    return Answer(call.model, choices, body.n)


def _fit_in_context(call: Call[GenerationRequest], prompt_length: int, param: str, default_max_tokens: int) -> int:
    """The limit on generated tokens. A default shrinks to fit; a limit that was asked for is met or refused."""
    if prompt_length == 0:
        raise ApiError(400, f"'{param}' is empty. Give at least one token.", param=param, code="invalid_value")
    asked = call.body.max_completion_tokens or call.body.max_tokens
    context = call.model.max_seq_len
    room = context - prompt_length
    if (asked or 1) > room:
        fix = f"Shorten it, or ask for at most {room} tokens" if room > 0 else "Shorten it"
        message = (
            f"This model's maximum context length is {context} tokens. "
            f"The prompt has {prompt_length}, and the answer needs {asked or 'at least 1'} more. {fix}."
        )
        raise ApiError(400, message, param=param, code="context_length_exceeded")
    return asked or min(default_max_tokens, room)
