"""Types for code that serves both NumPy and torch. This module does not import torch."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = "np.ndarray | Tensor"
ArrayT = TypeVar("ArrayT", np.ndarray, "Tensor")  # where all must be of the same kind
