"""For code that serves both NumPy and torch. This module does not import torch."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

type Array = np.ndarray | Tensor
# Many functions share these two, so they are not declared as each one's type parameters.
ArrayT = TypeVar("ArrayT", np.ndarray, "Tensor")  # where all must be of the same kind
NumericT = TypeVar("NumericT", float, np.ndarray, "Tensor")  # the same, or a kernel's scalars


def copy_of(array: ArrayT) -> ArrayT:  # noqa: UP047
    return array.copy() if isinstance(array, np.ndarray) else array.clone()
