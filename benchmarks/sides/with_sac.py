"""The training rate of Stable-Baselines3's SAC, with its defaults."""

import json
import sys
import time
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

_WARM_UP_STEPS, _TIMED_STEPS = 300, 1500  # its gradient steps begin after 100


def run(env_id: str, threads: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    model = SAC("MlpPolicy", gym.make(env_id), seed=0, device="cpu")
    model.set_logger(Logger(None, []))
    model.learn(_WARM_UP_STEPS)
    started = time.perf_counter()
    model.learn(_TIMED_STEPS, reset_num_timesteps=False)
    return {"steps_per_second": _TIMED_STEPS / (time.perf_counter() - started)}


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
