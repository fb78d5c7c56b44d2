"""One matrix product for the forward pass, the backward pass and the weight gradients.

It keeps a tile of the result in registers and finishes it there (bias, activation or the
activation's slope), which a BLAS call cannot. Each result is summed in the same order however
the rows are batched, so splitting a batch over cores changes no bit.
"""

from typing import NamedTuple

from vecpg.formulas import where
from vecpg.kernels.jit import helper, inlined
from vecpg.kernels.simd import (
    LANES,
    STRIP,
    Pointer,
    Vector,
    at,
    lanes_of,
    load,
    store,
    zeros,
)
from vecpg.kernels.vector_math import tanh

# How a finished sum is written over the number that the result held.
TANH, RELU, TIMES_TANH_SLOPE, TIMES_RELU_SLOPE, ADD = range(5)
SLOPE = TIMES_TANH_SLOPE - TANH  # from an activation to its slope

_HALF_STRIP = max(STRIP // 2, LANES)


class Matrix(NamedTuple):
    data: Pointer
    row_stride: int
    column_stride: int  # only a left operand may have another than 1


@inlined
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.data, matrix.column_stride, matrix.row_stride)


@helper
def matmul(
    left: Matrix, right: Matrix, result: Matrix, shape: tuple[int, int, int], finish: int
) -> None:
    """Write `left @ right` into `result`, as `finish` says.

    `shape` is (rows, depth, columns), with columns a multiple of LANES. Under TANH and RELU, row
    `depth` of `right` is the bias.
    """
    rows, depth, columns = shape
    column = 0
    while column < columns:
        strip = Matrix(at(right.data, column), right.row_stride, 1)
        target = Matrix(at(result.data, column), result.row_stride, 1)
        if column + STRIP <= columns:
            column += _strip(zeros(STRIP), left, strip, target, rows, depth, finish)
        elif column + _HALF_STRIP <= columns:
            column += _strip(zeros(_HALF_STRIP), left, strip, target, rows, depth, finish)
        else:
            column += _strip(zeros(LANES), left, strip, target, rows, depth, finish)


@inlined
def _strip(
    zero: Vector, left: Matrix, right: Matrix, result: Matrix, rows: int, depth: int, finish: int
) -> int:
    row = 0
    while row < rows:
        inputs = Matrix(at(left.data, row * left.row_stride), left.row_stride, left.column_stride)
        target = Matrix(at(result.data, row * result.row_stride), result.row_stride, 1)
        if row + 4 <= rows:
            row += _tile(zero, inputs, right, target, 4, depth, finish)
        elif row + 2 <= rows:
            row += _tile(zero, inputs, right, target, 2, depth, finish)
        else:
            row += _tile(zero, inputs, right, target, 1, depth, finish)
    return lanes_of(zero)


@inlined
def _tile(
    zero: Vector, left: Matrix, right: Matrix, result: Matrix, height: int, depth: int, finish: int
) -> int:
    """One, two or four rows of a strip. `height` is a constant, so LLVM drops the other sums."""
    start = load(zero, right.data, depth * right.row_stride) if finish <= RELU else zero
    first = second = third = fourth = start
    for k in range(depth):
        weights = load(zero, right.data, k * right.row_stride)
        inputs = at(left.data, k * left.column_stride)
        first = first + inputs[0] * weights
        if height > 1:
            second = second + inputs[left.row_stride] * weights
        if height > 2:
            third = third + inputs[2 * left.row_stride] * weights
            fourth = fourth + inputs[3 * left.row_stride] * weights
    _finish(first, result.data, finish)
    if height > 1:
        _finish(second, at(result.data, result.row_stride), finish)
    if height > 2:
        _finish(third, at(result.data, 2 * result.row_stride), finish)
        _finish(fourth, at(result.data, 3 * result.row_stride), finish)
    return height


@inlined
def _finish(sums: Vector, target: Pointer, finish: int) -> None:
    if finish == TANH:
        sums = tanh(sums)
    elif finish == RELU:
        sums = where(sums < 0.0, 0.0, sums)
    else:
        held = load(sums, target, 0)
        if finish == TIMES_TANH_SLOPE:
            sums = sums * (1.0 - held * held)
        elif finish == TIMES_RELU_SLOPE:
            sums = where(held > 0.0, sums, 0.0)
        else:
            sums = sums + held
    store(sums, target, 0)
