"""Functions of vectors, good to about 1e-6. The C library's take only one number per call."""

from vecpg.formulas import clip
from vecpg.kernels.jit import inlined
from vecpg.kernels.simd import Vector, exponent, power_of_two

_LOG_TWO = 0.6931471805599453
_LOG_TWO_HIGH = 0.693359375  # has few bits, so that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding this to a float32 drops its fraction


@inlined
def tanh(x: Vector) -> Vector:
    """A minimax rational fit on [-7, 7]."""
    x = clip(x, -7.0, 7.0)
    square = x * x
    numerator = ((4.02316392e-6 * square + 0.00229969477) * square + 0.123301293) * square + 1.0
    denominator = ((0.000144658166 * square + 0.0211840422) * square + 0.456629387) * square + 1.0
    return x * numerator / denominator


@inlined
def sigmoid(x: Vector) -> Vector:
    return 0.5 + 0.5 * tanh(0.5 * x)


@inlined
def exp(x: Vector) -> Vector:
    """A power of two times a Taylor series. It saturates at e**±60, far from subnormal numbers."""
    x = clip(x, -60.0, 60.0)
    power = (x * (1 / _LOG_TWO) + _ROUNDER) - _ROUNDER
    x = x - power * _LOG_TWO_HIGH - power * (_LOG_TWO - _LOG_TWO_HIGH)
    series = (((((x * (1 / 720) + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5) * x + 1.0) * x
    return (series + 1.0) * power_of_two(power)


@inlined
def log(x: Vector) -> Vector:
    """The logarithm of positive x: from its exponent, and a series of artanh for its mantissa."""
    power = exponent(x * 2**0.5)
    x = x * power_of_two(-power)
    ratio = (x - 1.0) / (x + 1.0)
    square = ratio * ratio
    return ratio * (((square * (2 / 7) + 2 / 5) * square + 2 / 3) * square + 2.0) + power * _LOG_TWO
