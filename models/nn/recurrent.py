"""The mixers that keep a state of fixed size in place of keys and values. Ranks split them by group of heads."""

from shardline.models.layer_configs import DeltaNet, Mamba
from shardline.models.nn.layers import Band, Layer, Scope, bias_of
from shardline.models.nn.ops import Ops, RecurrentWeights, Tensor
from shardline.models.nn.spec import RecurrentSpec
from shardline.models.nn.weights import Source, Weight
from shardline.models.sharding import Axis


class GatedDeltaNet(Layer):
    def __init__(self, scope: Scope, spec: RecurrentSpec, net: DeltaNet) -> None:
        names = scope.named(scope.names.delta_net, "delta_net")
        keys, values, heads = _axes(spec)
        paths = names.query, names.key, names.value, names.gate, names.beta, names.step
        modules = [
            Band(f"{names.module}.{path}", axis, spec.num_groups if names.is_interleaved else 1)
            for path, axis in zip(paths, (keys, keys, values, values, heads, heads), strict=True)
        ]
        query, key, value, gate, beta, step = scope.bands(modules, scope.hidden)
        # Quantised checkpoints keep the narrow projections in 16 bits, so those cannot share a weight with the others.
        self.input, self.rates = scope.fused([query, key, value, gate]), scope.fused([beta, step])
        conv = _conv_bands(scope, names.module, spec, keys, keys, values)
        norm_scale = scope.tensor(f"{names.module}.norm.weight", Axis(spec.value_size))  # It has no offset.
        self.recurrence = _recurrent_weights(scope, names.module, conv, heads, norm_scale)
        self.output = scope.linear(f"{names.module}.out_proj", scope.hidden, values)
        self.spec, self.eps, self.gate = spec, scope.config.norm_eps, net.gate

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        # The convolution's taps are never quantised. A matmul of its own would take longer to launch than to compute.
        is_plain = not self.rates.lora and ops.have_one_format(self.rates.weight, self.recurrence.conv)
        rates, to_rates = (x, self.rates.weight) if is_plain else (self.rates(ops, x), None)
        mixed = ops.delta_rule(self.input(ops, x), self.recurrence, self.spec, self.eps, rates, self.gate, to_rates)
        return self.output(ops, mixed, residual)


class Mamba2(Layer):
    def __init__(self, scope: Scope, spec: RecurrentSpec, mamba: Mamba) -> None:
        module, (keys, values, heads) = scope.named(scope.names.mamba, "mamba"), _axes(spec)
        modules = [Band(f"{module}.in_proj", axis) for axis in (values, values, keys, keys, heads)]
        # The checkpoint's order is turned into a delta net's, so that the two can share their kernels.
        gate, value, key, query, step = scope.bands(modules, scope.hidden)
        self.input = scope.fused([query, key, value, gate, step], mamba.has_bias)
        conv = _conv_bands(scope, module, spec, values, keys, keys)[::-1]
        weights = _recurrent_weights(scope, module, conv, heads, scope.norm(f"{module}.norm", values).scale)
        conv_bias = bias_of(weights.conv) if mamba.has_conv_bias else None
        self.recurrence = weights._replace(conv_bias=conv_bias, skip=scope.tensor(f"{module}.D", heads))
        self.output = scope.linear(f"{module}.out_proj", scope.hidden, values, mamba.has_bias)
        self.spec, self.eps = spec, scope.config.norm_eps

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        return self.output(ops, ops.selective_scan(self.input(ops, x), self.recurrence, self.spec, self.eps), residual)


def _axes(spec: RecurrentSpec) -> tuple[Axis, ...]:
    """Returns the axes of the keys, of the values, and of one number for each value head."""
    sizes = spec.key_size, spec.heads_per_group * spec.value_size, spec.heads_per_group
    return tuple(Axis.heads(spec.num_groups, size) for size in sizes)


def _conv_bands(scope: Scope, module: str, spec: RecurrentSpec, *channels: Axis) -> list[Source]:
    return scope.bands([Band(f"{module}.conv1d", axis) for axis in channels], Axis(1), Axis(spec.conv_size))


def _recurrent_weights(scope: Scope, module: str, conv: list[Source], heads: Axis, norm: Weight) -> RecurrentWeights:
    log_rate, step_bias = (scope.tensor(f"{module}.{name}", heads) for name in ("A_log", "dt_bias"))
    return RecurrentWeights(Weight(tuple(conv)), log_rate, step_bias, norm)
