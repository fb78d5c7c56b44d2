"""Keeping a torch module's parameters in a compiled network's flat vector of weights."""

import torch
from torch import nn

from vecpg.engines.compiled.network import Network, aligned_zeros, parameter_views
from vecpg.kernels.jit import Floats


class FlatParameters:
    """Makes the parameters views of the network's weights, and their `grad` views of `gradient`."""

    def __init__(self, module: nn.Module, network: Network, gradient: Floats) -> None:
        self.tensors = list(module.parameters())
        self.trainable = aligned_zeros(0)  # as `adam_step` takes it
        self._network = network
        self._requires_grad = [True] * len(self.tensors)
        self._views = parameter_views(network, network.weights)
        self._gradient_views = parameter_views(network, gradient)
        self._addresses = [view.ctypes.data for view in self._views]
        # For the matrices that are stored transposed or padded: a copy in torch's usual layout.
        self._contiguous_copies = {
            index: view.copy()
            for index, view in enumerate(self._views)
            if not view.flags.c_contiguous
        }
        self.attach()
        self.make_contiguous()

    def attach(self) -> None:
        """Move each parameter into the flat vector, unless it is there, and note frozen ones."""
        self._update_trainable()
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        if addresses == self._addresses:
            return
        for index, parameter in enumerate(self.tensors):
            if addresses[index] != self._addresses[index]:
                self._views[index][...] = parameter.numpy(force=True)
                # New tensors each time: `share_memory` would move old ones off the flat vector.
                parameter.data = torch.from_numpy(self._views[index])
                parameter.grad = torch.from_numpy(self._gradient_views[index])

    def make_contiguous(self) -> None:
        """Make every parameter contiguous until the next `attach`, as much of torch expects."""
        for index, copy in self._contiguous_copies.items():
            parameter = self.tensors[index]
            if parameter.data_ptr() == self._addresses[index]:
                copy[...] = self._views[index]
                parameter.data = torch.from_numpy(copy)

    def release(self) -> None:
        """Give each parameter memory of its own, so that it rounds as a loaded policy's does."""
        for parameter in self.tensors:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.grad = None

    def _update_trainable(self) -> None:
        requires_grad = [parameter.requires_grad for parameter in self.tensors]
        if requires_grad != self._requires_grad:
            self._requires_grad = requires_grad
            self.trainable = aligned_zeros(len(self._network.weights))
            views = parameter_views(self._network, self.trainable)
            for view, is_trainable in zip(views, requires_grad, strict=True):
                view[...] = is_trainable
