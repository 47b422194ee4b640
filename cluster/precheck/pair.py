"""The precheck of one pair, on the real pools and through the link that will carry the traffic."""

import secrets
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, product

import numpy as np

from shardline.cluster.precheck.report import PairReport
from shardline.cluster.topology.spec import Transfer
from shardline.models.arrays import Ints, cdiv
from shardline.models.checkpoint.fingerprint import first_disagreement
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.sharding import ModelShard
from shardline.workers.kv_cache.dtype import kv_dtype_of
from shardline.workers.kv_cache.layout import BlockLayout
from shardline.workers.kv_transfer.leader import LeadTransceiver
from shardline.workers.kv_transfer.link import GRACE_SECONDS, Link, ReplicaHandle
from shardline.workers.kv_transfer.peer import Deadline, Result, TransferError, TransferTimeout
from shardline.workers.kv_transfer.precheck_pattern import Label
from shardline.workers.kv_transfer.pulling import PullingTransceiver
from shardline.workers.kv_transfer.routes import plan_routes
from shardline.workers.kv_transfer.transceiver import LinkId, Transceiver
from shardline.workers.kv_transfer.transport import FASTEST_FIRST, BlockBatch, TransportUnavailable
from shardline.workers.settings import ReplicaSettings

VERIFIED_TOKENS = 128
MEASURED_TOKENS = 2048


