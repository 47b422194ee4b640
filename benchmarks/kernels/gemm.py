"""Times the matmuls of a layer of Qwen3-14B with weights in each format. Needs a GPU.

python benchmarks/kernels/gemm.py [FORMAT ...]
"""

import sys

from bench import LAYERS, Bench, shard_of

from shardline.models.nn.ops import Projection
from shardline.models.quantization.formats import FP8_PER_ROW, MXFP4, NVFP4, Dense, Int4, Shape, WeightFormat
from shardline.models.quantization.gpu_formats import Gpu4Bit, GpuFp8Block
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.weights import make_up

FORMATS: dict[str, WeightFormat] = {
    "bf16": Dense("bfloat16"),
    "fp8": FP8_PER_ROW,
    "block-fp8": GpuFp8Block(128, 128),
    "awq": Gpu4Bit(Int4(128, "bfloat16", has_zeros=True, has_order=False)),
    "mxfp4": Gpu4Bit(MXFP4),
    "nvfp4": Gpu4Bit(NVFP4),
}
MATMULS = {"qkv": (1, 7168, 5120), "o": (1, 5120, 5120), "gate and up": (2, 17408, 5120), "down": (1, 5120, 17408)}
"""The number of weights that one operation takes, and their shape."""
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)


class GemmBench(Bench):
    def operations(self, format: WeightFormat, count: int, rows: int, width: int) -> list[Operation]:
        """Returns one matmul for each layer. They have one input and one output."""
        x, result = self._activations(width), self._activations(rows)
        name, activation = ("gated_linear", "silu") if count == 2 else ("linear", None)
        weights = ([self._matrix(format, (rows, width)) for _ in range(count)] for _ in range(LAYERS))
        return [Operation(name, (x, *map(Projection, each), activation), result) for each in weights]

    def _activations(self, width: int) -> Value:
        value = Value(len(self.tensors), width)
        self.tensors[value] = {"data": self.filled(max(TOKENS) * width, 1.0)}
        return value

    def _matrix(self, format: WeightFormat, shape: Shape) -> Parameter:
        parameter = Parameter(len(self.tensors), shape, format)
        self.tensors[parameter] = {
            role: self.gpu.allocate(each.num_bytes) for role, each in format.parts(shape).items()
        }
        make_up(self.context, self.tensors[parameter], format, shape, parameter.number, 0.0, 0.02)
        return parameter


def time_format(name: str) -> None:
    bench, format = GemmBench(shard_of("qwen3-14b-awq")), FORMATS[name]
    layers = {matmul: bench.operations(format, *sizes) for matmul, sizes in MATMULS.items()}
    shapes = [(count * rows, width) for count, rows, width in MATMULS.values()]
    elements = sum(rows * width for rows, width in shapes)
    read = sum(part.num_bytes for shape in shapes for part in format.parts(shape).values())
    for tokens in TOKENS:
        seconds = {matmul: bench.time([bench.bind(each, tokens) for each in own]) for matmul, own in layers.items()}
        total, shares = sum(seconds.values()), ", ".join(f"{key} {each * 1e6:.1f}" for key, each in seconds.items())
        rates = f"{read / total / 1e12:.2f} TB/s of weights, {2 * tokens * elements / total / 1e12:.0f} TFLOP/s"
        print(f"{name}, {tokens} tokens: {total * 1e6:.1f} us ({shares}), {rates}")
    bench.gpu.close()


if __name__ == "__main__":
    for each in sys.argv[1:] or FORMATS:
        time_format(each)
