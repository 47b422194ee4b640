"""A replica whose ranks are threads of this process, which start much sooner than processes."""

import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from unittest import mock

import numpy as np

from shardline.workers.kv_transfer.link import ReplicaHandle
from shardline.workers.settings import RankPlacement
from tests.support.engine.in_process import DEADLINE, Driver


class ThreadGroup:
    """Stands in for MpiGroup, with a queue for each sender, receiver and channel."""

    def __init__(self, queues, mapping, placement):
        self.mapping, self._queues = mapping, queues
        self._stage = [each.rank for each in mapping.layout.ranks() if each.pp_rank == mapping.pp_rank]

    def post(self, message, rank, channel):
        self._queues[self.mapping.rank, rank, channel].put(pickle.dumps(message))

    def has_message(self, rank, channel):
        return not self._queues[rank, self.mapping.rank, channel].empty()

    def take(self, rank, channel):
        return pickle.loads(self._queues[rank, self.mapping.rank, channel].get(timeout=DEADLINE))

    def flush(self):
        pass

    def gather(self, value, ranks=None):
        for rank in (ranks := ranks or range(self.mapping.layout.size)):
            self.post(value, rank, "gather")
        return [self.take(rank, "gather") for rank in ranks]

    def sum_over_replica(self, x):
        return sum(self.gather(x))

    def sum_over_stage(self, x):
        return sum(self.gather(x, self._stage))

    def join_columns(self, x):
        return np.concatenate(self.gather(x, self._stage), axis=1)

    def broadcast_over_stage(self, x):
        return self.gather(x, self._stage)[0]

    def send_to_next_stage(self, x):
        self.post(x, self.mapping.rank + self.mapping.layout.tp, "hidden")

    def receive_from_previous_stage(self, shape):
        return self.take(self.mapping.rank - self.mapping.layout.tp, "hidden").reshape(shape)


class ThreadPeer:
    def __init__(self, driver):
        self.driver = driver

    def ask(self, method, *args):
        pool = ThreadPoolExecutor(1)
        future = pool.submit(getattr(self.driver.rank.transceiver, method.__name__), *args)
        pool.shutdown(wait=False)
        return future


class ThreadReplica:
    """Stands in for processes.Replica."""

    def __init__(self, settings, name="worker"):
        self.settings, self._name = settings, name

    def __enter__(self):
        size, group = self.settings.layout.size, partial(ThreadGroup, defaultdict(SimpleQueue))
        start = partial(Driver, self.settings, placement=RankPlacement(("local",) * size))
        with ThreadPoolExecutor(size) as pool, mock.patch("shardline.workers.engine.rank.MpiGroup", group):
            self.drivers = list(pool.map(start, range(size)))
        self.side = ReplicaHandle(self._name, "first", self.settings.layout, tuple(map(ThreadPeer, self.drivers)))
        self.ask, self.load = self.drivers[0].ask, self.drivers[0].rank.load
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor(len(self.drivers)) as pool:
            list(pool.map(lambda driver: driver.rank.close(), self.drivers))

    def on(self, rank, function, *args):
        return function(self.drivers[rank], *args)

    def record_logits(self):
        recorded = self.drivers[-self.settings.layout.tp].record_logits()
        return lambda: recorded


@contextmanager
def threaded_replica(settings):
    """Yields the Driver of rank 0."""
    with ThreadReplica(settings) as replica:
        yield replica.drivers[0]
