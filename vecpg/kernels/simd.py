"""Vectors of float32 that live in registers, as a Numba type.

LLVM maps a vector of any length onto the registers of the CPU at hand, so the kernels that use
these are written once for AVX-512, AVX2 and NEON. In compiled code `+ - * / < > abs` and
`formulas.where` work lane by lane, on vectors and numbers mixed. A comparison gives 1 or 0.
"""

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from vecpg import formulas

type Vector = Any
type Pointer = Any  # to float32; `pointer[i]` reads and writes one number
type Values = Sequence[Value]
# An intrinsic takes a typing context and its arguments' types. It returns its signature, and a
# function that builds its LLVM code.
type Intrinsic = tuple[Signature, Callable[..., Value]]

LANES = 16  # one cache line; every row of weights or activations is padded to a multiple of it

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
# The widest strip of which four rows fit in the registers, with room left for the operands.
STRIP = 64 if "+avx512f" in _FEATURES else 16


class _VectorType(Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"Vector{lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


@intrinsic(prefer_literal=True)
def zeros(_: object, lanes: Type) -> Intrinsic:
    """A vector of zeros; `lanes` must be a constant."""
    vector = _VectorType(lanes.literal_value)
    return vector(lanes), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic
def lane_indices(_: object) -> Intrinsic:
    """The vector 0, 1, ..., LANES - 1."""
    vector = _VectorType(LANES)
    return vector(), lambda *_: ir.Constant(vector.llvm, [float(lane) for lane in range(LANES)])


@intrinsic
def lane_count(_: object, vector: Type) -> Intrinsic:
    return types.int64(vector), lambda *_: ir.Constant(ir.IntType(64), vector.lanes)


@intrinsic
def at(_: object, memory: Type, index: Type) -> Intrinsic:
    """A pointer to element `index` of a contiguous array, or `index` past another pointer."""

    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        start = args[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [args[1]], inbounds=True)

    return types.CPointer(memory.dtype)(memory, types.int64), build


@intrinsic
def view(_: object, pointer: Type, size: Type) -> Intrinsic:
    """An array of `size` elements at a pointer. It owns no memory and has no reference count."""
    array_type = types.Array(pointer.dtype, 1, "C")

    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        array = context.make_array(array_type)(context, builder)
        item = context.get_constant(types.intp, pointer.dtype.bitwidth // 8)
        context.populate_array(
            array, data=args[0], shape=[args[1]], strides=[item], itemsize=item, meminfo=None
        )
        return array._getvalue()

    return array_type(pointer, types.int64), build


@intrinsic
def load(_: object, like: Type, pointer: Type, index: Type) -> Intrinsic:
    """The vector at `pointer[index]`, with as many lanes as `like`."""

    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return builder.load(_address(builder, like, args[1], args[2]), align=4)

    return like(like, pointer, types.int64), build


@intrinsic
def store(_: object, vector: Type, pointer: Type, index: Type) -> Intrinsic:
    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        builder.store(args[0], _address(builder, vector, args[1], args[2]), align=4)
        return context.get_dummy_value()

    return types.none(vector, pointer, types.int64), build


@intrinsic
def lane_sum(_: object, vector: Type) -> Intrinsic:
    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        start = ir.Constant(ir.FloatType(), -0.0)
        return _call(builder, "vector.reduce.fadd", start.type, [start, args[0]], ("reassoc",))

    return types.float32(vector), build


@intrinsic
def transpose_square(
    _: object, source: Type, source_stride: Type, target: Type, stride: Type
) -> Intrinsic:
    """Copy a LANES x LANES block, transposed."""

    def build(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        vector, half = _VectorType(LANES), LANES // 2

        def address(pointer: Value, step: Value, row: int) -> Value:
            return _address(builder, vector, pointer, builder.mul(step, step.type(row)))

        def interleave(first: Value, second: Value, start: int) -> Value:
            lanes = [start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]
            return builder.shuffle_vector(first, second, _shuffle_mask(lanes))

        rows = [builder.load(address(args[0], args[1], row), align=4) for row in range(LANES)]
        for _round in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles transpose
            rows = [interleave(rows[i], rows[i + half], s) for i in range(half) for s in (0, half)]
        for row, values in enumerate(rows):
            builder.store(values, address(args[2], args[3], row), align=4)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), build


def _shuffle_mask(lanes: list[int]) -> Value:
    return ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)


def _address(builder: IRBuilder, vector: _VectorType, pointer: Value, index: Value) -> Value:
    return builder.bitcast(builder.gep(pointer, [index], inbounds=True), vector.llvm.as_pointer())


def _call(
    builder: IRBuilder, name: str, result: ir.Type, args: Values, flags: tuple[str, ...] = ()
) -> Value:
    """Call one of LLVM's own functions on vectors."""
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(result, [arg.type for arg in args]),
        f"llvm.{name}.v{args[-1].type.count}f32",
    )
    return builder.call(function, args, fastmath=flags)


