"""Runs the generations of a request and yields their text. Every generating route is a wire format around this."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from shardline.cluster.api.output.choice import Choice, Delta
from shardline.cluster.served_model import Generation, ServedModel
from shardline.models.errors import ShardlineError
from shardline.models.replies.parts import join_parts

Emit = Callable[[Choice, Delta], Awaitable[None]]

WAITING_CHOICES = 256
"""How many choices of one request may be with the model and have no token yet. That is enough to fill a step."""
TOKENS_PER_TURN = 2**16
"""Starting a choice copies its prompt, so the event loop gets a turn after this many tokens."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class Answer:
    """The choices of one request: `n` in a row for each of its prompts.

    The first of a row starts alone. Once it has a token its prompt is in the prefix cache, and the others share it.
    """

    def __init__(
        self, model: ServedModel, choices: Sequence[Choice], n: int, batch_bytes: int, num_encoder_tokens: int = 0
    ) -> None:
        """The tokens that an encoder has been given count in place of the decoder's prompts."""
        self._num_encoder_tokens = num_encoder_tokens
        self.choices, self.batch_bytes = choices, batch_bytes
        self._model, self._n = model, n
        self._generations: dict[int, Generation] = {}
        self._is_closed = False

    def start(self) -> None:
        """Starts the first choice, which stands for the request. Raises Unavailable or Overloaded."""
        self._generations[0] = self._model.generate(self.choices[0].prompt)

    async def run(self, emit: Emit) -> None:
        """Calls `emit` once for each update, even if it adds no text. If `emit` is slow, updates are merged."""
        if len(self.choices) == 1:
            return await self._follow(self.choices[0], emit)
        try:
            async with asyncio.TaskGroup() as group:
                return await self._start_in_turn(group, emit)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _start_in_turn(self, group: asyncio.TaskGroup, emit: Emit) -> None:
        """Starts the other choices as those before them get a token, and follows each in the group."""
        waiting, has_news, num_tokens = {0}, asyncio.Event(), 0

        async def note_and_emit(choice: Choice, delta: Delta) -> None:
            if choice.index in waiting:
                waiting.remove(choice.index)
                has_news.set()
            await emit(choice, delta)

        group.create_task(self._follow(self.choices[0], note_and_emit))
        for choice in sorted(self.choices[1:], key=lambda choice: choice.index % self._n > 0):
            while len(waiting) >= WAITING_CHOICES or choice.index - choice.index % self._n in waiting:
                has_news.clear()
                await has_news.wait()
            if (num_tokens := num_tokens + len(choice.prompt.token_ids)) > TOKENS_PER_TURN:
                num_tokens = 0
                await asyncio.sleep(0)
            if self._is_closed:  # A cancellation takes some turns of the loop to get here.
                return
            waiting.add(choice.index)
            self._generations[choice.index] = self._model.generate(choice.prompt)
            group.create_task(self._follow(choice, note_and_emit))

    async def collect(self) -> list[Delta]:
        """Runs to the end, and returns the whole of each choice."""
        wholes = [Delta("", [], []) for _ in self.choices]
        texts: list[list[str]] = [[] for _ in self.choices]
        token_ids: list[list[int]] = [[] for _ in self.choices]

        async def add(choice: Choice, delta: Delta) -> None:
            texts[choice.index].append(delta.text)
            if not choice.is_plain:
                wholes[choice.index].split += delta.split
                wholes[choice.index].scores += delta.scores
                token_ids[choice.index] += delta.token_ids

        await self.run(add)
        return [
            Delta("".join(text), join_parts(whole.split), whole.scores, ids, is_first=True)
            for text, whole, ids in zip(texts, wholes, token_ids, strict=True)
        ]

    def close(self) -> None:
        self._is_closed = True
        for generation in self._generations.values():
            generation.close()

    def usage(self) -> Usage:
        """Returns the token counts so far. A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        return Usage(
            prompt_tokens=self._num_encoder_tokens or sum(len(choice.prompt.token_ids) for choice in firsts),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
            cached_tokens=sum(choice.num_cached_tokens for choice in firsts),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
        )

    async def _follow(self, choice: Choice, emit: Emit) -> None:
        generation = self._generations[choice.index]
        async for update in generation:
            delta = choice.advance(update)
            if choice.finish_reason is not None:
                # After a stop string the engine is still at work, and the client may be slow.
                generation.close("length" if choice.finish_reason == "length" else "stop")
                return await emit(choice, delta)
            await emit(choice, delta)
        raise ShardlineError("Generation failed: its tokens stopped without an ending.")
