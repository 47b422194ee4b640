"""One rank of a replica, from loading its shard to running its loop. It knows nothing of Ray."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from shardline.models.errors import InputError
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import RankMapping
from shardline.models.weights import NUMPY_DTYPES
from shardline.workers.backends import make_runner
from shardline.workers.blocks import BlockPool
from shardline.workers.buckets import Buckets
from shardline.workers.constraints import Grammar
from shardline.workers.engine import Engine
from shardline.workers.group import Group
from shardline.workers.loading import open_decoder
from shardline.workers.pipeline import Pipeline, follow
from shardline.workers.requests import Load, Output, Request
from shardline.workers.scheduler import Scheduler
from shardline.workers.settings import RankReport, ReplicaSettings
from shardline.workers.site import Site
from shardline.workers.slots import Slots
from shardline.workers.speculation.drafter import Drafter
from shardline.workers.speculation.setup import open_drafter
from shardline.workers.speculation.speculator import Speculator
from shardline.workers.transfer.pulling import PullingTransceiver
from shardline.workers.transfer.transceiver import Transceiver

logger = logging.getLogger(__name__)
CLOSE_SECONDS = 10.0


class Rank:
    """Making one blocks until all ranks of the replica are ready. Requests go to rank 0, from any thread."""

    def __init__(
        self, settings: ReplicaSettings, mapping: RankMapping, site: Site, progress: Callable[[str], None]
    ) -> None:
        self._group = Group(mapping, site)
        checkpoint = open_checkpoint(settings.checkpoint, settings.revision)
        config = checkpoint.config
        decoder, reader, digests = open_decoder(settings, checkpoint, mapping, progress)
        with ExitStack() as runners:
            self.runner = make_runner(settings, decoder, reader, self._group, site, progress)
            runners.callback(self.runner.close)
            drafter, drafter_bytes = (
                open_drafter(settings, checkpoint, site, progress, runners) if mapping.rank == 0 else (None, 0)
            )
            all_reduce_seconds = self.runner.time_all_reduce() if mapping.layout.size > 1 else None
            token_bytes = decoder.shard.kv_elements_per_token * NUMPY_DTYPES[settings.compute_dtype(config)].itemsize
            kv_tokens = min(self._group.gather(self.runner.kv_tokens_that_fit() - drafter_bytes // token_bytes))
            num_blocks, max_seq_len = size_cache(settings, config.max_positions, kv_tokens)
            buckets = self.runner.open_cache(num_blocks, max_seq_len)
            self._runners = runners.pop_all()
        self.report = RankReport(
            backend="tensorrt" if settings.device == "cuda" else "numpy",
            detail=self.runner.detail,
            weight_bytes=self.runner.weight_bytes,
            num_blocks=num_blocks,
            max_seq_len=max_seq_len,
            all_reduce_seconds=all_reduce_seconds,
        )
        self.failure: str | None = None
        self._thread: threading.Thread | None = None
        self._engine: Engine | None = None
        self.transceiver = Transceiver(self.runner.pool, digests)
        if mapping.rank == 0:
            scheduler = _make_scheduler(settings, self.report, buckets, config.vocab_size, drafter)
            self._engine = Engine(scheduler, Pipeline(self.runner, self._group), partial(Grammar, checkpoint))
            self.transceiver = PullingTransceiver(self.runner.pool, digests, self._engine)

    def start(self, deliver: Callable[[Output], None]) -> None:
        """On rank 0, `deliver` is called from the rank's thread, and holds up the next step while it runs."""
        self._thread = threading.Thread(target=self._run, args=(deliver,), name="rank", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        self._leader.submit(requests)

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._leader.cancel(request_ids)

    def load(self) -> Load:
        return self._leader.load

    def stalled_seconds(self) -> float:
        return self._leader.stalled_seconds()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the rank's loop to end, as it does on all ranks once rank 0 is closed."""
        if self._thread is not None:
            self._thread.join(seconds)
        return self._thread is None or not self._thread.is_alive()

    def close(self) -> None:
        if self._engine is not None:
            self._engine.stop()
        self.transceiver.disconnect()
        if self.wait(CLOSE_SECONDS):  # A loop that waits for a dead peer keeps its memory until the process ends.
            self._runners.close()

    @property
    def _leader(self) -> Engine:
        if self._engine is None:
            raise RuntimeError(f"Requests go to rank 0, not to rank {self._group.mapping.rank}.")
        return self._engine

    def _run(self, deliver: Callable[[Output], None]) -> None:
        try:
            if isinstance(self.transceiver, PullingTransceiver):
                self._leader.run(deliver, self.transceiver.pull)
            else:
                follow(self.runner, self._group, self.transceiver)
        except Exception as error:
            logger.exception("Rank %d failed", self._group.mapping.rank)
            self.failure = f"{type(error).__name__}: {error}"
            if self._engine is not None:
                self._engine.refuse_all(self.failure)


def _make_scheduler(
    settings: ReplicaSettings, report: RankReport, buckets: Buckets, vocab_size: int, drafter: Drafter | None
) -> Scheduler:
    pool, adapters = BlockPool(report.num_blocks), [adapter.name for adapter in settings.adapters]
    count = settings.max_running or settings.num_slots
    slots = Slots(count, report.max_seq_len, pool, settings.block_size, settings.prefix_cache, adapters)
    speculator = None
    if drafter and (asked := settings.speculation):
        speculator = Speculator(drafter, slots, buckets, vocab_size, asked.max_tokens, settings.speculation_rows)
    return Scheduler(slots, buckets, vocab_size, settings.layout.pp, speculator)


def size_cache(settings: ReplicaSettings, max_positions: int, tokens_that_fit: int) -> tuple[int, int]:
    """The number of KV blocks and the context length, given what the tightest rank has room for."""
    block_size, context = settings.block_size, settings.max_seq_len or max_positions
    if context > max_positions:
        raise InputError(f"max_seq_len is {context}, but the model has {max_positions} positions. Lower it.")
    remedy = "Raise tp or pp, give the ranks more memory, or lower"
    if tokens_that_fit < block_size:
        raise InputError(f"The weights leave no memory for the KV cache. {remedy} max_running and max_step_tokens.")
    if (settings.max_kv_tokens or 0) > tokens_that_fit:
        raise InputError(f"kv_cache.max_tokens is {settings.max_kv_tokens}, but {tokens_that_fit} fit. {remedy} it.")
    # More than every slot's full context would serve the prefix cache only; twice that is plenty.
    useful = 2 * settings.num_slots * (context + block_size)
    num_blocks = (settings.max_kv_tokens or min(tokens_that_fit, useful)) // block_size
    capacity = num_blocks * block_size
    if not num_blocks or (settings.max_seq_len or 0) > capacity:
        larger = "Raise kv_cache.max_tokens, or lower" if settings.max_kv_tokens else remedy
        raise InputError(f"max_seq_len is {context}, but the KV cache holds {capacity} tokens. {larger} max_seq_len.")
    return num_blocks, min(context, capacity)
