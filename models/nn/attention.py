"""Attention over keys and values or over a latent vector, and the indexers that make either sparse."""

from dataclasses import replace

from shardline.models.errors import InputError
from shardline.models.layer_configs import Latent
from shardline.models.nn.layers import Band, Layer, Linear, Norm, Scope
from shardline.models.nn.ops import AttentionWeights, Ops, Tensor
from shardline.models.nn.spec import AttentionSpec, CrossAttentionSpec, IndexerSpec, LatentSpec
from shardline.models.nn.weights import Source, Weight
from shardline.models.position_buckets import NUM_BUCKETS
from shardline.models.sharding import Axis


class SelfAttention(Layer):
    def __init__(self, scope: Scope, spec: AttentionSpec, reads: Axis | None = None) -> None:
        """`reads` is the axis of its input, if that is not as wide as the hidden states."""
        config, names, head = scope.config, scope.names, Axis(spec.head_size)
        queries = Axis.heads(config.num_heads, spec.head_size, spec.num_kv_heads)
        keys = Axis.heads(spec.num_kv_heads, spec.head_size)
        query = Band(names.query, queries, config.num_heads if config.gates_attention else 1)
        modules = [query] * (1 + config.gates_attention) + [Band(names.key, keys), Band(names.value, keys)]
        of_queries, *of_gate, of_keys, of_values = scope.bands(modules, reads or scope.hidden)
        of_kv = [] if spec.shares_kv else [of_keys, of_keys if spec.keys_are_values else of_values]
        self.qkv = scope.fused([of_queries, *of_kv, *of_gate], config.qkv_bias)
        if config.lacks_key_bias:
            self.qkv = _without_key_bias(self.qkv)
        query_norm = scope.named(names.query_norm, "query_norm") if spec.norms_values else names.query_norm
        if (query_norm or names.key_norm) and config.norm != "rms":
            raise InputError(f"The norms on heads must be RMS norms, and {config.architecture} has layer norms.")
        self.query_scale = scope.norm(query_norm, head).scale if query_norm else None
        self.key_scale = scope.norm(names.key_norm, head).scale if names.key_norm and of_kv else None
        each_head = Axis.heads(config.num_heads, 1, spec.num_kv_heads)
        self.sinks = scope.tensor(scope.named(names.sinks, "sinks"), each_head) if config.has_sinks else None
        self.position_bias = None
        if config.has_position_buckets:
            if self.query_scale or self.key_scale or self.sinks or spec.is_gated:
                raise InputError("Attention with a bias by relative position can have no head norms, sinks or gates.")
            name = f"{scope.named(names.position_buckets, 'position_buckets')}.weight"
            table = Source(name, (each_head, Axis(NUM_BUCKETS)), is_transposed=True, is_table=True)
            self.position_bias = Weight((table,))
        self.indexer = BlockIndexer(scope, spec.indexer) if spec.indexer else None
        self.output = scope.linear(names.attention_output, scope.hidden, queries, config.output_bias)
        self.spec = spec

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        qkv, weights = self.qkv(ops, x), AttentionWeights(self.query_scale, self.key_scale, self.sinks)
        if self.position_bias:
            mixed = ops.bucketed_attention(qkv, self.spec, self.position_bias)
        else:
            mixed = ops.attention(qkv, self.spec, weights, self.indexer(ops, x) if self.indexer else None)
        return self.output(ops, mixed, residual)

    def key_bias(self) -> Weight | None:
        return Weight((self.qkv.bias.sources[1],)) if self.qkv.bias and not self.spec.shares_kv else None


class CrossAttention(Layer):
    """Attention to the encoder's output. The encoder applies `to_keys_and_values`, once for each input."""

    def __init__(self, scope: Scope, layer: int) -> None:
        config, names = scope.config, scope.named(scope.names.cross_attention, "cross_attention")
        heads = Axis.heads(config.num_heads, config.head_size)
        self.query = scope.linear(names.query, heads, scope.hidden, config.qkv_bias)
        bands = scope.bands([Band(names.key, heads), Band(names.value, heads)], scope.hidden)
        fused = scope.fused(bands, config.qkv_bias)
        self.to_keys_and_values = _without_key_bias(fused) if config.lacks_key_bias else fused
        self.output = scope.linear(names.output, scope.hidden, heads, config.output_bias)
        self.spec = CrossAttentionSpec(layer, config.attention_scale or config.head_size**-0.5, config.head_size)

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        return self.output(ops, ops.cross_attention(self.query(ops, x), self.spec), residual)


def _without_key_bias(linear: Linear) -> Linear:
    """Takes a projection that ends with keys and values."""
    assert linear.bias is not None
    *of_queries, _, of_values = linear.bias.sources
    return replace(linear, bias=Weight((*of_queries, replace(of_values, is_blank=True), of_values)))


