"""Records a model's operations, and cuts them into subgraphs at every one that is not dense."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from shardline.models.arrays import round_up
from shardline.models.checkpoint.task import HOW_TO_GENERATE
from shardline.models.errors import InputError
from shardline.models.layer_configs import Activation
from shardline.models.nn.decoder import Decoder
from shardline.models.nn.ops import (
    AttentionWeights,
    ExpertVectors,
    Key,
    Ops,
    Projection,
    RecurrentWeights,
    SharedProjections,
)
from shardline.models.nn.spec import (
    AttentionSpec,
    CrossAttentionSpec,
    IndexerSpec,
    LatentSpec,
    MoESpec,
    NgramSpec,
    RecurrentSpec,
)
from shardline.models.nn.weights import Weight
from shardline.models.quantization.policy import Formats
from shardline.models.sharding import Axis, ModelShard
from shardline.workers.backends.cuda.graph.ir import (
    OPERAND_TUPLES,
    Operand,
    Operation,
    Parameter,
    Program,
    SubgraphCall,
    Value,
    cut,
)

WHOLE_TEXT_OPERATIONS = {"embed", "look_up", "attention", "bucketed_attention", "all_reduce"}


class Recorder:
    """Implements Ops by noting each operation. It computes nothing."""

    def __init__(self, shard: ModelShard, formats: Formats) -> None:
        self._shard, self._formats = shard, formats
        self.operations: list[Operation] = []
        self.parameters: dict[Weight, Parameter] = {}
        self._looked_up: dict[tuple[Weight, Key], Value] = {}

    def linear(self, x: Value, projection: Projection[Value], activation: Activation | None = None) -> Value:
        return self._record("linear", projection.weight.shape(self._shard)[0], x, projection, activation)

    def gated_linear(self, x: Value, gate: Projection[Value], up: Projection[Value], activation: Activation) -> Value:
        return self._record("gated_linear", up.weight.shape(self._shard)[0], x, gate, up, activation)

    def norm(self, x: Value, scale: Weight, bias: Weight | None, eps: float, addend: Value | None = None) -> Value:
        return self._record("norm", x.width, x, scale, bias, eps, addend)

    def add(self, x: Value, addend: Value | None, bias: Weight | None = None) -> Value:
        return self._record("add", x.width, x, addend, bias)

    def multiply(self, x: Value, factor: Value) -> Value:
        return self._record("multiply", x.width, x, factor)

    def scale(self, x: Value, multiplier: float) -> Value:
        return self._record("scale", x.width, x, multiplier)

    def scale_by(self, x: Value, multiplier: Weight) -> Value:
        return self._record("scale_by", x.width, x, multiplier)

    def group_norm(self, x: Value, scale: Weight, size: int, eps: float) -> Value:
        return self._record("group_norm", x.width, x, scale, size, eps)

    def centre(self, x: Value) -> Value:
        return self._record("centre", x.width, x)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._record("soft_cap", x.width, x, cap)

    def columns(self, x: Value, span: range) -> Value:
        return self._record("columns", len(span), x, span)

    def join(self, *parts: Value) -> Value:
        return self._record("join", sum(part.width for part in parts), *parts)

    def read_streams(self, streams: Value, gates: Value, count: int) -> Value:
        return self._record("read_streams", streams.width // count, streams, gates, count)

    def write_streams(self, x: Value, gates: Value | None, count: int) -> Value:
        return self._record("write_streams", x.width * count, x, gates, count)

    def match_streams(self, queries: Value, keys: Value, size: int) -> Value:
        return self._record("match_streams", queries.width, queries, keys, size)

    def embed(self, table: Weight) -> Value:
        return self._record("embed", table.shape(self._shard)[1], table)

    def merge_media(self, x: Value, part: int) -> Value:
        return self._record("merge_media", x.width, x, part)

    def embed_ngrams(self, table: Weight, spec: NgramSpec) -> Value:
        return self._record("embed_ngrams", len(spec.table.head_rows) * spec.table.head_size, table, spec)

    def dilated_conv(self, x: Value, taps: Weight, spec: NgramSpec) -> Value:
        return self._record("dilated_conv", x.width, x, taps, spec)

    def look_up(self, table: Weight, key: Key) -> Value:
        if (table, key) not in self._looked_up:
            self._looked_up[table, key] = self._record("look_up", table.shape(self._shard)[1], table, key)
        return self._looked_up[table, key]

    def attention(
        self, qkv: Value, spec: AttentionSpec, weights: AttentionWeights, selected: Value | None = None
    ) -> Value:
        width = self._shard.width(Axis.heads(self._shard.config.num_heads, spec.head_size, spec.num_kv_heads))
        return self._record("attention", width, qkv, spec, weights, selected)

    def bucketed_attention(self, qkv: Value, spec: AttentionSpec, bias: Weight) -> Value:
        return self._record("bucketed_attention", len(self._shard.heads) * spec.head_size, qkv, spec, bias)

    def cross_attention(self, queries: Value, spec: CrossAttentionSpec) -> Value:
        return self._record("cross_attention", queries.width, queries, spec)

    def latent_attention(
        self, queries: Value, latent: Value, rope_key: Value, up: Weight, spec: LatentSpec, selected: Value | None
    ) -> Value:
        width = len(self._shard.heads) * spec.value_size
        return self._record("latent_attention", width, queries, latent, rope_key, up, spec, selected)

    def select_tokens(self, queries: Value, key: Value, head_weights: Value, spec: IndexerSpec) -> Value:
        return self._record("select_tokens", selection_width(spec), queries, key, head_weights, spec)

    def select_blocks(self, queries: Value, key: Value, key_scale: Weight, eps: float, spec: IndexerSpec) -> Value:
        return self._record("select_blocks", selection_width(spec), queries, key, key_scale, eps, spec)

    def delta_rule(
        self,
        x: Value,
        weights: RecurrentWeights,
        spec: RecurrentSpec,
        eps: float,
        rates: Value,
        gate: Activation,
        to_rates: Weight | None = None,
    ) -> Value:
        return self._record("delta_rule", self._recurrent_width(spec), x, weights, spec, eps, rates, gate, to_rates)

    def selective_scan(self, x: Value, weights: RecurrentWeights, spec: RecurrentSpec, eps: float) -> Value:
        return self._record("selective_scan", self._recurrent_width(spec), x, weights, spec, eps)

    def moe(
        self,
        x: Value,
        scores: Value,
        gate_up: Weight,
        down: Weight,
        spec: MoESpec,
        vectors: ExpertVectors | None = None,
        shared: SharedProjections[Value] | None = None,
    ) -> Value:
        return self._record("moe", x.width, x, scores, gate_up, down, spec, vectors, shared)

    def lora(self, x: Value, weight: Weight, addend: Value | None) -> Value:
        return self._record("lora", weight.shape(self._shard)[0], x, weight, addend)

    def have_one_format(self, first: Weight, second: Weight) -> bool:
        return self._formats[first] == self._formats[second]

    def all_reduce(self, x: Value) -> Value:
        return x if self._shard.mapping.layout.tp == 1 else self._record("all_reduce", x.width, x)

    def on_own_rows(self, layer: Callable[[Ops[Value], Value], Value], x: Value) -> Value:
        return self._record("place_own_rows", x.width, layer(self, self._record("take_own_rows", x.width, x)))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"No GPU kernel can run {name}.")

    def program(self, inputs: Sequence[Value], outputs: Sequence[Value], part: Sequence[Operation] = ()) -> Program:
        """Cuts what it has recorded into subgraphs, or else a `part` of that.

        Look-ups read no activation, and go first, where they cut none.
        """
        ordered = sorted(part or self.operations, key=lambda operation: operation.name != "look_up")
        runs = [list(run) for _, run in groupby(ordered, lambda each: None if each.is_dense else each.result)]
        calls: list[SubgraphCall] = []
        read_later: set[Operand] = set(outputs)
        for run in reversed(runs):
            calls.append(cut(run, read_later))
            read_later.update(calls[-1].inputs)
        weights = {parameter: weight for weight, parameter in self.parameters.items()}
        return Program(tuple(inputs), tuple(reversed(calls)), tuple(outputs), weights)

    def _recurrent_width(self, spec: RecurrentSpec) -> int:
        return len(self._shard.own_heads(spec.num_groups)) * spec.heads_per_group * spec.value_size

    def _record(self, name: str, width: int, *arguments: object) -> Value:
        result = Value(len(self.operations) + 1, width)
        self.operations.append(Operation(name, tuple(map(self._operand, arguments)), result))
        return result

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, OPERAND_TUPLES):
            return type(argument)(*map(self._operand, argument))
        if not isinstance(argument, Weight):
            return argument
        parameter = Parameter(len(self.parameters), argument.shape(self._shard), self._formats[argument])
        return self.parameters.setdefault(argument, parameter)


def selection_width(spec: IndexerSpec) -> int:
    """Returns the width of a value that holds positions. Each is an int32, and so takes two columns."""
    return 2 * round_up(spec.indexer.budget + spec.indexer.block_size - 1, 4)


def trace(shard: ModelShard, formats: Formats, function: Callable[[Ops[Value], Any], Value]) -> Program:
    """Traces `function`, which is given the previous stage's hidden states, or None on the first stage."""
    recorder, received = Recorder(shard, formats), _received(shard)
    output = function(recorder, received)
    if shard.config.task != "generate":
        _check_whole_text_operations(recorder.operations)
    return recorder.program([received] if received else [], [output])


