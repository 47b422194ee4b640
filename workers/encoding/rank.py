"""One rank of an encoder's replica, from loading its shard to running its loop. It knows nothing of Ray."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from shardline.models.encoder import Encoder
from shardline.models.hub import open_checkpoint
from shardline.models.pooling import read_pooling
from shardline.models.sharding import RankMapping, Shard
from shardline.workers.cpu.encoding import CpuEncoderRunner
from shardline.workers.cpu.ops import NumpyArithmetic
from shardline.workers.cpu.weights import load_weights
from shardline.workers.encoding.batch import Batch, EncoderRunner
from shardline.workers.encoding.capacity import settle_capacity
from shardline.workers.encoding.engine import EncoderEngine
from shardline.workers.encoding.queue import TextQueue
from shardline.workers.group import Channel, Floats, Group
from shardline.workers.loading import open_weights
from shardline.workers.rank import CLOSE_SECONDS
from shardline.workers.requests import Load, Output, Request
from shardline.workers.settings import Device, RankReport, ReplicaSettings
from shardline.workers.site import Site

logger = logging.getLogger(__name__)


class EncoderRank:
    """Making one blocks until all ranks of the replica are ready. Requests go to rank 0, from any thread."""

    def __init__(
        self, settings: ReplicaSettings, mapping: RankMapping, site: Site, progress: Callable[[str], None]
    ) -> None:
        self._group = Group(mapping, site)
        checkpoint = open_checkpoint(settings.checkpoint, settings.revision)
        self._config, pooling = checkpoint.config, read_pooling(checkpoint)
        settings = settle_capacity(settings, checkpoint)
        assert settings.max_seq_len is not None
        encoder = Encoder(Shard.of(self._config, mapping))
        reader, _ = open_weights(settings, encoder, progress)
        make_runner = _runner_for(settings.device)
        self.runner = make_runner(settings, encoder, pooling.modes, reader, self._group, site, progress)
        # On every backend the classifier runs on the host. It is small, and 16 bits would tie close scores.
        self._classify: Callable[[Floats], Floats] = lambda rows: rows
        if classifier := encoder.classifier:
            self._classify = partial(classifier, NumpyArithmetic(load_weights(classifier, reader)))
        self._group.gather(None)  # Waits for the slowest rank.
        self.report = RankReport(
            backend="tensorrt" if settings.device == "cuda" else "numpy",
            detail=f"{self.runner.detail}; {pooling.summary}",
            weight_bytes=self.runner.weight_bytes,
            num_blocks=0,
            max_seq_len=settings.max_seq_len,
            all_reduce_seconds=self.runner.time_all_reduce() if mapping.layout.size > 1 else None,
        )
        self.failure: str | None = None
        self._thread: threading.Thread | None = None
        self._engine = EncoderEngine(TextQueue(self._config, settings, settings.max_seq_len), self._compute)

    def start(self, deliver: Callable[[Output], None]) -> None:
        """On rank 0, `deliver` is called from the rank's thread, and holds up the next step while it runs."""
        self._thread = threading.Thread(target=self._run, args=(deliver,), name="rank", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        self._engine.submit(requests)

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._engine.cancel(request_ids)

    def load(self) -> Load:
        return self._engine.load

    def stalled_seconds(self) -> float:
        return self._engine.stalled_seconds()

    def close(self) -> None:
        """The loops of all ranks end once rank 0 is closed."""
        self._engine.stop()
        if self._thread is not None:
            self._thread.join(CLOSE_SECONDS)
        if self._thread is None or not self._thread.is_alive():
            self.runner.close()

    def _run(self, deliver: Callable[[Output], None]) -> None:
        is_leader = self._group.mapping.rank == 0
        try:
            if is_leader:
                self._engine.run(deliver)
                self._tell_followers(None)
            else:
                while (batch := self._group.take(0, Channel.PLAN)) is not None:
                    self.runner.run(batch)
        except Exception as error:
            logger.exception("Rank %d failed", self._group.mapping.rank)
            self.failure = f"{type(error).__name__}: {error}"
            if is_leader:
                self._engine.refuse_all(self.failure)

    def _compute(self, requests: Sequence[Request]) -> Floats:
        batch = Batch.of(requests, self._config)
        self._tell_followers(batch)
        return self._classify(self.runner.run(batch))

    def _tell_followers(self, batch: Batch | None) -> None:
        for rank in range(1, self._group.mapping.layout.size):
            self._group.post(batch, rank, Channel.PLAN)
        self._group.flush()  # A large message moves only while its sender calls MPI.


def _runner_for(device: Device) -> Callable[..., EncoderRunner]:
    if device == "cpu":
        return CpuEncoderRunner
    from shardline.workers.cuda.encoding import CudaEncoderRunner

    return CudaEncoderRunner
