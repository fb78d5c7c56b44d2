"""Action distributions over LANES samples at a time. Acting and training share these to the bit.

Their pointers are into tables [outputs, BLOCK], at the column of the first of those samples.
"""

import math

from vecpg import formulas
from vecpg.engines.compiled.layers import BLOCK
from vecpg.formulas import where
from vecpg.kernels.jit import inlined
from vecpg.kernels.simd import LANES, Pointer, Vector, load, store, zeros
from vecpg.kernels.vector_math import exp, log

_MIN_EXPONENT = -60.0  # where `exp` saturates

_gaussian_log_prob = inlined(formulas.gaussian_log_prob)


@inlined
def get(table: Pointer, index: int) -> Vector:
    return load(zeros(LANES), table, index * BLOCK)


@inlined
def put(values: Vector, table: Pointer, index: int) -> None:
    store(values, table, index * BLOCK)


@inlined
def softmax(logits: Pointer, count: int, probs: Pointer) -> None:
    """Turn the logits into log-probabilities in place, and write the probabilities.

    A masked action's probability is exactly 0. If all are masked, the log-probabilities are NaN.
    """
    max_logit, total = get(logits, 0), zeros(LANES)
    for i in range(1, count):
        max_logit = where(get(logits, i) > max_logit, get(logits, i), max_logit)
    for i in range(count):
        shifted = get(logits, i) - max_logit
        put(where(shifted < _MIN_EXPONENT, 0.0, exp(shifted)), probs, i)
        total = total + get(probs, i)
    log_total = where(max_logit > formulas.MASKED, log(total), math.nan)
    inverse_total = 1.0 / total
    for i in range(count):
        put(get(logits, i) - max_logit - log_total, logits, i)
        put(get(probs, i) * inverse_total, probs, i)


@inlined
def categorical_log_prob(log_probs: Pointer, count: int, choice: Vector) -> Vector:
    log_prob = get(log_probs, 0)
    for i in range(1, count):
        log_prob = where(choice > i - 0.5, get(log_probs, i), log_prob)
    return log_prob


@inlined
def sample_categorical(logits: Pointer, count: int, action: Pointer, probs: Pointer) -> Vector:
    """Replace the uniform noise in `action` with a choice, and return its log-probability.

    The choice is the last possible option whose interval starts at or below the noise, so that
    rounding never picks an option of probability 0.
    """
    softmax(logits, count, probs)
    noise, choice = get(action, 0), zeros(LANES)
    for i in range(count):
        is_possible = get(probs, i) > 0.0
        choice = where(noise < 0.0, choice, where(is_possible, i, choice))
        noise = noise - get(probs, i)
    put(choice, action, 0)
    return categorical_log_prob(logits, count, choice)


@inlined
def gaussian_log_prob(means: Pointer, count: int, log_std: Pointer, actions: Pointer) -> Vector:
    """Return the actions' log-probability, and replace each mean with (action - mean) / std."""
    log_prob = zero = zeros(LANES)
    for i in range(count):
        z_score = (get(actions, i) - get(means, i)) * exp(zero - log_std[i])
        put(z_score, means, i)
        log_prob = log_prob + _gaussian_log_prob(z_score, log_std[i])
    return log_prob


@inlined
def sample_gaussian(means: Pointer, count: int, log_std: Pointer, actions: Pointer) -> Vector:
    """Replace the normal noise in `actions` with samples, and return their log-probability."""
    for i in range(count):
        put(get(means, i) + exp(zeros(LANES) + log_std[i]) * get(actions, i), actions, i)
    # From the stored action, not the noise, so that training finds a ratio of 1.
    return gaussian_log_prob(means, count, log_std, actions)
