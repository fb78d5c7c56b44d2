"""Recurrent memory, and the state that a user carries from one step to the next."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from vecpg.errors import InputError


class State:
    """The recurrent state of a batch of envs. `act` and `sample` advance it in place."""

    def __init__(self, num_envs: int, size: int) -> None:
        self.array = np.zeros((num_envs, size), np.float32)

    def reset(self, ended: ArrayLike = True) -> None:
        """Clear the state for a new episode.

        Args:
            ended: A flag for each env, such as `terminated | truncated`. By default, all envs.
        """
        self.array[np.broadcast_to(np.asarray(ended, bool), len(self.array))] = 0


def require_state(state: object, num_envs: int, size: int) -> None:
    """Check the `state=` that a user passed to a policy whose state has `size` columns."""
    if not size:
        if state is not None and (not isinstance(state, State) or state.array.size):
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
    """A GRU or an LSTM. An env's state is one row: the hidden state, then an LSTM's cell state."""

    def __init__(self, kind: str, input_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](input_size, size).float()
        for name, parameter in self.cell.named_parameters():
            if name.startswith("weight"):
                for gate in parameter.data.split(size):
                    nn.init.orthogonal_(gate)
            else:
                nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, states: Tensor, steps: int) -> tuple[Tensor, Tensor | None]:
        """Run the cell over sequences. Returns its outputs and, for one step, the next state.

        `inputs` is [steps * B, features], in time-major order. `states` has the state that each
        row had in the rollout. The first step starts from it. Later steps only use it to find
        where an episode starts, which is where it is all zeros.
        """
        if steps == 1:
            state = self._step(inputs, states)
            return state[:, : self.size], state
        if inputs.device.type == "cpu":
            from vecpg.kernels.recurrence import unrolled

            return unrolled(self.cell, inputs, states, steps), None
        return self.step_by_step(inputs, states, steps), None

    def step_by_step(self, inputs: Tensor, states: Tensor, steps: int) -> Tensor:
        """`forward`'s outputs, computed with torch's cell."""
        episode_continues = states.any(1, keepdim=True).float().chunk(steps)
        state = states.chunk(steps)[0]
        outputs = []
        for step_inputs, continues in zip(inputs.chunk(steps), episode_continues, strict=True):
            state = self._step(step_inputs, state * continues)
            outputs.append(state)
        return torch.cat(outputs)[:, : self.size]

    def _step(self, inputs: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(inputs, state)
        return torch.cat(self.cell(inputs, state.split(self.size, 1)), 1)