def _define(function: Callable[..., object], emit: Callable[..., Value]) -> None:
    """Make `function` work on vectors. A number among its operands fills every lane."""
    _, *operands = inspect.signature(emit).parameters.values()

    def result_type(*kinds: Type) -> Type | None:
        return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)

    def build(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        vector = signature.return_type

        def broadcast(value: Value, kind: Type) -> Value:
            if kind == vector:
                return value
            number = context.cast(builder, value, kind, types.float32)
            empty = ir.Constant(vector.llvm, ir.Undefined)
            first = builder.insert_element(empty, number, ir.IntType(32)(0))
            return builder.shuffle_vector(first, empty, _shuffle_mask([0] * vector.lanes))

        return emit(builder, *map(broadcast, args, signature.args, strict=True))

    result_type.__signature__ = inspect.Signature(operands)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: result_type)
    for kinds in itertools.product((_VectorType, types.Number), repeat=len(operands)):
        if _VectorType in kinds:
            lower_builtin(function, *kinds)(build)


def exponent(x: Vector) -> Vector:
    """floor(log2(x)) of each lane. Only in compiled code."""


def power_of_two(whole: Vector) -> Vector:
    """2 to the power of each lane, which is a whole number. Only in compiled code."""


def _exponent(builder: IRBuilder, x: Value) -> Value:
    integers = ir.VectorType(ir.IntType(32), x.type.count)
    biased = builder.lshr(builder.bitcast(x, integers), _filled(integers, 23))
    return builder.sitofp(builder.sub(biased, _filled(integers, 127)), x.type)


def _power_of_two(builder: IRBuilder, whole: Value) -> Value:
    # Adding 2**23 moves a whole number into the low bits. Unlike a cast, it is defined for NaN.
    integers = ir.VectorType(ir.IntType(32), whole.type.count)
    biased = builder.bitcast(builder.fadd(whole, _filled(whole.type, 2.0**23 + 127)), integers)
    return builder.bitcast(builder.shl(biased, _filled(integers, 23)), whole.type)


def _filled(kind: ir.VectorType, number: float) -> Value:
    return ir.Constant(kind, [number] * kind.count)


def _less(builder: IRBuilder, left: Value, right: Value) -> Value:
    is_true = builder.fcmp_ordered("<", left, right)
    return builder.select(is_true, _filled(left.type, 1.0), _filled(left.type, 0.0))


def _where(builder: IRBuilder, condition: Value, then: Value, otherwise: Value) -> Value:
    is_true = builder.fcmp_ordered("!=", condition, _filled(condition.type, 0.0))
    return builder.select(is_true, then, otherwise)


_FUSE = ["contract"]  # lets a product and a sum become one instruction
_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.neg, lambda builder, a: builder.fneg(a))
_define(operator.lt, _less)
_define(operator.gt, lambda builder, a, b: _less(builder, b, a))
_define(abs, lambda builder, a: _call(builder, "fabs", a.type, [a]))
_define(math.sqrt, lambda builder, a: _call(builder, "sqrt", a.type, [a]))
_define(formulas.where, _where)
_define(exponent, _exponent)
_define(power_of_two, _power_of_two)
