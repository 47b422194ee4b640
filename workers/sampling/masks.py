"""Which tokens a request may draw next: those its grammar allows, and no stop token before `min_tokens`."""

import copy
from collections.abc import Iterable

import numpy as np

from shardline.models.arrays import Ints, Masks, round_up
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.workers.requests import Request, SamplingParams
from shardline.workers.sampling.transcripts import TranscriptFilter


def mask_without(token_ids: Iterable[int], vocab_size: int) -> Masks:
    """Returns a mask that allows the rest of the vocabulary and nothing beyond it."""
    allowed = np.arange(round_up(vocab_size, 32)) < vocab_size
    allowed[list(token_ids)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def allows(mask: Masks, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def intersect_masks(mask: Masks, other: Masks) -> None:
    """Does `mask &= other`, unless that would leave nothing to draw."""
    if (both := mask & other).any():
        mask[:] = both


class TokenFilter:
    """The masks for a request's `allowed_token_ids`, `banned_runs` and `transcript`."""

    def __init__(self, sampling: SamplingParams, vocab_size: int) -> None:
        self._allowed = mask_without((), vocab_size)
        if sampling.allowed_token_ids:
            self._allowed &= ~mask_without(sampling.allowed_token_ids, vocab_size)
        self._runs = [(list(run[:-1]), run[-1]) for run in sampling.banned_runs]
        self._longest = max(map(len, sampling.banned_runs), default=1)
        self._transcript = TranscriptFilter(sampling.transcript, vocab_size) if sampling.transcript else None

    def restrict(self, mask: Masks, generated: Ints) -> None:
        allowed, recent = self._allowed.copy(), generated[-self._longest :].tolist()
        for beginning, last in self._runs:
            if not beginning or recent[-len(beginning) :] == beginning:
                allowed[last // 32] &= ~np.uint32(1 << last % 32)
        if self._transcript:
            allowed &= self._transcript.mask(generated)
        intersect_masks(mask, allowed)


class Grammar:
    """A request's place in its grammar. Making one compiles it, which is too slow for the engine's thread."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        from shardline.models.text.grammar import compile_grammar, grammar_tokenizer

        tokenizer = grammar_tokenizer(checkpoint, request.stop_token_ids)
        self._matcher = compile_grammar(tokenizer, request.sampling.grammar or "")
        # A resumed request carries on where it was.
        self._matcher.consume_tokens(request.token_ids[request.prompt_length :].tolist())
        if self.error:
            raise InputError(self.error)

    @property
    def error(self) -> str | None:
        return f"The grammar cannot be followed: {self._matcher.get_error()}" if self._matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end may follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        """Returns one to try guesses on. A rollback would not do: some grammars have none, and an error is final."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def write_mask(self, mask: Masks) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
