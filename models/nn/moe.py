"""Mixtures of experts. Every rank routes every token, and computes its own experts or its slice of all."""

from collections.abc import Sequence
from dataclasses import replace

from shardline.models.families.names import ExpertNames
from shardline.models.layer_configs import Experts
from shardline.models.nn.layers import Band, Layer, Mlp, Scope, bias_of
from shardline.models.nn.ops import ExpertVectors, Ops, Projection, SharedProjections, Tensor
from shardline.models.nn.spec import MlpSpec, MoESpec
from shardline.models.nn.weights import ExpertSources, Source, Weight
from shardline.models.sharding import Axis, Split


class MoE(Layer):
    def __init__(self, scope: Scope, spec: MoESpec, experts: Experts, share_scale: Weight | None = None) -> None:
        names, each_expert = scope.named(scope.names.experts, "experts"), Axis(experts.count)
        outer = Axis(experts.latent_size) if experts.latent_size else scope.hidden
        self.router = scope.tensor(f"{names.router}.weight", each_expert, scope.hidden)
        self.router_bias = bias_of(self.router) if experts.has_bias else None
        self.gate_up, self.down = _matrices(scope, names, experts, outer)
        vectors = ExpertVectors(share_scale=share_scale)
        if experts.has_bias:
            vectors = vectors._replace(gate_up_bias=bias_of(self.gate_up), down_bias=bias_of(self.down))
        if experts.sigmoid_router:
            choice_bias = scope.tensor(scope.named(names.choice_bias, "choice_bias"), each_expert)
            vectors = vectors._replace(choice_bias=choice_bias)
        self.vectors = vectors if any(vectors) else None
        self.to_latent = self.from_latent = None
        if experts.latent_size:
            self.to_latent = scope.linear(scope.named(names.to_latent, "to_latent"), outer, scope.hidden)
            self.from_latent = scope.linear(scope.named(names.from_latent, "from_latent"), scope.hidden, outer)
        self.shared = SharedExpert(scope, names, experts) if experts.shared_size else None
        self.spec = spec

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None, routed_by: Tensor | None = None) -> Tensor:
        scores = ops.linear(x if routed_by is None else routed_by, Projection(self.router, self.router_bias))
        inputs = self.to_latent(ops, x) if self.to_latent else x
        joined = self.shared.joining(ops, x, self.gate_up, self.down) if self.shared else None
        own = ops.moe(inputs, scores, self.gate_up, self.down, self.spec, self.vectors, joined)
        own = self.from_latent(ops, own) if self.from_latent else own
        total = ops.all_reduce(ops.add(own, self.shared(ops, x)) if self.shared and not joined else own)
        return total if residual is None else ops.add(total, residual)


class SharedExpert(Layer):
    def __init__(self, scope: Scope, names: ExpertNames, experts: Experts) -> None:
        self.mlp = Mlp(
            scope, MlpSpec(scope.config.activation, experts.shared_size), scope.named(names.shared, "shared")
        )
        self.gate = None
        if experts.gates_shared:
            self.gate = scope.linear(scope.named(names.shared_gate, "shared_gate"), Axis(1), scope.hidden)
        own_width = scope.shard.width(Axis(experts.shared_size, Split.INTERMEDIATE))
        self._is_like_routed = (
            own_width == len(scope.shard.expert_intermediate)
            and experts.is_gated == bool(self.mlp.gate_proj)
            and not (experts.latent_size or experts.clamp or experts.has_bias)
        )

    def joining(self, ops: Ops[Tensor], x: Tensor, gate_up: Weight, down: Weight) -> SharedProjections[Tensor] | None:
        """Returns it as one more of the experts with these matrices, if it can be one, which saves launches."""
        gate, up, own_down = self.mlp.gate_proj, self.mlp.up_proj, self.mlp.down_proj
        pairs = [(each, like) for each, like in ((gate, gate_up), (up, gate_up), (own_down, down)) if each]
        if not self._is_like_routed or any(
            each.lora or not ops.have_one_format(each.weight, like) for each, like in pairs
        ):
            return None
        share = self.gate(ops, x, activation="sigmoid") if self.gate else None
        return SharedProjections(up.weight, own_down.weight, gate.weight if gate else None, share)

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        """Returns this rank's part, which the routed experts' all-reduce completes."""
        own = self.mlp.down_proj.own_part(ops, self.mlp.activations(ops, x))
        return ops.multiply(own, self.gate(ops, x, activation="sigmoid")) if self.gate else own


class MlpAndMoE(Layer):
    """A dense MLP and experts side by side. It takes the residual stream as it is, since each has norms of its own."""

    def __init__(self, scope: Scope, dense: MlpSpec, spec: MoESpec, experts: Experts) -> None:
        names = scope.named(scope.names.beside_mlp, "beside_mlp")
        self.mlp_norm, self.mlp_output_norm = scope.norm(scope.names.mlp_norm), scope.norm(names.mlp_output_norm)
        self.moe_norm, self.moe_output_norm = scope.norm(names.experts_norm), scope.norm(names.experts_output_norm)
        self.mlp = Mlp(scope, dense)
        self.moe = MoE(scope, spec, experts, scope.tensor(names.share_scale, Axis(experts.count)))
        self.router_scale = scope.tensor(names.router_scale, scope.hidden)
        self.config = scope.config

    def __call__(self, ops: Ops[Tensor], hidden: Tensor, residual: Tensor | None) -> Tensor:
        dense = self.mlp(ops, self.mlp_norm(ops, hidden), None)
        normed = ops.norm(hidden, self.router_scale, None, self.config.norm_eps)
        routed = self.moe(ops, self.moe_norm(ops, hidden), None, ops.scale(normed, self.config.hidden_size**-0.5))
        return self.moe_output_norm(ops, routed, self.mlp_output_norm(ops, dense, residual))


def _matrices(scope: Scope, names: ExpertNames, experts: Experts, outer: Axis) -> tuple[Weight, Weight]:
    """Returns the rank's `gate_up` and `down`, from a tensor for each expert or from one for all."""
    inner, stacked = Axis(experts.intermediate_size, Split.EXPERT_INTERMEDIATE), names.stacked

    def stack(parts: Sequence[str], module: str | None, writes: Axis, reads: Axis) -> Weight:
        joined: Sequence[Source | None] = [None] * len(parts)
        if stacked and module:
            rounds = writes.size if stacked.is_interleaved and len(parts) > 1 else 1
            bands = scope.bands([Band(module, writes, rounds)] * len(parts), reads)
            joined = [replace(band, is_transposed=stacked.is_transposed) for band in bands]
        templates = (
            Source(f"{scope.prefix}{part}.weight", (writes, reads), joined=band)
            for part, band in zip(parts, joined, strict=True)
        )
        return Weight(ExpertSources(tuple(templates), scope.shard.experts))

    inputs = [scope.named(names.gate, "gate"), names.up] if experts.is_gated else [names.up]
    gate_up, down = (stacked.gate_up, stacked.down) if stacked else (None, None)
    return stack(inputs, gate_up, inner, outer), stack([names.down], down, outer, inner)
