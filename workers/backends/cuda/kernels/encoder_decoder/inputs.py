"""The device memory that an encoder reads its input from, and the cache in which the decoder finds the result."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import ELEMENT_BYTES, Ints, cdiv
from shardline.models.encoder_config import FRAMES_PER_ROW, EncoderConfig
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernels.pooling.launch import TILE, query_tiles
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.step.staging import StepStaging


def input_bytes(config: EncoderConfig, num_rows: int) -> dict[str, int]:
    """Returns the size of each field of an input. All have elements of 4 bytes."""
    data = (num_rows, FRAMES_PER_ROW, config.num_mel_bins) if config.reads_speech else (num_rows,)
    shapes = {"num_rows": (), "num_tiles": (), "tiles": (cdiv(num_rows, TILE), 3), "data": data}
    return {field: 4 * math.prod(shape) for field, shape in shapes.items()}


class EncoderInput:
    """The input that the encoder is working on. Its addresses are fixed, so one graph serves any input."""

    def __init__(self, context: LaunchContext) -> None:
        config = context.target.shard.config.encoder
        assert config is not None
        self.at = {field: context.gpu.allocate(size) for field, size in input_bytes(config, config.max_length).items()}

    def send(self, staging: StepStaging, data: NDArray[Any], num_rows: int) -> None:
        tiles = query_tiles(length := np.array([num_rows], np.int32))
        fields = {"num_rows": length, "num_tiles": np.array([len(tiles)], np.int32), "tiles": tiles, "data": data}
        for field, array in fields.items():
            staging.send(self.at[field], array)


class GpuCrossCache:
    """It is [layers, rows, (keys, values), heads, head size]."""

    def __init__(self, context: LaunchContext) -> None:
        self._gpu, self._shard = context.gpu, context.target.shard
        self.row_bytes = 2 * len(self._shard.heads) * self._shard.config.head_size * ELEMENT_BYTES
        self.step_bytes = 8 * context.target.settings.step_tokens
        self.input_of_token = context.gpu.allocate(self.step_bytes)
        """A `struct InputRows` for each token of the step."""

    def allocate(self, num_rows: int) -> None:
        self.lengths = np.zeros(num_rows, np.int32)
        """The rows of each input, at its first."""
        self._cells = self._gpu.allocate(len(self._shard.layers) * num_rows * self.row_bytes)

    def address(self, layer: int, row: int = 0) -> Address:
        return self._cells + (self._shard.layers.index(layer) * len(self.lengths) + row) * self.row_bytes

    def send(self, staging: StepStaging, first_rows: Ints) -> None:
        staging.send(self.input_of_token, np.stack([first_rows, self.lengths[first_rows]], axis=1))
