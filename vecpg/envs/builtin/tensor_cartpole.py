"""CartPole as one batch of torch tensors, on any device: `vecpg/TensorCartPole-v0`."""

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from vecpg.envs.builtin.twins import CARTPOLE, CARTPOLE_START_LIMIT, cartpole_motion


class TensorCartPole(VectorEnv[Tensor, Tensor, Tensor]):
    """CartPole whose steps never wait for the device, which is the GPU if there is one."""

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int = 500,
        device: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    ) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = CARTPOLE.observation_space
        self.single_action_space = CARTPOLE.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generator: torch.Generator | None = None

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if seed is not None and self.device.type != "meta":
            self._generator = torch.Generator(self.device).manual_seed(seed)
        self.state = self._starts()  # [4, N]
        self._elapsed = torch.zeros(self.num_envs, dtype=torch.int32, device=self.device)
        self._ended = torch.zeros_like(self._elapsed, dtype=torch.bool)
        return self.state.T, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        angle = self.state[2]
        moved, terminated = cartpole_motion(self.state, actions, angle.sin(), angle.cos())
        final = torch.stack(moved)
        elapsed = self._elapsed + 1
        truncated = elapsed >= self.max_episode_steps
        rewards = torch.ones_like(angle)
        infos = {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            resetting = terminated | truncated
            infos["final_obs"] = final.T
        else:
            resetting, valid = self._ended, ~self._ended
            rewards, terminated, truncated = rewards * valid, terminated & valid, truncated & valid
            self._ended = terminated | truncated
        self.state = torch.where(resetting, self._starts(), final)
        self._elapsed = elapsed.masked_fill(resetting, 0)
        return self.state.T, rewards, terminated, truncated, infos

    def _starts(self) -> Tensor:
        starts = torch.empty(4, self.num_envs, dtype=torch.float32, device=self.device)
        return starts.uniform_(
            -CARTPOLE_START_LIMIT, CARTPOLE_START_LIMIT, generator=self._generator
        )


if "vecpg/TensorCartPole-v0" not in gym.registry:  # a worker has it from its parent
    gym.register("vecpg/TensorCartPole-v0", vector_entry_point=f"{__name__}:TensorCartPole")
