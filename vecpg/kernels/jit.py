"""Numba compilation: once per installation, whatever the shapes.

A `kernel` takes its signature from its annotations, so it is compiled (or read from the cache)
when its module is imported and never again. A `helper`, `inlined` function or `macro` is compiled
into the kernels that call it. None allocates, which lets Numba leave out all reference counting.
"""

from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import overload
from numpy.typing import NDArray

from vecpg import formulas
from vecpg.kernels.cache import KernelCache

Floats = Annotated[NDArray[np.float32], types.float32[::1]]
Floats2D = Annotated[NDArray[np.float32], types.float32[:, ::1]]
Floats3D = Annotated[NDArray[np.float32], types.float32[:, :, ::1]]
Doubles = Annotated[NDArray[np.float64], types.float64[::1]]
Doubles2D = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Ints = Annotated[NDArray[np.int64], types.int64[::1]]
RowIndices = Annotated[NDArray[np.int32], types.int32[::1]]  # indices into a flattened rollout
Flags = Annotated[NDArray[np.bool_], types.boolean[::1]]
Flags2D = Annotated[NDArray[np.bool_], types.boolean[:, ::1]]


_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    hints = get_type_hints(function, include_extras=True)
    result = numba_type(hints.pop("return"))
    signature = result(*map(numba_type, hints.values()))
    return compile_cached(function, signature)


def helper[Function: Callable[..., object]](function: Function) -> Function:
    """Mark a function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined[Function: Callable[..., object]](function: Function) -> Function:
    """Mark a helper that LLVM must inline, so that its vectors stay in registers."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def macro[Function: Callable[..., object]](function: Function) -> Function:
    """Mark a helper that Numba pastes into its callers instead of compiling it.

    Numba compiles each function together with all that it calls, so this saves much time for a
    short function that calls a large one, such as `matmul`.
    """
    return numba.njit(inline="always", **_OPTIONS)(function)


def compile_cached[Function: Callable[..., object]](
    function: Function, signature: Signature, **options: bool
) -> Function:
    """Compile one of vecpg's own functions now, through vecpg's cache."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS | options)(function)
    dispatcher._cache = KernelCache(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def unchecked[Function: Callable[..., object]](compiled: Function) -> Function:
    """The kernel without Numba's slow check of argument types. Only for vecpg's own arrays."""
    dispatcher: Dispatcher = compiled
    (result,) = dispatcher.overloads.values()
    return result.entry_point


def unshared_zeros(size: int, dtype: type) -> np.ndarray:
    """Zeros that one thread writes often, on cache lines that they share with nothing else."""
    return np.zeros(size + 64, dtype)[32:-32]


def numba_type(hint: Any) -> types.Type:
    """The Numba type for an annotation: a scalar, an alias from above or a named tuple of them."""
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    if hasattr(hint, "_fields"):
        members = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([numba_type(member) for member in members], hint)
    return _SCALARS[hint]


@overload(formulas.where, jit_options={"forceinline": True}, strict=False)
def _where(
    condition: types.Type, then: types.Type, otherwise: types.Type
) -> Callable[..., object] | None:
    """`formulas.where` for scalars in compiled code. `simd` defines it for vectors."""
    if isinstance(condition, types.Boolean):
        return lambda condition, then, otherwise: then if condition else otherwise
    return None


@overload(formulas.clip, jit_options={"forceinline": True}, strict=False)
def _clip(x: types.Type, low: types.Type, high: types.Type) -> Callable[..., object]:
    def clip(x: Any, low: float, high: float) -> object:
        x = formulas.where(x < low, low, x)  # NaN stays NaN
        return formulas.where(x > high, high, x)

    return clip
