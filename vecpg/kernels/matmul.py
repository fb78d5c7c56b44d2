"""One matrix product for the forward pass, the backward pass and the weight gradients.

It keeps a tile of the result in registers and applies an epilogue there (bias and activation, or
the activation's gradient), which a BLAS call cannot. Each result is summed in the same order
however the rows are batched, so splitting a batch over cores changes no bit.
"""

from typing import NamedTuple

from vecpg.formulas import where
from vecpg.kernels.jit import helper, inlined
from vecpg.kernels.simd import LANES, STRIP, Pointer, Vector, at, lane_count, load, store, zeros
from vecpg.kernels.vector_math import tanh

# Epilogues: what is written to the result, given the product `x` and the result's old value `y`.
BIAS = 0  # x + bias
BIAS_TANH = 1  # tanh(x + bias)
BIAS_RELU = 2  # relu(x + bias)
STORE = 3  # x. This one and those below take no bias.
ADD = 4  # x + y
TANH_GRAD = 5  # x times the derivative of the tanh whose output is y
RELU_GRAD = 6  # x times the derivative of the ReLU whose output is y

_HALF_STRIP = max(STRIP // 2, LANES)


class Matrix(NamedTuple):
    data: Pointer
    row_stride: int
    column_stride: int  # must be 1, except in a left operand


@inlined
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.data, matrix.column_stride, matrix.row_stride)


@helper
def matmul(
    left: Matrix, right: Matrix, result: Matrix, shape: tuple[int, int, int], epilogue: int
) -> None:
    """Write `left @ right` into `result`, through `epilogue`.

    `shape` is (rows, depth, columns), with columns a multiple of LANES. If the epilogue takes a
    bias, that is row `depth` of `right`.
    """
    rows, depth, columns = shape
    column = 0
    while column < columns:
        strip = Matrix(at(right.data, column), right.row_stride, 1)
        target = Matrix(at(result.data, column), result.row_stride, 1)
        if column + STRIP <= columns:
            column += _strip(zeros(STRIP), left, strip, target, rows, depth, epilogue)
        elif column + _HALF_STRIP <= columns:
            column += _strip(zeros(_HALF_STRIP), left, strip, target, rows, depth, epilogue)
        else:
            column += _strip(zeros(LANES), left, strip, target, rows, depth, epilogue)


@inlined
def _strip(
    zero: Vector, left: Matrix, right: Matrix, result: Matrix, rows: int, depth: int, epilogue: int
) -> int:
    """Compute as many columns as `zero` has lanes, and return that number."""
    row = 0
    while row < rows:
        inputs = Matrix(at(left.data, row * left.row_stride), left.row_stride, left.column_stride)
        target = Matrix(at(result.data, row * result.row_stride), result.row_stride, 1)
        if STRIP == LANES and row + 6 <= rows:  # a narrow strip leaves registers for more rows
            row += _tile(zero, inputs, right, target, 6, depth, epilogue)
        elif row + 4 <= rows:
            row += _tile(zero, inputs, right, target, 4, depth, epilogue)
        elif row + 2 <= rows:
            row += _tile(zero, inputs, right, target, 2, depth, epilogue)
        else:
            row += _tile(zero, inputs, right, target, 1, depth, epilogue)
    return lane_count(zero)


@inlined
def _tile(
    zero: Vector,
    left: Matrix,
    right: Matrix,
    result: Matrix,
    height: int,
    depth: int,
    epilogue: int,
) -> int:
    """Compute 1, 2, 4 or 6 rows of a strip. `height` is a constant, so LLVM drops unused sums."""
    start = load(zero, right.data, depth * right.row_stride) if epilogue < STORE else zero
    first = second = third = fourth = fifth = sixth = start
    for k in range(depth):
        weights = load(zero, right.data, k * right.row_stride)
        inputs = at(left.data, k * left.column_stride)
        first = first + inputs[0] * weights
        if height > 1:
            second = second + inputs[left.row_stride] * weights
        if height > 2:
            third = third + inputs[2 * left.row_stride] * weights
            fourth = fourth + inputs[3 * left.row_stride] * weights
        if height > 4:
            fifth = fifth + inputs[4 * left.row_stride] * weights
            sixth = sixth + inputs[5 * left.row_stride] * weights
    store_result(first, result.data, epilogue)
    if height > 1:
        store_result(second, at(result.data, result.row_stride), epilogue)
    if height > 2:
        store_result(third, at(result.data, 2 * result.row_stride), epilogue)
        store_result(fourth, at(result.data, 3 * result.row_stride), epilogue)
    if height > 4:
        store_result(fifth, at(result.data, 4 * result.row_stride), epilogue)
        store_result(sixth, at(result.data, 5 * result.row_stride), epilogue)
    return height


@inlined
def store_result(x: Vector, target: Pointer, epilogue: int) -> None:
    """Write `x`, which includes any bias, to `target` through `epilogue`."""
    if epilogue == BIAS_TANH:
        x = tanh(x)
    elif epilogue == BIAS_RELU:
        x = where(x < 0.0, 0.0, x)
    elif epilogue > STORE:
        y = load(x, target, 0)
        if epilogue == TANH_GRAD:
            x = x * (1.0 - y * y)
        elif epilogue == RELU_GRAD:
            x = where(y > 0.0, x, 0.0)
        else:
            x = x + y
    store(x, target, 0)
