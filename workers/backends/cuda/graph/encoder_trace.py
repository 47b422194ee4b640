"""Records an encoder-decoder's encoder. What it does otherwise than the decoder is recorded under names of its own."""

from shardline.models.nn.input_encoder import TAPS, InputEncoder
from shardline.models.nn.ops import AttentionWeights
from shardline.models.nn.spec import AttentionSpec
from shardline.models.nn.weights import Weight
from shardline.models.quantization.policy import Formats
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Program, Value
from shardline.workers.backends.cuda.graph.trace import Recorder


class InputRecorder(Recorder):
    def read_frames(self, phase: int) -> Value:
        config = self._shard.config.encoder
        assert config is not None
        return self._record("read_frames", TAPS * config.num_mel_bins, phase)

    def join_taps(self, first: Value, second: Value) -> Value:
        return self._record("join_taps", TAPS * first.width, first, second)

    def read_table(self, table: Weight) -> Value:
        return self._record("read_table", table.shape(self._shard)[1], table)

    def embed(self, table: Weight) -> Value:
        return self._record("embed_input", table.shape(self._shard)[1], table)

    def attention(
        self, qkv: Value, spec: AttentionSpec, weights: AttentionWeights, selected: Value | None = None
    ) -> Value:
        return self._record("input_attention", qkv.width // 3, qkv, spec, None)

    def bucketed_attention(self, qkv: Value, spec: AttentionSpec, bias: Weight) -> Value:
        return self._record("input_attention", qkv.width // 3, qkv, spec, bias)


def trace_encoder(encoder: InputEncoder, shard: ModelShard, formats: Formats) -> Program:
    recorder = InputRecorder(shard, formats)
    return recorder.program((), encoder(recorder))
