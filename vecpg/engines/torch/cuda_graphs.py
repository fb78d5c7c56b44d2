"""CUDA graphs: a function's launches are recorded once, and then replayed as one."""

from collections.abc import Callable

import torch
from torch import Tensor

_EAGER_CALLS = 3  # so that whatever is made on first use exists before the recording


class GraphedFunction[ResultT]:
    """Stands in for `function`, whose arguments are tensors of fixed shapes.

    The function must not read from the device, and every other tensor that it uses must stay at
    its address. Its results hold until the next call. Off a GPU it is simply called, on the same
    copies of the arguments that a graph would use.
    """

    def __init__(self, function: Callable[..., ResultT], device: torch.device) -> None:
        self._function, self._device = function, device
        self._calls = 0
        self._arguments: list[Tensor] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor) -> ResultT:
        if self._arguments is None:
            self._arguments = [torch.empty_like(first, device=self._device) for first in arguments]
        for static, argument in zip(self._arguments, arguments, strict=True):
            static.copy_(argument, non_blocking=True)
        self._calls += 1
        if self._device.type != "cuda":
            return self._function(*self._arguments)
        with torch.cuda.device(self._device):
            return self._on_gpu(self._arguments)

    def _on_gpu(self, arguments: list[Tensor]) -> ResultT:
        if self._calls <= _EAGER_CALLS:  # on a side stream, as the recording will be
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                results = self._function(*arguments)
            main.wait_stream(side)
            return results
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):  # records the launches, and runs none
                self._results = self._function(*arguments)
        self._graph.replay()
        return self._results
