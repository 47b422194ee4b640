"""The row-wise operations, in the row pass and in TensorRT, against NumPy."""

import numpy as np
import pytest

from shardline.models.quantization import fp8
from shardline.workers.backends.cuda.graph.ir import FP8_GROUP, Value
from shardline.workers.backends.cuda.graph.launch import Addresses
from shardline.workers.backends.cuda.kernel_table import lower
from shardline.workers.backends.cuda.kernels.row_pass.launch import RowPass
from shardline.workers.backends.cuda.tensorrt.engines import TensorRtEngines
from tests.gpu.kernel_harness import KernelHarness
from tests.support.checkpoints.row_operations import every_row_operation
from tests.support.checkpoints.shapes import shard_of

NUM_TOKENS = 5


@pytest.mark.parametrize(
    ("size", "dtype", "row"),
    [
        (48, "float16", "row pass"),
        (256, "bfloat16", "row pass"),
        (2824, "float16", "row pass"),
        (48, "float16", "TensorRT"),
    ],
)
def test_every_row_wise_operation_matches_numpy(stream, size, dtype, row):
    harness, subgraph = KernelHarness(stream, shard_of(), dtype), every_row_operation(size, dtype)
    context = harness.context
    schedule = lower(subgraph, context.target, NUM_TOKENS, tensorrt_first=row == "TensorRT")
    assert set(schedule.rows) == {row}
    context.compile({source for launch in schedule.launches for source in launch.sources()})
    if row == "TensorRT":
        context.shared(TensorRtEngines).load([launch.key for launch in schedule.launches], {}, print)

    spreads = [each.shape[1] ** -0.5 if each.shape[1:] else 1.0 for each in subgraph.parameters]
    weights = [
        harness.weight(harness.normal(*each.shape, spread=spread))
        for each, spread in zip(subgraph.parameters, spreads, strict=True)
    ]
    inputs = [harness.normal(NUM_TOKENS, each.width) for each in subgraph.inputs]
    outputs = [harness.value(np.full((NUM_TOKENS + 1, each.width), np.nan)) for each in subgraph.outputs]
    tensors = [harness.tensors[each] for each in (*map(harness.value, inputs), *weights, *outputs)]
    schedule.bind(context, tensors, harness.gpu.allocate(schedule.scratch.num_bytes))()
    expected = subgraph.replay(harness.numpy, inputs, weights)
    for operation, output, wanted in zip(subgraph.operations, outputs, expected, strict=True):
        got = harness.read(output, NUM_TOKENS + 1)
        assert np.linalg.norm(got[:-1] - wanted) < 2 * harness.tolerance * np.linalg.norm(wanted), operation.name
        assert np.isnan(got[-1]).all()


@pytest.mark.parametrize("width", [128, 4480])
def test_each_group_of_columns_is_quantised_with_its_own_scale(stream, width):
    harness = KernelHarness(stream, shard_of())
    groups = harness.normal(NUM_TOKENS * width // FP8_GROUP, FP8_GROUP)
    groups *= 2.0 ** harness.random.integers(-8, 8, (len(groups), 1))
    x, quantized = harness.value(groups.reshape(NUM_TOKENS, width)), Value(0, width, "fp8_groups")
    parts = {
        role: harness.gpu.allocate(each.num_bytes) for role, each in quantized.parts(NUM_TOKENS, "bfloat16").items()
    }
    row_pass = RowPass.quantize(harness.context.target, NUM_TOKENS, x, quantized)
    row_pass.bind(harness.context, Addresses(harness.tensors | {quantized: parts}))()
    scales = harness.gpu.read(parts["scale"], (width // FP8_GROUP, NUM_TOKENS), np.float32).T.reshape(-1, 1)
    np.testing.assert_allclose(scales[:, 0], abs(groups).max(axis=1) / fp8.LARGEST, rtol=1e-6)
    values = harness.gpu.read(parts["data"], groups.shape, fp8.E4M3).astype(np.float32)
    np.testing.assert_allclose(values, groups / scales, rtol=1 / 15, atol=0.002)
