"""The GEMMs for packed weights, against NumPy."""

import numpy as np
import pytest

from shardline.models.arrays import cdiv
from shardline.models.nn.ops import Projection
from shardline.models.quantization.formats import FP8_PER_ROW, MXFP4, NVFP4, WHOLE_ROW, Dense, Int4
from shardline.models.quantization.fp8 import E4M3
from shardline.models.quantization.gpu_formats import Gpu4Bit, GpuFp8Block
from shardline.models.quantization.random_weights import random_parts
from shardline.workers.backends.cuda import kernel_table
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kernels.gemm import cublaslt, skinny
from shardline.workers.backends.cuda.kernels.gemm.gemv import PersistentGemv
from shardline.workers.backends.cuda.kernels.gemm.stream_k import WeightOnlyWgmma
from shardline.workers.backends.cuda.weights import interleave, make_up
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.shapes import shard_of

FORMATS = {
    "awq": lambda dtype: Gpu4Bit(Int4(128, dtype, has_zeros=True, has_order=False)),
    "int4 by 32": lambda dtype: Gpu4Bit(Int4(32, dtype, has_zeros=False, has_order=False)),
    "int4 by row with act-order": lambda dtype: Gpu4Bit(Int4(WHOLE_ROW, dtype, has_zeros=True, has_order=True)),
    "mxfp4": lambda _: Gpu4Bit(MXFP4),
    "nvfp4": lambda _: Gpu4Bit(NVFP4),
    "block fp8": lambda _: GpuFp8Block(128, 128),
    "cut block fp8": lambda _: GpuFp8Block(16, 64),
    "fp8": lambda _: FP8_PER_ROW,
}


def exact_in_fp8(harness, rows, width):
    """Returns tokens that rounding to FP8 leaves as they are, though their groups of 128 differ in scale."""
    cells = np.clip(harness.normal(rows, width) * 128, -448, 448).astype(E4M3).astype(np.float32)
    cells[:, ::128] = 448
    return cells * 2.0 ** harness.random.integers(-8, -5, (rows, cdiv(width, 128))).repeat(128, axis=1)[:, :width]


def check(harness, format, shape, sizes, is_gated=False):
    """Runs a projection with a bias and an addend. Rows past the step stay as they were."""
    (outputs, width), most = shape, max(sizes)
    x, addends = exact_in_fp8(harness, most, width), harness.normal(1 + is_gated, most, outputs)
    on_host = [
        Projection(harness.random_weight(format, shape, width**-0.5), harness.weight(harness.normal(outputs)), addend)
        for addend in addends
    ]
    name, activation = ("gated_linear", "silu") if is_gated else ("linear", None)
    expected = getattr(harness.numpy, name)(x, *on_host, activation)
    arguments = harness.value(x), *(each._replace(addend=harness.value(each.addend)) for each in on_host), activation
    for size in sizes:
        result = harness.value(np.full((size + 1, outputs), np.nan, harness.element))
        enqueue = harness.bind(Operation(name, arguments, result), size)
        enqueue(), enqueue()  # The second finds what the first has left of its partial sums.
        got = harness.read(result, size + 1)
        errors = np.linalg.norm(got[:size] - expected[:size], axis=1) / np.linalg.norm(expected[:size], axis=1)
        assert errors.max() < harness.tolerance, (size, np.flatnonzero(~(errors < harness.tolerance)))
        assert np.isnan(got[size]).all()


@pytest.fixture
def as_if_large(monkeypatch):
    """Small steps of small matrices then go to the kernel that large ones get."""
    monkeypatch.setattr(skinny, "MOST_4_BIT_WEIGHTS", {})
    monkeypatch.setattr(skinny, "MOST_FP8_WEIGHTS", {})


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_matches_numpy_at_ragged_sizes(each_generation, stream, request, name):
    dtype, is_gated = ("float16", False) if name in ("int4 by 32", "cut block fp8") else ("bfloat16", name == "nvfp4")
    harness, format = KernelHarness(stream, shard_of(), dtype), FORMATS[name](dtype)
    if stream.gpu.capability == 90:
        check(harness, format, (208, 1184), (3,), is_gated)
        request.getfixturevalue("as_if_large")
    check(harness, format, (208, 1184), (7, 70) if stream.gpu.capability == 90 else (45, 70), is_gated)


@pytest.mark.parametrize(
    ("name", "is_gated", "size", "tile"),
    [
        *(("awq", False, size, tile) for size, tile in ((21, 32), (190, 192), (470, 256))),
        *(("awq", True, size, tile) for size, tile in ((1, 8), (13, 16), (100, 128), (470, 256))),
        *(("block fp8", False, size, tile) for size, tile in ((45, 64), (470, 256))),
        *(("block fp8", True, size, tile) for size, tile in ((21, 32), (190, 128), (470, 256))),
    ],
)
def test_every_size_of_tile_matches_numpy(stream, monkeypatch, as_if_large, name, is_gated, size, tile):
    monkeypatch.setattr(WeightOnlyWgmma, "tile_tokens", tile)
    check(KernelHarness(stream, shard_of()), FORMATS[name]("bfloat16"), (328, 1312), (size,), is_gated)


