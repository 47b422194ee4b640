"""Times one layer's experts, with routing and the sum, on each kernel that can run them. Needs a GPU.

    python benchmarks/kernels/experts.py [FOLDER] [--fp8]

The folder needs only a config.json, which also gives the weights' format. Weights and routing are random.
"""

import argparse
from pathlib import Path

import numpy as np
from bench import LAYERS, Bench

from shardline.models.nn.decoder import Decoder
from shardline.models.sharding import ModelShard
from shardline.workers.backends.cpu.experts import route
from shardline.workers.backends.cuda.graph.ir import Operand, Operation, Parameter
from shardline.workers.backends.cuda.graph.launch import Addresses, DeviceTensor, KernelChoice
from shardline.workers.backends.cuda.kernel_table import KERNEL_TABLE, select
from shardline.workers.backends.cuda.kernels.moe.operands import Mixture
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.weights import make_up
from shardline.workers.settings import ReplicaSettings

SIZES = (1, 4, 8, 16, 32, 64, 256, 1024, 4096)
WEIGHT_SETS = 2
"""Layers take these in turn, each with scores of its own, so none finds its experts in L2."""


class ExpertsBench(Bench):
    def __init__(self, shard: ModelShard, operation: Operation) -> None:
        super().__init__(shard)
        self.operation, self.mixture = operation, Mixture(operation, shard)
        operands = (*operation.operands, operation.result)
        sets = [{each: self._made_up(each) for each in operands} for _ in range(WEIGHT_SETS)]
        self._scores = [self.normal(max(SIZES), self.mixture.scores.width) for _ in range(LAYERS)]
        self._layers = [
            Addresses({**sets[layer % WEIGHT_SETS], self.mixture.scores: self.tensors[self.value(scores)]})
            for layer, scores in enumerate(self._scores)
        ]

    def seconds(self, row: KernelChoice, tokens: int) -> float:
        self.gpu.write(self.context.step.at["counts"], np.array([tokens], np.int32))
        (launch,) = row.lower(self.operation, self.context.target, tokens)
        return self.time([launch.bind(self.context, at) for at in self._layers])

    def work(self, tokens: int) -> tuple[float, float]:
        """Returns the bytes of the chosen experts' weights, and the floating-point operations."""
        mixture, matrices = self.mixture, [each.routed for each in self.mixture.matmuls]
        no_bias, count = np.zeros(mixture.scores.width, np.float32), len(mixture.own)
        chosen = np.mean([len(np.unique(route(each[:tokens], mixture.spec, no_bias)[0])) for each in self._scores])
        num_bytes = sum(part.num_bytes for each in matrices for part in each.format.parts(each.shape).values())
        elements = sum(rows * width for rows, width in (each.shape for each in matrices))
        used = float(chosen) + mixture.num_lists - count
        return used * num_bytes / count, 2 * tokens * mixture.places * elements / count

    def _made_up(self, operand: Operand) -> DeviceTensor:
        if not isinstance(operand, Parameter):
            return {"data": self.filled(max(SIZES) * operand.width, 1.0)}
        tensor = {role: self.gpu.allocate(part.num_bytes) for role, part in operand.format.parts(operand.shape).items()}
        make_up(self.context, tensor, operand.format, operand.shape, 0, 0.0, 0.02 * (len(operand.shape) > 1))
        return tensor


def first_mixture(folder: Path, is_fp8: bool) -> tuple[ModelShard, Operation]:
    settings = ReplicaSettings(str(folder), "cuda", random_weights=True, quantization="fp8" if is_fp8 else None)
    shard = ModelShard.whole(settings.open_checkpoint().config)
    subgraphs = programs_of(settings, Decoder(shard)).base.forward.program.subgraphs
    return shard, next(each for subgraph in subgraphs for each in subgraph.operations if each.name == "moe")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "qwen3-30b-a3b")
    parser.add_argument("--fp8", action="store_true", help="as with quantization: fp8")
    options = parser.parse_args()
    bench = ExpertsBench(*first_mixture(options.folder.resolve(), options.fp8))
    for tokens in SIZES:
        num_bytes, operations = bench.work(tokens)
        arguments = (bench.operation, bench.context.target, tokens)
        for row in (each for each in KERNEL_TABLE["moe"] if not each.refusal(*arguments)):
            seconds, mark = bench.seconds(row, tokens), ", which serves" if row is select(*arguments) else ""
            rates = f"{num_bytes / seconds / 1e12:.2f} TB/s of weights, {operations / seconds / 1e12:.0f} TFLOP/s"
            print(f"{tokens} tokens, {row.name}{mark}: {seconds * 1e6:.1f} us, {rates}")


if __name__ == "__main__":
    main()
