"""Stable-Baselines3's PPO with the settings that RL Baselines3 Zoo 2.9.2 has tuned for each env."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

_WIDE = {
    "net_arch": [256, 256],
    "activation_fn": torch.nn.ReLU,
    "log_std_init": -2,
    "ortho_init": False,
}
_NAMES = "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "ent_coef"


def _linear(start: float) -> Callable[[float], float]:
    return lambda progress_remaining: start * progress_remaining


# By env: the steps, the envs, whether they are normalised, the values of _NAMES, and the rest.
# fmt: off
SETTINGS: dict[str, tuple[Any, ...]] = {
    "CartPole-v1": (1e5, 8, False, (32, 256, 20, 0.98, 0.8, _linear(1e-3), 0),
                    {"clip_range": _linear(0.2)}),
    "Acrobot-v1": (1e6, 16, True, (256, 64, 4, 0.99, 0.94, 3e-4, 0), {}),
    "Pendulum-v1": (1e5, 4, False, (1024, 64, 10, 0.9, 0.95, 1e-3, 0),
                    {"use_sde": True, "sde_sample_freq": 4}),
    "MountainCar-v0": (1e6, 16, True, (16, 64, 4, 0.99, 0.98, 3e-4, 0), {}),
    "MountainCarContinuous-v0": (2e4, 1, True, (8, 256, 10, 0.9999, 0.9, 7.77e-5, 0.00429),
                    {"clip_range": 0.1, "max_grad_norm": 5, "vf_coef": 0.19, "use_sde": True,
                     "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False}}),
    "LunarLander-v3": (1e6, 16, False, (1024, 64, 4, 0.999, 0.98, 3e-4, 0.01), {}),
    "BipedalWalker-v3": (5e6, 32, True, (2048, 64, 10, 0.999, 0.95, 3e-4, 0), {"clip_range": 0.18}),
    "HalfCheetah-v4": (1e6, 1, True, (512, 64, 20, 0.98, 0.92, 2.0633e-5, 4.01762e-4),
                    {"clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.58096,
                     "policy_kwargs": _WIDE}),
    "Hopper-v4": (1e6, 1, True, (512, 32, 5, 0.999, 0.99, 9.80828e-5, 2.29519e-3),
                    {"max_grad_norm": 0.7, "vf_coef": 0.835671, "policy_kwargs": _WIDE}),
    "Walker2d-v4": (1e6, 1, True, (512, 32, 20, 0.99, 0.95, 5.05041e-5, 5.85045e-4),
                    {"clip_range": 0.1, "max_grad_norm": 1, "vf_coef": 0.871923}),
    "Ant-v4": (1e6, 1, True, (2048, 64, 10, 0.99, 0.95, 3e-4, 0), {}),
    "Swimmer-v4": (1e6, 4, True, (1024, 256, 10, 0.9999, 0.98, 6e-4, 0), {}),
}
# fmt: on


def run(env_id: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    steps, num_envs, is_normalised, values, other_options = SETTINGS[env_id]
    options = dict(zip(_NAMES, values, strict=True)) | other_options
    # Given an id, make_vec_env would set a render_mode, which slows LunarLander down.
    envs = make_vec_env(partial(gym.make, env_id), num_envs, seed)
    if is_normalised:
        envs = VecNormalize(envs, gamma=options["gamma"])
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **options)
    started = time.perf_counter()
    model.learn(int(steps))
    seconds = time.perf_counter() - started
    envs.training = False  # freezes the normalisers
    return {"eval_return": float(evaluate_policy(model, envs, 100)[0]), "seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
