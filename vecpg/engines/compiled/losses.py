"""The gradients of the actor's and the critic's loss with respect to the head's outputs.

Both replace a block's outputs with the gradients of `loss_scale` times the summed loss, with zeros
from the last row to the end of its vector, and add the block's diagnostics to `totals`.
"""

from vecpg import formulas
from vecpg.engines.compiled.distributions import (
    categorical_log_prob,
    gaussian_log_prob,
    get,
    put,
    softmax,
)
from vecpg.engines.compiled.layers import BLOCK, head_log_std, head_outputs, head_temporaries
from vecpg.engines.compiled.network import Network, apply_mask
from vecpg.engines.interface import CLIPPED, ENTROPY, KL, POLICY_LOSS, VALUE_LOSS, Batch, Objective
from vecpg.formulas import where
from vecpg.kernels.jit import Doubles, Floats, RowIndices, helper, inlined
from vecpg.kernels.simd import LANES, Pointer, Vector, at, lane_indices, lane_sum, zeros
from vecpg.kernels.vector_math import exp

# The rows of the table into which the actor's samples are gathered. Probabilities follow actions.
_ADVANTAGE, _OLD_LOG_PROB, _ACTIONS = range(3)

_gaussian_entropy = inlined(formulas.gaussian_entropy)
_sample_weight = inlined(formulas.sample_weight)
_sample_kl = inlined(formulas.sample_kl)
_sample_diagnostics = inlined(formulas.sample_diagnostics)


@helper
def actor_loss_grads(
    network: Network,
    batch: Batch,
    objective: Objective,
    rows: RowIndices,
    loss_scale: float,
    gradient: Floats,
    totals: Doubles,
) -> None:
    """The policy loss minus the entropy bonus. Also adds to the log stds' part of `gradient`."""
    head, action_size, ent_coef = network.layers[-1], batch.actions.shape[1], objective.ent_coef
    log_std, log_std_grads = head_log_std(head, network.weights), head_log_std(head, gradient)
    table = head_temporaries(head, network.scratch)
    for position in range(len(rows)):
        row, column = rows[position], at(table, position)
        column[_ADVANTAGE * BLOCK] = at(batch.advantages, row)[0]
        column[_OLD_LOG_PROB * BLOCK] = at(batch.log_probs, row)[0]
        for i in range(action_size):
            column[(_ACTIONS + i) * BLOCK] = at(batch.actions, row * action_size)[i]
    if network.mask_start >= 0:
        for position in range(len(rows)):
            observation = at(batch.observations, rows[position] * batch.observations.shape[1])
            apply_mask(network, position, observation)

    for start in range(0, len(rows), LANES):
        is_sample = lane_indices() < len(rows) - start
        outputs, samples = at(head_outputs(head, network.scratch), start), at(table, start)
        actions = at(samples, _ACTIONS * BLOCK)
        probs = at(actions, action_size * BLOCK)

        log_prob, first = zeros(LANES), 0
        for group, options in enumerate(network.choice_sizes):
            logits = at(outputs, first * BLOCK)
            softmax(logits, options, at(probs, first * BLOCK))
            log_prob = log_prob + categorical_log_prob(logits, options, get(actions, group))
            first += options
        means, gaussians = at(outputs, first * BLOCK), head.out_features - first
        continuous_actions = at(actions, len(network.choice_sizes) * BLOCK)
        log_prob = log_prob + gaussian_log_prob(means, gaussians, log_std, continuous_actions)
        weight = _log_prob_weight(samples, log_prob, is_sample, objective.clip_coef, totals)

        # The logits have become log-probabilities, and the means z-scores.
        entropy, first = zeros(LANES), 0
        for group, options in enumerate(network.choice_sizes):
            group_entropy = zeros(LANES)
            for i in range(first, first + options):
                group_entropy = group_entropy - get(probs, i) * get(outputs, i)
            for i in range(first, first + options):
                is_chosen = abs(get(actions, group) - (i - first)) < 0.5
                grad = get(probs, i) * (weight + ent_coef * (get(outputs, i) + group_entropy))
                grad = grad - where(is_chosen, weight, 0.0)
                put(where(is_sample, loss_scale * grad, 0.0), outputs, i)
            entropy = entropy + group_entropy
            first += options
        for i in range(gaussians):
            z_score = get(means, i)
            log_std_ascent = where(is_sample, weight * (z_score * z_score - 1.0) + ent_coef, 0.0)
            log_std_grads[i] -= loss_scale * lane_sum(log_std_ascent)
            grad = -weight * z_score * exp(zeros(LANES) - log_std[i])
            put(where(is_sample, loss_scale * grad, 0.0), means, i)
            entropy = entropy + _gaussian_entropy(log_std[i])
        totals[ENTROPY] += lane_sum(where(is_sample, entropy, 0.0))


@inlined
def _log_prob_weight(
    samples: Pointer, log_prob: Vector, is_sample: Vector, clip_coef: float, totals: Doubles
) -> Vector:
    """Return each sample's weight on its log-probability, and add its diagnostics to `totals`."""
    advantage = get(samples, _ADVANTAGE)
    log_ratio = log_prob - get(samples, _OLD_LOG_PROB)
    ratio = exp(log_ratio)
    loss, clipped = _sample_diagnostics(advantage, log_prob, ratio, clip_coef)
    totals[POLICY_LOSS] += lane_sum(where(is_sample, loss, 0.0))
    totals[KL] += lane_sum(where(is_sample, _sample_kl(log_ratio, ratio), 0.0))
    totals[CLIPPED] += lane_sum(where(is_sample, clipped, 0.0))
    return _sample_weight(advantage, ratio, clip_coef)


@helper
def critic_loss_grads(
    network: Network, batch: Batch, rows: RowIndices, loss_scale: float, totals: Doubles
) -> None:
    """Half the squared error of the values."""
    head = network.layers[-1]
    values, targets = head_outputs(head, network.scratch), head_temporaries(head, network.scratch)
    for position in range(len(rows)):
        targets[position] = at(batch.targets, rows[position])[0]
    for start in range(0, len(rows), LANES):
        error = get(at(values, start), 0) - get(at(targets, start), 0)
        error = where(lane_indices() < len(rows) - start, error, 0.0)
        totals[VALUE_LOSS] += 0.5 * lane_sum(error * error)
        put(loss_scale * error, at(values, start), 0)
