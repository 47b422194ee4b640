"""Records a tower's body and its head, which have different numbers of rows and so are two programs."""

import math

from shardline.models.families.towers.spec import AxialRope, PatchFormat
from shardline.models.layer_configs import Activation
from shardline.models.nn.spec import AttentionSpec
from shardline.models.nn.tower import Tower
from shardline.models.nn.weights import Weight
from shardline.models.quantization.policy import Formats
from shardline.workers.backends.cuda.graph.ir import Program, Value
from shardline.workers.backends.cuda.graph.trace import Recorder


class TowerRecorder(Recorder):
    def activate(self, x: Value, activation: Activation) -> Value:
        return self._record("activate", x.width, x, activation)

    def clamp(self, x: Value, low: Weight, high: Weight) -> Value:
        return self._record("clamp", x.width, x, low, high)

    def unit_norm(self, x: Value, size: int, eps: float) -> Value:
        return self._record("unit_norm", x.width, x, size, eps)

    def average(self, x: Value, size: int, gain: float, centre: Weight | None, spread: Weight | None) -> Value:
        return self._record("average", size, x, size, gain, centre, spread)

    def read_patches(self, patches: PatchFormat) -> Value:
        return self._record("read_patches", math.prod(patches.shape), patches)

    def look_up_places(self, table: Weight) -> Value:
        return self._record("look_up_places", table.shape(self._shard)[1], table)

    def rotate_by_place(self, qkv: Value, rope: AxialRope, head_size: int) -> Value:
        return self._record("rotate_by_place", qkv.width, qkv, rope, head_size)

    def patch_attention(self, qkv: Value, spec: AttentionSpec, in_windows: bool) -> Value:
        return self._record("patch_attention", qkv.width // 3, qkv, spec, in_windows)


def trace_tower(tower: Tower, formats: Formats) -> tuple[Program, Program]:
    """The head's inputs are the body's outputs, with the rows of a token's patches read as one."""
    of_body, of_head = TowerRecorder(tower.shard, formats), TowerRecorder(tower.shard, formats)
    body = of_body.program((), tower.body(of_body))
    merged = [Value(-index, value.width * tower.vision.merge**2) for index, value in enumerate(body.outputs)]
    return body, of_head.program(merged, tower.head(of_head, merged))
