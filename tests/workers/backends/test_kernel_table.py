"""Which kernel runs what, and that lowering and fusing keep an operation's meaning. It needs no GPU."""

import itertools
import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.layer_configs import Experts
from shardline.models.nn.decoder import Decoder
from shardline.models.quantization.formats import Dense
from shardline.models.quantization.policy import formats_on_gpu, projections, weight_bytes
from shardline.models.sharding import Layout, ModelShard
from shardline.workers.backends.cpu.ops import NumpyDenseOps
from shardline.workers.backends.cuda import autotune
from shardline.workers.backends.cuda.graph.ir import Value, cut
from shardline.workers.backends.cuda.graph.launch import Target
from shardline.workers.backends.cuda.kernel_table import lower, select_kernels
from shardline.workers.backends.cuda.kernels.gemm.cublaslt import CublasGemm
from shardline.workers.backends.cuda.kernels.gemm.operands import format_of
from shardline.workers.backends.cuda.kernels.gemm.skinny import choose_cluster
from shardline.workers.backends.cuda.kernels.gemm.stream_k import StreamK
from shardline.workers.backends.cuda.kernels.gemm.tiled import TiledWgmma
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass
from shardline.workers.backends.cuda.programs import programs_of
from shardline.workers.backends.cuda.runtime.signature import SIGNATURE, KernelSignature
from shardline.workers.backends.cuda.tensorrt.library import LIBRARY
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.decoders import ROW_VARIANTS, VARIANTS, decoder_of

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
LLAMA_8B = Checkpoint(BENCHMARKS / "llama-3.1-8b").config
ON_GPU = ReplicaSettings("", "cuda")
IN_FP8 = replace(ON_GPU, quantization="fp8")


def selection_of(decoder, settings=ON_GPU, capability=90, tensorrt_sizes=()):
    target = Target(decoder.shard, settings, capability)
    return select_kernels(programs_of(settings, decoder).bucketed, target, tensorrt_sizes)


@pytest.mark.parametrize(
    ("settings", "capability", "tensorrt_sizes", "matmuls"),
    [
        (
            ON_GPU,
            90,
            (),
            "skinny mma GEMM at 1 to 16 tokens, skinny wgmma GEMM at 32 to 128 tokens, cuBLASLt at 192 to 4096 tokens",
        ),
        (ON_GPU, 80, (), "skinny mma GEMM at 1 to 32 tokens, cuBLASLt at 64 to 4096 tokens"),
        (
            IN_FP8,
            89,
            (3072, 4096),
            "skinny mma GEMM at 1 to 32 tokens, cuBLASLt at 32 to 2048 tokens, TensorRT at 3072 to 4096 tokens",
        ),
    ],
)
def test_the_summary_says_who_multiplies_at_each_size(settings, capability, tensorrt_sizes, matmuls):
    """In FP8 the head stays in 16 bits, so two rows share the size of 32."""
    summary = selection_of(decoder_of("llama"), settings, capability, tensorrt_sizes).summary()
    assert summary.startswith(f"matmuls: {matmuls}; norms: row pass")


@pytest.mark.parametrize("settings", [ON_GPU, IN_FP8], ids=["16 bits", "fp8"])
def test_the_tiled_gemm_takes_the_matmuls_whose_tiles_fill_the_gpu(settings):
    """A layer's matmuls are the attention's output, the gate, the way down, and the next layer's QKV."""
    decoder = Decoder(ModelShard.whole(LLAMA_8B))
    layer = max(programs_of(settings, decoder).base.forward.program.subgraphs, key=lambda each: len(each.operations))

    def tile_rows(size, capability=90):
        launches = lower(layer, Target(decoder.shard, settings, capability), size).launches
        return [each.tile_rows for each in launches if isinstance(each, TiledWgmma)]

    assert [tile_rows(size) for size in (128, 384, 512, 4096)] == [[], [], [224], [256] * 4]
    assert tile_rows(4096, capability=89) == []


