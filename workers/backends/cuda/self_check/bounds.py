"""Gives the device a made-up step whose work lists hold only bounds, as under speculation."""

from dataclasses import replace

import numpy as np

from shardline.models.arrays import Ints
from shardline.workers.backends.cuda.graph.launch import LaunchContext
from shardline.workers.backends.cuda.step.buffers import GpuStep
from shardline.workers.step_plan import StepPlan


def send_with_bounds(context: LaunchContext, step: GpuStep, plan: StepPlan, excess: Ints | int) -> None:
    """The lists are written for starts that lie `excess` past the plan's. Only the tokens have true positions."""
    context.stream.wait()
    step.send_inputs(replace(plan, starts=plan.starts + excess))
    context.stream.wait()
    tokens = plan.token_ids, plan.token_slots, plan.positions
    context.gpu.write(context.step.at["tokens"], np.stack(tokens, axis=1))