def _check_whole_text_operations(operations: Sequence[Operation]) -> None:
    """The other operations' kernels read a generating step's inputs and cache, which a step of whole texts lacks."""
    if others := {each.name for each in operations if not each.is_dense} - WHOLE_TEXT_OPERATIONS:
        raise InputError(
            f"No GPU kernel can run this model's {' or '.join(sorted(others))} when it embeds or reranks. "
            f"Use --device cpu. {HOW_TO_GENERATE}"
        )


def trace_decoder(decoder: Decoder, formats: Formats) -> tuple[Program, Program | None]:
    """Returns the forward pass and, on the last stage, the head.

    Nothing attends to what follows the last attention or all-reduce. So that joins the head, which computes only the
    rows that need logits. A draft head reads features of every row, so those are the forward pass's last output.
    """
    shard = decoder.shard
    if not shard.mapping.is_last_stage:
        return trace(shard, formats, decoder.forward), None
    recorder, received = Recorder(shard, formats), _received(shard)
    if decoder.draft_head:
        hidden, *features = decoder.forward_with_features(recorder, received)
    else:
        hidden, features = decoder.forward(recorder, received), []
    logits, operations = decoder.logits(recorder, hidden), recorder.operations
    end = max(index for index, each in enumerate(operations, 1) if not each.is_dense)
    body = [*operations[:end], *needed_for(features, operations[end:])]
    last = cut([each for each in operations[end:] if each not in body[end:]], [logits])
    forward = recorder.program([received] if received else [], [*last.inputs, *features], body)
    return forward, forward.part([last])


def needed_for(values: Iterable[Value], operations: Sequence[Operation]) -> list[Operation]:
    """Returns the operations that these values depend on, in their order."""
    needed: set[Operand] = set(values)
    for operation in reversed(operations):
        if operation.result in needed:
            needed.update(operation.operands)
    return [each for each in operations if each.result in needed]


def _received(shard: ModelShard) -> Value | None:
    return None if shard.mapping.is_first_stage else Value(0, shard.received_size)
