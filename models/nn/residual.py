"""How a sublayer reads the residual stream, and adds to it."""

from collections.abc import Callable

from shardline.models.layer_configs import Streams
from shardline.models.nn.layers import Layer, Scope
from shardline.models.nn.ops import Ops, Tensor
from shardline.models.sharding import Axis

Sublayer = Callable[[Ops[Tensor], Tensor, Tensor | None], Tensor]
"""It takes its input, and what to add to its output."""


class Residual(Layer):
    """One stream, with a norm on either side of the sublayer or on both."""

    def __init__(self, scope: Scope, norm: str | None, output_norm: str | None = None) -> None:
        self.norm = scope.norm(norm) if norm else None
        self.output_norm = scope.norm(output_norm) if output_norm else None

    def __call__(self, ops: Ops[Tensor], hidden: Tensor, sublayer: Sublayer[Tensor]) -> Tensor:
        x = self.norm(ops, hidden) if self.norm else hidden
        return self.output_norm(ops, sublayer(ops, x, None), hidden) if self.output_norm else sublayer(ops, x, hidden)


class StreamReader(Layer):
    """Makes one vector of several streams. Every rank computes all of it."""

    def __init__(self, scope: Scope, module: str, streams: Streams) -> None:
        names, wide = scope.named(scope.names.streams, "streams"), Axis(scope.config.stream_size)
        self.norm = scope.norm(f"{module}.{names.norm}", wide)
        self.down = scope.linear(f"{module}.{names.read_down}", Axis(streams.rank), wide)
        self.up = scope.linear(f"{module}.{names.read_up}", wide, Axis(streams.rank))
        self.count, self.hidden_size = streams.count, scope.hidden.size

    def __call__(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        return self.read(ops, self.shares(ops, hidden))

    def shares(self, ops: Ops[Tensor], hidden: Tensor) -> Tensor:
        """Returns the normed streams, divided by their number."""
        return ops.scale(self.norm.by_group(ops, hidden, self.hidden_size), 1 / self.count)

    def read(self, ops: Ops[Tensor], shares: Tensor) -> Tensor:
        return ops.read_streams(shares, self.up(ops, self.down(ops, shares, activation="silu")), self.count)


class GatedResidual(Layer):
    """Several streams. The sublayer's output is added to each, times a gate between 0 and 2."""

    def __init__(self, scope: Scope, module: str, streams: Streams) -> None:
        name = f"{module}.{scope.named(scope.names.streams, 'streams').write}"
        self.reader = StreamReader(scope, module, streams)
        self.write = scope.linear(name, Axis(streams.count), Axis(scope.config.stream_size))

    def __call__(self, ops: Ops[Tensor], hidden: Tensor, sublayer: Sublayer[Tensor]) -> Tensor:
        shares = self.reader.shares(ops, hidden)
        output = sublayer(ops, self.reader.read(ops, shares), None)
        written = ops.write_streams(output, self.write(ops, shares, activation="sigmoid"), self.reader.count)
        return ops.add(ops.scale(written, 2.0), hidden)
