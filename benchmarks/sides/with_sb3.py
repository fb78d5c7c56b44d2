"""A workload under Stable-Baselines3."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

from benchmarks.workloads import Workload
from vecpg.wrappers import KeepFeatures


class InfoMasks(gym.Wrapper):
    """Gives MaskablePPO the method that it calls for the masks, which Taxi puts into its infos."""

    def reset(self, **kwargs: Any) -> Any:
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action: Any) -> Any:
        *result, self.info = self.env.step(action)
        return *result, self.info

    def action_masks(self) -> Any:
        return self.info["action_mask"]


def without_mission(env: gym.Env) -> gym.Env:
    return gym.wrappers.FlattenObservation(
        gym.wrappers.FilterObservation(env, ["image", "direction"])
    )


_WRAPPERS: dict[str, Callable[[gym.Env], gym.Env]] = {  # by feature
    "masks": InfoMasks,
    "tuple": gym.wrappers.FlattenObservation,
    "dict": without_mission,
    "lstm": partial(KeepFeatures, indices=[0, 2]),
}


def make_envs(workload: Workload, subprocesses: bool = False) -> VecEnv:
    options: dict[str, Any] = {"n_envs": workload.shape[0], "seed": 0}
    options["vec_env_cls"] = SubprocVecEnv if subprocesses else DummyVecEnv
    if subprocesses and sys.platform == "linux":
        options["vec_env_kwargs"] = {"start_method": "fork"}
    if workload.feature == "images":
        envs = make_atari_env(
            f"ale_py:{workload.env_id}",
            env_kwargs={"frameskip": 1},  # its wrappers skip the frames
            wrapper_kwargs={"terminal_on_life_loss": False},
            **options,
        )
        return VecFrameStack(envs, 4)
    env_id = f"minigrid:{workload.env_id}" if workload.feature == "dict" else workload.env_id
    # Given an id, make_vec_env would set a render_mode, which slows LunarLander down.
    wrapper = _WRAPPERS.get(workload.feature)
    return make_vec_env(partial(gym.make, env_id), wrapper_class=wrapper, **options)


def make_model(workload: Workload, envs: VecEnv, **network: Any) -> OnPolicyAlgorithm:
    """A model whose envs have been reset, as vecpg's are before its clock starts."""
    num_envs, steps, epochs, minibatches = workload.shape
    activation = torch.nn.Tanh if workload.activation == "tanh" else torch.nn.ReLU
    network = {"net_arch": [workload.width] * 2, "activation_fn": activation} | network
    options: dict[str, Any] = {
        "n_steps": steps,
        "learning_rate": workload.learning_rate,
        "gamma": workload.gamma,
        "gae_lambda": 0.95,
        "normalize_advantage": True,
        "device": workload.device,
        "seed": 0,
    }
    algorithm: Any = A2C
    policy = "MlpPolicy"
    if workload.algo == "ppo":
        algorithm = PPO
        options |= {"n_epochs": epochs, "batch_size": num_envs * steps // minibatches}
    if workload.feature == "masks":
        from sb3_contrib import MaskablePPO

        algorithm = MaskablePPO
    elif workload.feature == "lstm":
        from sb3_contrib import RecurrentPPO

        algorithm, policy = RecurrentPPO, "MlpLstmPolicy"
        network |= {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    elif workload.feature == "images":
        policy = "CnnPolicy"
        network["net_arch"] = []
    model = algorithm(policy, envs, policy_kwargs=network, **options)
    model.set_logger(Logger(None, []))  # else each call of learn makes a folder
    return model.learn(0)


def run(workload: Workload, threads: int, subprocesses: bool) -> dict[str, Any]:
    torch.set_num_threads(threads)
    envs = make_envs(workload, subprocesses)
    model = make_model(workload, envs)
    update, update_seconds = model.train, 0.0

    def timed_update() -> None:
        nonlocal update_seconds
        started = time.perf_counter()
        update()
        update_seconds += time.perf_counter() - started

    model.train = timed_update
    started = time.perf_counter()
    model.learn(workload.steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - started
    envs.close()
    return {
        "steps_per_second": model.num_timesteps / seconds,
        "seconds": seconds,
        "seconds_by_phase": {"collect": seconds - update_seconds, "update": update_seconds},
    }


if __name__ == "__main__":
    workload, settings = json.loads(sys.argv[1])
    print(json.dumps(run(Workload(*workload), **settings)))
