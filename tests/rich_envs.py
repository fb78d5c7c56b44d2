"""Small envs with structured spaces, images, masks and things to remember."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatten
from gymnasium.wrappers import TimeLimit, TransformObservation
from toy_envs import Counter, Match


class Cued(Match):
    """`Match` for any action space. It also reports `is_success`."""

    def __init__(self, observation_space, cues, action_space, answers):
        super().__init__(observation_space, cues, action_space, [0, 1])
        self.answers = answers

    def step(self, action):
        assert action in self.action_space, f"{action!r} is not in {self.action_space}"
        miss = self.miss(action, self.cue)
        return self.cues[self.cue], -miss, True, False, {"is_success": miss < 0.3}

    def miss(self, action, cue):
        chosen = flatten(self.action_space, action)
        answer = flatten(self.action_space, self.answers[cue])
        return float(np.abs(np.subtract(chosen, answer, dtype=float)).sum())


def picture(shape, corner):
    """A black image with a white 8x8 square, which is at the left if `corner` is 0."""
    image = np.zeros(shape, np.uint8)
    channels_first = np.moveaxis(image, int(np.argmin(shape)), 0)
    channels_first[:, :8, 8 * corner : 8 * corner + 8] = 255
    return image


class Gated(gym.Env):
    """Allows two random actions of four at each step. The higher one pays 0, and the lower less.

    The mask is in the "info", the "observation" or a "method". At step `blocks_at` it is empty.
    """

    def __init__(self, where="info", several=False, blocks_at=None):
        self.where, self.blocks_at, self.choices = where, blocks_at, 2 if several else 1
        self.action_space = MultiDiscrete([4, 4]) if several else Discrete(4)
        self.observation_space = Box(0, 9, (1,))
        if where == "observation":
            mask = Box(0, 1, (4 * self.choices,), np.int8)
            self.observation_space = Dict(seen=self.observation_space, action_mask=mask)
        if where == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def observe(self):
        flags = [self.np_random.permutation([1, 1, 0, 0]) for _ in range(self.choices)]
        self.mask = np.concatenate(flags).astype(np.int8)
        if self.count == self.blocks_at:
            self.mask[:] = 0
        count = np.float32([self.count])
        if self.where == "observation":
            return {"seen": count, "action_mask": self.mask}, {}
        return count, {"action_mask": self.mask} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def step(self, action):
        masks = self.mask.reshape(-1, 4)
        assert all(masks[range(self.choices), action]), f"{action} is forbidden by {self.mask}"
        regret = sum(np.flatnonzero(mask)[-1] for mask in masks) - np.sum(action)
        self.count += 1
        observation, info = self.observe()
        return observation, -float(regret), self.count == 3, False, info


class Recall(gym.Env):
    """Shows a cue at the start only, and pays 1 for naming it at the fourth step."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(3)
    mask = np.int8([1, 1, 0])

    def __init__(self, masked=False):
        self.info = {"action_mask": self.mask} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), dict(self.info)

    def step(self, action):
        assert not self.info or action != 2
        self.count += 1
        reward = float(self.count == 4 and action == self.cue)
        return np.float32([0, self.count == 3]), reward, self.count == 4, False, dict(self.info)


PROBE_FORMS = {
    "dict": (
        Dict(inner=Tuple([Discrete(2, start=5), Box(0, 9, (1,))])),
        lambda count: {"inner": (5, count)},
    ),
    "image": (Box(0, 255, (16, 17, 3), np.uint8), lambda c: np.full((16, 17, 3), c[0], np.uint8)),
    "vector": (Box(0, 9, (1,)), lambda count: count),
}


def probe_as(form):
    """The probe of toy_envs, with its count in another kind of observation."""
    space, function = PROBE_FORMS[form]
    return TimeLimit(TransformObservation(Counter(), function, space), 3)


class OldSimulator:
    """The probe as gym had it before 0.26: one flag, a `seed` method, and no base class."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, key):
        self.key = key

    def reset(self):
        self.count = 0
        return np.float32([0])

    def step(self, action):
        self.count += 1
        done = self.count == 3
        return np.float32([self.count]), float(self.count), done, {self.key: done}


gym.register("Recall-v0", entry_point=Recall)
