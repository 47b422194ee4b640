"""Times experts at Qwen3-30B-A3B's shapes. Needs a GPU.

python benchmarks/kernels/experts.py
"""

import numpy as np
from bench import LAYERS, Bench, shard_of

from shardline.models.arrays import Ints
from shardline.models.nn.spec import layer_spec
from shardline.models.quantization.formats import Dense
from shardline.workers.backends.cpu.experts import route
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter
from shardline.workers.requests import SamplingParams

MIXTURE = shard_of("qwen3-30b-a3b")
EXPERT_ELEMENTS = MIXTURE.config.hidden_size * len(MIXTURE.expert_intermediate)
"""In each of an expert's three matrices."""


class ExpertsBench(Bench):
    def experts(self, tokens: int) -> tuple[float, Ints]:
        """Returns the seconds for one layer, with routing and the sum, and the experts that random scores chose."""
        spec, hidden, inner = (
            layer_spec(MIXTURE.config, 0).mlp,
            MIXTURE.config.hidden_size,
            len(MIXTURE.expert_intermediate),
        )
        scores, count = self.normal(tokens, len(MIXTURE.experts)), len(MIXTURE.experts)
        x, on_device, output = (
            self.value(each) for each in (self.normal(tokens, hidden), scores, np.zeros((tokens, hidden)))
        )
        self.begin(1, 0, tokens, SamplingParams())
        weights = (
            (self._matrix(2 * count * inner, hidden), self._matrix(count * hidden, inner)) for _ in range(LAYERS)
        )
        seconds = self.time(
            [self.bind(Operation("moe", (x, on_device, *each, spec), output), tokens) for each in weights]
        )
        return seconds, route(scores, spec)[0]

    def _matrix(self, rows: int, width: int) -> Parameter:
        parameter = Parameter(len(self.tensors), (rows, width), Dense("bfloat16"))
        self.tensors[parameter] = {"data": self.filled(rows * width, 0.02)}
        return parameter


def main() -> None:
    bench = ExpertsBench(MIXTURE)
    for tokens in (1, 32, 256, 4096):
        seconds, chosen = bench.experts(tokens)
        read, operations = len(np.unique(chosen)) * 6 * EXPERT_ELEMENTS, chosen.size * 6 * EXPERT_ELEMENTS
        rates = f"{read / seconds / 1e12:.2f} TB/s of weights, {operations / seconds / 1e12:.0f} TFLOP/s"
        print(f"experts, {tokens} tokens: {seconds * 1e6:.1f} us, {rates}")


if __name__ == "__main__":
    main()
