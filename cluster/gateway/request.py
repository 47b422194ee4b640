"""A request as its gateway keeps it: enough to take it up again on another replica."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

import numpy as np

from shardline.cluster.gateway.blame import Blame
from shardline.cluster.gateway.timeline import Timeline
from shardline.cluster.metrics.tally import Tally
from shardline.cluster.request_record import current_record
from shardline.cluster.served_model import REQUEST_ID, Overloaded, Prompt, Update
from shardline.models.arrays import Ints
from shardline.workers.requests import (
    CacheHit,
    Finish,
    FinishReason,
    KvSource,
    Logprobs,
    OutputExtra,
    Pooled,
    Request,
    Timing,
)

logger = logging.getLogger("ray.serve")


class WaitingRequests:
    """The requests of a model that have no token yet."""

    def __init__(self) -> None:
        self._by_priority: dict[int, dict[InflightRequest, None]] = {}
        """The requests of each class that has any, oldest first."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: "InflightRequest") -> None:
        self._by_priority.setdefault(request.prompt.priority, {})[request] = None
        self._count += 1

    def discard(self, request: "InflightRequest") -> None:
        if request in (peers := self._by_priority.get(request.prompt.priority, {})):
            del peers[request]
            self._count -= 1
            if not peers:
                del self._by_priority[request.prompt.priority]

    def last(self) -> "InflightRequest":
        """Returns the newest request of the lowest class."""
        return next(reversed(self._by_priority[max(self._by_priority)]))


class InflightRequest:
    """The Generation of a request that a gateway has admitted."""

    def __init__(self, prompt: Prompt, waiting: WaitingRequests, tally: Tally) -> None:
        """The request is a member of `waiting` until it has a token or an ending."""
        self.prompt = prompt
        self.request_id = REQUEST_ID.get()
        self.ended = False
        self.blame = Blame()
        self.has_moved = False
        self.withdraw: Callable[[], None] = lambda: None
        """A function that takes the request back from whoever has it now."""
        self.end_lease: Callable[[], None] | None = None
        """A function that frees the blocks that a prefill replica holds for the request, while there are any."""
        self._generated: list[int] = []
        self._unsent_logprobs: list[Logprobs] = []
        self._last_scored = 0
        self._num_cached_tokens = 0
        self._pooled: Pooled | None = None
        self._ending: Finish | None = None
        self._refusal: Overloaded | None = None
        self._news = asyncio.Event()
        self._tally, self._record, self._timeline = tally, current_record(), Timeline()
        self._first_token_at: float | None = None
        self._was_handed_off = False
        self._started = self._last_token_at = time.monotonic()
        self._waiting = waiting
        waiting.add(self)

    @property
    def has_begun(self) -> bool:
        """Whether any weights have had a part in its answer."""
        return bool(self._generated or self._last_scored or self._pooled)

    def token_ids(self) -> Ints:
        return np.array([*self.prompt.token_ids, *self._generated], np.int32)

    def request(self, request_id: int, token_ids: Ints, lease: int | None, source: KvSource | None) -> Request:
        """Returns what to send to the replica that it is given to next."""
        prompt, self._was_handed_off = self.prompt, source is not None
        return Request(
            request_id,
            token_ids,
            max_tokens=prompt.max_tokens,
            sampling=prompt.sampling,
            stop_token_ids=prompt.stop_token_ids,
            num_generated=len(self._generated),
            lease=lease,
            source=source,
            adapter=prompt.adapter,
            second_segment=prompt.second_segment,
            call_id=prompt.call_id,
            cache_salt=prompt.cache_salt,
            priority=prompt.priority,
            media=prompt.media,
        )

    def completion(self, max_seq_len: int) -> FinishReason | None:
        """Return why nothing is left to generate, if a replica was lost between the last token and the ending."""
        if not self._generated:
            return None
        if self._generated[-1] in self.prompt.stop_token_ids:
            return "stop"
        limit = min(self.prompt.max_tokens, max_seq_len - len(self.prompt.token_ids))
        return "length" if len(self._generated) >= limit else None

    def add(self, token_id: int, now: float) -> None:
        if self._generated:
            self._tally.next_token.observe(now - self._last_token_at)
        else:
            self._first_token_at = now
            self._waiting.discard(self)
            self._tally.count_first_token(now - self._started, len(self.prompt.token_ids), self._num_cached_tokens)
        self._last_token_at = now
        if self.end_lease:
            self.give_up_lease()  # Decode has spoken, so it has the KV, one way or another.
        self._generated.append(token_id)
        if self.blame.count:
            self.blame.note_token()
        self._news.set()

    def note(self, detail: OutputExtra) -> None:
        if isinstance(detail, CacheHit):
            self._num_cached_tokens = detail.num_tokens
        elif isinstance(detail, Pooled):
            if self._pooled is None:
                self._tally.count_pooled(len(self.prompt.token_ids))
            self._pooled = detail
        elif detail.position > self._last_scored:  # A prompt that is computed again is scored again.
            self._last_scored = detail.position
            self._unsent_logprobs.append(detail)

    def note_timing(self, timing: Timing, replica: str, now: float) -> None:
        """Takes a replica's timing, ahead of the token that it came with."""
        self._tally.count_timing(timing, is_first=not self._generated)
        self._timeline.leave_replica(self._last_token_at)
        self._timeline.note_timing(timing, replica, now, self._was_handed_off)

    def give_up_lease(self) -> None:
        if end_lease := self.end_lease:
            self.end_lease = None
            end_lease()

    def end(self, reason: FinishReason, error: str = "") -> None:
        self._tally.count_ending(time.monotonic() - self._started, reason)
        if reason == "error":
            # What follows a colon comes from a library, and may quote the request.
            logger.warning(f"Request {self.request_id} failed: {error.partition(':')[0]}")
        self._add_to_record(reason)
        self._ending = Finish(id(self), reason, error=error)
        self.give_up_lease()
        self.ended = True
        self.blame.clear()
        self._waiting.discard(self)
        self._news.set()

    def _add_to_record(self, reason: FinishReason) -> None:
        record, prompt = self._record, self.prompt
        record.completion_tokens += len(self._generated)
        if self.has_begun and not prompt.is_repeated:
            record.prompt_tokens += len(prompt.token_ids)
            record.cached_tokens += self._num_cached_tokens
        if not prompt.is_admitted:
            self._timeline.leave_replica(self._last_token_at)
            record.phases, record.first_token_at = self._timeline.phases, self._first_token_at
            record.finish_reason = reason

    async def __aiter__(self) -> AsyncIterator[Update]:
        num_sent = 0
        while True:
            await self._news.wait()
            self._news.clear()
            if self._refusal:
                raise self._refusal
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            update = Update(self._generated[num_sent:], self._ending, logprobs, self._num_cached_tokens, self._pooled)
            num_sent = len(self._generated)
            yield update
            if update.finish:
                return

    def refuse(self, refusal: Overloaded) -> None:
        """Ends a request that has no token yet, so that its reader gets this error."""
        self._refusal = refusal
        self.close()

    def close(self, reason: FinishReason = "cancelled") -> None:
        if not self.ended:
            self.withdraw()
            self.end(reason)
