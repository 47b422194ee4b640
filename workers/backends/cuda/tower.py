"""Runs a tower on a rank's GPU, on the decoder's stream and ahead of its step: one CUDA graph for each picture."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

from shardline.models.arrays import ELEMENT_BYTES
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.nn.tower import Tower
from shardline.models.sharding import RankMapping
from shardline.models.vision.patches import PatchOrder
from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.backends.cuda.graph.launch import Enqueue, LaunchContext
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kernels.tower.inputs import (
    MediaCache,
    PictureInputs,
    bytes_per_token,
)
from shardline.workers.backends.cuda.loading import LoadedNetwork
from shardline.workers.backends.cuda.self_check.tower import check_tower_kernels
from shardline.workers.backends.cuda.step.staging import StepStaging
from shardline.workers.distributed.mpi_group import MpiGroup
from shardline.workers.settings import RankPlacement
from shardline.workers.step_plan import MediaPlan


class GpuTower:
    def __init__(
        self,
        decoder: LaunchContext,
        tower: Tower,
        reader: WeightReader | None,
        placement: RankPlacement,
        steps_in_flight: int,
        progress: Callable[[str], None],
    ) -> None:
        self._decoder, self._vision, self._cache = decoder, tower.vision, decoder.shared(MediaCache)
        stream, media, serving = decoder.stream, decoder.target.shard.config.media, decoder.target.settings
        # Each rank computes all of the tower, so it loads it as a replica of one rank would.
        settings, alone = replace(serving, layout=tower.shard.mapping.layout), replace(placement, rendezvous=None)
        group = MpiGroup(RankMapping(settings.layout, 0), alone)
        loaded = LoadedNetwork(stream, settings, tower, reader, group, alone, lambda line: progress(f"tower: {line}"))
        self.weight_bytes, self.summary = loaded.weight_bytes, loaded.kernels.selection.summary()
        check_tower_kernels(loaded.context, loaded.kernels.selection, tower.vision)

        self._picture = loaded.context.shared(PictureInputs)
        self._picture.allocate(tower.vision, tower.vision.max_tokens)
        self._body, self._head = (Executor(loaded.kernels, each) for each in loaded.programs.bucketed)
        self._graphs = [stream.warm_and_capture(self._bind(size)) for size in self._head.buckets]
        assert media is not None
        most_tokens = max(media.tower_budget(serving.step_tokens), media.max_length)
        num_bytes = most_tokens * sum(bytes_per_token(tower.vision).values()) + self._cache.rows_bytes
        self._stagings = cycle([StepStaging(stream, num_bytes) for _ in range(steps_in_flight)])

    def run(self, plan: MediaPlan | None) -> None:
        """It comes ahead of every step."""
        (staging := next(self._stagings)).clear()
        self._cache.send(staging, plan)
        for encoding in plan.encodings if plan else ():
            order = PatchOrder.of(self._vision, *encoding.data.shape[:2])
            self._picture.send(staging, encoding.data, order, encoding.cache_rows)
            self._graphs[bisect_left(self._head.buckets, len(order.tokens))]()

    def _bind(self, num_tokens: int) -> Enqueue:
        stream, body, head, at = self._decoder.stream, self._body, self._head, self._picture.at
        keep = partial(self._decoder.kernel(MediaCache.source(self._decoder.target), "cache_media"), stream)
        steps = [body.enqueue[num_tokens * self._vision.merge**2]]
        for value, to, source in zip(head.program.inputs, head.inputs, body.outputs, strict=True):
            steps.append(partial(stream.copy, to, source, num_tokens * value.width * ELEMENT_BYTES))
        steps.append(head.enqueue[num_tokens])
        for part, (value, source) in enumerate(zip(head.program.outputs, head.outputs, strict=True)):
            arguments = self._cache.outputs, source, value.width, part, at["num_tokens"], at["cache_rows"]
            steps.append(partial(keep, (num_tokens, 1), *arguments))
        return in_order(steps)