@pytest.mark.parametrize("name", ["awq", "block fp8"])
@pytest.mark.parametrize(("num_blocks", "shape"), [(10, (1416, 2080)), (15, (264, 5152)), (6, (776, 96))])
def test_blocks_share_tiles_in_every_way(stream, monkeypatch, as_if_large, name, num_blocks, shape):
    """Few blocks make several waves of small matrices, with tiles that are whole, or cut once, or cut several times."""
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", num_blocks)
    check(KernelHarness(stream, shard_of()), FORMATS[name]("bfloat16"), shape, (5, 21, 650))


@pytest.fixture
def only_the_gemv(hopper, monkeypatch):
    monkeypatch.setattr(kernel_table, "KERNEL_TABLE", dict.fromkeys(("linear", "gated_linear"), (PersistentGemv,)))


@pytest.mark.parametrize(
    ("format", "dtype", "is_gated"),
    [
        (Dense("bfloat16"), "bfloat16", True),
        (Dense("float16"), "float16", False),
        (FP8_PER_ROW, "bfloat16", False),
        (FP8_PER_ROW, "float16", True),
        (GpuFp8Block(128, 128), "bfloat16", True),
        (GpuFp8Block(16, 64), "float16", False),
    ],
    ids=str,
)
def test_the_persistent_gemv_matches_numpy(stream, monkeypatch, only_the_gemv, format, dtype, is_gated):
    """With 132 blocks, each has a narrow band or two. With 5, each reuses its stages, and rows end inside one."""
    harness = KernelHarness(stream, shard_of(), dtype)
    most_tokens = 16 if isinstance(format, Dense) else 8
    for num_blocks, width, sizes in [(132, 2048, (1, most_tokens - 3)), (5, 4240, (most_tokens,))]:
        monkeypatch.setattr(stream.gpu, "num_multiprocessors", num_blocks)
        check(harness, format, (1096, width), sizes, is_gated)


@pytest.mark.parametrize(
    ("format", "shape", "is_gated"),
    [(Dense("bfloat16"), (1057, 1032), False), (GpuFp8Block(32, 16), (536, 2064), True)],
    ids=["an odd vocabulary", "the narrowest FP8 blocks"],
)
def test_the_persistent_gemv_takes_ragged_matrices(stream, monkeypatch, only_the_gemv, format, shape, is_gated):
    """A row's last stage holds one vector, and there are as many blocks as an H100 PCIe has multiprocessors."""
    monkeypatch.setattr(stream.gpu, "num_multiprocessors", 114)
    check(KernelHarness(stream, shard_of()), format, shape, (3,), is_gated)


def test_blocks_split_the_tokens_of_a_narrow_matrix(stream):
    check(KernelHarness(stream, shard_of()), Dense("bfloat16"), (60, 1048), (150,))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["int4 by 32", "mxfp4", "nvfp4"])
def test_4_bit_values_are_decoded_to_the_nearest_element(stream, name, dtype):
    """The data are in the order of their columns, as a checkpoint has them, and the GPU interleaves them."""
    harness, shape = KernelHarness(stream, shard_of(), dtype), (64, 64)
    format = FORMATS[name](dtype)
    specs = format.plain.parts(shape)
    parts = {role: harness.random.uniform(0.01, 9, each.shape).astype(each.dtype) for role, each in specs.items()}
    parts["data"] = harness.random.integers(0, 256, specs["data"].shape, np.uint8)
    weight = harness.weight_of(format, format.arrange(parts))
    interleave(harness.context, harness.tensors[weight]["data"], 64 * 64)
    expected = format.plain.dequantize(parts).T.astype(harness.element).astype(np.float32)
    got = harness.run("linear", (8, 64), harness.value(np.eye(64)[::9]), Projection(weight), None)
    np.testing.assert_array_equal(got, expected[::9])


@pytest.mark.parametrize("each_generation", ["as Ampere"], indirect=True)
def test_a_large_weight_is_widened_in_slabs(each_generation, stream, monkeypatch):
    monkeypatch.setattr(cublaslt, "MOST_WIDENED_BYTES", 40_000)
    check(KernelHarness(stream, shard_of()), FORMATS["awq"]("bfloat16"), (328, 160), (70,))


@pytest.mark.parametrize("name", FORMATS)
def test_weights_that_are_made_up_on_the_gpu_have_the_spread_that_was_asked_for(stream, name):
    harness, format, shape = KernelHarness(stream, shard_of()), FORMATS[name]("bfloat16"), (392, 2048)
    specs = format.parts(shape)
    tensor = {role: harness.gpu.allocate(each.num_bytes) for role, each in specs.items()}
    make_up(harness.context, tensor, format, shape, 1, 0.0, 0.02)
    values = format.dequantize(
        {role: harness.gpu.read(tensor[role], *vars(each).values()) for role, each in specs.items()}
    )
    on_host = format.dequantize(random_parts(format, shape, harness.random, 0.02))
    assert 0.015 < values.std() < 0.025 and 0.015 < on_host.std() < 0.025
    assert abs(values.mean()) < 0.003
    assert len(np.unique(values, axis=0)) == len(values)
