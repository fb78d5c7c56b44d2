"""Sampling actions with the policy's torch modules."""

import copy
from collections.abc import Callable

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

Drawn = tuple[Tensor, Tensor, Tensor | None]  # samples, log-probabilities, the memory's next state


class TorchActor:
    """The torch engine's `Actor`."""

    def __init__(self, placement: Placement, cores: int, graphs: bool) -> None:
        self._placement, self._policy = placement, placement.policy
        self._cores, self._graphs = cores, graphs
        self.device = placement.device
        self.action_codec = self._policy.action_codec
        self.observation_codec = self._policy.observation_codec
        self.origin = self._policy.origin

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled copy is for a worker, so it acts on one CPU core wherever the learner is."""
        return _on_one_core, (copy.deepcopy(self._policy).cpu(),)

    def refresh(self) -> None:
        self._placement.enter()

    def sampling_function(self) -> Callable[[Tensor, Tensor], Drawn]:
        """A function that samples actions from raw rows and noise, at one batch size."""
        placement = self._placement
        recorded: dict[int, GraphedFunction[Drawn]] = {}

        def draw(rows: Tensor, noise: Tensor) -> Drawn:
            return self._policy.sample_actions(placement.inputs(rows), noise)

        def replay(rows: Tensor, noise: Tensor) -> Drawn:
            if placement.version not in recorded:
                recorded.clear()
                recorded[placement.version] = GraphedFunction(draw, self.device)
            return recorded[placement.version](rows, noise)

        return replay if self._graphs else draw

    def threads(self, rows: int) -> int:
        return threads_for(rows * self._policy.multiply_adds_per_row // 2, self._cores)

    def bind(self, rollout: RolloutSlice) -> Callable[[int], bool]:
        envs = slice(rollout.start, rollout.stop)
        state_columns = self.observation_codec.state
        draw = self.sampling_function()
        threads = self.threads(len(rollout.env_actions))
        # The learner's graphs could not use tensors that a graph had made in inference mode.
        without_gradients = torch.no_grad if self._graphs else torch.inference_mode

        def act(step: int) -> bool:
            with without_gradients(), torch_threads(threads):
                rows = torch.from_numpy(rollout.observations[step, envs]).to(self.device)
                noise = torch.from_numpy(rollout.actions[step, envs]).to(self.device)
                samples, scores, state = draw(rows, noise)
                actions, log_probs = samples.cpu().numpy(), scores.cpu().numpy()
                if state is not None:
                    rollout.observations[step + 1, envs, state_columns] = state.cpu().numpy()
            rollout.actions[step, envs], rollout.log_probs[step, envs] = actions, log_probs
            rollout.env_actions[...] = formulas.in_env_units(actions, *self.action_codec.units)
            return bool(np.isfinite(log_probs).all())

        return act

    def arrays(self) -> list[np.ndarray]:
        policy = self._policy
        tensors = [*policy.acting_tensors(), policy.observation_normaliser.mean_scale_limit]
        return [tensor.numpy(force=True) for tensor in tensors if tensor.dtype == torch.float32]

    def load(self, arrays: list[np.ndarray]) -> None:
        for target, source in zip(self.arrays(), arrays, strict=True):
            target[...] = source


def _on_one_core(policy: Policy) -> TorchActor:
    return TorchActor(Placement(policy, torch.device("cpu")), 1, graphs=False)
