"""Launches the kernels that follow the head. Their logits are [tensor-parallel rank, row, vocabulary stride]."""

from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource


class Sampler:
    def __init__(self, context: LaunchContext) -> None:
        self._stream, self._step = context.stream, context.step
        self._first_timestamp = context.target.shard.config.first_timestamp
        of_sampling, of_logprobs, *of_timestamps = self.sources(context.target)
        if of_timestamps:
            self._prefer_timestamps = context.kernel(of_timestamps[0], "prefer_timestamps")
        self._sample = context.kernel(of_sampling, "sample")
        self._report = context.kernel(of_logprobs, "report_logprobs")

    @staticmethod
    def sources(target: Target) -> list[KernelSource]:
        others = "logprobs", *(() if target.shard.config.first_timestamp is None else ["timestamps"])
        return [
            target.shaped_source("sampling/sampling.cu", SPECULATES=target.settings.speculation is not None),
            *(target.shaped_source(f"sampling/{name}.cu") for name in others),
        ]

    def prefer_timestamps(self, num_rows: int, logits: Address, first_timestamp: int) -> None:
        rows = self._step.at["counts"], self._step.at["sampled_rows"]
        self._prefer_timestamps(self._stream, (num_rows, 1), self._step.masks, first_timestamp, logits, *rows)

    def sample(self, num_rows: int, logits: Address) -> None:
        if self._first_timestamp is not None:
            self.prefer_timestamps(num_rows, logits, self._first_timestamp)
        step, slots = self._step, self._step.slots
        inputs = (logits, step.at["counts"], step.at["sampled_rows"], slots.samplings, slots.penalty_state, step.masks)
        guesses = step.at["tokens"], step.at["head_rows"]
        self._sample(self._stream, (num_rows, 1), step.sampled_ids, slots.last_sampled, *inputs, *guesses)

    def report_logprobs(self, num_rows: int, logits: Address, reports: Address, count: int, num_top: int) -> None:
        self._report(self._stream, (count, 1), reports, num_top, logits, num_rows, self._step.sampled_ids)
