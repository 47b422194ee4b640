"""What goes into an engine and what comes out. Engines know token ids only; text is the gateway's business."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
MAX_LOGPROBS = 20
FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: grammar, logit_bias, penalties, temperature, top_k, top_p, min_p."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    """Unsigned, 64 bits. A draw depends on the seed and the position alone, so independent requests need their own."""
    repetition_penalty: float = 1.0
    """Counts tokens of the prompt too; the two below count generated tokens only."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of token id and what is added to its logit."""
    min_tokens: int = 0
    """No stop token is drawn before this many have been generated."""
    grammar: str | None = None
    """An llguidance grammar that the generated tokens follow. Once it is complete, only a stop token may come."""
    num_logprobs: int | None = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: bool = False
    """Report them for the prompt too, from its second token."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # Dividing by less would overflow, and changes no draw.

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    """Below 2**63, and never used twice on one engine."""
    token_ids: Ints
    """The prompt, then the tokens generated so far if the request is resumed."""
    max_tokens: int
    """The limit on generated tokens, `num_generated` included. The end of the context is a limit too."""
    sampling: Sampling
    stop_token_ids: frozenset[int]
    """Generating one of these ends the request. That token is still delivered."""
    num_generated: int = 0

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids) - self.num_generated


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution at one position, before any bias, penalty, temperature or grammar."""

    request_id: int
    position: int
    """Of the token, counted from the start of the prompt."""
    logprob: float
    top: tuple[tuple[int, float], ...]
    """Pairs of token id and log-probability, likeliest first."""


@dataclass(frozen=True)
class Ending:
    """The last word on a request. Every submitted request gets exactly one."""

    request_id: int
    reason: FinishReason
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    error: str = ""


@dataclass(frozen=True, eq=False)
class Output:
    """News of many requests. `token_ids[i]` belongs to `request_ids[i]`; the endings follow all of the tokens."""

    request_ids: NDArray[np.int64]
    token_ids: Ints
    endings: tuple[Ending, ...]

    @classmethod
    def of_endings(cls, *endings: Ending) -> "Output":
        return cls(np.empty(0, np.int64), np.empty(0, np.int32), endings)


@dataclass(frozen=True)
class Load:
    """How busy an engine is. The last three fields count from its start."""

    running: int
    waiting: int
    blocks_in_use: int
    """Leaves out blocks that are only cached."""
    prompt_tokens: int
    cached_prompt_tokens: int
    preemptions: int
