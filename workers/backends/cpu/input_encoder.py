"""Runs an encoder-decoder's encoder with NumPy, one input at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardline.models.arrays import Floats
from shardline.models.encoder_config import FRAMES_PER_ROW
from shardline.models.nn.input_encoder import TAPS
from shardline.models.nn.spec import AttentionSpec
from shardline.models.nn.weights import Weight
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.ops import NumpyOps
from shardline.workers.backends.cpu.pooling_runner import attend
from shardline.workers.distributed.mpi_group import MpiGroup


@dataclass(frozen=True)
class NumpyInputOps(NumpyOps):
    spectrogram: Floats

    @classmethod
    def of(
        cls, weights: Mapping[Weight, Floats], shard: ModelShard, group: MpiGroup, data: NDArray[Any]
    ) -> "NumpyInputOps":
        """`data` is token ids or a spectrogram, and an encoder reads it only as the one that it is."""
        return cls(weights, shard, data, {}, None, group, data)

    def read_frames(self, phase: int) -> Floats:
        return _taps(self.spectrogram, phase)

    def join_taps(self, first: Floats, second: Floats) -> Floats:
        return _taps(np.stack([first, second], axis=1).reshape(-1, first.shape[1]), 0)

    def read_table(self, table: Weight) -> Floats:
        return self.weights[table].T

    def bucketed_attention(self, qkv: Floats, spec: AttentionSpec, bias: Weight) -> Floats:
        return attend([qkv], spec, self.weights[bias].T)

    def _attend(self, qkv: Floats, spec: AttentionSpec, sinks: Floats | None, selected: Floats | None) -> Floats:
        return attend([qkv], spec)


def _taps(frames: Floats, phase: int) -> Floats:
    windows = sliding_window_view(np.pad(frames, ((1, 1), (0, 0))), TAPS, axis=0)[phase::FRAMES_PER_ROW]
    return windows.reshape(len(windows), -1)
