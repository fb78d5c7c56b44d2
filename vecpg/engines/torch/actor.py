"""Sampling actions with the policy's torch modules."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecpg import formulas
from vecpg.engines.interface import RolloutSlice
from vecpg.engines.torch.cuda_graphs import GraphedFunction
from vecpg.engines.torch.placement import Placement
from vecpg.policy.networks import torch_threads
from vecpg.policy.policy import Policy
from vecpg.system.splitting import threads_for

Draw = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor | None]]


class TorchActor:
    def __init__(self, placement: Placement, cores: int, graphs: bool) -> None:
        self._placement, self._policy = placement, placement.policy
        self._cores, self._graphs, self.device = cores, graphs, placement.device
        self.action_codec, self.observation_codec = (
            self._policy.action_codec,
            self._policy.observation_codec,
        )
        self.origin = self._policy.origin

    def __reduce__(self) -> tuple[object, ...]:
        """Workers act on the CPU, side by side, wherever the learner is."""
        return _on_one_core, (copy.deepcopy(self._policy).cpu(),)

    def refresh(self) -> None:
        self._placement.enter()

    def drawing(self) -> Draw:
        """`Model.draw` for batches of rows and noise that all have one size."""
        placement = self._placement
        recorded: dict[int, GraphedFunction] = {}

        def draw(rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
            return self._policy.draw(self._policy.inputs(rows, placement.rows_of_numbers), noise)

        def replay(rows: Tensor, noise: Tensor) -> Any:
            if placement.version not in recorded:
                recorded.clear()
                recorded[placement.version] = GraphedFunction(draw, self.device)
            return recorded[placement.version](rows, noise)

        return replay if self._graphs else draw

    def threads(self, rows: int) -> int:
        return threads_for(rows * self._policy.multiply_adds_per_row // 2, self._cores)

    def bind(self, rollout: RolloutSlice) -> Callable[[int], bool]:
        envs, columns = slice(rollout.start, rollout.stop), self.observation_codec.state
        draw, threads = self.drawing(), self.threads(len(rollout.env_actions))
        # What a graph sets up under inference mode, the learner's graphs could not use.
        without_gradients = torch.no_grad if self._graphs else torch.inference_mode

        def act(step: int) -> bool:
            arrays = rollout.observations[step, envs], rollout.actions[step, envs]
            with without_gradients(), torch_threads(threads):
                *drawn, state = draw(*(torch.from_numpy(own).to(self.device) for own in arrays))
                actions, log_probs = (tensor.cpu().numpy() for tensor in drawn)
                if state is not None:
                    rollout.observations[step + 1, envs, columns] = state.cpu().numpy()
            rollout.actions[step, envs], rollout.log_probs[step, envs] = actions, log_probs
            rollout.env_actions[...] = formulas.in_env_units(actions, *self.action_codec.units)
            return bool(np.isfinite(log_probs).all())

        return act

    def arrays(self) -> list[Any]:
        tensors = [
            *self._policy.acting_tensors(),
            self._policy.observation_normaliser.mean_scale_limit,
        ]
        return [own.numpy(force=True) for own in tensors if own.dtype == torch.float32]

    def load(self, arrays: list[Any]) -> None:
        for own, new in zip(self.arrays(), arrays, strict=True):
            own[...] = new


def _on_one_core(policy: Policy) -> TorchActor:
    return TorchActor(Placement(policy, torch.device("cpu")), 1, graphs=False)
