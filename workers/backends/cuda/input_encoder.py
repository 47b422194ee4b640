"""Runs an encoder-decoder's encoder on a rank's GPU, ahead of the decoder's step: one CUDA graph for each input."""

from bisect import bisect_left
from itertools import cycle

from shardline.workers.backends.cuda.executor import Executor
from shardline.workers.backends.cuda.kernels.encoder_decoder.inputs import EncoderInput, GpuCrossCache, input_bytes
from shardline.workers.backends.cuda.step.staging import StepStaging
from shardline.workers.step_plan import MediaPlan


class GpuInputEncoder:
    """It is made before the caches are sized, so that its own memory is counted."""

    def __init__(self, executor: Executor, steps_in_flight: int) -> None:
        self._executor, context = executor, executor.context
        self._stream, self._shard = context.stream, context.target.shard
        self._input, self._cache = context.shared(EncoderInput), context.shared(GpuCrossCache)
        config = self._shard.config.encoder
        assert config is not None
        # No input takes more memory for each of its rows than one that has a single row.
        most_rows = max(context.target.settings.step_tokens, config.max_length)
        num_bytes = most_rows * sum(input_bytes(config, 1).values()) + self._cache.step_bytes
        self._stagings = cycle([StepStaging(self._stream, num_bytes) for _ in range(steps_in_flight)])

    def open_cache(self, num_inputs: int) -> None:
        executor = self._executor
        self._cache.allocate(num_inputs * executor.buckets[-1])
        self._graphs = [self._stream.warm_and_capture(executor.enqueue[size]) for size in executor.buckets]

    def run(self, plan: MediaPlan) -> None:
        (staging := next(self._stagings)).clear()
        for encoding in plan.encodings:
            first, length = int(encoding.cache_rows[0]), len(encoding.cache_rows)
            self._input.send(staging, encoding.data, length)
            self._graphs[bisect_left(self._executor.buckets, length)]()
            for layer, output in zip(self._shard.layers, self._executor.outputs, strict=True):
                self._stream.copy(self._cache.address(layer, first), output, length * self._cache.row_bytes)
            self._cache.lengths[first] = length
        self._cache.send(staging, plan.cache_rows)
