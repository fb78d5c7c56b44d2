"""The compiled engine's gradients and Adam steps."""

import math
from typing import NamedTuple

from vecpg import formulas
from vecpg.engines.compiled.distributions import chosen_log_prob, get, put, softmax, standardise
from vecpg.engines.compiled.network import (
    BLOCK,
    Network,
    apply_mask,
    backward,
    flip,
    forward,
    log_std_of,
    outputs_of,
    set_input,
    spare_of,
)
from vecpg.engines.interface import (
    ADAM_BETAS,
    ADAM_EPSILON,
    CLIPPED,
    ENTROPY,
    KL,
    POLICY_LOSS,
    VALUE_LOSS,
    Batch,
    MinibatchPlan,
    Objective,
)
from vecpg.formulas import where
from vecpg.kernels.jit import Doubles, Floats, Floats2D, Ints, RowIndices, helper, inlined, kernel
from vecpg.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    at,
    lane_numbers,
    load,
    store,
    total,
    zeros,
)
from vecpg.kernels.vector_math import exp

_NEGLIGIBLE = 1e-30  # moments that decay below this become 0: subnormal numbers are slow

_gaussian_entropy = inlined(formulas.gaussian_entropy)
_sample_weight = inlined(formulas.sample_weight)
_sample_diagnostics = inlined(formulas.sample_diagnostics)


class Workspace(NamedTuple):
    """What one thread needs, beside its network, to compute a gradient."""

    gradient: Floats
    flipped: Floats
    totals: Doubles


class Adam(NamedTuple):
    mean: Floats
    square: Floats
    steps: Ints
    trained: Floats  # 0 for each frozen weight and 1 for the others; empty if none is frozen


@helper
def _forward_rows(network: Network, observations: Floats2D, rows: RowIndices) -> None:
    for i in range(len(rows)):
        set_input(network, i, at(observations, rows[i] * observations.shape[1]))
    forward(network, len(rows))


@helper
def _actor_slopes(
    network: Network,
    space: Workspace,
    batch: Batch,
    objective: Objective,
    rows: RowIndices,
    share: float,
) -> None:
    """Replace each output with the slope of `share` times the loss."""
    outputs, count = outputs_of(network)
    spare, size = spare_of(network), batch.actions.shape[1]
    for position in range(len(rows)):
        row, column = rows[position], at(spare, position)
        column[0], column[BLOCK] = at(batch.advantages, row)[0], at(batch.log_probs, row)[0]
        for i in range(size):
            column[(2 + i) * BLOCK] = at(batch.actions, row * size)[i]

    for position in range(len(rows) if network.mask >= 0 else 0):
        observation = at(batch.observations, rows[position] * batch.observations.shape[1])
        apply_mask(network, position, observation)

    log_std, ent_coef = log_std_of(network, network.weights), objective.ent_coef
    for start in range(0, len(rows), LANES):
        own, samples = at(outputs, start), at(spare, start)
        actions, probs = at(samples, 2 * BLOCK), at(samples, (2 + size) * BLOCK)
        live, log_prob, line = lane_numbers() < len(rows) - start, zeros(LANES), 0
        for choice, options in enumerate(network.groups):
            logits = at(own, line * BLOCK)
            softmax(logits, options, at(probs, line * BLOCK))
            log_prob = log_prob + chosen_log_prob(logits, options, get(actions, choice))
            line += options
        means, gaussians = at(own, line * BLOCK), count - line
        drawn = at(actions, len(network.groups) * BLOCK)
        log_prob = log_prob + standardise(means, gaussians, log_std, drawn)
        weight = _weigh(samples, log_prob, live, objective.clip_coef, space.totals)

        entropies, line = zeros(LANES), 0
        for choice, options in enumerate(network.groups):
            entropy = zeros(LANES)
            for i in range(line, line + options):
                entropy = entropy - get(probs, i) * get(own, i)
            for i in range(line, line + options):
                pull = get(probs, i) * (weight + ent_coef * (get(own, i) + entropy))
                grad = pull - where(abs(get(actions, choice) - (i - line)) < 0.5, weight, 0.0)
                put(where(live, share * grad, 0.0), own, i)
            entropies, line = entropies + entropy, line + options
        for i in range(gaussians):
            deviation, entropies = get(means, i), entropies + _gaussian_entropy(log_std[i])
            spread = where(live, weight * (deviation * deviation - 1.0) + ent_coef, 0.0)
            log_std_of(network, space.gradient)[i] -= share * total(spread)
            grad = -weight * deviation * exp(zeros(LANES) - log_std[i])
            put(where(live, share * grad, 0.0), means, i)
        space.totals[ENTROPY] += total(where(live, entropies, 0.0))


