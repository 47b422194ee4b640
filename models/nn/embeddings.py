"""Tables that feed a token's id, or its last few, to layers past the first."""

from shardline.models.arrays import cdiv
from shardline.models.layer_configs import NgramTable
from shardline.models.nn.layers import Layer, Scope
from shardline.models.nn.ops import Ops, Tensor
from shardline.models.nn.spec import NgramSpec
from shardline.models.nn.weights import Source, Weight
from shardline.models.sharding import Axis, Split


class PerLayerEmbedding(Layer):
    """Gives each of a stage's layers a small vector for each token, from a table and from the token's embedding."""

    def __init__(self, scope: Scope) -> None:
        config, names = scope.config, scope.named(scope.names.per_layer, "per_layer")
        self.size, self.hidden_size = config.per_layer_embedding_size, config.hidden_size
        by_layer = Axis(config.num_layers * self.size, Split.LAYERS)
        self.table = Weight.table(f"{names.embedding}.weight", Axis(config.vocab_size, Split.VOCABULARY), by_layer)
        self.projection = scope.linear(names.projection, by_layer, scope.hidden)
        self.norm = scope.norm(names.norm, Axis(self.size))
        self.spans = [range(index * self.size, (index + 1) * self.size) for index in range(len(scope.shard.layers))]

    def __call__(self, ops: Ops[Tensor], embedded: Tensor) -> list[Tensor]:
        """Returns each layer's vector. They are cut apart here, so that the layers stay alike and share kernels."""
        looked_up = ops.scale(ops.all_reduce(ops.embed(self.table)), self.size**0.5)
        projected = ops.scale(self.projection(ops, embedded), self.hidden_size**-0.5)
        joined = ops.scale(ops.add(self.norm.by_group(ops, projected, self.size), looked_up), 0.5**0.5)
        return [ops.columns(joined, span) for span in self.spans]


class PerLayerInput(Layer):
    """Adds a layer's own vector from the PerLayerEmbedding to the residual stream, through a gate."""

    def __init__(self, scope: Scope) -> None:
        names, size = scope.named(scope.names.per_layer, "per_layer"), scope.config.per_layer_embedding_size
        self.gate = scope.linear(names.gate, Axis(size), scope.hidden)
        self.output = scope.linear(names.output, scope.hidden, Axis(size))
        self.output_norm = scope.norm(names.output_norm)
        self.activation = scope.config.activation

    def __call__(self, ops: Ops[Tensor], hidden: Tensor, per_layer: Tensor) -> Tensor:
        gated = ops.multiply(self.gate(ops, hidden, activation=self.activation), per_layer)
        return self.output_norm(ops, self.output(ops, gated), hidden)


def head_columns(table: NgramTable) -> Axis:
    """Returns the axis of a table's columns. Ranks split them, so each has a part of every row."""
    return Axis(table.head_size, Split.INTERMEDIATE)


class NgramEmbedding(Layer):
    """Adds what a table knows of a token's n-grams to each residual stream, as far as it matches that stream."""

    def __init__(self, scope: Scope, spec: NgramSpec) -> None:
        names, table, wide = scope.named(scope.names.ngrams, "ngrams"), spec.table, Axis(spec.stream_size)
        columns, part_rows = head_columns(table), cdiv(table.num_rows, table.num_parts)

        def part(number: int, first: int) -> Source:
            rows = Axis(min(part_rows, table.num_rows - first))
            above, below = Axis(first), Axis(table.num_rows - first - rows.size)
            whole = Source(f"{scope.prefix}{names.table}.weight", (rows, columns), (above,), (below,))
            name = f"{scope.prefix}{names.table_part.format(number)}.weight"
            return Source(name, (rows, columns), is_table=True, is_on_host=True, joined=whole)

        self.table = Weight(tuple(part(*each) for each in enumerate(range(0, table.num_rows, part_rows))))
        self.constants = {
            scope.prefix + names.multipliers: table.multipliers,
            scope.prefix + names.head_rows: table.head_rows,
        }
        embedded = Axis(len(table.head_rows) * table.head_size)
        self.key, self.value = (
            scope.linear(names.key, wide, embedded),
            scope.linear(names.value, scope.hidden, embedded),
        )
        self.query_norm, self.key_norm = scope.norm(names.query_norm, wide), scope.norm(names.key_norm, wide)
        self.conv_norm = scope.norm(names.conv_norm, wide)
        self.conv = scope.tensor(f"{names.conv}.weight", wide, Axis(1), Axis(table.conv_size))
        self.spec, self.hidden_size = spec, scope.hidden.size

    def __call__(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        embedded, size = ops.all_reduce(ops.embed_ngrams(self.table, self.spec)), self.hidden_size
        keys = self.key_norm.by_group(ops, self.key(ops, embedded), size)
        gates = ops.match_streams(self.query_norm.by_group(ops, hidden, size), keys, size)
        values = ops.multiply(ops.write_streams(self.value(ops, embedded), None, self.spec.stream_size // size), gates)
        smoothed = ops.dilated_conv(self.conv_norm.by_group(ops, values, size), self.conv, self.spec)
        return ops.add(ops.add(values, smoothed), hidden)
