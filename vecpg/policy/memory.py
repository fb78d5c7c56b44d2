"""Recurrent memory, and the state that a user carries from one step to the next."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecpg.errors import InputError


class State:
    """What a policy remembers of some episodes. `act` and `sample` advance it in place."""

    def __init__(self, num_envs: int, size: int) -> None:
        self.array = np.zeros((num_envs, size), np.float32)

    def reset(self, ended: Any = True) -> None:
        """Forget, in all envs or in those whose flag is true."""
        self.array[np.broadcast_to(np.asarray(ended, bool), len(self.array))] = 0


def require_state(state: Any, num_envs: int, size: int) -> None:
    if not size:
        if state is not None and getattr(state, "array", np.ones(1)).size:
            raise InputError("this policy has no memory, so it takes no state")
    elif not isinstance(state, State) or state.array.shape != (num_envs, size):
        count = num_envs if num_envs > 1 else ""
        raise InputError(
            f"this policy has memory: make state = policy.new_state({count}) at the start of an "
            "episode, and pass state=state at each of its steps"
        )


def state_size(kind: str, size: int) -> int:
    return size * {"none": 0, "gru": 1, "lstm": 2}[kind]


class Memory(nn.Module):
    """A GRU or an LSTM. Its state is one row: the output, and after it an LSTM's cell."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](inputs, size).float()
        for name, parameter in self.cell.named_parameters():
            if name.startswith("weight"):
                for gate in parameter.data.split(size):
                    nn.init.orthogonal_(gate)
            else:
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, stored: Tensor, steps: int) -> tuple[Tensor, Tensor | None]:
        """The outputs for `steps` blocks of rows that follow each other; for one, also the state.

        `stored` is the state that each row was acted from. The first block starts from it; later
        ones only take from it where an episode starts, which is where it is all zeros.
        """
        if steps == 1:
            state = self._advanced(inputs, stored)
            return state[:, : self.size], state
        if inputs.device.type == "cpu":
            from vecpg.kernels.recurrence import unrolled

            return unrolled(self.cell, inputs, stored, steps), None
        return self.step_by_step(inputs, stored, steps), None

    def step_by_step(self, inputs: Tensor, stored: Tensor, steps: int) -> Tensor:
        goes_on = stored.any(1, keepdim=True).float().chunk(steps)
        state, outputs = stored.chunk(steps)[0], []
        for own, kept in zip(inputs.chunk(steps), goes_on, strict=True):
            state = self._advanced(own, state * kept)
            outputs.append(state)
        return torch.cat(outputs)[:, : self.size]

    def _advanced(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            advanced: Tensor = self.cell(inputs, state)
            return advanced
        return torch.cat(self.cell(inputs, state.split(self.size, 1)), 1)