@inlined
def _weigh(
    samples: Pointer, log_prob: Vector, live: Vector, clip_coef: float, totals: Doubles
) -> Vector:
    advantage, log_ratio = get(samples, 0), log_prob - get(samples, 1)
    ratio = exp(log_ratio)
    loss, kl, clipped = _sample_diagnostics(advantage, log_prob, log_ratio, ratio, clip_coef)
    totals[POLICY_LOSS] += total(where(live, loss, 0.0))
    totals[KL] += total(where(live, kl, 0.0))
    totals[CLIPPED] += total(where(live, clipped, 0.0))
    return _sample_weight(advantage, ratio, clip_coef)


@helper
def _critic_slopes(
    network: Network, space: Workspace, batch: Batch, rows: RowIndices, share: float
) -> None:
    values, targets = outputs_of(network)[0], spare_of(network)
    for position in range(len(rows)):
        targets[position] = at(batch.targets, rows[position])[0]
    for start in range(0, len(rows), LANES):
        error = get(at(values, start), 0) - get(at(targets, start), 0)
        error = where(lane_numbers() < len(rows) - start, error, 0.0)
        space.totals[VALUE_LOSS] += 0.5 * total(error * error)
        put(share * error, at(values, start), 0)


@helper
def _gradient(
    network: Network,
    space: Workspace,
    batch: Batch,
    objective: Objective,
    rows: RowIndices,
    share: float,
) -> None:
    for i in range(len(space.gradient)):
        space.gradient[i] = 0
    flip(network, space.flipped)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        _forward_rows(network, batch.observations, block)
        if network.is_actor:
            _actor_slopes(network, space, batch, objective, block, share)
        else:
            _critic_slopes(network, space, batch, block, share)
        backward(network, space.flipped, space.gradient, len(block))


@kernel
def apply(weights: Floats, gradient: Floats, adam: Adam, rate: float, max_norm: float) -> None:
    """Clip the gradient's norm and take one Adam step, as torch does."""
    for i in range(len(adam.trained)):
        gradient[i] *= adam.trained[i]
        adam.mean[i] *= adam.trained[i]
    squares = zero = zeros(LANES)
    for i in range(0, len(weights), LANES):
        grad = load(zero, at(gradient, 0), i)
        squares = squares + grad * grad
    shrink = min(max_norm / (math.sqrt(total(squares)) + 1e-6), 1.0)

    adam.steps[0] += 1
    first, second = ADAM_BETAS
    step = rate / (1 - first ** float(adam.steps[0]))
    unbias = 1 / math.sqrt(1 - second ** float(adam.steps[0]))
    for i in range(0, len(weights), LANES):
        grad = shrink * load(zero, at(gradient, 0), i)
        mean = first * load(zero, at(adam.mean, 0), i) + (1 - first) * grad
        square = second * load(zero, at(adam.square, 0), i) + (1 - second) * (grad * grad)
        change = step * mean / (math.sqrt(square) * unbias + ADAM_EPSILON)
        store(load(zero, at(weights, 0), i) - change, at(weights, 0), i)
        store(where(abs(mean) < _NEGLIGIBLE, 0.0, mean), at(adam.mean, 0), i)
        store(where(square < _NEGLIGIBLE, 0.0, square), at(adam.square, 0), i)


@kernel
def train(
    network: Network,
    space: Workspace,
    adam: Adam,
    batch: Batch,
    objective: Objective,
    plan: MinibatchPlan,
    part: int,
    parts: int,
) -> None:
    """Run a plan. With `parts`, only sum this part's gradient over its samples, and do not step."""
    for step in range(len(plan.bounds) - 1):
        start, size = plan.bounds[step], plan.bounds[step + 1] - plan.bounds[step]
        split = max(parts, 1)
        rows = plan.rows[start + size * part // split : start + size * (part + 1) // split]
        _gradient(network, space, batch, objective, rows, 1.0 if parts else 1 / size)
        if not parts:
            rate, max_norm = plan.learning_rate, objective.max_grad_norm
            apply(network.weights, space.gradient, adam, rate, max_norm)


@kernel
def estimate(network: Network, observations: Floats2D, rows: RowIndices, result: Floats) -> None:
    values = outputs_of(network)[0]
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        _forward_rows(network, observations, block)
        for position, row in enumerate(block):
            result[row] = values[position]
