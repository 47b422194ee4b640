"""A model of one rank, in this process and with no Ray."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.batch.jobs import Job, JobLoop
from shardline.cluster.served_model import Prompt, Update, served_as
from shardline.cluster.topology.pinning import pin_model
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.sharding import RankMapping
from shardline.workers.backends.devices import choose_device
from shardline.workers.engine.factory import make_rank
from shardline.workers.requests import CacheHit, Finish, FinishReason, Logprobs, Output, Pooled, Request
from shardline.workers.settings import RankPlacement


class LocalGeneration:
    """One request to a `LocalModel`. It implements `Generation`."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self.token_ids: list[int] = []
        self.logprobs: dict[int, Logprobs] = {}
        """The log-probabilities by position, since those of a prompt come again if it is preempted."""
        self.num_cached_tokens = 0
        self.pooled: Pooled | None = None
        self.finish: Finish | None = None
        self.news = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while True:
            await self.news.wait()
            self.news.clear()
            logprobs = [self.logprobs[position] for position in sorted(self.logprobs)]
            update = Update(self.token_ids, self.finish, logprobs, self.num_cached_tokens, self.pooled)
            self.token_ids, self.logprobs = [], {}
            yield update
            if update.finish is not None:
                return

    def close(self, reason: FinishReason = "cancelled") -> None:
        self._cancel()


class LocalModel:
    """A model whose one rank runs in this process. It implements `ServedModel`, for one event loop."""

    def __init__(self, spec: ModelSpec, say: Callable[[str], None]) -> None:
        self.name, self.chat_overrides = spec.name, spec.chat_overrides
        self.checkpoint = spec.open_checkpoint()
        load_text_model(self.checkpoint, self.chat_overrides)  # Its faults are found before the weights are loaded.
        settings = spec.replica_settings("worker", choose_device(spec.device))
        self._rank = make_rank(settings, RankMapping(settings.layout, 0), RankPlacement(), say)
        self.max_seq_len = self._rank.report.max_seq_len
        self._request_ids = itertools.count()
        self._generations: dict[int, LocalGeneration] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._rank.start(self._deliver)

    def generate(self, prompt: Prompt) -> LocalGeneration:
        self._loop = asyncio.get_running_loop()
        request_id, token_ids = next(self._request_ids), np.array(prompt.token_ids, np.int32)
        generation = self._generations[request_id] = LocalGeneration(partial(self._cancel, request_id))
        request = Request(request_id, token_ids, prompt.max_tokens, prompt.sampling, prompt.stop_token_ids)
        request = replace(request, adapter=prompt.adapter, cache_salt=prompt.cache_salt, media=prompt.media)
        self._rank.submit([replace(request, second_segment=prompt.second_segment, priority=prompt.priority)])
        return generation

    def close(self) -> None:
        self._loop = None
        self._rank.close()

    def _cancel(self, request_id: int) -> None:
        if self._generations.pop(request_id, None) is not None:
            self._rank.cancel([request_id])

    def _deliver(self, output: Output) -> None:
        """Passes a step's output from the rank's thread to the event loop."""
        if (loop := self._loop) is not None:
            loop.call_soon_threadsafe(self._hand_out, output)

    def _hand_out(self, output: Output) -> None:
        """Gives each generation its part of the output. What belongs to a cancelled request is dropped."""
        for detail in output.extras:
            if generation := self._generations.get(detail.request_id):
                if isinstance(detail, CacheHit):
                    generation.num_cached_tokens = detail.num_tokens
                elif isinstance(detail, Logprobs):
                    generation.logprobs[detail.position] = detail
                else:
                    generation.pooled = detail
        for request_id, token_id in zip(output.request_ids.tolist(), output.token_ids.tolist(), strict=True):
            if generation := self._generations.get(request_id):
                generation.token_ids.append(token_id)
                generation.news.set()
        for finish in output.finishes:
            if generation := self._generations.pop(finish.request_id, None):
                generation.finish = finish
                generation.news.set()


def is_one_rank(topology: Topology) -> bool:
    return (
        sum(pool.max_replicas * pool.layout.size for model in topology.models for pool in model.pools().values()) == 1
    )


class LocalHost:
    def __init__(self, spec: ModelSpec, say: Callable[[str], None]) -> None:
        spec = pin_model(spec)
        self._model = LocalModel(spec, say)
        self.models = served_as(self._model, spec)
        self.jobs = JobLoop()

    def run(self, job: Job, advance: Callable[[], None]) -> list[bytes]:
        return self.jobs.run(self.models, job, advance)

    def close(self) -> None:
        self.jobs.cancel()
        self._model.close()
        self.jobs.close()
