"""What goes into an engine and what comes out. Engines know token ids only; text is the gateway's business."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import Ints
from shardline.models.speech.rules import TranscriptRules
from shardline.workers.media.items import MediaItem

MAX_LOGPROBS = 20
FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class AdapterSettings:
    name: str
    checkpoint: str
    revision: str | None = None
    digest: str = ""
    """What the files must hash to, for an adapter that is loaded while serving."""


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn. The order is grammar, logit_bias, penalties, temperature, top_k, top_p and min_p."""

    temperature: float = 0.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    """An unsigned 64-bit number.

    A draw depends on it and the position alone, so independent requests need their own.
    """
    repetition_penalty: float = 1.0
    """This counts tokens of the prompt too. The two below count generated tokens only."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of token id and what is added to its logit."""
    min_tokens: int = 0
    """No stop token is drawn before this many have been generated."""
    grammar: str | None = None
    """An llguidance grammar that the generated tokens follow. Once it is complete, only a stop token may come."""
    allowed_token_ids: tuple[int, ...] = ()
    """If there are any, only these are drawn."""
    banned_runs: tuple[tuple[int, ...], ...] = ()
    """No token is drawn that would complete one of these runs among the generated tokens."""
    num_logprobs: int | None = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: bool = False
    """Report them for the prompt too, from its second token."""
    transcript: TranscriptRules | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # Dividing by less would overflow, and changes no draw.

    @property
    def adjusts_logits(self) -> bool:
        return self.has_penalties or bool(self.logit_bias)

    @property
    def restricts_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.banned_runs or self.transcript)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)


def prefix_salt(adapter: str | AdapterSettings | None, cache_salt: str) -> str:
    """Returns what must be equal, besides the tokens, for two requests to share a prefix."""
    # No name holds these control codes.
    content = f"\1{adapter.digest}" if isinstance(adapter, AdapterSettings) else adapter or ""
    return content + (cache_salt and f"\0{cache_salt}")


@dataclass(frozen=True)
class KvSource:
    replica: str
    lease: int


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    """A number below 2**63 that is never used twice on one engine."""
    token_ids: Ints
    """The prompt, then the tokens generated so far if the request is resumed."""
    max_tokens: int
    """The limit on generated tokens, `num_generated` included. The end of the context is a limit too."""
    sampling: SamplingParams
    stop_token_ids: frozenset[int]
    """Generating one of these ends the request. That token is still delivered."""
    num_generated: int = 0
    lease: int | None = None
    """With this a prefill replica generates one token, and holds the blocks under this number until a cancel."""
    source: KvSource | None = None
    """Where a decode replica finds the KV of all tokens but the last."""
    adapter: str | AdapterSettings | None = None
    """The name of one of the replica's own LoRA adapters, or an adapter that it is to load."""
    second_segment: int | None = None
    """Where the second text begins, for an encoder that is given a pair."""
    call_id: int | None = None
    """The API call that it belongs to, whose requests share one place in the queue. With None it stands alone."""
    cache_salt: str = ""
    """Requests share cached prefixes only if this is equal."""
    priority: int = 0
    """Its class, a signed 64-bit number. A lower number is a higher class: it goes first, and preempts the others."""
    media: tuple[MediaItem, ...] = ()
    """Pictures are in the order of their tokens, and lie within the prompt."""

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids) - self.num_generated

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs and self.sampling.num_logprobs is not None and not self.num_generated

    def early_finish(self, vocab_size: int, max_seq_len: int) -> "Finish | None":
        """Returns a finish if there is nothing to generate, or if running the request would harm the engine."""
        tokens, sampling = self.token_ids, self.sampling
        if self.prompt_length < 1:
            return Finish(self.id, "error", error="The prompt is empty.")
        named = [tokens.min(), tokens.max(), *self.stop_token_ids, *(token for token, _ in sampling.logit_bias)]
        named += chain(sampling.allowed_token_ids, *sampling.banned_runs)
        named += sampling.transcript.token_ids if sampling.transcript else ()
        if min(named) < 0 or max(named) >= vocab_size:
            return Finish(self.id, "error", error=f"Token ids must be from 0 to {vocab_size - 1}.")
        if not 0 <= sampling.seed < 2**64 or not 0 <= (sampling.num_logprobs or 0) <= MAX_LOGPROBS:
            return Finish(self.id, "error", error="The seed or the number of logprobs is out of range.")
        if self.media and self.scores_prompt:
            return Finish(self.id, "error", error="A prompt with pictures or an encoder's input cannot be scored.")
        if self.prompt_length >= max_seq_len:
            return Finish(self.id, "error", error=f"The prompt leaves no room in a context of {max_seq_len} tokens.")
        if self.num_generated and tokens[-1] in self.stop_token_ids:
            return Finish(self.id, "stop")
        if self.num_generated >= self.max_tokens or len(tokens) >= max_seq_len:
            return Finish(self.id, "length")
        return None


