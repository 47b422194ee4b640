"""Times a recurrent layer from its convolution to its gated norm, at three models' shapes. Needs a GPU.

python benchmarks/kernels/recurrent.py
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from bench import LAYERS, Bench, shard_of

from shardline.models.arrays import cdiv
from shardline.models.config import DeltaNet, Mamba
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import RecurrentSpec, layer_spec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Enqueue
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.recurrent import random_recurrent_weights
from shardline.workers.step_plan import StepPlan

MAX_REQUESTS, MAX_TOKENS = 256, 4096
# The numbers of attention layers and their KV heads decide how a state is cut into pieces.
MODELS = {
    "Qwen3.6-35B-A3B": (DeltaNet(tuple(range(30)), 16, 32, 128, 128, 4), 40, 2, 256),
    "Qwen3.8-27B": (DeltaNet(tuple(range(48)), 16, 48, 128, 128, 4), 64, 4, 256),
    "Nemotron-3.5-Lightning": (Mamba(tuple(range(23)), 8, 64, 128, 64, 4), 29, 2, 128),
}


def hybrid_shard(mixer: DeltaNet | Mamba, num_layers: int, num_kv_heads: int, head_size: int) -> ModelShard:
    config = replace(shard_of("llama-3.1-8b").config, num_layers=num_layers, num_kv_heads=num_kv_heads)
    config = replace(config, delta_net=mixer) if isinstance(mixer, DeltaNet) else replace(config, mamba=mixer)
    return ModelShard.whole(replace(config, head_size=head_size))


class RecurrentBench(Bench):
    def __init__(self, shard: ModelShard) -> None:
        super().__init__(shard)
        spec = layer_spec(shard.config, 0).mixer
        assert isinstance(spec, RecurrentSpec)
        self.spec, self._is_delta = spec, shard.config.delta_net is not None
        self.section = pool_layout(shard, self.context.target.settings).places[CacheKey(0)].section
        self.state_blocks = cdiv(self.section.spec.head_size, self.section.size)
        self._weights_of_layer = random_recurrent_weights(self, spec, self._is_delta)
        num_heads = spec.num_groups * spec.heads_per_group
        width = num_heads * spec.value_size
        inputs = 2 * (spec.num_groups * spec.key_size + width) + (0 if self._is_delta else num_heads)
        self._x, self._rates, self._output = (
            self.value(self.normal(MAX_TOKENS, each)) for each in (inputs, 2 * num_heads, width)
        )

    def open_cache(self) -> None:
        shard, settings = replace(self.shard, layers=range(LAYERS)), self.context.target.settings
        self.context.pool = PoolMemory(self.gpu, shard, settings, MAX_REQUESTS * self.state_blocks)

    def send(self, lengths: Sequence[int], bucket: int) -> None:
        """Every entry goes on from a state, whose blocks are scattered."""
        slots, places = np.arange(len(lengths), dtype=np.int32), np.indices((len(lengths), self.state_blocks))
        blocks = np.random.default_rng(0).permutation(places[0].size)
        new_blocks = np.stack([np.full_like(blocks, self.section.group), *places.reshape(2, -1), blocks], axis=1)
        entries = slots, np.ones_like(slots), np.array(lengths, np.int32)
        self._step.send_inputs(StepPlan(*entries, np.zeros(sum(lengths), np.int32), slots, bucket, (), new_blocks))

    def layer(self, number: int, bucket: int) -> Enqueue:
        arguments = self._x, self._weights_of_layer, replace(self.spec, layer=number), 1e-6
        if self._is_delta:
            return self.bind(Operation("delta_rule", (*arguments, self._rates, "silu"), self._output), bucket)
        return self.bind(Operation("selective_scan", arguments, self._output), bucket)

    def seconds(self, lengths: Sequence[int]) -> float:
        self.send(lengths, sum(lengths))
        return self.time([self.layer(number, sum(lengths)) for number in range(LAYERS)])


def main() -> None:
    for name, shape in MODELS.items():
        bench = RecurrentBench(hybrid_shard(*shape))
        bench.open_cache()
        for requests in (1, 32, MAX_REQUESTS):
            seconds = bench.seconds([1] * requests)
            rate = requests * 2 * bench.spec.num_groups * bench.section.spec.head_size * 4 / seconds / 1e12
            print(f"{name}, {requests} decodes: {seconds * 1e6:.1f} us, {rate:.2f} TB/s of states")
        for runs, length in ((1, 128), (1, 4096), (4, 1024), (32, 128)):
            print(f"{name}, {runs} x {length} tokens: {bench.seconds([length] * runs) * 1e6:.1f} us")
        print(f"{name}, 255 decodes and 1,025 tokens: {bench.seconds([1] * 255 + [1025]) * 1e6:.1f} us")
        bench.gpu.close()


if __name__ == "__main__":
    main()
