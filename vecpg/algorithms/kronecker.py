"""K-FAC's approximation of the Fisher matrix (Martens and Grosse, 2015).

For a linear layer, take each sample's input x, with a 1 for the bias, and the gradient g of log π
with respect to the layer's output. The layer's block of the Fisher matrix is E[ggᵀ ⊗ xxᵀ], and
K-FAC approximates it by E[ggᵀ] ⊗ E[xxᵀ]. Solving with that takes one small solve per factor.
"""

from collections.abc import Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vecpg.engines.interface import LayerSignals
from vecpg.system.distributed import ProcessGroup

# Added to each factor's diagonal, as a multiple of that diagonal's mean.
INPUT_DAMPING, GRAD_DAMPING = 0.1, 2.0
# Where observations and actions are all discrete, a rare state has weights of its own. With less
# damping, its noise soon fixes its choice for good.
TABULAR_INPUT_DAMPING = 1.0
DECAY = 0.7  # the weight of the past, at each update of the factors

# A factor keeps only diagonal blocks of this size, so that its cost grows linearly with its width.
_MAX_BLOCK = 512
_MIN_DAMPING = 1e-12  # under a head of zeros, g is zero in all hidden layers

Blocks = list[Tensor]  # a block-diagonal matrix


class LayerFactors(NamedTuple):
    inputs: Blocks
    grads: Blocks


class KroneckerFactors:
    """The two factors of each layer of an MLP, as decaying sums over samples.

    `sums` holds all their entries and, last, the number of samples, which decays with them.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        is_tabular: bool,
        device: torch.device,
        process_group: ProcessGroup,
    ) -> None:
        widths = [width for inputs, outputs in pairwise(sizes) for width in (inputs + 1, outputs)]
        self.sums, self._factors = _zero_factors(widths, device)
        self._new_sums, self._new_factors = _zero_factors(widths, device)
        self._input_damping = TABULAR_INPUT_DAMPING if is_tabular else INPUT_DAMPING
        self._process_group = process_group
        self._inverses: list[LayerFactors] = []

    def update(self, signals: list[LayerSignals], valid: Tensor) -> None:
        """Take in these samples, and those of every other rank. `valid` flags those that count."""
        is_valid = valid[:, None]
        for (inputs, grads), factors in zip(signals, self._new_factors, strict=True):
            _sum_outer_products(torch.cat([inputs, is_valid], 1), is_valid, factors.inputs)
            _sum_outer_products(grads, is_valid, factors.grads)
        self._new_sums[-1] = valid.sum()
        self._process_group.all_reduce(self._new_sums)
        torch.add(self._new_sums, self.sums, alpha=DECAY, out=self.sums)
        self.forget_inverses()

    def forget_inverses(self) -> None:
        """Call this after changing `sums`."""
        self._inverses = []

    def solve(self, layer: int, gradient: Tensor) -> Tensor:
        """The natural gradient of a layer, from its gradient: [outputs, inputs + 1], bias last."""
        if not self._inverses:
            count = self.sums[-1].clamp(min=1)
            self._inverses = [
                LayerFactors(
                    [
                        _damped_inverse(block / count, self._input_damping)
                        for block in factors.inputs
                    ],
                    [_damped_inverse(block / count, GRAD_DAMPING) for block in factors.grads],
                )
                for factors in self._factors
            ]
        inverses = self._inverses[layer]
        return _product(inverses.inputs, _product(inverses.grads, gradient).T).T


def _zero_factors(widths: list[int], device: torch.device) -> tuple[Tensor, list[LayerFactors]]:
    """A flat tensor with one spare entry, and views of it as factors of these widths."""
    block_sizes = [
        list(map(len, batched(range(width), _MAX_BLOCK, strict=False))) for width in widths
    ]
    lengths = [size**2 for sizes in block_sizes for size in sizes]
    flat = torch.zeros(sum(lengths) + 1, dtype=torch.float32, device=device)
    pieces = iter(flat[:-1].split(lengths))
    factors = [[next(pieces).view(size, size) for size in sizes] for sizes in block_sizes]
    return flat, list(map(LayerFactors._make, batched(factors, 2, strict=True)))


def _sum_outer_products(vectors: Tensor, is_valid: Tensor, factor: Blocks) -> None:
    vectors = vectors.where(is_valid, 0.0)
    for block, columns in zip(factor, vectors.split(_MAX_BLOCK, 1), strict=True):
        torch.mm(columns.T, columns, out=block)


def _damped_inverse(matrix: Tensor, damping: float) -> Tensor:
    """Damps `matrix` in place. Unlike `inv`, `inv_ex` does not wait for a device."""
    diagonal = matrix.diagonal()
    diagonal += damping * diagonal.mean() + _MIN_DAMPING
    return torch.linalg.inv_ex(matrix).inverse


def _product(blocks: Blocks, matrix: Tensor) -> Tensor:
    if len(blocks) == 1:
        return blocks[0] @ matrix
    return torch.cat(list(map(torch.mm, blocks, matrix.split(_MAX_BLOCK), strict=True)))