@dataclass(frozen=True)
class CacheHit:
    """How many of a prompt's tokens came from the prefix cache. It is reported no later than the first token."""

    request_id: int
    num_tokens: int


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one position, before any bias, penalty, temperature or grammar."""

    request_id: int
    position: int
    """The token's position, counted from the start of the prompt."""
    logprob: float
    top: tuple[tuple[int, float], ...]
    """Pairs of token id and log-probability, likeliest first."""


@dataclass(frozen=True, eq=False)
class Pooled:
    """An encoder's whole answer: an embedding, or a classifier's logits. The request then ends with `stop`."""

    request_id: int
    values: NDArray[np.float32]


OutputExtra = CacheHit | Logprobs | Pooled


@dataclass(frozen=True)
class Timing:
    """How a request spent its time on this engine before its first token here. The phases follow in this order."""

    request_id: int
    queue_seconds: float
    """Until it first had a slot."""
    transfer_seconds: float
    """Until its KV had come from a prefill replica, or had failed to. It is 0 if none was fetched."""
    prefill_seconds: float
    """Until the token. This includes any wait after a preemption."""


@dataclass(frozen=True)
class Finish:
    """The end of a request. Every submitted request gets exactly one."""

    request_id: int
    reason: FinishReason
    error: str = ""


@dataclass(frozen=True, eq=False)
class Output:
    """The new tokens of many requests. `token_ids[i]` belongs to `request_ids[i]`, and the finishes follow them all."""

    request_ids: NDArray[np.int64]
    token_ids: Ints
    finishes: tuple[Finish, ...]
    extras: tuple[OutputExtra, ...] = ()
    """A prompt's logprobs come again if it is preempted before its first token."""
    timings: tuple[Timing, ...] = ()
    """One for each request whose first token on this engine is among these."""

    @classmethod
    def of_finishes(cls, *finishes: Finish) -> "Output":
        return cls(np.empty(0, np.int64), np.empty(0, np.int32), finishes)


@dataclass(frozen=True)
class EngineStats:
    """How busy an engine is. The fields after `blocks_in_use` count from its start."""

    running: int = 0
    waiting: int = 0
    blocks_in_use: int = 0
    """This has the unit of `RankReport.num_blocks`, rounded up. Blocks that are only cached are left out."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    preemptions: int = 0
    transfers_completed: int = 0
    transfers_failed: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    """Guesses that held."""
    loads_completed: int = 0
    """Requests whose prefix came back from host memory or disk."""
    loads_failed: int = 0


@dataclass(frozen=True, eq=False)
class Held:
    """A finished prompt's blocks on a prefill replica. They are kept until the request is cancelled."""

    request_id: int
    tables: Ints
    """[cache groups, blocks]. An entry that lies behind its group's window is negative."""


@dataclass(frozen=True, eq=False)
class Pull:
    """The blocks that a decode replica has reserved for what its prefix cache did not have."""

    slot: int
    source: KvSource
    tables: Ints
    """This has the shape of `Held.tables`. An entry that is not wanted is negative."""
