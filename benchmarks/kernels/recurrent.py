"""Times a recurrent layer from its rates and convolution to its gated norm, at three models' shapes. Needs a GPU.

python benchmarks/kernels/recurrent.py
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from bench import LAYERS, Bench, shard_of

from shardline.models.arrays import cdiv
from shardline.models.layer_configs import Mamba
from shardline.models.nn.cache_groups import cache_groups
from shardline.models.nn.cache_spec import CacheKey
from shardline.models.nn.spec import MAX_DEFERRED, RecurrentSpec, layer_spec
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.graph.launch import Enqueue
from shardline.workers.backends.cuda.graph.schedule import in_order
from shardline.workers.backends.cuda.kv.memory import PoolMemory
from shardline.workers.backends.cuda.kv.spans import pool_layout
from shardline.workers.backends.cuda.self_check.recurrent import random_recurrent_weights
from shardline.workers.step_plan import StepPlan

MAX_TOKENS, GUESSES, REPEATS = 4096, 3, 9


def shards() -> dict[str, ModelShard]:
    """The numbers of attention layers and their KV heads decide how a state is cut into pieces."""
    mamba = Mamba(tuple(range(23)), 8, 64, 128, 64, 4)
    nemotron = replace(shard_of("llama-3.1-8b").config, num_layers=29, num_kv_heads=2, mamba=mamba)
    return {
        "Qwen3.6-35B-A3B": shard_of("qwen3.6-35b-a3b-fp8"),
        "Qwen3.8-27B": shard_of("qwen3.8-27b-fp8"),
        "Nemotron-3.5-Lightning": ModelShard.whole(nemotron),
    }


class RecurrentBench(Bench):
    def __init__(self, shard: ModelShard, max_requests: int) -> None:
        super().__init__(shard)
        spec = layer_spec(shard.config, 0).mixer
        assert isinstance(spec, RecurrentSpec)
        self.spec, self._is_delta = spec, shard.config.delta_net is not None
        self._layers = [key.layer for key in cache_groups(shard.config).states[0].keys[:LAYERS]]
        self.section = pool_layout(shard, self.context.target.settings).places[CacheKey(0)].section
        self.state_blocks = cdiv(self.section.spec.head_size, self.section.size)
        self._weights_of_layer = random_recurrent_weights(self, spec, self._is_delta)
        num_heads = spec.num_groups * spec.heads_per_group
        width = num_heads * spec.value_size
        inputs = 2 * (spec.num_groups * spec.key_size + width) + (0 if self._is_delta else num_heads)
        hidden_size = shard.config.hidden_size
        self._x, self._hidden, self._output = (
            self.value(self.normal(MAX_TOKENS, each)) for each in (inputs, hidden_size, width)
        )
        self._to_rates = self.weight(self.normal(2 * num_heads, hidden_size, spread=hidden_size**-0.5))
        self.context.pool = PoolMemory(self.gpu, shard, self.context.target.settings, max_requests * self.state_blocks)

    def send(self, lengths: Sequence[int], start: int, guesses: int) -> None:
        """Every entry goes on from a state, whose blocks are scattered."""
        slots, places = np.arange(len(lengths), dtype=np.int32), np.indices((len(lengths), self.state_blocks))
        blocks = np.random.default_rng(0).permutation(places[0].size)
        new_blocks = np.stack([np.full_like(blocks, self.section.group), *places.reshape(2, -1), blocks], axis=1)
        entries = slots, np.full_like(slots, start), np.array(lengths, np.int32)
        token_ids = np.zeros(sum(lengths), np.int32)
        plan = StepPlan(*entries, token_ids, slots[:0], len(token_ids), (), new_blocks)
        self._step.send_inputs(replace(plan, num_guesses=np.full_like(slots, guesses)))

    def layer(self, number: int, bucket: int) -> Enqueue:
        arguments = self._x, self._weights_of_layer, replace(self.spec, layer=number), 1e-6
        if self._is_delta:
            return self.bind(
                Operation("delta_rule", (*arguments, self._hidden, "silu", self._to_rates), self._output), bucket
            )
        return self.bind(Operation("selective_scan", arguments, self._output), bucket)

    def seconds(self, lengths: Sequence[int], guesses: int = 0, accepted: int = 0) -> float:
        """Returns the mean over a cycle of positions, since only some of them write the matrices."""
        stream, times = self.context.stream, np.empty((REPEATS, MAX_DEFERRED + 1))
        graph = stream.capture(in_order([self.layer(number, sum(lengths)) for number in self._layers]))
        for step in range(times.size):
            self.send(lengths, (step + 1) * (1 + accepted), guesses)
            times.flat[step] = stream.time(graph)
        return float(np.median(times, axis=0).mean()) / LAYERS


def time_plain(name: str, shard: ModelShard) -> None:
    bench = RecurrentBench(shard, max_requests=256)
    for requests in (1, 32, 256):
        print(f"{name}, {requests} decodes: {bench.seconds([1] * requests) * 1e6:.1f} us")
    for runs, length in ((1, 128), (1, 4096), (4, 1024), (32, 128)):
        print(f"{name}, {runs} x {length} tokens: {bench.seconds([length] * runs) * 1e6:.1f} us")
    print(f"{name}, 255 decodes and 1,025 tokens: {bench.seconds([1] * 255 + [1025]) * 1e6:.1f} us")
    bench.gpu.close()


def time_speculating(name: str, shard: ModelShard) -> None:
    bench = RecurrentBench(ModelShard.whole(replace(shard.config, max_guesses=GUESSES)), max_requests=256)
    for requests in (1, 32, 256):
        print(f"{name} with room for guesses, {requests} decodes: {bench.seconds([1] * requests) * 1e6:.1f} us")
    for requests, accepted in product((1, 32), (0, 2, GUESSES)):
        seconds = bench.seconds([1 + GUESSES] * requests, GUESSES, accepted)
        print(f"{name}, {requests} decodes with {GUESSES} guesses, of which {accepted} hold: {seconds * 1e6:.1f} us")
    bench.gpu.close()


def main() -> None:
    for name, shard in shards().items():
        time_plain(name, shard)
        time_speculating(name, shard)


if __name__ == "__main__":
    main()