@pytest.mark.parametrize(("settings", "most"), [(ON_GPU, 16), (IN_FP8, 8)], ids=["16 bits", "fp8"])
def test_the_persistent_gemv_takes_a_few_tokens_of_every_matrix_but_a_large_head(settings, most):
    decoder = Decoder(ModelShard.whole(LLAMA_8B))
    *_, last = programs_of(settings, decoder).base.head.program.subgraphs

    def matmuls(size, capability=90):
        rows = lower(last, Target(decoder.shard, settings, capability), size).rows
        return [row for row in rows if row != "row pass"]

    assert matmuls(1) == matmuls(most) == [*["persistent GEMV"] * 3, "skinny mma GEMM"]
    assert "persistent GEMV" not in matmuls(2 * most) + matmuls(1, capability=89)


@pytest.mark.parametrize(
    ("model", "capability", "packed_rows"),
    [
        ("qwen3-14b-awq", 90, {"skinny mma GEMM", "weight-only wgmma GEMM"}),
        ("qwen3-14b-awq", 80, {"skinny mma GEMM", "widening for cuBLASLt"}),
        ("qwen3.8-27b-fp8", 90, {"persistent GEMV", "weight-only wgmma GEMM", "block FP8 wgmma GEMM"}),
    ],
)
def test_packed_weights_have_kernels_at_every_size(model, capability, packed_rows):
    settings = ReplicaSettings(str(BENCHMARKS / model), "cuda", random_weights=True)
    selection = selection_of(Decoder(ModelShard.whole(settings.open_checkpoint().config)), settings, capability)
    assert packed_rows == {
        row
        for schedule in selection.schedules.values()
        for operation, row in zip(schedule.subgraph.operations, schedule.rows, strict=True)
        if operation.name.endswith("linear") and not isinstance(format_of(operation), Dense)
    }


def test_stream_k_leaves_no_block_without_work():
    """A block with no shared turn would leave no sums, and the one that ends its tile would wait for ever."""
    for tiles, turns, most_splits in itertools.product(range(1, 300), (1, 2, 5, 20), (0, 3, 40)):
        work = StreamK.of(tiles, 1, turns, 132, most_splits)
        assert work.num_blocks <= min(132, work.shared_tiles * turns or tiles) and work.shared_tiles <= tiles


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_kind_of_layer_falls_off_the_fast_kernels(variant, tp):
    for settings in (ON_GPU, IN_FP8):
        assert selection_of(decoder_of(variant, tp), settings).engines == []


def test_an_operation_that_our_kernels_refuse_goes_to_tensorrt_alone():
    selection = selection_of(decoder_of("experts", experts=Experts(13, 2, 64, (0, 1, 2))))
    assert {tuple(each.name for each in subgraph.operations) for subgraph, _ in selection.engines} == {("linear",)}
    assert "TensorRT at 32 to 4096 tokens" in selection.summary()


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensorrt_can_take_every_dense_operation_as_one_engine_for_each_subgraph(variant):
    settings, decoder = replace(ON_GPU, tensorrt_only=True), decoder_of(variant, 2)
    sizes = autotune.known_sizes(settings, decoder.shard, programs_of(settings, decoder), "any GPU")
    selection = selection_of(decoder, settings, 90, sizes)
    assert selection.engines == [key for key in selection.schedules if key[0].is_dense]


def test_a_first_stage_gives_tensorrt_the_sizes_that_only_the_last_has():
    settings, decoder = replace(ON_GPU, tensorrt_only=True, max_running=77), decoder_of("llama")
    first_stage = replace((programs := programs_of(settings, decoder)), base=replace(programs.base, head=None))
    assert programs.base.head.buckets[-1] in autotune.known_sizes(settings, decoder.shard, first_stage, "any GPU")


def test_only_a_pair_of_gpu_and_library_with_no_rule_is_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "MEASURED", {("A", LIBRARY): frozenset({512}), ("B", "TensorRT 0"): frozenset()})
    programs = programs_of(ON_GPU, decoder := decoder_of("llama"))
    assert [autotune.known_sizes(ON_GPU, decoder.shard, programs, gpu) for gpu in "AB"] == [{512}, None]
    assert [autotune.DenseSeconds(tensorrt, 100).tensorrt_keeps for tensorrt in (90, 102, 104)] == [True, True, False]