class LatentAttention(Layer):
    """All heads read one latent vector. So ranks that split the heads each compute and cache all of it."""

    def __init__(self, scope: Scope, spec: LatentSpec, latent: Latent) -> None:
        config, names = scope.config, scope.named(scope.names.latent, "latent")
        queries, compressed = Axis.heads(config.num_heads, spec.head_size), Axis(spec.kv_rank)
        of_norms = replace(config, norm_eps=latent.norm_eps)
        if latent.query_rank:
            query_input = Axis(latent.query_rank)
            self.query_down = scope.linear(names.query_down, query_input, scope.hidden, config.qkv_bias)
            self.query_norm: Norm | None = Norm(of_norms, scope.prefix + names.query_norm, query_input)
            self.query = scope.linear(names.query_up, queries, query_input)
        else:
            query_input, self.query_norm = scope.hidden, None
            self.query = scope.linear(scope.names.query, queries, query_input)
        modules = [Band(names.kv_down, compressed), Band(names.kv_down, Axis(spec.rope_size))]
        self.latent, self.rope_key = (
            scope.fused([each], config.qkv_bias) for each in scope.bands(modules, scope.hidden)
        )
        self.latent_norm = Norm(of_norms, scope.prefix + names.kv_norm, compressed)
        expanded = Axis.heads(config.num_heads, spec.head_size - spec.rope_size + spec.value_size)
        self.up = scope.tensor(f"{names.kv_up}.weight", expanded, compressed)
        self.indexer = TokenIndexer(scope, spec.indexer, query_input) if spec.indexer else None
        values = Axis.heads(config.num_heads, spec.value_size)
        self.output = scope.linear(scope.names.attention_output, scope.hidden, values, config.output_bias)
        self.spec = spec

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None = None) -> Tensor:
        query_input = self.query_norm(ops, self.query_down(ops, x)) if self.query_norm else x
        queries, latent = self.query(ops, query_input), self.latent_norm(ops, self.latent(ops, x))
        selected = self.indexer(ops, x, query_input) if self.indexer else None
        mixed = ops.latent_attention(queries, latent, self.rope_key(ops, x), self.up, self.spec, selected)
        return self.output(ops, mixed, residual)


class DataParallelAttention(Layer):
    """Ranks split the requests instead of the heads. The all-reduce that would join the heads joins the rows."""

    def __init__(self, attention: LatentAttention) -> None:
        self.attention = attention

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> Tensor:
        joined = ops.all_reduce(ops.on_own_rows(self.attention, x))
        return joined if residual is None else ops.add(joined, residual)


class TokenIndexer(Layer):
    """DeepSeek's indexer. Every rank computes all of it."""

    NORM_EPS = 1e-6

    def __init__(self, scope: Scope, spec: IndexerSpec, query_input: Axis) -> None:
        names = scope.named(scope.names.indexer, "indexer")
        num_heads, head = spec.indexer.num_heads, Axis(spec.indexer.head_size)
        self.query = scope.linear(names.query, Axis(num_heads * head.size), query_input)
        self.key = scope.linear(names.key, head, scope.hidden)
        of_norm = replace(scope.config, norm="layer", norm_eps=self.NORM_EPS)
        self.key_norm = Norm(of_norm, scope.prefix + names.key_norm, head)
        self.head_weights = scope.linear(scope.named(names.head_weights, "head_weights"), Axis(num_heads), scope.hidden)
        self.spec = spec

    def __call__(self, ops: Ops[Tensor], x: Tensor, query_input: Tensor) -> Tensor:
        key = self.key_norm(ops, self.key(ops, x))
        return ops.select_tokens(self.query(ops, query_input), key, self.head_weights(ops, x), self.spec)


class BlockIndexer(Layer):
    """Qwen's indexer. Every rank computes all of it."""

    def __init__(self, scope: Scope, spec: IndexerSpec) -> None:
        names, head = scope.named(scope.names.indexer, "indexer"), Axis(spec.indexer.head_size)
        modules = [Band(names.query, Axis(spec.indexer.num_heads * head.size)), Band(names.key, head)]
        self.query, self.key = (scope.fused([each]) for each in scope.bands(modules, scope.hidden))
        self.query_norm = scope.norm(scope.named(names.query_norm, "query_norm"), head)
        self.key_norm = scope.norm(names.key_norm, head)
        self.spec = spec

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        queries = self.query_norm.by_group(ops, self.query(ops, x), self.spec.indexer.head_size)
        return ops.select_blocks(queries, self.key(ops, x), self.key_norm.scale, self.key_norm.eps, self.spec)
