"""The tower that turns a picture into rows of the decoder's input. Each rank that reads those rows holds all of it.

Its body has a row for each patch. Its head has one for each token, and reads the rows of a token's patches as one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from shardline.models.config import ModelConfig
from shardline.models.families.towers.spec import Averager, AxialRope, Merger, PatchFormat, Vision
from shardline.models.layer_configs import Activation
from shardline.models.nn.layers import Band, Layer, Mlp, Scope
from shardline.models.nn.ops import Ops, Projection, Tensor
from shardline.models.nn.residual import Residual
from shardline.models.nn.spec import AttentionSpec, attention_spec, mlp_spec
from shardline.models.nn.weights import Source, Weight
from shardline.models.sharding import Axis, ModelShard

MLP_ALIGNMENT = 64
"""Towers have MLPs of odd widths, such as 3,420. A GPU's matmuls are far faster on rows of whole cache lines."""


class DenseTowerOps(Protocol[Tensor]):
    """Further operations that compute each row by itself."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def clamp(self, x: Tensor, low: Weight, high: Weight) -> Tensor: ...

    def unit_norm(self, x: Tensor, size: int, eps: float) -> Tensor:
        """Takes the RMS norm of each run of `size` columns, with no scale."""

    def average(self, x: Tensor, size: int, gain: float, centre: Weight | None, spread: Weight | None) -> Tensor:
        """Returns `(gain * mean - centre) * spread`, of the mean of the runs of `size` columns. It rounds once."""


class TowerOps(Ops[Tensor], DenseTowerOps[Tensor], Protocol[Tensor]):
    """Adds the operations that depend on the picture. Its rows are in the order of a PatchOrder."""

    def read_patches(self, patches: PatchFormat) -> Tensor: ...

    def look_up_places(self, table: Weight) -> Tensor:
        """Returns for each patch the sum of its taps' rows, each times its share."""

    def rotate_by_place(self, qkv: Tensor, rope: AxialRope, head_size: int) -> Tensor: ...

    def patch_attention(self, qkv: Tensor, spec: AttentionSpec, in_windows: bool) -> Tensor:
        """Each patch attends to all of its window, or of the picture."""


def _reshaped(name: str, stored_shape: tuple[int, ...], *sizes: int) -> Weight:
    return Weight((Source(name, tuple(map(Axis, sizes)), stored_shape=stored_shape),))


class ClippedLinear(Layer):
    """A projection that may clamp its input and its output. The bounds are stored beside the module with its weight."""

    def __init__(self, scope: Scope, name: str, writes: int, reads: int, clips: bool) -> None:
        self.linear, parent = scope.linear(name, Axis(writes), Axis(reads)), scope.prefix + name.rpartition(".")[0]
        self.input_min, self.input_max, self.output_min, self.output_max = (
            _reshaped(f"{parent}.{bound}", (), 1) if clips else None
            for bound in ("input_min", "input_max", "output_min", "output_max")
        )

    def __call__(self, ops: TowerOps[Tensor], x: Tensor) -> Tensor:
        y = self.linear(ops, ops.clamp(x, self.input_min, self.input_max) if self.input_min and self.input_max else x)
        return ops.clamp(y, self.output_min, self.output_max) if self.output_min and self.output_max else y


class TowerLayer(Layer):
    """Attention, then an MLP, each with a norm ahead of it."""

    def __init__(self, scope: Scope, vision: Vision, layer: int) -> None:
        names, config = scope.names, scope.config
        self.spec, self._rope = attention_spec(config, 0), vision.rope
        self._in_windows = bool(vision.window) and layer not in vision.full_layers
        self.around_attention = Residual(scope, names.attention_norm, names.attention_output_norm)
        self.around_mlp = Residual(scope, names.mlp_norm, names.mlp_output_norm)

    def attend(self, ops: TowerOps[Tensor], qkv: Tensor) -> Tensor:
        rotated = ops.rotate_by_place(qkv, self._rope, self.spec.head_size) if self._rope else qkv
        return ops.patch_attention(rotated, self.spec, self._in_windows)


class PlainLayer(TowerLayer):
    def __init__(self, scope: Scope, vision: Vision, layer: int) -> None:
        super().__init__(scope, vision, layer)
        names, hidden = scope.names, scope.hidden
        bands = scope.bands([Band(name, hidden) for name in (names.query, names.key, names.value)], hidden)
        self.qkv = scope.fused(bands, has_bias=True)
        self.output = scope.linear(names.attention_output, hidden, hidden, has_bias=True)
        spec = mlp_spec(scope.config, layer)
        self.mlp = Mlp(scope, replace(spec, padding=-spec.intermediate_size % MLP_ALIGNMENT))

    def __call__(self, ops: TowerOps[Tensor], hidden: Tensor) -> Tensor:
        def attention(_: object, x: Tensor, residual: Tensor | None) -> Tensor:
            return self.output(ops, self.attend(ops, self.qkv(ops, x)), residual)

        return self.around_mlp(ops, self.around_attention(ops, hidden, attention), self.mlp)


