"""The GEMMs and the row pass, against NumPy."""

import math

import numpy as np
import pytest

from shardline.models.nn.ops import Projection
from shardline.models.quantization import fp8
from shardline.models.quantization.formats import FP8_PER_ROW
from shardline.workers.backends.cuda.graph.ir import Operation
from shardline.workers.backends.cuda.kernel_table import lower, select
from shardline.workers.backends.cuda.kernels.gemm import tiled
from shardline.workers.backends.cuda.programs import programs_of
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.decoders import decoder_of
from tests.support.checkpoints.shapes import shard_of

SIZES = (1, 3, 8, 13, 16, 21, 32, 40, 64, 100, 128, 130, 300)
WIDE, SMALL = {"hidden_size": 2096, "intermediate_size": 4400}, {"hidden_size": 80, "intermediate_size": 224}
TALL = {"hidden_size": 784, "intermediate_size": 8464}
"""Its gate has more tiles than an H100 has multiprocessors, and an odd number of them."""


def random_weight(harness, parameter):
    """The rows of a matrix differ in size, as do the scales of an FP8 one."""
    rows, *rest = parameter.shape
    values = harness.normal(*parameter.shape) * (
        harness.random.uniform(0.3, 2, (rows, 1)) / math.sqrt(*rest) if rest else 1
    )
    if parameter.format != FP8_PER_ROW:
        return harness.weight(values)
    return harness.weight_of(FP8_PER_ROW, dict(zip(("data", "scale"), fp8.quantize(values), strict=True)))


def check_every_dense_subgraph(stream, decoder, dtype, sizes, quantization=None):
    harness = KernelHarness(stream, decoder.shard, dtype, quantization=quantization)
    context, programs = harness.context, programs_of(harness.context.target.settings, decoder)
    stage = programs.adapted or programs.base
    subgraphs = [each for part in (stage.forward, stage.head) for each in part.program.subgraphs if each.is_dense]
    schedules = {(each, size): lower(each, context.target, size) for each in subgraphs for size in sizes}
    context.compile({source for each in schedules.values() for launch in each.launches for source in launch.sources()})
    for subgraph in subgraphs:
        weights = [random_weight(harness, each) for each in subgraph.parameters]
        inputs = [harness.normal(sizes[-1], each.width) for each in subgraph.inputs]
        expected, operands = subgraph.replay(harness.numpy, inputs, weights), [*map(harness.value, inputs), *weights]
        for size in sizes:
            outputs, schedule = (
                [harness.value(np.full(each.shape, np.nan)) for each in expected],
                schedules[subgraph, size],
            )
            scratch = harness.gpu.upload(np.full(schedule.scratch.num_bytes + 1, 0xFF, np.uint8))
            schedule.bind(context, [harness.tensors[each] for each in (*operands, *outputs)], scratch)()
            # Beyond 16 tokens the activations are rounded to FP8 too.
            tolerance = 0.12 if quantization and size > 16 else 2 * harness.tolerance
            for output, wanted in zip(outputs, expected, strict=True):
                got = harness.read(output, sizes[-1])
                assert np.linalg.norm(got[:size] - wanted[:size]) < tolerance * np.linalg.norm(wanted[:size]), (
                    size,
                    schedule.rows,
                )
                assert np.isnan(got[size:]).all()


@pytest.mark.parametrize(
    ("variant", "tp", "dtype", "shape"),
    [
        ("llama", 1, "bfloat16", {"hidden_size": 2088, "intermediate_size": 1304}),
        ("biases", 2, "float16", {"hidden_size": 72, "intermediate_size": 208}),
        ("gpt2", 1, "float16", SMALL),
        ("gemma-adapters", 1, "bfloat16", SMALL),
        ("biases", 1, "bfloat16", TALL),
    ],
)
def test_every_subgraph_matches_numpy(each_generation, stream, variant, tp, dtype, shape):
    check_every_dense_subgraph(stream, decoder_of(variant, tp, **shape), dtype, SIZES)


@pytest.mark.parametrize(
    ("variant", "tp", "dtype", "shape"),
    [
        ("llama", 1, "bfloat16", WIDE),
        ("biases", 2, "float16", SMALL),
        ("gpt2", 1, "bfloat16", SMALL),
        ("gemma", 1, "bfloat16", WIDE),
        ("gemma-adapters", 1, "bfloat16", SMALL),
        ("biases", 1, "bfloat16", TALL),
    ],
)
def test_every_fp8_subgraph_matches_numpy(stream, variant, tp, dtype, shape):
    check_every_dense_subgraph(
        stream, decoder_of(variant, tp, **shape), dtype, (1, 3, 8, 13, 16, 21, 45, 64, 100, 320), "fp8"
    )


