"""For code that serves both NumPy and torch. This module does not import torch."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar, Union

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Union[np.ndarray, "Tensor"]
ArrayT = TypeVar("ArrayT", np.ndarray, "Tensor")  # where all must be of the same kind
NumericT = TypeVar("NumericT", float, np.ndarray, "Tensor")  # the same, or a kernel's scalars


def copy_of(array: ArrayT) -> ArrayT:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()
