"""Runs a batch through the code of the HTTP routes, so that both take the same parameters and give the same answers."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import orjson
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.openai.chat import CHAT
from shardline.cluster.api.openai.completions import COMPLETIONS
from shardline.cluster.api.openai.embeddings import EMBEDDINGS
from shardline.cluster.api.output.reply import Reply
from shardline.cluster.api.params.parameters import ModelRequest
from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.api.pooling import PooledReply
from shardline.cluster.api.prompting import GenerationRequest
from shardline.cluster.api.route import ApiCall, ApiRoute
from shardline.cluster.api.vllm.scoring import RERANK
from shardline.cluster.served_model import ServedModel
from shardline.models.errors import InputError, ShardlineError

Result = TypeVar("Result")
JobKind = Literal["prompt", "messages", "input", "query"]
"""The key of a request that an item of the batch stands for."""
AnyReply = Reply | PooledReply

ROUTES: dict[JobKind, ApiRoute[ModelRequest, AnyReply]] = {
    "prompt": COMPLETIONS,
    "messages": CHAT,
    "input": EMBEDDINGS,
    "query": RERANK,
}
CHOICES_UNDER_WAY = 2048
"""How many choices run at a time. That fills the engines, and is too few for a model to refuse as overload."""
LIMITS = ApiLimits(
    answer_tokens=sys.maxsize, answer_logprobs=sys.maxsize, batch_bytes=sys.maxsize, stop_characters=sys.maxsize
)
"""The limits of a batch. It shares its process with no other client, so its answers may have any size."""


@dataclass(frozen=True)
class Job:
    kind: JobKind
    bodies: list[bytes]

    @classmethod
    def of(cls, kind: JobKind, requests: Sequence[object]) -> "Job":
        try:
            options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
            return cls(kind, [orjson.dumps(request, option=options) for request in requests])
        except TypeError as error:
            raise InputError(f"A batch and its parameters must be plain JSON data: {error}.") from None


class JobLoop:
    """An event loop on a thread of its own, since the caller may have none, or one that is running."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="batch", daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def run(self, models: Mapping[str, ServedModel], job: Job, advance: Callable[[], None]) -> list[bytes]:
        """Returns a body for each item of the job.

        Every item is checked before any is begun. One that fails later gets an error body, and the rest go on.
        """
        replies = [_prepare(models, job, index) for index in range(len(job.bodies))]
        return self.wait(_generate(replies, advance))

    def cancel(self) -> None:
        """Cancels all work, and waits until it has ended."""
        self.wait(_cancel_other_tasks())

    def close(self) -> None:
        self.cancel()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


def progress_bar(is_shown: bool = True) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=not is_shown)


async def _cancel_other_tasks() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def _prepare(models: Mapping[str, ServedModel], job: Job, index: int) -> AnyReply:
    route = ROUTES[job.kind]
    try:
        body = route.schema.read(orjson.loads(job.bodies[index]))
        if isinstance(body, GenerationRequest) and body.stream:
            raise InputError("'stream' is not supported in a batch. Leave it out.")
        model = route.find_model(models, body.model)
        return route.handle(ApiCall(body, model, load_text_model(model.checkpoint, model.chat_overrides), LIMITS))
    except (ApiError, InputError) as error:
        raise InputError(f"Item {index}: {error}") from None


async def _generate(replies: Sequence[AnyReply], advance: Callable[[], None]) -> list[bytes]:
    bodies, turns = [b""] * len(replies), iter(enumerate(replies))

    async def take_turns() -> None:
        for index, reply in turns:
            try:
                bodies[index] = await reply.whole()
            except ShardlineError as error:
                bodies[index] = orjson.dumps(ApiError.of(error).body())
            advance()

    width = CHOICES_UNDER_WAY // max((reply.num_choices for reply in replies), default=1)
    async with asyncio.TaskGroup() as group:
        for _ in range(min(width, len(replies))):
            group.create_task(take_turns())
    return bodies
