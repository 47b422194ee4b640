"""`moe` operations that exist only as shapes, in every format and with every option."""

from dataclasses import replace

from shardline.models.layer_configs import Experts, SigmoidRouter, SwigluClamp
from shardline.models.nn.ops import ExpertVectors, SharedProjections
from shardline.models.nn.spec import MoESpec
from shardline.models.quantization.formats import FP8_PER_ROW, MXFP4, NVFP4, Dense, Int4
from shardline.models.quantization.gpu_formats import Gpu4Bit, GpuFp8Block
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from tests.support.checkpoints.shapes import SMALL

BF16, F16, WHOLE, BY_EXPERT = Dense("bfloat16"), Dense("float16"), Layout(), Layout(2, 1, True)
CLAMPED = {"has_bias": True, "clamp": SwigluClamp(1.5, 1.702)}
SHARED = {"shared_size": 1, "gates_shared": True}


def mixture(count, per_token, hidden, inner, format, dtype="bfloat16", layout=WHOLE, activation="silu", **options):
    """Returns the last rank's shard, its dtype and its operation. A pair of formats is for the two matmuls."""
    experts = Experts(count, per_token, inner, (0,), **options)
    config = replace(SMALL, architecture="MixtralForCausalLM", hidden_size=hidden, experts=experts)
    shard = ModelShard.of(config, layout.ranks()[-1])
    first, second = format if isinstance(format, tuple) else (format, format)
    own, inner, halves = len(shard.experts), len(shard.expert_intermediate), 1 + experts.is_gated
    numbers = iter(range(20))

    def weight(is_there, format, *shape):
        return Parameter(next(numbers), shape, format) if is_there else None

    vectors = ExpertVectors(
        weight(experts.has_bias, Dense(dtype), own * halves * inner),
        weight(experts.has_bias, Dense(dtype), own * hidden),
        weight(experts.sigmoid_router, Dense("float32"), count),
        weight(experts.beside_mlp, Dense(dtype), count),
    )
    shared = SharedProjections(
        weight(True, first, inner, hidden),
        weight(True, second, hidden, inner),
        weight(experts.is_gated, first, inner, hidden),
        Value(2, 1) if experts.gates_shared else None,
    )
    arguments = (
        *(Value(0, hidden), Value(1, count)),
        *(weight(True, first, own * halves * inner, hidden), weight(True, second, own * hidden, inner)),
        MoESpec(per_token, experts.renormalises, activation, experts.sigmoid_router, experts.is_gated, experts.clamp),
        *(vectors if any(vectors) else None, shared if experts.shared_size else None),
    )
    return shard, dtype, Operation("moe", arguments, Value(3, hidden))


def int4(group_size, dtype, has_zeros):
    return Gpu4Bit(Int4(group_size, dtype, has_zeros, has_order=False))


MIXTURES = {
    "bf16": mixture(128, 8, 136, 24, BF16),
    "f16, sliced, biased": mixture(8, 2, 72, 1104, F16, "float16", Layout(2), "gelu", has_bias=True),
    "f16, by expert, scaled": mixture(
        70, 3, 1032, 72, F16, "float16", BY_EXPERT, "gelu_tanh", renormalises=False, beside_mlp=True
    ),
    "bf16, all chosen": mixture(5, 5, 8, 8, BF16, layout=Layout(4, 1, True)),
    "block FP8, shared": mixture(12, 3, 1152, 384, GpuFp8Block(128, 128), **SHARED),
    "short blocks of FP8, groups": mixture(
        48, 4, 336, 208, GpuFp8Block(16, 128), "float16", sigmoid_router=SigmoidRouter(4, 2, 2.5), shared_size=1
    ),
    "FP8 by row, by expert, groups": mixture(
        256, 8, 272, 80, FP8_PER_ROW, layout=BY_EXPERT, sigmoid_router=SigmoidRouter(8, 4), renormalises=False
    ),
    "block FP8, nine places": mixture(12, 8, 256, 384, GpuFp8Block(128, 128), **SHARED),
    "MXFP4, clamped": mixture(8, 4, 1120, 352, Gpu4Bit(MXFP4), **CLAMPED),
    "NVFP4, no gate, 512 experts": mixture(
        512, 22, 160, 288, Gpu4Bit(NVFP4), activation="relu2", is_gated=False, sigmoid_router=SigmoidRouter(scale=5.0)
    ),
    "INT4, sliced, shared": mixture(
        6, 2, 416, 320, (int4(128, "float16", True), int4(32, "float16", False)), "float16", Layout(2), **SHARED
    ),
}
