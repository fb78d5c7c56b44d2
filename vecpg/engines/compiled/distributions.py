"""Action distributions over LANES rows at a time. Acting and training share these to the bit."""

import math

from vecpg import formulas
from vecpg.engines.compiled.network import BLOCK
from vecpg.formulas import where
from vecpg.kernels.jit import inlined
from vecpg.kernels.simd import LANES, Pointer, Vector, load, store, zeros
from vecpg.kernels.vector_math import exp, log

_IMPOSSIBLE = -60.0  # where `exp` saturates

gaussian_log_prob = inlined(formulas.gaussian_log_prob)


@inlined
def get(table: Pointer, line: int) -> Vector:
    """From a table with a line for each output, and a column for each row of the block."""
    return load(zeros(LANES), table, line * BLOCK)


@inlined
def put(values: Vector, table: Pointer, line: int) -> None:
    store(values, table, line * BLOCK)


@inlined
def softmax(logits: Pointer, count: int, probabilities: Pointer) -> None:
    """Turn the logits into log-probabilities in place, and write the probabilities.

    A masked action's probability is exactly 0. If all are masked, the log-probabilities are NaN.
    """
    top, mass = get(logits, 0), zeros(LANES)
    for i in range(1, count):
        top = where(get(logits, i) > top, get(logits, i), top)
    for i in range(count):
        gap = get(logits, i) - top
        put(where(gap < _IMPOSSIBLE, 0.0, exp(gap)), probabilities, i)
        mass = mass + get(probabilities, i)
    offset, unit = where(top > formulas.MASKED, log(mass), math.nan), 1.0 / mass
    for i in range(count):
        put(get(logits, i) - top - offset, logits, i)
        put(get(probabilities, i) * unit, probabilities, i)


@inlined
def chosen_log_prob(log_probs: Pointer, count: int, choice: Vector) -> Vector:
    log_prob = get(log_probs, 0)
    for i in range(1, count):
        log_prob = where(choice > i - 0.5, get(log_probs, i), log_prob)
    return log_prob


@inlined
def standardise(means: Pointer, count: int, log_std: Pointer, actions: Pointer) -> Vector:
    """Turn the means into the actions' deviations in place, and return the log-probability."""
    log_prob = zero = zeros(LANES)
    for i in range(count):
        deviation = (get(actions, i) - get(means, i)) * exp(zero - log_std[i])
        put(deviation, means, i)
        log_prob = log_prob + gaussian_log_prob(deviation, log_std[i])
    return log_prob
