"""Runs a tower with NumPy, one picture at a time, and keeps its outputs."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from shardline.models.arrays import Floats, Pixels
from shardline.models.checkpoint.reader import WeightReader
from shardline.models.config import ModelConfig
from shardline.models.families.towers.spec import AxialRope, PatchFormat
from shardline.models.nn.spec import AttentionSpec
from shardline.models.nn.tower import Tower, TowerOps
from shardline.models.nn.weights import Weight
from shardline.models.vision.patches import PatchOrder, pixel_sources, rotated_pairs
from shardline.workers.backends.cpu.ops import MediaRows, NumpyDenseOps
from shardline.workers.backends.cpu.pooling_runner import attend
from shardline.workers.backends.cpu.weights import load_weights
from shardline.workers.step_plan import NO_MEDIA, Encoding, MediaPlan


@dataclass(frozen=True)
class NumpyTowerOps(NumpyDenseOps):
    pixels: Pixels
    order: PatchOrder

    def read_patches(self, patches: PatchFormat) -> Floats:
        (rows, columns, channels), corners = pixel_sources(patches).T, self.order.places * patches.size
        gain, shift = np.array([patches.gain, patches.shift], np.float32)[:, channels]
        values: Floats = self.pixels[corners[:, :1] + rows, corners[:, 1:] + columns, channels] * gain + shift
        return values

    def look_up_places(self, table: Weight) -> Floats:
        rows: Floats = (self.order.shares[:, None] @ self.weights[table].T[self.order.taps])[:, 0]
        return rows

    def rotate_by_place(self, qkv: Floats, rope: AxialRope, head_size: int) -> Floats:
        pairs, rotated = rotated_pairs(rope, head_size), qkv.reshape(len(qkv), 3, -1, head_size).copy()
        angles = (self.order.places[:, pairs.axes].astype(np.float32) * pairs.frequencies)[:, None, None]
        cos, sin, turned = np.cos(angles), np.sin(angles), rotated[:, :2]
        first, second = turned[..., pairs.first], turned[..., pairs.second]
        turned[..., pairs.first], turned[..., pairs.second] = first * cos - second * sin, second * cos + first * sin
        return rotated.reshape(qkv.shape)

    def patch_attention(self, qkv: Floats, spec: AttentionSpec, in_windows: bool) -> Floats:
        return attend(np.split(qkv, np.cumsum(self.order.windows)[:-1]) if in_windows else [qkv], spec)


class CpuTower:
    def __init__(self, tower: Tower, reader: WeightReader | None, decoder: ModelConfig) -> None:
        assert decoder.media is not None
        self._tower, self._weights = tower, load_weights(tower, reader)
        self._cache = np.zeros((decoder.media.cache_rows, decoder.media.num_parts, decoder.hidden_size), np.float32)

    def run(self, plan: MediaPlan) -> MediaRows:
        for encoding in plan.encodings:
            self._encode(encoding)
        rows = np.flatnonzero(plan.cache_rows != NO_MEDIA)
        return MediaRows(rows, self._cache[plan.cache_rows[rows]])

    def _encode(self, encoding: Encoding) -> None:
        order = PatchOrder.of(self._tower.vision, *encoding.data.shape[:2])
        ops = cast(TowerOps[Floats], NumpyTowerOps(self._weights, encoding.data, order))
        merged = [each.reshape(len(order.tokens), -1) for each in self._tower.body(ops)]
        self._cache[encoding.cache_rows[order.tokens]] = np.stack(self._tower.head(ops, merged), axis=1)