class PairCheck:
    """The precheck of one pair. `run` blocks and raises nothing. Only a pair that passes is left with a link."""

    def __init__(
        self, source: ReplicaHandle, target: ReplicaHandle, settings: ReplicaSettings, transfer: Transfer
    ) -> None:
        self._source, self._target, self._settings, self._transfer = source, target, settings, transfer
        self._report = PairReport(source.name, target.name, "PASS")

    def run(self) -> PairReport:
        began = time.perf_counter()
        try:
            self._check(began)
        except TransportUnavailable as error:
            self._note(verdict="INCOMPATIBLE", detail=f"{error} Use another transport, or auto.")
        except TransferTimeout as error:
            self._note(verdict="TIMEOUT", detail=str(error))
        except Exception as error:
            self._note(verdict="TRANSFER_ERROR", detail=str(error) or type(error).__name__)
        if self._report.verdict != "PASS":
            for side, other in self._both_ways():
                with suppress(TransferError):  # The next check of this pair tries again.
                    part(side, other.name, GRACE_SECONDS)
            self._note(seconds=time.perf_counter() - began)
        return self._report

    def _check(self, began: float) -> None:
        self._config = self._settings.open_checkpoint().config
        self._groups = cache_groups(self._config)
        for side, other in self._both_ways():
            part(side, other.name, self._transfer.timeout_s)
        fingerprints = [
            (f"rank {rank} of {side.name}", fingerprint)
            for side in (self._source, self._target)
            for rank, fingerprint in enumerate(self._wait(side, side.ask_all(Transceiver.fingerprint)))
        ]
        if disagreement := first_disagreement(fingerprints):
            return self._note(verdict="INCOMPATIBLE", detail=f"The replicas differ: {disagreement}.")
        link = self._connect()
        blocks = [self._borrow(side, other) for side, other in self._both_ways()]
        for of_pair in product(*map(_by_owner, (self._source, self._target), blocks)):
            if mismatch := self._verify(link, *of_pair):
                return self._note(verdict="MISMATCH", detail=mismatch)
        self._measure(link, *blocks)
        for (side, other), own in zip(self._both_ways(), blocks, strict=True):
            self._wait(side, side.ask_all(Transceiver.zero, link.id, own))
            self._wait(side, [side.leader.ask(LeadTransceiver.return_blocks, other.name)])
        if (least := self._transfer.min_bandwidth_gbps) and (self._report.bandwidth_gbps or 0) < least:
            if not any(
                self._wait(side, [side.leader.ask(LeadTransceiver.is_serving)])[0] for side, _ in self._both_ways()
            ):
                return self._note(verdict="SLOW", detail=f"min_bandwidth_gbps is {least:g}.")
            # A busy replica has few blocks to lend and is slow to answer, so the figure says little about the path.
            self._note(detail=f"Warning: under load, this is below the min_bandwidth_gbps of {least:g}.")
        self._note(seconds=time.perf_counter() - began)
        self._wait(self._target, [self._target.leader.ask(PullingTransceiver.admit_link, link, self._report)])
        return None

    def _connect(self) -> Link:
        asked, source, target = self._transfer.transport, self._source, self._target
        routes, skipped = plan_routes(self._config, source.layout, target.layout), list[str]()
        for transport in FASTEST_FIRST if asked == "auto" else (asked,):
            link_id = LinkId(source.name, target.name, transport, secrets.token_hex(8))
            link = Link(link_id, source, target, routes, self._transfer.timeout_s)
            self._note(transport=transport)
            try:
                media = link.connect()
            except TransportUnavailable as error:
                link.close()
                skipped.append(str(error))
                continue
            if self._settings.device == "cuda" and (slow := "host memory" if transport == "host" else ", ".join(media)):
                self._note(detail=" ".join([f"Warning: KV passes through {slow}, which is slow for GPUs.", *skipped]))
            return link
        raise TransportUnavailable(" ".join(skipped))

    def _borrow(self, side: ReplicaHandle, other: ReplicaHandle) -> Ints:
        most, seconds = cdiv(MEASURED_TOKENS, self._settings.block_size) * len(self._groups), self._transfer.timeout_s
        return self._wait(side, [side.leader.ask(LeadTransceiver.borrow_blocks, other.name, most, seconds)])[0]

    def _verify(self, link: Link, theirs: Ints, ours: Ints) -> str | None:
        """Returns the first mismatch. All cache groups travel in one batch, unless too few blocks could be borrowed."""
        num_groups, num_pairs = len(self._groups), self._source.layout.num_owners * self._target.layout.num_owners
        wanted = max(2 * num_groups, VERIFIED_TOKENS // self._settings.block_size // num_pairs)
        count = max(1, min(wanted, len(theirs) // 2, len(ours) // 2))
        for first in range(0, num_groups, count):
            groups = np.sort(np.arange(first, first + count, dtype=np.int32) % num_groups)
            if mismatch := self._verify_batch(link, theirs[: 2 * count + 1], ours[: 2 * count + 1], groups):
                return mismatch
        return None

    def _verify_batch(self, link: Link, theirs: Ints, ours: Ints, groups: Ints) -> str | None:
        """Sends every other block, in a different order on each side. Those between them are guards."""
        random = np.random.default_rng()
        source, target = (random.permutation(blocks[len(blocks) > 1 :: 2]) for blocks in (theirs, ours))
        batch = BlockBatch(source, target, groups)
        # Fresh seeds each time, so that what an earlier check left behind cannot pass for a transfer.
        seeds = iter(random.choice(2**32, len(theirs) + len(ours), replace=False).tolist())

        def labels(blocks: Ints, moved: Ints) -> dict[int, Label]:
            group_of = dict(zip(blocks.tolist(), cycle(range(len(self._groups)))))
            group_of.update(zip(moved.tolist(), groups.tolist(), strict=True))
            return {block: Label(group, next(seeds)) for block, group in group_of.items()}

        sent, received = labels(theirs, source), labels(ours, target)
        sides = ((self._source, sent), (self._target, received))
        for side, filling in [(side, side.ask_all(Transceiver.fill, link.id, dict(own))) for side, own in sides]:
            self._wait(side, filling)
        self._move(link, batch)
        received |= {to: sent[block] for block, to in zip(source.tolist(), target.tolist(), strict=True)}
        for side, comparing in [(side, side.ask_all(Transceiver.compare, link.id, own)) for side, own in sides]:
            for rank, found in enumerate(self._wait(side, comparing)):
                if found:
                    was_sent = side is self._target and found.block in target
                    what = "received wrong values" if was_sent else "was written to outside the transfer"
                    return (
                        f"Rank {rank} of {side.name} {what}: {found.place}, "
                        f"in block {found.block} of cache group {found.group}."
                    )
        return None

    def _measure(self, link: Link, theirs: Ints, ours: Ints) -> None:
        count, config = min(len(theirs), len(ours)), self._config
        groups = np.sort(np.arange(count, dtype=np.int32) % len(self._groups))
        latency = min(self._move(link, BlockBatch(theirs[:1], ours[:1], groups[:1]))[0] for _ in range(5))
        batch = BlockBatch(theirs[:count], ours[:count], groups)
        seconds = min(self._move(link, batch)[1] for _ in range(2))
        layout = BlockLayout(ModelShard.whole(config), self._settings.block_size, kv_dtype_of(self._settings, config))
        parts = ((part, batch.on(route).groups) for route in link.routes for _, part in route.parts(layout))
        num_bytes = sum(part.num_bytes * int((carried == part.group).sum()) for part, carried in parts)
        self._note(bandwidth_gbps=8 * num_bytes / seconds / 1e9, measured_bytes=num_bytes, latency_ms=1000 * latency)

    def _move(self, link: Link, batch: BlockBatch) -> tuple[float, float]:
        """Moves a batch, and returns its seconds as seen from here and on the slowest decode rank."""
        began = time.perf_counter()
        on_ranks = self._wait(self._target, link.send(batch, self._transfer.timeout_s))
        return time.perf_counter() - began, max(on_ranks)

    def _wait(self, side: ReplicaHandle, futures: Iterable[Future[Result]]) -> list[Result]:
        return Deadline(self._transfer.timeout_s + GRACE_SECONDS).results(futures, side.name)

    def _both_ways(self) -> list[tuple[ReplicaHandle, ReplicaHandle]]:
        return [(self._source, self._target), (self._target, self._source)]

    def _note(self, **findings: object) -> None:
        self._report = replace(self._report, **findings)  # type: ignore[arg-type]


def _by_owner(side: ReplicaHandle, blocks: Ints) -> list[Ints]:
    """Any of a replica's owners may send to any of the other's, so each such pair is verified."""
    return [blocks[owner.owns(blocks)] for owner in side.layout.owners()]


def part(side: ReplicaHandle, other: str, seconds: float) -> None:
    """Have a replica let go of all that it holds for another: links, mapped memory and borrowed blocks."""
    deadline = Deadline(seconds)
    deadline.results(side.ask_all(Transceiver.disconnect, other), side.name)
    deadline.result(side.leader.ask(LeadTransceiver.return_blocks, other), side.name)
