"""The device memory that the kernels read a picture from, and the cache in which the decoder finds the result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.models.arrays import ELEMENT_BYTES, Ints, Pixels, cdiv
from shardline.models.families.towers.spec import Vision
from shardline.models.vision.patches import NUM_TAPS, PatchOrder
from shardline.workers.backends.cuda.graph.launch import LaunchContext, Target
from shardline.workers.backends.cuda.kernels.pooling.launch import TILE, query_tiles
from shardline.workers.backends.cuda.runtime.driver import Address
from shardline.workers.backends.cuda.runtime.nvrtc import KernelSource
from shardline.workers.backends.cuda.step.staging import StepStaging
from shardline.workers.step_plan import NO_MEDIA, MediaPlan

COUNTS = ("num_patches", "num_tokens", "width", "num_tiles", "num_window_tiles")
"""Mirrors `struct Picture` in patches.cu."""


class PictureInputs:
    """The picture that a tower is working on. Its addresses are fixed, so one graph serves any picture."""

    def __init__(self, context: LaunchContext) -> None:
        self._gpu = context.gpu
        self.at: dict[str, Address] = {}
        self._constants: dict[bytes, Address] = {}

    def constant(self, table: Ints) -> Address:
        """Returns a table on the device, which all the layers and buckets that ask for it share."""
        if (key := table.tobytes()) not in self._constants:
            self._constants[key] = self._gpu.upload(table)
        return self._constants[key]

    def allocate(self, vision: Vision, max_tokens: int) -> None:
        """It comes before any launch is bound."""
        self.at |= {field: self._gpu.allocate(max_tokens * size) for field, size in bytes_per_token(vision).items()}
        self.at |= {name: self.at["counts"] + 4 * index for index, name in enumerate(COUNTS)}

    def send(self, staging: StepStaging, pixels: Pixels, order: PatchOrder, cache_rows: Ints) -> None:
        tiles, window_tiles = query_tiles(np.array([len(order.places)], np.int32)), query_tiles(order.windows)
        counts = len(order.places), len(order.tokens), pixels.shape[1], len(tiles), len(window_tiles)
        fields: dict[str, NDArray[Any]] = {
            "counts": np.array(counts, np.int32),
            "places": order.places,
            "taps": order.taps,
            "shares": order.shares,
            "cache_rows": cache_rows[order.tokens],
            "tiles": tiles,
            "window_tiles": window_tiles,
            "pixels": pixels,
        }
        for field, array in fields.items():
            staging.send(self.at[field], array)


def bytes_per_token(vision: Vision) -> dict[str, int]:
    """Returns the most room that each field takes for one token of a picture."""
    num_patches, tile_bytes = vision.merge**2, 3 * 4
    return {
        "counts": 4 * len(COUNTS),
        "places": num_patches * 2 * 4,
        "taps": num_patches * NUM_TAPS * 4,
        "shares": num_patches * NUM_TAPS * 4,
        "cache_rows": 4,
        "tiles": cdiv(num_patches, TILE) * tile_bytes,
        "window_tiles": cdiv(num_patches, TILE) * tile_bytes,
        "pixels": 3 * cdiv(vision.sizing.max_area, vision.max_tokens),
    }


class MediaCache:
    """A decoder's cache of tower outputs, and the row of it that each token of the step takes."""

    def __init__(self, context: LaunchContext) -> None:
        config, self._stream = context.target.shard.config, context.stream
        assert config.media is not None
        self.rows_bytes = 4 * context.target.settings.step_tokens
        self.rows = context.gpu.allocate(self.rows_bytes)
        self.outputs = context.gpu.allocate(config.media.cache_size(config.hidden_size) * ELEMENT_BYTES)
        self._is_all_text = True

    @staticmethod
    def source(target: Target) -> KernelSource:
        assert target.shard.config.media is not None
        return target.source("tower/media_rows.cu", NUM_PARTS=target.shard.config.media.num_parts)

    def send(self, staging: StepStaging, plan: MediaPlan | None) -> None:
        if plan:
            staging.send(self.rows, (plan.cache_rows - NO_MEDIA).astype(np.int32))
        elif not self._is_all_text:
            self._stream.zero(self.rows, self.rows_bytes)
        self._is_all_text = plan is None
