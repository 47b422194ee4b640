"""Compares with NumPy, at start, the kernels that depend on a picture, and the one that merges it into a step."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from shardline.models.families.towers.spec import Vision
from shardline.models.vision.patches import PatchOrder
from shardline.workers.backends.cpu.ops import MediaRows
from shardline.workers.backends.cpu.tower import NumpyTowerOps
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.kernel_table import KernelSelection
from shardline.workers.backends.cuda.kernels.tower.inputs import (
    MediaCache,
    PictureInputs,
    bytes_per_token,
)
from shardline.workers.backends.cuda.self_check.step import BUCKET, Checks, StepTrial
from shardline.workers.backends.cuda.self_check.trial import Trial
from shardline.workers.backends.cuda.step.staging import StepStaging
from shardline.workers.step_plan import NO_MEDIA, MediaPlan

PATCHES_A_SIDE = (22, 30)
"""They make more tiles of attention than its ring has stages, and one is part full."""


def check_tower_kernels(serving: LaunchContext, selection: KernelSelection, vision: Vision) -> None:
    """It leaves nothing behind on the GPU."""
    height, width = (max(1, count // vision.merge) * vision.token_side for count in PATCHES_A_SIDE)
    order = PatchOrder.of(vision, height, width)
    subgraphs = dict.fromkeys(subgraph for subgraph, _ in selection.schedules if not subgraph.is_dense)
    with closing(serving.gpu.scope()) as scope:
        trial = Trial(serving.on(scope, serving.target.shard, serving.target.settings))
        pixels = trial.random.integers(0, 256, (height, width, 3), np.uint8)
        (picture := trial.context.shared(PictureInputs)).allocate(vision, max(len(order.tokens), vision.max_tokens))
        staging = StepStaging(trial.context.stream, len(order.tokens) * sum(bytes_per_token(vision).values()))
        picture.send(staging, pixels, order, order.tokens)
        numpy = NumpyTowerOps(trial.host_weights, pixels, order)
        for subgraph in subgraphs:
            _check(trial, numpy, subgraph.operations[0])


def _check(trial: Trial, numpy: NumpyTowerOps, operation: Operation) -> None:
    (first, *rest), num_patches = operation.arguments, len(numpy.order.places)
    on_host = on_device = first
    if isinstance(first, Value):
        on_device = trial.value(on_host := trial.normal(num_patches, first.width, spread=0.5))
    elif isinstance(first, Parameter):
        on_host = on_device = trial.weight(trial.normal(int(numpy.order.taps.max()) + 1, 24))
    expected = getattr(numpy, operation.name)(on_host, *rest)
    trial.compare(operation.name, trial.run(operation.name, expected.shape, on_device, *rest), expected)


def check_merge_media(trial: StepTrial, operation: Operation) -> None:
    (_, part), config, cache = operation.arguments, trial.shard.config, trial.context.shared(MediaCache)
    assert config.media is not None
    outputs, x = trial.normal(3, config.media.num_parts, config.hidden_size), trial.normal(BUCKET, config.hidden_size)
    cache_rows, rows = np.full(BUCKET, NO_MEDIA, np.int32), np.array([1, 2, BUCKET - 1])
    cache_rows[rows] = 2, 0, 1
    trial.gpu.write(cache.outputs, outputs.astype(trial.element))
    cache.send(StepStaging(trial.context.stream, cache.rows_bytes), MediaPlan((), cache_rows, None, None))
    expected = replace(trial.numpy, media=MediaRows(rows, outputs[cache_rows[rows]])).merge_media(x, part)
    trial.compare("media merge", trial.run("merge_media", x.shape, trial.value(x), part), expected)


CHECKS: Checks = {"merge_media": check_merge_media}
