"""One version of a model as a gateway serves it: routes requests to its replicas, and moves them when one is lost."""

import asyncio
import logging
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from shardline.cluster.control.table import RoutingTable
from shardline.cluster.gateway.blame import MAX_BLAME
from shardline.cluster.gateway.client_pool import ReplicaClientPool
from shardline.cluster.gateway.replica_client import ReplicaClient
from shardline.cluster.gateway.request import InflightRequest
from shardline.cluster.gateway.router import Router, prefix_keys
from shardline.cluster.gateway.traffic import Traffic
from shardline.cluster.served_model import Prompt, Unavailable, served_as
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.arrays import Ints
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.pooling import usual_length
from shardline.models.replies.dialect import ChatOverrides
from shardline.workers.actor.output_router import LeaseExpired, PrefixKeys
from shardline.workers.requests import KvSource, prefix_salt

HOLD_SECONDS = 600.0
"""How long a request waits for a replica to be rebuilt."""

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Succession:
    """What has become of a version that is no longer the one aimed at."""

    successor: "RoutedModel | None"
    """The version that takes requests that have not begun. None if the model is removed or reads text differently."""


class RoutedModel:
    """The ServedModel of one version. A request that has begun on these replicas never goes to another version."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, traffic: Traffic) -> None:
        self.name = spec.name
        self.take_spec(spec)
        self.checkpoint = checkpoint
        self.traffic = traffic
        self.max_seq_len = spec.max_seq_len or usual_length(checkpoint)
        self.table = RoutingTable("", ())
        self._succession: Succession | None = None
        self._is_outgoing = False
        """Whether it has been succeeded, and has no replica left that finishes requests and is not draining."""
        self._staying: set[str] = set()
        self._router = Router(spec.kv_cache.block_size)
        self._clients = ReplicaClientPool(self._router, traffic, self._dispatch_held, self._resume_all, self._needs)
        self._held: dict[InflightRequest, asyncio.TimerHandle] = {}
        self._suspects: dict[str, InflightRequest] = {}
        """The last suspect that each replica was given."""

    @property
    def chat_overrides(self) -> ChatOverrides:
        return self.spec.chat_overrides

    @property
    def is_healthy(self) -> bool:
        return not self._is_outgoing and bool(self._decoders())

    @property
    def least_load(self) -> int:
        return min(self._decoders().values(), default=0)

    def take_spec(self, spec: ModelSpec) -> None:
        """Follow a spec of this version. What it serves is listed now, as there may be hundreds of adapters."""
        self.spec, self.served = spec, served_as(self, spec)

    def update(self, table: RoutingTable, succession: Succession | None = None) -> None:
        """Follow a new table, which has the replicas of this version alone."""
        staying = [entry for entry in table.replicas if not entry.is_draining]
        self.table, self._succession, self._staying = table, succession, {entry.plan.name for entry in staying}
        self._is_outgoing = succession is not None and all(entry.plan.role == "prefill" for entry in staying)
        self.max_seq_len = table.max_seq_len or self.max_seq_len
        self._clients.follow(staying)
        if self._is_outgoing:
            self._dispatch_held()

    async def close(self) -> None:
        """Wait until the requests under way have ended, and every replica's client has disconnected."""
        draining = tuple(replace(entry, is_draining=True) for entry in self.table.replicas)
        self.update(replace(self.table, replicas=draining), self._succession or Succession(None))
        await self._clients.wait_until_closed()

    def generate(self, prompt: Prompt) -> InflightRequest:
        if self._is_outgoing and not self._decoders() and not self._successor_for(prompt):
            raise Unavailable(f"{self.name} was replaced or removed while this request was being read. Send it again.")
        if not self._is_outgoing and not self.is_healthy and not self.table.expects_decoder:
            raise Unavailable(f"No replica of {self.name} is running. See /cluster for the reason.")
        inflight = self.traffic.admit(self.name, prompt)
        self._dispatch(inflight)
        return inflight

    def _dispatch(self, inflight: InflightRequest) -> None:
        """Send the request to a prefill replica if there is one to use, or else to one that computes all of it."""
        inflight.give_up_lease()
        if not (decoders := self._decoders()):
            return self._pass_on(inflight) if self._is_outgoing else self._hold(inflight)
        if inflight.blame.is_suspect:
            return self._isolate(inflight, decoders)
        token_ids, keys = self._tokens_and_keys(inflight)
        clients = self._clients.open
        prefills = {prefill: clients[prefill].num_requests for prefill, _ in self._paths() if prefill in self._staying}
        # A request that is blamed for one death keeps to one replica, which halves its exposure to a second.
        if (
            prefills
            and not inflight.blame.count
            and len(token_ids) - self._router.best(keys, decoders)[1] >= self.spec.transfer.local_prefill_below
        ):
            chosen = self._router.choose(keys, prefills)
            return clients[chosen].prefill(inflight, token_ids, keys, partial(self._hand_off, inflight, chosen))
        return clients[self._router.choose(keys, decoders)].submit(inflight, token_ids, keys)

    def _isolate(self, inflight: InflightRequest, decoders: dict[str, int]) -> None:
        """Give a suspect to a replica that has no other from this gateway, or hold it until there is one."""
        taken = {name for name, other in self._suspects.items() if other.blame.is_suspect}
        if not (free := {name: load for name, load in decoders.items() if name not in taken}):
            return self._hold(inflight)
        token_ids, keys = self._tokens_and_keys(inflight)
        chosen = self._router.choose(keys, free)
        self._suspects[chosen] = inflight
        inflight.blame.on_cleared = partial(asyncio.get_running_loop().call_soon, self._dispatch_held, 1)
        return self._clients.open[chosen].submit(inflight, token_ids, keys)

    def _hand_off(self, inflight: InflightRequest, prefill: str, lease: int) -> None:
        """Send a prefilled request to a decode replica, which is chosen only now, by its load at this moment."""
        clients = self._clients.open
        loads = {decode: clients[decode].num_requests for source, decode in self._paths() if source == prefill}
        if not loads:
            return self._dispatch(inflight)
        token_ids, keys = self._tokens_and_keys(inflight)
        chosen = self._router.choose(keys, loads, is_pulled=True)
        return clients[chosen].submit(inflight, token_ids, keys, KvSource(prefill, lease))

    def _decoders(self) -> dict[str, int]:
        """Return the load of each replica that can be given a request to finish.

        An outgoing version has only draining ones, for the requests that it has already.
        """
        clients, entries = self._clients.open, [entry for entry in self.table.replicas if entry.plan.role != "prefill"]
        names = [entry.plan.name for entry in entries if not entry.is_draining or self._is_outgoing]
        return {name: clients[name].num_requests for name in names if name in clients}

    def _paths(self) -> list[tuple[str, str]]:
        passed, decoders = (pair for pair in self.table.pairs if pair.verdict == "PASS"), self._decoders()
        return [
            (each.prefill, each.decode)
            for each in passed
            if each.prefill in self._clients.open and each.decode in decoders
        ]

    def _needs(self, replica: str) -> bool:
        """Return whether to stay connected. An outgoing version keeps all its clients while requests may still move."""
        is_busy = self._is_outgoing and any(client.is_busy for client in self._clients.open.values())
        return is_busy or replica in self._staying

    def _tokens_and_keys(self, inflight: InflightRequest) -> tuple[Ints, PrefixKeys]:
        token_ids, kv_cache = inflight.token_ids(), self.spec.kv_cache
        has_use = kv_cache.prefix_cache and len(self.table.replicas) > 1
        if not has_use:
            return token_ids, np.empty(0, np.uint32)
        salt = prefix_salt(inflight.prompt.adapter, inflight.prompt.cache_salt)
        return token_ids, prefix_keys(token_ids, kv_cache.block_size, salt, inflight.prompt.media)

    def _successor_for(self, prompt: Prompt) -> "RoutedModel | None":
        successor = self._succession.successor if self._succession else None
        return successor if successor and prompt.adapter in (None, *successor.spec.served_adapters.values()) else None

    def _pass_on(self, inflight: InflightRequest) -> None:
        if not inflight.has_begun and (successor := self._successor_for(inflight.prompt)):
            return successor._dispatch(inflight)
        cause = f"The version of {self.name} that this request was for has no replica left."
        return inflight.end("error", error=f"{cause} Send it again.")

    def _hold(self, inflight: InflightRequest) -> None:
        self._held[inflight] = asyncio.get_running_loop().call_later(HOLD_SECONDS, self._give_up, inflight)
        self.traffic.num_held += 1
        inflight.withdraw = partial(self._release, inflight)

    def _release(self, inflight: InflightRequest) -> None:
        self._held.pop(inflight).cancel()
        self.traffic.num_held -= 1

    def _dispatch_held(self, most: int | None = None) -> None:
        for inflight in list(islice(self._held, most)):
            self._release(inflight)
            self._dispatch(inflight)

    def _give_up(self, inflight: InflightRequest) -> None:
        self._release(inflight)
        inflight.end("error", error=f"No replica of {self.name} came back within {HOLD_SECONDS:.0f} s.")

    def _resume_all(self, lost: str, client: ReplicaClient, error: Exception) -> None:
        logger.warning(
            f"Lost {lost} of {self.name} with {len(client.inflight_requests)} requests: {type(error).__name__}"
        )
        self._suspects.pop(lost, None)
        # After a lapsed lease or a timeout, the replica may be well and this gateway the one that stood still.
        culprits = () if isinstance(error, LeaseExpired | TimeoutError) else _assign_blame(client)
        for inflight in client.inflight_requests.values():
            if reason := inflight.completion(self.max_seq_len):
                inflight.end(reason)
            elif inflight in culprits:
                inflight.end("error", error=f"{inflight.blame.count} replicas died while running this request.")
            else:
                logger.warning(f"Request {inflight.request_id} moves from {lost} of {self.name}")
                self.traffic.tally.count_migration()
                inflight.has_moved = True
                self._dispatch(inflight)


def _assign_blame(client: ReplicaClient) -> set[InflightRequest]:
    """Blame the requests of a replica that has died, and return those that must fail for it."""
    received = client.received_requests
    for inflight in received:
        inflight.blame.note_death()
    suspects = {inflight for inflight in received if inflight.blame.is_suspect}
    # If the replica had a queue, a lone suspect may have been waiting in it.
    if len(suspects) == 1 and not client.load.waiting:
        return suspects
    return {inflight for inflight in suspects if inflight.blame.count >= MAX_BLAME}
