"""One env for each `Recipe`: ways in which users write envs, rightly and wrongly."""

import random
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

LEAVES = {
    "float32": Box(-9, 9, (3,)),
    "float16": Box(-9, 9, (2,), np.float16),
    "far float64": Box(1.7e9, 1.8e9, (2,), np.float64),
    "scalar": Box(-9, 9, ()),
    "matrix": Box(-9, 9, (2, 3)),
    "bytes": Box(0, 255, (2,), np.uint8),
    "int64": Box(0, 9, (1,), np.int64),
    "discrete": Discrete(4, start=2),
    "multi-discrete": MultiDiscrete([2, 3]),
    "binary": MultiBinary(3),
}
ACTIONS = {"discrete": Discrete(3), "box": Box(-1, 1, (2,)), "multi": MultiDiscrete([2, 2])}
REWARDS = {
    "float": float,
    "int": round,
    "float32": np.float32,
    "row": lambda reward: np.array([reward]),
    "tensor": torch.tensor,
}
INFOS = {
    "empty": lambda draw: {},
    "none": lambda draw: None,
    "int or float": lambda draw: {"cost": 0.5 if draw > 0.5 else 0},
    "float or none": lambda draw: {"cost": draw if draw > 0.5 else None},
    "bool or float": lambda draw: {"cost": draw if draw > 0.5 else True},
    "sometimes": lambda draw: {"cost": np.float32(draw)} if draw > 0.5 else {"note": "text"},
    "number or dict": lambda draw: {"cost": {"fuel": draw} if draw > 0.5 else 2},
    "ragged": lambda draw: {"path": np.zeros(1 + (draw > 0.5)), "cost": np.array(draw)},
}
GENERATORS = ["per env", "numpy", "numpy normal", "numpy, seeded", "python", "torch", "shared"]
STATES = ["none", "setting", "numbered", "step count", "episode count"]
SHARED = {"shared", "numbered", "step count", "episode count"}  # only `auto` promises these
# What the env does wrong, and a word that the error must have.
FAULTS = {
    "shape": "shape",
    "text": "numbers",
    "nan": "NaN|nan",
    "list reward": "reward",
    "no reward": "reward",
    "nan reward": "reward",
    "three values": "3 values",
    "raise": "jammed",
}


class Recipe(NamedTuple):
    leaves: tuple[str, ...]
    nesting: str  # "plain" takes the first leaf alone
    form: str  # how a leaf is returned: "exact", "float64", "list" or "in place"
    action: str
    mask: str
    reward: str
    info: str
    ends_at: float  # the chance that a step terminates
    terminal_observation: str
    is_old_api: bool
    generator: str  # where its random numbers come from
    state: str  # what it shares with other envs or with the caller
    fault: str | None
    culprit: int  # the env that commits the fault, at its fifth step


def env_function(recipe):
    """A new function with new shared state. The caller has changed its setting from 1 to 5."""
    shared_generator = np.random.default_rng(0)
    serial_numbers = iter(range(10**9))
    settings = {"pay": 1}
    spaces = [LEAVES[name] for name in recipe.leaves]

    class Generated:
        steps = episodes = 0
        action_space = ACTIONS[recipe.action]
        observation_space = {
            "plain": spaces[0],
            "tuple": Tuple(spaces),
            "dict": Dict({f"part{index}": space for index, space in enumerate(spaces)}),
        }[recipe.nesting]

        def __init__(self):
            if recipe.generator == "numpy, seeded":
                np.random.seed(7)
            self.number = next(serial_numbers) if recipe.state == "numbered" else 0
            self.arrays = [np.zeros(space.shape, space.dtype) for space in spaces]
            self.rng, self.index = np.random.default_rng(0), None
            self.count = 0
            if recipe.mask == "method":
                self.action_masks = self.allowed

        def start(self, seed):
            if seed is not None:
                self.rng, self.index = np.random.default_rng(seed), seed
            if recipe.state == "episode count":
                Generated.episodes += 1
            return self.observe()

        def draw(self):
            return {
                "per env": self.rng.random,
                "numpy normal": lambda: abs(np.random.normal()) % 1,
                "python": random.random,
                "torch": lambda: torch.rand(()).item(),
                "shared": shared_generator.random,
            }.get(recipe.generator, np.random.random)()

        def allowed(self):
            flags = np.ones(gym.spaces.flatdim(self.action_space), np.int8)
            flags[self.count % len(flags)] = 0
            return flags

        def observe(self, fault=None):
            values = []
            for space, array in zip(spaces, self.arrays, strict=True):
                whole = np.full(space.shape, int(2 * self.draw()) + getattr(space, "start", 0))
                is_float = space.dtype.kind == "f"
                value = space.low + 3.3 * self.draw() + np.zeros(space.shape) if is_float else whole
                if recipe.form == "in place":
                    array[...] = value
                values.append(
                    {
                        "exact": np.asarray(value, space.dtype),
                        "float64": np.asarray(value, float),
                        "list": np.asarray(value).tolist(),
                        "in place": array,
                    }[recipe.form]
                )
            wrong = {
                "shape": np.zeros((1, *spaces[0].shape), spaces[0].dtype),
                "text": np.full(spaces[0].shape, "1"),
                "nan": np.full(spaces[0].shape, np.nan),
            }
            values[0] = wrong.get(fault, values[0])
            if recipe.nesting == "dict":
                return {f"part{index}": value for index, value in enumerate(values)}
            return tuple(values) if recipe.nesting == "tuple" else values[0]

        def info(self):
            info = INFOS[recipe.info](self.draw())
            return (info or {}) | {"action_mask": self.allowed()} if recipe.mask == "info" else info

        def step(self, action):
            self.count += 1
            if recipe.state == "step count":
                Generated.steps += 1
            fault = recipe.fault if (self.index, self.count) == (recipe.culprit, 5) else None
            if fault == "raise":
                raise RuntimeError("jammed")
            terminated = not fault and self.draw() < recipe.ends_at
            pay = settings["pay"] if recipe.state == "setting" else 1
            reward = pay + self.number + self.steps % 3 + self.episodes % 2 + self.draw()
            reward = REWARDS[recipe.reward](reward + float(np.sum(action)))
            bad_rewards = {"list reward": [1.0, 2.0], "no reward": None, "nan reward": np.nan}
            observation = self.observe(recipe.terminal_observation if terminated else fault)
            flags = [terminated] if recipe.is_old_api else [terminated, False]
            result = observation, bad_rewards.get(fault, reward), *flags, self.info()
            return result[:3] if fault == "three values" else result

    class Old(Generated):
        def seed(self, seed):
            self.start(seed)

        def reset(self):
            return self.start(None)

    class New(Generated, gym.Env):
        def reset(self, *, seed=None, options=None):
            return self.start(seed), self.info() or {}

    settings["pay"] = 5
    return Old if recipe.is_old_api else New
