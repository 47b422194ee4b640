"""One model as a gateway serves it: routes requests to its replicas, and moves them when a replica is lost."""

import asyncio
import logging
from functools import partial
from typing import Any

import numpy as np
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, RayError

from shardline.cluster.control.table import ReplicaEntry, RoutingTable
from shardline.cluster.gateway.flight import Flight
from shardline.cluster.gateway.link import RETRY_SECONDS, Link
from shardline.cluster.gateway.router import Router, prefix_keys
from shardline.cluster.generation import Overloaded, Prompt, Unavailable
from shardline.cluster.metrics import series
from shardline.cluster.metrics.tally import Counts, Tally
from shardline.cluster.precheck.report import PairReport
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint import Checkpoint
from shardline.workers.mailbox import LeaseExpired, PrefixKeys
from shardline.workers.requests import Ints, KvSource
from shardline.workers.shard import RankFailed

MAX_REPLICAS_LOST = 2
"""A request that was on this many replicas as they died may be what kills them."""
HOLD_SECONDS = 600.0
"""How long a request waits for a replica to be rebuilt."""

logger = logging.getLogger("ray.serve")


class RoutedModel:
    """Implements ServedModel. A table only ever adds links: it may be stale, or come from a new controller that has yet
    to adopt the replicas. A link is dropped when it breaks."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, max_waiting: int) -> None:
        self.name = spec.name
        self.checkpoint = checkpoint
        self.adapters = spec.adapter_names
        self.chat_overrides = spec.chat_overrides
        self.max_seq_len = spec.max_seq_len or checkpoint.config.max_positions
        self.replicas: tuple[ReplicaEntry, ...] = ()
        self.pairs: tuple[PairReport, ...] = ()
        self.tally = Tally(spec.kv_cache.prefix_cache)
        self._kv_cache = spec.kv_cache
        self._local_prefill_below = spec.transfer.local_prefill_below
        self._max_waiting = max_waiting
        self._router = Router(spec.kv_cache.block_size)
        self._links: dict[str, Link] = {}
        self._num_blocks: dict[str, int] = {}
        self._followers: dict[ActorHandle[Any], asyncio.Task[None]] = {}
        self._waiting: set[Flight] = set()
        self._held: dict[Flight, asyncio.TimerHandle] = {}

    @property
    def is_healthy(self) -> bool:
        return bool(self._decoders())

    @property
    def num_held(self) -> int:
        return len(self._held)

    def gauges(self) -> Counts:
        """From what the replicas said with their last tokens, so that a scrape costs them nothing."""
        loads = [link.load for link in self._links.values()]
        blocks = sum(self._num_blocks[name] for name in self._links)
        return {
            series.RUNNING.name: sum(load.running for load in loads),
            series.WAITING.name: sum(load.waiting for load in loads),
            series.KV_USE.name: sum(load.blocks_in_use for load in loads) / (blocks or 1),
        }

    def update(self, table: RoutingTable) -> None:
        self.replicas, self.pairs = table.replicas, table.pairs
        self.max_seq_len = table.max_seq_len or self.max_seq_len
        self.tally.note_restarts(table.controller, sum(entry.restarts for entry in table.replicas))
        self._followers = {leader: task for leader, task in self._followers.items() if not task.done()}
        for entry in table.replicas:
            if entry.leader and entry.report and entry.leader not in self._followers:
                self._num_blocks[entry.plan.name] = entry.report.num_blocks
                self._router.add(entry.plan.name, entry.report.num_blocks)
                self._followers[entry.leader] = asyncio.create_task(self._follow(entry.plan.name, entry.leader))

    def generate(self, prompt: Prompt) -> Flight:
        if not self.is_healthy and all(e.state == "failed" for e in self.replicas if e.plan.role != "prefill"):
            raise Unavailable(f"No replica of {self.name} is running. See /cluster for the reason.")
        if len(self._waiting) >= self._max_waiting:
            raise Overloaded(f"{len(self._waiting)} requests are waiting for {self.name}. Try again shortly.")
        flight = Flight(prompt, self._waiting, self.tally)
        self._dispatch(flight)
        return flight

    def _dispatch(self, flight: Flight) -> None:
        """To a prefill replica if there is one to use. Otherwise whoever decodes computes the prompt too."""
        flight.give_up_lease()
        if not (decoders := self._decoders()):
            self._held[flight] = asyncio.get_running_loop().call_later(HOLD_SECONDS, self._give_up, flight)
            flight.withdraw = partial(self._release, flight)
            return
        token_ids, keys = self._tokens_and_keys(flight)
        prefills = {prefill: self._links[prefill].num_requests for prefill, _ in self._paths()}
        # A request that has lost a replica cannot afford a second, so it keeps to one.
        if (
            prefills
            and not flight.replicas_lost
            and len(token_ids) - self._router.best(keys, decoders)[1] >= self._local_prefill_below
        ):
            chosen = self._router.choose(keys, prefills)
            self._links[chosen].prefill(flight, token_ids, keys, partial(self._hand_off, flight, chosen))
        else:
            self._links[self._router.choose(keys, decoders)].submit(flight, token_ids, keys)

    def _hand_off(self, flight: Flight, prefill: str, lease: int) -> None:
        """The decode replica is chosen only now, by its load at this moment."""
        loads = {decode: self._links[decode].num_requests for source, decode in self._paths() if source == prefill}
        if not loads:
            return self._dispatch(flight)
        token_ids, keys = self._tokens_and_keys(flight)
        return self._links[self._router.choose(keys, loads)].submit(flight, token_ids, keys, KvSource(prefill, lease))

    def _decoders(self) -> dict[str, int]:
        """The load of each replica that can finish a request."""
        names = (entry.plan.name for entry in self.replicas if entry.plan.role != "prefill")
        return {name: self._links[name].num_requests for name in names if name in self._links}

    def _paths(self) -> list[tuple[str, str]]:
        passed = ((pair.prefill, pair.decode) for pair in self.pairs if pair.verdict == "PASS")
        return [(prefill, decode) for prefill, decode in passed if prefill in self._links and decode in self._links]

    def _tokens_and_keys(self, flight: Flight) -> tuple[Ints, PrefixKeys]:
        token_ids = flight.token_ids()
        has_use = self._kv_cache.prefix_cache and len(self.replicas) > 1
        if not has_use:
            return token_ids, np.empty(0, np.uint32)
        return token_ids, prefix_keys(token_ids, self._kv_cache.block_size, flight.prompt.adapter)

    def _release(self, flight: Flight) -> None:
        self._held.pop(flight).cancel()

    def _give_up(self, flight: Flight) -> None:
        self._release(flight)
        flight.end("error", error=f"No replica of {self.name} came back within {HOLD_SECONDS:.0f} s.")

    async def _follow(self, name: str, leader: "ActorHandle[Any]") -> None:
        """Keep a link to one life of a replica, for as long as that lasts."""
        note_load = partial(self.tally.note_load, repr(leader))  # It holds the actor's id, the same in all gateways.
        while True:
            try:
                box_id = await leader.open_box.remote()
            except (ActorDiedError, RankFailed):
                return
            except RayError:
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await self._use(name, Link(leader, box_id, partial(self._router.remember, name), note_load))

    async def _use(self, name: str, link: Link) -> None:
        self._links[name] = link
        for flight in list(self._held):
            self._release(flight)
            self._dispatch(flight)
        try:
            await link.run()
        except (RayError, TimeoutError) as error:
            logger.warning(f"Lost {name} of {self.name} with {len(link.flights)} requests: {type(error).__name__}")
            if self._links.get(name) is link:
                del self._links[name]
            for flight in link.flights.values():
                flight.replicas_lost += not isinstance(error, LeaseExpired)
                self._resume(flight, name)

    def _resume(self, flight: Flight, lost: str) -> None:
        if reason := flight.completion(self.max_seq_len):
            flight.end(reason)
        elif flight.replicas_lost >= MAX_REPLICAS_LOST:
            flight.end("error", error=f"{MAX_REPLICAS_LOST} replicas died while running this request.")
        else:
            logger.warning(f"Request {flight.request_id} moves from {lost} of {self.name}")
            self.tally.count_migration()
            self._dispatch(flight)
