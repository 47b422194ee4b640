"""Prompts in, pieces of text out. Every generating route is a wire format around this."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from shardline.cluster.generation import Generation, Prompt, ServedModel, Update
from shardline.models.detokenizer import Detokenizer
from shardline.models.errors import ShardlineError
from shardline.models.stop_strings import StopStrings


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    """None if a stop string ended the answer before the engine had reported it."""


class Choice:
    """The text of one generation. It depends on the tokens alone, never on how they were grouped into updates."""

    def __init__(self, index: int, prompt: Prompt, detokenizer: Detokenizer | None, stops: Sequence[str]) -> None:
        self.index = index
        self.prompt = prompt
        self.num_tokens = 0
        self.num_cached_tokens: int | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)

    def advance(self, update: Update) -> str:
        """The text that the update adds. Raises if the generation failed."""
        ending = update.ending
        self.num_cached_tokens = max(self.num_cached_tokens or 0, update.num_cached_tokens)
        text = ""
        for token_id in update.token_ids:
            self.num_tokens += 1
            if self._detokenizer is not None and token_id not in self.prompt.stop_token_ids:
                text += self._stops.push(self._detokenizer.push(token_id))
                if self._stops.matched is not None:
                    self.finish_reason = "stop"
                    return text
        if ending is None:
            return text
        if ending.reason == "error" or ending.reason == "cancelled":
            raise ShardlineError(f"Generation failed: {ending.error or 'the server cancelled the request'}")
        if self._detokenizer is not None:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self.finish_reason = ending.reason if self._stops.matched is None else "stop"
        return text


Emit = Callable[[Choice, str], Awaitable[None]]


class Answer:
    """The choices of one request: `n` in a row for each of its prompts."""

    def __init__(self, model: ServedModel, choices: Sequence[Choice], n: int) -> None:
        self.choices = choices
        self._model, self._n = model, n
        self._generations: list[Generation] = []

    def start(self) -> None:
        """Raises Unavailable or Overloaded, perhaps with some choices started: `close` must follow in any case."""
        for choice in self.choices:
            self._generations.append(self._model.generate(choice.prompt))

    async def run(self, emit: Emit) -> None:
        """Emit once for each update, even if it adds no text. A slow `emit` lets updates pile up into fewer."""
        if len(self.choices) == 1:
            return await _follow(self.choices[0], self._generations[0], emit)
        pairs = zip(self.choices, self._generations, strict=True)
        tasks = [asyncio.create_task(_follow(choice, generation, emit)) for choice, generation in pairs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        for generation in self._generations:
            generation.close()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        cached = [choice.num_cached_tokens for choice in firsts if choice.num_cached_tokens is not None]
        return Usage(
            prompt_tokens=sum(len(choice.prompt.token_ids) for choice in firsts),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
            cached_tokens=sum(cached) if len(cached) == len(firsts) else None,
        )


async def _follow(choice: Choice, generation: Generation, emit: Emit) -> None:
    async for update in generation:
        text = choice.advance(update)
        if choice.finish_reason is not None:
            generation.close()  # After a stop string the engine is still at work, and the client may be slow.
            return await emit(choice, text)
        await emit(choice, text)
    raise ShardlineError("Generation failed: its tokens stopped without an ending.")
