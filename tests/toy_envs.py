"""Small envs whose right answers are known. Workers import this, so it imports little."""

import os
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TimeLimit


class Counter(gym.Env):
    """Observes the step count, plus `offset`. Step k pays k, unless `reward` is given.

    It terminates at step `ends_at`, observes `last` at step 3, and if `in_place` reuses one array.
    """

    def __init__(self, ends_at=None, offset=0.0, in_place=False, reward=None, last=None):
        self.observation_space = Box(-np.inf, np.inf, (1,))
        self.action_space = Discrete(2)
        self.ends_at, self.offset, self.reward, self.last = ends_at, offset, reward, last
        self.array = np.zeros(1, np.float32) if in_place else None
        self.seeds, self.total_steps = [], 0

    def observe(self):
        array = np.zeros(1, np.float32) if self.array is None else self.array
        array[0] = self.last if self.count == 3 and self.last else self.count + self.offset
        return array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seeds.append(seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        self.total_steps += 1
        reward = self.count if self.reward is None else self.reward
        return self.observe(), float(reward), self.count == self.ends_at, False, {}

    def process_id(self):
        return os.getpid()


def probe(**kwargs):
    """An env that times out after three steps, which pay 1, 2 and 3."""
    return TimeLimit(Counter(**kwargs), 3)


class Endless(gym.Env):
    """Always looks the same, and always pays `reward`."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, False, False, {}


PAY = 1.0


class Paying(Endless):
    """One step, which pays the global `PAY`. If that is negative, closing it fails."""

    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {}

    def close(self):
        if PAY < 0:
            raise OSError("the simulator is gone")


class Match(gym.Env):
    """One step: show one of two cues, and pay for closeness to that cue's answer."""

    def __init__(self, observation_space, cues, action_space, answers, scale=1.0, shift=0.0):
        self.observation_space, self.action_space = observation_space, action_space
        self.cues, self.answers, self.scale, self.shift = cues, answers, scale, shift
        self.gap = np.abs(np.subtract(*answers, dtype=float)).max()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cues[self.cue], {}

    def step(self, action):
        assert action in self.action_space, f"{action!r} is not in {self.action_space}"
        miss = np.abs(np.subtract(action, self.answers[self.cue], dtype=float)).mean() / self.gap
        return self.cues[self.cue], self.shift - self.scale * miss, True, False, {}


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)
        self.function = lambda: second


class Faulty(Endless):
    """At its fifth step, env `culprit` fails as `fault` says, and the envs before it sleep."""

    def __init__(self, fault, culprit=2, first_seed=0, others_sleep=0.0):
        super().__init__()
        self.fault, self.culprit, self.others_sleep = fault, first_seed + culprit, others_sleep
        self.count, self.is_culprit = 0, False

    def reset(self, *, seed=None, options=None):
        self.is_culprit |= seed == self.culprit
        return super().reset(seed=seed)

    def step(self, action):
        self.count += 1
        observation, reward, *rest = super().step(action)
        if self.count == 5 and self.is_culprit:
            match self.fault:
                case "raise":
                    raise ValueError("the gearbox jammed at 100% load")
                case "quit":
                    sys.exit(0)
                case "unpicklable":
                    raise Unpicklable("the gearbox jammed", 2)
                case "exit":
                    os._exit(7)
                case "nan" | "inf":
                    observation = observation + float(self.fault)
                case "shape":
                    observation = np.zeros(3)
                case "reward":
                    reward = np.nan
        elif self.count == 5 and self.np_random_seed < self.culprit:
            time.sleep(self.others_sleep)
        return observation, reward, *rest


class Bandit(Endless):
    """One step. Action 1 pays 1 and terminates; action 0 pays nothing and times out."""

    def step(self, action):
        return np.zeros(1, np.float32), float(action), bool(action), not action, {}


gym.register("Probe-v0", entry_point=Counter, max_episode_steps=3)
gym.register("Endless-v0", entry_point=Endless)
gym.register("Faulty-v0", entry_point=Faulty)
