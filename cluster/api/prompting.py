"""The parameters that all generating routes share, and the answer that they and a route's prompts call for."""

import hashlib
import secrets
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shardline.cluster.api.answer_size import AnswerSize
from shardline.cluster.api.encoder_prompts import encoder_input
from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.grammar import build_grammar
from shardline.cluster.api.output.answer import Answer
from shardline.cluster.api.output.choice import Choice, Echo, OutputOptions
from shardline.cluster.api.params.parameters import Items, ModelRequest, Parameters
from shardline.cluster.api.params.sampling import SamplingParameters
from shardline.cluster.api.params.structured import StructuredParameters
from shardline.cluster.api.params.unsupported import GENERATING, OffValues
from shardline.cluster.api.prompt_length import Truncation, check_countable, describe_length
from shardline.cluster.api.route import ApiCall
from shardline.cluster.served_model import Prompt
from shardline.models.replies.constraint import needs_grammar
from shardline.models.replies.outline import PLAIN, Outline
from shardline.models.text.detokenizer import Detokenizer
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import MAX_LOGPROBS

Stop = Annotated[str, Field(min_length=1)]
MAX_BIASED_TOKENS = 1024
MAX_BAD_WORDS = 128


class StreamOptions(Parameters):
    HARMLESS = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(ModelRequest, SamplingParameters, StructuredParameters):
    HARMLESS = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
    )
    NEUTRAL = GENERATING
    HINTS: ClassVar[OffValues] = {"store": (False,), "verbosity": ("medium",)}

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1)
    stop: Annotated[
        Items[Stop],
        BeforeValidator(
            lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=Stop | list[Stop]
        ),
    ] = Field(default_factory=list)
    stop_token_ids: Items[int] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[
        Annotated[str, Field(pattern="^(0|[1-9][0-9]{0,9})$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    allowed_token_ids: Items[int] | None = Field(None, min_length=1)
    bad_words: Items[Annotated[str, Field(pattern=r"\S")]] = Field(default_factory=list)
    cache_salt: str | None = Field(None, min_length=1)
    truncate_prompt_tokens: Truncation | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _has_few_biases(cls, biases: object) -> object:
        """Refuses too many entries before pydantic describes the fault of each, which would keep the GIL for long."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
            message = f"'logit_bias' asks for {len(biases)} tokens; the limit is {MAX_BIASED_TOKENS}."
            raise ApiError(400, message, param="logit_bias", code="invalid_value")
        return biases

    @model_validator(mode="after")
    def _one_token_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "'max_tokens' and 'max_completion_tokens' differ. Give one of them."
            raise ApiError(400, message, param="max_tokens", code="invalid_value")
        return self

    @model_validator(mode="after")
    def _scores_no_prompt_in_a_stream(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            message = "'prompt_logprobs' cannot be streamed. Leave one of the two out."
            raise ApiError(400, message, param="prompt_logprobs", code="unsupported_parameter")
        return self

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def may_need_grammar(self) -> bool:
        return self.constraint is not None


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: Sequence[int]
    echo: Echo | None = None
    media: tuple[MediaItem, ...] = ()


def check_limits(call: ApiCall[GenerationRequest]) -> None:
    """Refuses too many choices or stops. Call it before the prompts are tokenized, which is the costly part."""
    body, limits = call.body, call.limits
    for param, what, count, limit in (
        ("n", "choices for a prompt", body.n, limits.n),
        ("prompt", "choices in all", body.num_choices, limits.choices),
        ("stop", "stop strings", len(body.stop), limits.stop_strings),
        ("stop", "characters in all", sum(map(len, body.stop)), limits.stop_characters),
        ("stop_token_ids", "stop tokens", len(body.stop_token_ids), limits.stop_strings),
        ("bad_words", "words", len(body.bad_words), MAX_BAD_WORDS),
        ("bad_words", "characters in all", sum(map(len, body.bad_words)), limits.stop_characters),
        ("allowed_token_ids", "tokens", len(body.allowed_token_ids or ()), MAX_BIASED_TOKENS),
    ):
        if count > limit:
            message = f"'{param}' asks for {count} {what}; the limit is {limit}."
            raise ApiError(400, message, param=param, code="invalid_value")


def tokenizing_limit(call: ApiCall[GenerationRequest]) -> int:
    """Returns how far to tokenize a prompt. One that loses its beginning must be tokenized to its end."""
    return call.model.max_seq_len if call.body.truncate_prompt_tokens is None else call.max_countable


def truncated(call: ApiCall[GenerationRequest], token_ids: list[int], param: str, num_fixed: int = 0) -> list[int]:
    """Returns the end of the prompt that `truncate_prompt_tokens` asks for, behind its first `num_fixed` tokens."""
    body = call.body
    if (limit := body.truncate_prompt_tokens) is None:
        return token_ids
    check_countable(len(token_ids), call.max_countable, param)
    if limit == -1:
        has_encoder = call.model.checkpoint.config.encoder is not None  # Its prompt takes no room from the answer.
        limit = call.model.max_seq_len - (0 if has_encoder else body.max_completion_tokens or body.max_tokens or 1)
    if not 0 < limit < len(token_ids):
        return token_ids
    return token_ids[:num_fixed] + token_ids[len(token_ids) - limit + num_fixed :]


def prepare_answer(
    call: ApiCall[GenerationRequest],
    prompts: Iterable[TokenizedPrompt],
    *,
    param: str,
    format_param: str | None = None,
    default_max_tokens: int,
    continues_prompt: bool,
    num_logprobs: int | None,
    outline: Outline = PLAIN,
) -> Answer:
    """Returns the answer to the prompts, not yet started. No prompt is taken after one that breaks a limit.

    `param` is what the route calls its prompt, and `format_param` is its own name for the output format, if it has one.
    An answer that continues its prompt keeps its leading space.
    """
    body, text = call.body, call.text
    tokenizer = text.require_tokenizer("stop") if body.stop else text.tokenizer
    text.check_token_ids(body.stop_token_ids, "stop_token_ids")
    text.check_token_ids(body.allowed_token_ids or (), "allowed_token_ids")
    stop_token_ids = frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else text.eos_token_ids)
    options = OutputOptions(num_logprobs, body.prompt_logprobs, body.return_token_ids, body.include_stop_str_in_output)
    num_scored = max((count for count in (num_logprobs, body.prompt_logprobs) if count is not None), default=None)
    size = AnswerSize(call.limits, body.n, num_scored, param, returns_prompt=options.returns_prompt)
    default_max_tokens = min(default_max_tokens, size.max_tokens_per_choice)
    questions, limits, num_encoder_tokens = [], [], 0
    for question in prompts:
        if encoder := call.model.checkpoint.config.encoder:
            item = encoder_input(call, question.token_ids, param, bool(question.echo or options.returns_prompt))
            question = TokenizedPrompt([encoder.start_token], media=(item,))
            num_encoder_tokens += item.length
        questions.append(question)
        limits.append(_fit_in_context(call, len(question.token_ids), param, default_max_tokens))
        size.add(len(question.token_ids), question.echo, limits[-1])
    if body.min_tokens > min(limits):
        message = f"'min_tokens' is {body.min_tokens}, but the answer may have only {min(limits)} tokens."
        raise ApiError(400, message, param="min_tokens", code="invalid_value")
    shared = replace(
        text.default_sampling,
        logit_bias=_logit_bias(call),
        min_tokens=body.min_tokens,
        grammar=_grammar(call, outline, format_param or body.constraint_param),
        allowed_token_ids=tuple(body.allowed_token_ids or ()),
        banned_runs=_banned_runs(call),
        num_logprobs=num_scored,
        prompt_logprobs=body.prompt_logprobs is not None
        or (num_logprobs is not None and questions[0].echo is not None),
    )
    shown_ids: Container[int] = range(text.vocab_size)
    if tokenizer is not None and body.skip_special_tokens:
        shown_ids = tokenizer.special_ids(outline.markers())
    # The digest has a fixed length, so no salt can pose as a cached block.
    salt = hashlib.sha256(body.cache_salt.encode()).hexdigest() if body.cache_salt else ""
    choices: list[Choice] = []
    call_id = secrets.randbits(63)
    for question, max_tokens in zip(questions, limits, strict=True):
        text.check_token_ids(question.token_ids, param)
        # A grammar has checked the tokens' bytes as they are, a leading space included.
        preceding_ids = question.token_ids if continues_prompt or body.constraint else ()
        for index, sampling in enumerate(body.samplings(shared, body.n)):
            prompt = Prompt(
                question.token_ids,
                max_tokens,
                sampling,
                stop_token_ids,
                is_admitted=bool(choices),
                call_id=call_id,
                cache_salt=salt,
                is_repeated=index > 0,
                media=question.media,
            )
            detokenizer = None if tokenizer is None else Detokenizer(tokenizer, preceding_ids, shown_ids)
            choices.append(Choice(len(choices), prompt, detokenizer, body.stop, outline, question.echo, options))
    return Answer(call.model, choices, body.n, size.batch_bytes, num_encoder_tokens)


def _logit_bias(call: ApiCall[GenerationRequest]) -> tuple[tuple[int, float], ...]:
    pairs = tuple((int(token_id), bias) for token_id, bias in call.body.logit_bias.items())
    call.text.check_token_ids([token_id for token_id, _ in pairs], "logit_bias")
    return pairs


def _banned_runs(call: ApiCall[GenerationRequest]) -> tuple[tuple[int, ...], ...]:
    """Returns the tokens of each bad word, as it is written at the start of a text and after a space."""
    if not call.body.bad_words:
        return ()
    if call.body.allowed_token_ids:
        message = "'bad_words' and 'allowed_token_ids' together could leave no token to draw. Give one of them."
        raise ApiError(400, message, param="bad_words", code="unsupported_parameter")
    tokenizer = call.text.require_tokenizer("bad_words")
    spellings = (space + word.lstrip() for word in call.body.bad_words for space in ("", " "))
    runs = {tuple(tokenizer.encode(spelling, add_special_tokens=False)) for spelling in spellings} - {()}
    call.text.check_token_ids([token_id for run in runs for token_id in run], "bad_words")
    return tuple(sorted(runs))


def _grammar(call: ApiCall[GenerationRequest], outline: Outline, param: str) -> str | None:
    body = call.body
    if not needs_grammar(outline, body.constraint):
        return None
    # Once a grammar is complete only EOS may come, and before that nothing may end the answer.
    for name, is_set in (
        ("ignore_eos", body.ignore_eos),
        ("min_tokens", body.min_tokens > 0),
        ("allowed_token_ids", bool(body.allowed_token_ids)),
        ("bad_words", bool(body.bad_words)),
        ("stop_token_ids", not call.text.eos_token_ids.issuperset(body.stop_token_ids)),
    ):
        if is_set:
            message = (
                f"'{name}' cannot be used with structured output or enforced tool calls, "
                "which choose their tokens and end by themselves."
            )
            raise ApiError(400, f"{message} Leave it out.", param=name, code="unsupported_parameter")
    return build_grammar(call, outline, body.constraint, param)


def _fit_in_context(call: ApiCall[GenerationRequest], prompt_length: int, param: str, default_max_tokens: int) -> int:
    """Returns the limit on generated tokens. A default shrinks to fit, and one that was asked for is met or refused."""
    if prompt_length == 0:
        raise ApiError(400, f"'{param}' is empty. Give at least one token.", param=param, code="invalid_value")
    asked = call.body.max_completion_tokens or call.body.max_tokens
    context = call.model.max_seq_len
    room = context - prompt_length
    if (asked or 1) > room:
        fix = f"Shorten it, or ask for at most {room} tokens" if room > 0 else "Shorten it"
        message = (
            f"This model's maximum context length is {context} tokens. "
            f"The prompt has {describe_length(prompt_length, context)}, "
            f"and the answer needs {asked or 'at least 1'} more. {fix}."
        )
        raise ApiError(400, message, param=param, code="context_length_exceeded")
    return asked or min(default_max_tokens, room)
