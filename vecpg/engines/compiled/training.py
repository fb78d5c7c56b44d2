"""The compiled engine's kernels: outputs, a minibatch's gradient, Adam's step, and a whole plan."""

import math
from typing import NamedTuple

from vecpg.engines.compiled.layers import BLOCK, head_outputs
from vecpg.engines.compiled.losses import actor_loss_grads, critic_loss_grads
from vecpg.engines.compiled.network import Network, backward, forward, set_input, transpose_weights
from vecpg.engines.interface import ADAM_BETAS, ADAM_EPSILON, Batch, MinibatchPlan, Objective
from vecpg.formulas import where
from vecpg.kernels.jit import (
    Doubles,
    Floats,
    Floats2D,
    Floats3D,
    Ints,
    RowIndices,
    inlined,
    kernel,
    macro,
)
from vecpg.kernels.simd import LANES, at, lane_sum, load, store, zeros

_NEGLIGIBLE = 1e-30  # moments that decay below this become 0: subnormal numbers are slow


class Workspace(NamedTuple):
    """What one thread needs to compute a gradient."""

    network: Network  # with this thread's scratch
    transposes: Floats
    gradient: Floats
    totals: Doubles
    # [2, blocks, scratch]: each block's scratch after the forward and after the backward pass.
    # It usually has no blocks, and then nothing is recorded.
    trace: Floats3D


class Adam(NamedTuple):
    exp_avg: Floats
    exp_avg_sq: Floats
    steps: Ints  # one entry


@macro
def _forward_rows(network: Network, observations: Floats2D, rows: RowIndices) -> None:
    for position in range(len(rows)):
        set_input(network, position, at(observations, rows[position] * observations.shape[1]))
    forward(network, len(rows))


@inlined
def _record(workspace: Workspace, phase: int, block: int) -> None:
    trace, scratch = workspace.trace, workspace.network.scratch
    if block < trace.shape[1]:
        copy, zero = at(trace, (phase * trace.shape[1] + block) * len(scratch)), zeros(LANES)
        for i in range(0, len(scratch), LANES):
            store(load(zero, at(scratch, 0), i), copy, i)


@kernel
def compute_outputs(
    network: Network, observations: Floats2D, rows: RowIndices, result: Floats2D
) -> None:
    """Write the head's outputs for `rows` into `result`, which is [outputs, rows]."""
    outputs = head_outputs(network.layers[-1], network.scratch)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        _forward_rows(network, observations, block)
        for output in range(len(result)):
            for position in range(len(block)):
                result[output, start + position] = outputs[output * BLOCK + position]


@kernel
def compute_gradient(
    workspace: Workspace, batch: Batch, objective: Objective, rows: RowIndices, loss_scale: float
) -> None:
    """Write the gradient of `loss_scale` times the loss summed over `rows`; add to the totals.

    With a `loss_scale` of 0 it only adds to the totals.
    """
    network, transposes, gradient, totals, _ = workspace
    if loss_scale:
        for i in range(len(gradient)):
            gradient[i] = 0
        transpose_weights(network, transposes)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        _forward_rows(network, batch.observations, block)
        _record(workspace, 0, start // BLOCK)
        if network.is_actor:
            actor_loss_grads(network, batch, objective, block, loss_scale, gradient, totals)
        else:
            critic_loss_grads(network, batch, block, loss_scale, totals)
        if loss_scale:
            backward(network, transposes, gradient, len(block))
        _record(workspace, 1, start // BLOCK)


@kernel
def adam_step(
    weights: Floats,
    gradient: Floats,
    adam: Adam,
    trainable: Floats,
    learning_rate: float,
    max_norm: float,
) -> None:
    """Clip the gradient's norm and take one Adam step, as torch does.

    `trainable` is 0 for each frozen weight and 1 for the others, or empty if none is frozen.
    """
    for i in range(len(trainable)):
        gradient[i] *= trainable[i]
        adam.exp_avg[i] *= trainable[i]
    squares = zero = zeros(LANES)
    for i in range(0, len(weights), LANES):
        grad = load(zero, at(gradient, 0), i)
        squares = squares + grad * grad
    clip_scale = min(max_norm / (math.sqrt(lane_sum(squares)) + 1e-6), 1.0)

    adam.steps[0] += 1
    beta1, beta2 = ADAM_BETAS
    step_size = learning_rate / (1 - beta1 ** float(adam.steps[0]))
    bias_correction = 1 / math.sqrt(1 - beta2 ** float(adam.steps[0]))
    for i in range(0, len(weights), LANES):
        grad = clip_scale * load(zero, at(gradient, 0), i)
        exp_avg = beta1 * load(zero, at(adam.exp_avg, 0), i) + (1 - beta1) * grad
        exp_avg_sq = beta2 * load(zero, at(adam.exp_avg_sq, 0), i) + (1 - beta2) * (grad * grad)
        change = step_size * exp_avg / (math.sqrt(exp_avg_sq) * bias_correction + ADAM_EPSILON)
        store(load(zero, at(weights, 0), i) - change, at(weights, 0), i)
        store(where(abs(exp_avg) < _NEGLIGIBLE, 0.0, exp_avg), at(adam.exp_avg, 0), i)
        store(where(exp_avg_sq < _NEGLIGIBLE, 0.0, exp_avg_sq), at(adam.exp_avg_sq, 0), i)


@kernel
def run_plan(
    workspace: Workspace,
    adam: Adam,
    trainable: Floats,
    batch: Batch,
    objective: Objective,
    plan: MinibatchPlan,
) -> None:
    """Take one Adam step on the mean loss of each of the plan's minibatches."""
    weights, gradient = workspace.network.weights, workspace.gradient
    for step in range(len(plan.bounds) - 1):
        rows = plan.rows[plan.bounds[step] : plan.bounds[step + 1]]
        compute_gradient(workspace, batch, objective, rows, 1 / len(rows))
        adam_step(weights, gradient, adam, trainable, plan.learning_rate, objective.max_grad_norm)