class NormedLayer(TowerLayer):
    """It has norms on its heads and after each sublayer, and no biases. Projections that clamp cannot be fused."""

    def __init__(self, scope: Scope, vision: Vision, layer: int) -> None:
        super().__init__(scope, vision, layer)
        names, config, head = scope.names, scope.config, Axis(self.spec.head_size)
        hidden, heads, inner = config.hidden_size, config.num_heads * head.size, config.intermediate_size
        self.query, self.key, self.value, self.output, self.gate, self.up, self.down = (
            ClippedLinear(scope, name, writes, reads, vision.clips)
            for name, writes, reads in (
                *((name, heads, hidden) for name in (names.query, names.key, names.value)),
                (names.attention_output, hidden, heads),
                *((name, inner, hidden) for name in (scope.named(names.gate, "gate"), names.up)),
                (names.down, hidden, inner),
            )
        )
        self.query_norm = scope.norm(scope.named(names.query_norm, "query_norm"), head)
        self.key_norm = scope.norm(scope.named(names.key_norm, "key_norm"), head)
        self._activation = config.activation

    def __call__(self, ops: TowerOps[Tensor], hidden: Tensor) -> Tensor:
        def attention(_: object, x: Tensor, __: object) -> Tensor:
            queries = self.query_norm.by_group(ops, self.query(ops, x), size := self.spec.head_size)
            keys = self.key_norm.by_group(ops, self.key(ops, x), size)
            values = ops.unit_norm(self.value(ops, x), size, self.key_norm.eps)
            return self.output(ops, self.attend(ops, ops.join(queries, keys, values)))

        def mlp(_: object, x: Tensor, __: object) -> Tensor:
            return self.down(ops, ops.multiply(ops.activate(self.gate(ops, x), self._activation), self.up(ops, x)))

        return self.around_mlp(ops, self.around_attention(ops, hidden, attention), mlp)


class MergingConnector(Layer):
    def __init__(self, scope: Scope, names: Merger, num_patches: int, width: int) -> None:
        merged = Axis(num_patches * scope.hidden.size)
        self.norm = scope.norm(names.norm, merged) if names.norm else None
        self.hidden = scope.linear(names.hidden, merged, merged, has_bias=True) if names.hidden else None
        self.output = scope.linear(names.output, Axis(width), merged, has_bias=bool(names.hidden))

    def __call__(self, ops: TowerOps[Tensor], x: Tensor) -> Tensor:
        x = self.norm(ops, x) if self.norm else x
        return self.output(ops, self.hidden(ops, x, activation="gelu") if self.hidden else x)


class AveragingConnector(Layer):
    def __init__(self, scope: Scope, spec: Averager, width: int) -> None:
        hidden, self._config, self._gain = scope.hidden, scope.config, spec.gain
        self.centre, self.spread = (scope.tensor(name, hidden) if name else None for name in (spec.centre, spec.spread))
        self.norm_scale = Weight((Source(spec.norm_scale, (hidden,), offset=1.0),)) if spec.norm_scale else None
        self.output = Weight((Source(spec.output, (Axis(width), hidden), is_transposed=spec.is_transposed),))

    def __call__(self, ops: TowerOps[Tensor], x: Tensor) -> Tensor:
        size = self._config.hidden_size
        x = ops.unit_norm(ops.average(x, size, self._gain, self.centre, self.spread), size, self._config.norm_eps)
        return ops.linear(ops.scale_by(x, self.norm_scale) if self.norm_scale else x, Projection(self.output))


class Tower:
    def __init__(self, vision: Vision, decoder: ModelConfig) -> None:
        self.vision, self.shard = vision, ModelShard.whole(vision.tower)
        names, hidden, patch = vision.names, vision.tower.hidden_size, vision.patches.shape
        scope = Scope(self.shard, None, names=names)
        self.embedding = _reshaped(f"{names.embedding}.weight", (hidden, *patch), hidden, math.prod(patch))
        self.embedding_bias = (
            scope.tensor(f"{names.embedding}.bias", scope.hidden) if vision.has_embedding_bias else None
        )
        self.positions = None
        if (table := vision.positions) and names.positions:
            rows = (2, table.side) if table.by_axis else (table.side**2,)
            self.positions = _reshaped(names.positions, (*rows, hidden), math.prod(rows), hidden)
        kind = NormedLayer if names.query_norm else PlainLayer
        self.blocks = [kind(Scope(self.shard, layer, names=names), vision, layer) for layer in self.shard.layers]
        self.final_norm = scope.norm(names.final_norm) if names.final_norm else None
        width = decoder.hidden_size
        self.connectors = [
            MergingConnector(scope, each, vision.merge**2, width)
            if isinstance(each, Merger)
            else AveragingConnector(scope, each, width)
            for each in (vision.connector, *(merger for _, merger in vision.deepstack))
        ]

    def body(self, ops: TowerOps[Tensor]) -> list[Tensor]:
        """Returns the patches' last hidden states, and then those after each layer of the DeepStack."""
        positions = ops.look_up_places(self.positions) if self.positions else None
        patches = ops.read_patches(self.vision.patches)
        hidden, tapped = ops.linear(patches, Projection(self.embedding, self.embedding_bias, positions)), []
        for layer, block in enumerate(self.blocks):
            hidden = block(ops, hidden)
            tapped += [hidden for each, _ in self.vision.deepstack if each == layer]
        return [self.final_norm(ops, hidden) if self.final_norm else hidden, *tapped]

    def head(self, ops: TowerOps[Tensor], merged: Sequence[Tensor]) -> list[Tensor]:
        """Returns the parts that `Ops.merge_media` takes, each [tokens, the decoder's hidden size]."""
        return [connector(ops, x) for connector, x in zip(self.connectors, merged, strict=True)]

    def weights(self) -> list[Weight]:
        own = filter(None, [self.embedding, self.embedding_bias, self.positions])
        parts = (part for part in (*self.blocks, self.final_norm, *self.connectors) if part)
        return [*own, *(weight for part in parts for weight in part.weights())]