def test_products_of_small_integers_are_exact_and_stay_in_their_rows(each_generation, stream):
    """The shapes end inside a tile. On an H100 they give 1 to 8 splits, pairs with a spare block, and several waves."""
    harness = KernelHarness(stream, shard_of(), "float16")
    for outputs, width in [(8, 8), (136, 328), (584, 1032), (3912, 4104), (6152, 520), (35_080, 776)]:
        shapes = (SIZES[-1], width), (outputs, width), (SIZES[-1], outputs), (outputs,)
        x, weight, residual, bias = (harness.random.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
        arguments = (
            harness.value(x),
            Projection(harness.weight(weight), harness.weight(bias), harness.value(residual)),
            None,
        )
        expected = x @ weight.T + residual + bias
        for size in SIZES:
            result = harness.value(np.full((size + 1, outputs), np.nan, harness.element))
            harness.bind(Operation("linear", arguments, result), size)()
            got = harness.read(result, size + 1)
            assert (got[:size] == expected[:size]).all(), (size, outputs, width)
            assert np.isnan(got[size]).all()


def test_no_block_of_a_cluster_leaves_while_the_other_still_signals_it(stream):
    """It is a race, which an H100 loses within a few hundred launches when two blocks share each multiprocessor."""
    harness = KernelHarness(stream, shard_of(), "float16")
    x, rows = (harness.random.integers(-2, 3, (count, 2048)).astype(np.float32) for count in (32, 8))
    weight, result = np.tile(rows, (4385, 1)), harness.value(np.zeros((32, 35_080), harness.element))
    arguments = harness.value(x), Projection(harness.weight(weight)), None
    enqueue = harness.bind(Operation("linear", arguments, result), 32)
    stream.capture(lambda: [enqueue() for _ in range(2000)])()
    assert (harness.read(result, 32) == x @ weight.T).all()


@pytest.mark.parametrize(
    ("dtype", "is_fp8", "tile_rows", "activation", "terms"),
    [
        ("bfloat16", False, 256, None, ["addend"]),
        ("float16", False, 192, "gelu", ["bias"]),
        ("float16", True, 224, None, ["bias addend"]),
        ("bfloat16", True, 256, "silu", ["", ""]),
        ("bfloat16", False, 224, "gelu_tanh", ["bias", "addend"]),
        ("float16", True, 192, "silu", ["addend", "bias addend"]),
    ],
)
@pytest.mark.usefixtures("hopper")
def test_the_tiled_gemm_is_right_in_every_element(stream, monkeypatch, dtype, is_fp8, tile_rows, activation, terms):
    """The shapes end inside a tile. On an H100 the larger takes several waves, and two sweeps of the rows."""
    monkeypatch.setattr(tiled, "TILE_ROWS", (tile_rows,))
    monkeypatch.setattr(tiled, "FEWEST_UNGATED_TOKENS", 0)
    monkeypatch.setattr(tiled.TiledWgmma, "_least_efficiency", 0)
    harness, name = KernelHarness(stream, shard_of(), dtype), "gated_linear" if len(terms) == 2 else "linear"

    def integers(rows, width):
        """FP8 holds these exactly. The rows differ in size."""
        sizes = 0.5 ** harness.random.integers(2, 6, (rows, 1))
        return (harness.random.integers(-2, 3, (rows, width)) * sizes).astype(np.float32)

    for size, outputs, width in [(130, 264, 3088), (2390, 3608, 3216)]:
        x, on_host, on_device = integers(size, width), [], []
        for own in terms:
            values = integers(outputs, width)
            parts = dict(zip(("data", "scale"), fp8.quantize(values), strict=True))
            weight = harness.weight_of(FP8_PER_ROW, parts) if is_fp8 else harness.weight(values)
            bias = harness.weight(harness.normal(outputs)) if "bias" in own else None
            addend = harness.normal(size, outputs) if "addend" in own else None
            on_host.append(Projection(weight, bias, addend))
            on_device.append(Projection(weight, bias, None if addend is None else harness.value(addend)))
        result = harness.value(np.full((size + 1, outputs), np.nan))
        operation = Operation(name, (harness.value(x), *on_device, activation), result)
        assert select(operation, harness.context.target, size) is tiled.TiledWgmma
        harness.bind(operation, size)()
        got, expected = harness.read(result, size + 1), getattr(harness.numpy, name)(x, *on_host, activation)
        tolerance = 0.05 if is_fp8 else 2 * harness.tolerance  # FP8 tensor cores keep fewer bits of their sums.
        largest = np.abs(expected).max(axis=1, keepdims=True)
        assert (np.abs(got[:size] - expected) <= tolerance * (np.abs(expected) + largest / 4)).all(), size
        assert np.isnan(got[size]).all()


@pytest.mark.parametrize("width", [8, 1048, 16_392, 32_768])
@pytest.mark.parametrize("num_tokens", [3, 257])
def test_norms_take_rows_of_any_width(stream, width, num_tokens):
    harness = KernelHarness(stream, shard_of(), "float16")
    x, addend = harness.normal(2, num_tokens, width)
    x = (x + 3).astype(harness.element).astype(np.float32)
    scale, bias = map(harness.weight, harness.normal(2, width))
    for own_bias, own_addend in [(None, None), (bias, None), (bias, addend)]:
        on_device = None if own_addend is None else harness.value(own_addend)
        got = harness.run("norm", x.shape, harness.value(x), scale, own_bias, 0.01, on_device)
        np.testing.assert_allclose(got, harness.numpy.norm(x, scale, own_bias, 0.01, own_addend), atol=0.01, rtol=0.002)
