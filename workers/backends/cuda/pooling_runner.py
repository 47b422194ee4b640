"""Runs one rank's steps of an encoder on its GPU: one CUDA graph a step, and then the pooling."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from shardline.models.arrays import Floats
from shardline.models.checkpoint.pooling import Mode
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.encoder import Encoder
from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.backends.cuda.kernels.pooling.launch import PackedTexts, Pooler
from shardline.workers.backends.cuda.loading import LoadedNetwork
from shardline.workers.backends.cuda.runtime.driver import Gpu, Stream
from shardline.workers.backends.cuda.self_check.encoder import check_encoder_kernels
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.pooling.batch import Batch
from shardline.workers.settings import RankPlacement, ReplicaSettings


class CudaEncoderRunner:
    def __init__(
        self,
        settings: ReplicaSettings,
        encoder: Encoder,
        modes: Sequence[Mode],
        reader: WeightReader | None,
        group: MpiGroup,
        placement: RankPlacement,
        progress: Callable[[str], None],
    ) -> None:
        stream = Stream(Gpu(placement.gpu))
        loaded = LoadedNetwork(stream, settings, encoder, reader, group, placement, progress)
        self._context, self.detail, self.weight_bytes = loaded.context, loaded.detail, loaded.weight_bytes
        check_encoder_kernels(loaded.context, loaded.kernels.selection, modes)
        self._body = Executor(loaded.kernels, loaded.programs.base.forward)
        self._texts, self._pooler = loaded.context.shared(PackedTexts), Pooler(loaded.context, modes)
        progress("capturing graphs")
        self._graphs = [stream.warm_and_capture(enqueue) for enqueue in self._body.enqueue.values()]
        stream.wait()

    def time_all_reduce(self) -> float:
        return self._context.collectives.time_all_reduce()

    def run(self, batch: Batch) -> Floats:
        """The bucket follows from the batch alone, so every rank takes the same."""
        self._context.gpu.activate()
        self._texts.send(batch)
        self._graphs[bisect_left(self._body.buckets, len(batch.token_ids))]()
        return self._pooler.fetch(len(batch.lengths), *self._body.outputs)

    def close(self) -> None:
        self._context.gpu.close()