def test_timings_are_kept_until_the_gemms_change(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "time_dense_operations", lambda *_: {4: autotune.DenseSeconds(1, 2)})
    kernels = shutil.copytree(autotune.KERNELS, tmp_path / "kernels")
    programs = programs_of(ON_GPU, decoder := decoder_of("llama"))
    autotune.tune(SimpleNamespace(gpu=SimpleNamespace(name="A"), target=None), programs, print)
    monkeypatch.setattr(autotune, "KERNELS", kernels)
    assert autotune.known_sizes(ON_GPU, decoder.shard, programs, "A") == {4}
    with monkeypatch.context() as reordered:
        reordered.setattr(autotune, "GEMMS", autotune.GEMMS[::-1])
        assert autotune.known_sizes(ON_GPU, decoder.shard, programs, "A") is None
    with (kernels / "gemm/gemv.py").open("a") as file:
        file.write("MOST_BYTES *= 2")
    assert autotune.known_sizes(ON_GPU, decoder.shard, programs, "A") is None


def interpret(launch, ops, values):
    """Does with NumPy what a launch does. A value's FP8 form stands for the value itself."""
    if isinstance(launch, CublasGemm):
        values[launch.product] = ops.add(ops.matmul(values[launch.x], launch.weight), None, launch.bias)
        return
    held = {each: values[each] for each in launch.reads if isinstance(each, Value)}
    for operation in launch.operations if isinstance(launch, RowPass) else [launch.operation]:
        if operation.name == "quantize":
            held[operation.result] = held[operation.arguments[0]]
        elif operation.name == "epilogue":
            _, activation, *terms = operation.arguments
            first, *factors = (ops.add(held[each.value], held.get(each.addend), each.bias) for each in terms)
            held[operation.result] = math.prod([ops.activate(first, activation) if activation else first, *factors])
        else:
            call = cut([operation], [operation.result])
            [held[operation.result]] = call.subgraph.replay(ops, [held[each] for each in call.inputs], call.parameters)
    values.update({each: held[each] for each in launch.writes})


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("settings", [ON_GPU, IN_FP8], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("variant", VARIANTS | ROW_VARIANTS)
def test_fused_launches_compute_what_the_operations_do(variant, settings, tp):
    decoder, random = decoder_of(variant, tp), np.random.default_rng(0)
    subgraphs = {each for part in programs_of(settings, decoder).bucketed for each in part.program.subgraphs}
    for subgraph in (each for each in subgraphs if each.is_dense):
        ops = NumpyDenseOps(
            {each: random.standard_normal(each.shape[::-1], np.float32) for each in subgraph.parameters}
        )
        inputs = [random.standard_normal((3, each.width), np.float32) for each in subgraph.inputs]
        for size in (1, 64, 512):
            values = dict(zip(subgraph.inputs, inputs, strict=True))
            for launch in lower(subgraph, Target(decoder.shard, settings, 90), size).launches:
                interpret(launch, ops, values)
            for output, expected in zip(
                subgraph.outputs, subgraph.replay(ops, inputs, subgraph.parameters), strict=True
            ):
                np.testing.assert_allclose(values[output], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("variant", ["llama", "biases", "gemma", "gpt2"])
def test_one_row_pass_lies_between_two_fp8_matmuls(variant):
    decoder = decoder_of(variant)
    layer = max(programs_of(IN_FP8, decoder).base.forward.program.subgraphs, key=lambda each: len(each.operations))
    launches = lower(layer, Target(decoder.shard, IN_FP8, 90), 512).launches
    assert sum(isinstance(launch, RowPass) for launch in launches) == 5


@pytest.mark.parametrize("size", [1, 512])
def test_two_row_passes_do_all_the_norms_of_a_layer_with_experts_beside_its_mlp(size):
    decoder = decoder_of("experts beside an MLP")
    calls = programs_of(ON_GPU, decoder).base.forward.program.calls
    first, second = [index for index, call in enumerate(calls) if call.subgraph.operations[0].name == "attention"][:2]
    dense = [call.subgraph for call in calls[first:second] if call.subgraph.is_dense]
    launches = [launch for each in dense for launch in lower(each, Target(decoder.shard, ON_GPU, 90), size).launches]
    norms = [
        sum(each.name == "norm" for each in launch.operations) for launch in launches if isinstance(launch, RowPass)
    ]
    assert [count for count in norms if count] == [4, 4]


@pytest.mark.parametrize(
    ("decoder", "settings", "message"),
    [
        (decoder_of("llama", head_size=80), ON_GPU, "attention .*head size .* not 80.* Use --device cpu"),
        (decoder_of("llama"), replace(ON_GPU, block_size=8), "block_size must be a multiple of 16, not 8"),
        (decoder_of("llama", hidden_size=60), ON_GPU, "width must be a multiple of 8, not 60"),
        (
            decoder_of("experts", 2, experts=Experts(8, 2, 12, (0,))),
            ON_GPU,
            "expert must be a multiple of 8 wide, not 6",
        ),
        (
            decoder_of("experts", experts=Experts(64, 33, 64, (0,))),
            ON_GPU,
            "GEMV: .* GEMM: .*at most 32 experts, not 33",
        ),
        (decoder_of("llama", intermediate_size=200), IN_FP8, r"multiple of 16.*gate_proj.weight is \(200, \d+\)"),
    ],
)
def test_a_shape_that_no_kernel_covers_is_refused_with_each_reason(decoder, settings, message):
    with pytest.raises(InputError, match=message):
        selection_of(decoder, settings)


def test_only_the_projections_of_dense_layers_are_quantised():
    decoder = Decoder(ModelShard.whole(LLAMA_8B))
    assert len(projections(decoder)) == 5 * 32
    sizes = (weight_bytes(decoder.shard, formats_on_gpu(decoder, "bfloat16", each)) for each in (None, "fp8"))
    assert tuple(sizes) == (2 * 8_030_261_248, 9_086_705_664)


def test_an_uneven_split_leaves_every_rank_a_shape_that_fp8_takes():
    for rank in Layout(3).ranks():
        assert selection_of(Decoder(ModelShard.of(LLAMA_8B, rank)), IN_FP8).engines == []


@pytest.mark.parametrize(
    ("tiles", "width", "cluster"),
    [
        (32, 14336, (3, 2)),
        (48, 4096, (2, 2)),
        (224, 4096, (1, 2)),
        (39, 4096, (3, 1)),
        (1, 2048, (8, 1)),
        (1, 8, (1, 2)),
    ],
)
def test_a_cluster_fills_the_gpu_without_adding_a_wave_or_an_empty_split(tiles, width, cluster):
    resident_on_an_h100 = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
    assert choose_cluster(tiles, 2 * width, resident_on_an_h100) == cluster


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1, 1.0), "takes 4 arguments, not 3"),
        ((4096, 1, 1.0, b"ab"), "Argument 0 .* an address, not 4096"),
        ((0, 1 << 40, 1.0, b"ab"), "Argument 1 .* a 32-bit int"),
        ((0, 1.0, 1.0, b"ab"), "Argument 1 .* a 32-bit int"),
        ((0, 1, 1, b"ab"), "Argument 2 .* a float, not 1"),
        ((0, 1, 1.0, b"abc"), "Argument 3 .* a struct"),
    ],
)
def test_arguments_are_checked_against_the_kernels_signature(arguments, message):
    parameters = [ord("P"), 8, ord("i"), 4, ord("f"), 4, ord("s"), 2]
    signature = KernelSignature("k", SIGNATURE.pack(32, 0, *parameters, *[0] * 54))
    assert signature.pack((1 << 32, -1, 2.0, b"ab")).hex() == "0000000001000000" + "ffffffff" + "00000040" + "6162"
    with pytest.raises(TypeError, match=message):
        signature.pack(arguments)
