"""Rank 0's loop: take in requests, schedule a step, launch it, retire the oldest."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from shardline.workers.pipeline import Pipeline
from shardline.workers.requests import Ending, Output, Request
from shardline.workers.scheduler import Scheduler


@dataclass(frozen=True)
class Mail:
    requests: Sequence[Request] = ()
    cancelled_ids: Sequence[int] = ()
    is_last: bool = False


class Engine:
    """`run` owns the scheduler and the pipeline. Other threads reach it through the inbox, and read `load`."""

    def __init__(self, scheduler: Scheduler, pipeline: Pipeline) -> None:
        self._scheduler, self._pipeline = scheduler, pipeline
        self._inbox: SimpleQueue[Mail] = SimpleQueue()
        self._busy_since: float | None = None
        self._is_stopping = False
        self.load = scheduler.load()

    def submit(self, requests: Sequence[Request]) -> None:
        self._inbox.put(Mail(requests=requests))

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._inbox.put(Mail(cancelled_ids=list(request_ids)))

    def stop(self) -> None:
        self._inbox.put(Mail(is_last=True))

    def stalled_seconds(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def run(self, deliver: Callable[[Output], None]) -> None:
        while not self._is_stopping:
            if not self._scheduler.has_work:
                self._busy_since = None
                self._publish(self._open(self._inbox.get()), deliver)
            self._busy_since = time.monotonic()
            while not self._inbox.empty():
                self._publish(self._open(self._inbox.get()), deliver)
            plan = self._scheduler.schedule()
            if plan is not None:
                self._pipeline.launch(plan)
            if self._pipeline.is_full or (plan is None and self._pipeline):
                self._publish(self._scheduler.retire(*self._pipeline.finish_oldest()), deliver)
        self._pipeline.dismiss_followers()
        deliver(Output.of_endings(*(Ending(id_, "cancelled") for id_ in self._scheduler.request_ids())))

    def refuse_all(self, error: str, deliver: Callable[[Output], None]) -> None:
        """After `run` has failed: end every request with the error, those still to come too."""
        request_ids = self._scheduler.request_ids()
        while True:
            deliver(Output.of_endings(*(Ending(id_, "error", error=error) for id_ in request_ids)))
            if self._is_stopping or (mail := self._inbox.get()).is_last:
                return
            request_ids = [request.id for request in mail.requests]

    def _open(self, mail: Mail) -> Output:
        self._is_stopping |= mail.is_last
        endings = [*map(self._scheduler.add, mail.requests), *map(self._scheduler.cancel, mail.cancelled_ids)]
        return Output.of_endings(*filter(None, endings))

    def _publish(self, output: Output, deliver: Callable[[Output], None]) -> None:
        self.load = self._scheduler.load()  # First, so that whoever hears of an ending sees its blocks gone.
        if len(output.token_ids) or output.endings:
            deliver(output)
