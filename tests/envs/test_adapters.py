"""Every adapter, stepped directly, must give the transitions that its envs really made."""

from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import MODES

from vecpg.envs.adapters.autoreset import adapt
from vecpg.envs.group import EnvGroup
from vecpg.envs.source import EnvSource
from vecpg.envs.vector import build_sync


class Ending(NamedTuple):
    length: int
    terminated: bool
    truncated: bool
    marked: bool  # by info["is_timeout"]
    is_timeout: bool  # what vecpg should conclude


ENDINGS = [  # one for each env
    Ending(2, terminated=True, truncated=False, marked=False, is_timeout=False),
    Ending(3, terminated=False, truncated=True, marked=False, is_timeout=True),
    Ending(3, terminated=True, truncated=False, marked=True, is_timeout=True),
    Ending(4, terminated=True, truncated=True, marked=False, is_timeout=False),
    Ending(5, terminated=True, truncated=True, marked=True, is_timeout=False),
]
NUM_ENVS, NUM_ACTIONS = len(ENDINGS), 7
ACTIONS = np.zeros(NUM_ENVS, np.int64)


class Labelled(gym.Env):
    """Observes (env, episode, step) and pays the step. The sum of the three picks the mask."""

    observation_space, action_space = Box(0, 99, (3,)), Discrete(NUM_ACTIONS)

    def __init__(self, index, in_place=True):
        self.ending, self.in_place = ENDINGS[index], in_place
        self.label = np.float32([index, 0, 0])

    def observe(self, is_over=False):
        mask = np.zeros(NUM_ACTIONS, np.int8)
        mask[int(self.label.sum()) % NUM_ACTIONS] = not is_over
        return self.label if self.in_place else self.label.copy(), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.label[1:] = self.label[1] + 1 if seed is None else 0, 0
        return self.observe()

    def step(self, action):
        self.label[2] += 1
        is_over = bool(self.label[2] == self.ending.length)
        observation, info = self.observe(is_over)
        info["is_timeout"] = is_over and self.ending.marked
        flags = is_over and self.ending.terminated, is_over and self.ending.truncated
        return observation, float(self.label[2]), *flags, info


class ReusingArrays(VectorEnv):
    """Like a batched simulator, it reuses its arrays and leaves junk in unused rows."""

    num_envs = NUM_ENVS
    single_observation_space = Labelled.observation_space
    single_action_space = Labelled.action_space

    def __init__(self, mode):
        self.autoreset_mode = mode
        self.singles = [Labelled(index) for index in range(NUM_ENVS)]
        self.observations, self.finals = np.zeros((2, NUM_ENVS, 3), np.float32)
        self.masks = np.zeros((NUM_ENVS, NUM_ACTIONS), np.int8)
        self.has_ended = np.zeros(NUM_ENVS, bool)

    def reset_one(self, index, seed=None):
        self.observations[index], info = self.singles[index].reset(seed=seed)
        self.masks[index], self.has_ended[index] = info["action_mask"], False

    def reset(self, *, seed=None, options=None):
        self.observations[:], self.masks[:] = np.nan, 0
        for index in np.flatnonzero(options["reset_mask"]) if options else range(NUM_ENVS):
            self.reset_one(index, seed)
        return self.observations, {"action_mask": self.masks}

    def step(self, actions):
        rewards = np.full(NUM_ENVS, np.nan)
        terminated, truncated, marks = np.zeros((3, NUM_ENVS), bool)
        for i, env in enumerate(self.singles):
            if self.has_ended[i]:
                self.reset_one(i)
                continue
            self.observations[i], rewards[i], terminated[i], truncated[i], info = env.step(0)
            self.masks[i], marks[i] = info["action_mask"], info["is_timeout"]
            self.has_ended[i] = terminated[i] or truncated[i]
            if self.has_ended[i] and self.autoreset_mode == "same-step":
                self.finals[i] = self.observations[i]
                self.reset_one(i)
        infos = {"action_mask": self.masks, "is_timeout": marks, "final_obs": self.finals}
        return self.observations, rewards, terminated, truncated, infos


def source():
    return EnvSource.of([partial(Labelled, index) for index in range(NUM_ENVS)], {}, None)


def users_sync(mode):
    makers = [partial(Labelled, index, in_place=False) for index in range(NUM_ENVS)]
    mode = AutoresetMode[mode.upper().replace("-", "_")]
    return adapt(SyncVectorEnv(makers, copy=False, autoreset_mode=mode))


ADAPTERS = {
    "built": lambda mode: build_sync(source(), NUM_ENVS, mode),
    "user's": users_sync,
    "reusing": lambda mode: adapt(ReusingArrays(mode)),
    "group": lambda _: EnvGroup.from_source(source(), range(NUM_ENVS)),
}
CASES = [(kind, mode) for kind in ("built", "user's", "reusing") for mode in MODES]


@pytest.fixture(params=[*CASES, ("group", "same-step")], ids=" ".join)
def envs(request):
    kind, mode = request.param
    with closing(ADAPTERS[kind](mode)) as adapter:
        yield adapter


class Transition(NamedTuple):
    observation: list
    allowed_actions: list
    reward: float
    terminated: bool
    timed_out: bool
    final_observation: object


def play(envs, steps):
    """Each env's valid transitions, and the (observation, mask, reward) of all other rows."""
    transitions, fillers = defaultdict(list), []
    result = envs.reset(seed=0)
    for _ in range(steps):
        observations, masks = np.array(result.observations), np.array(result.masks, bool)
        result = envs.step(ACTIONS)
        ends = result.episode_ends
        for i in range(NUM_ENVS):
            if result.valid is not None and not result.valid[i]:
                fillers.append((observations[i], masks[i], result.rewards[i]))
                continue
            terminated = bool(ends and ends.terminated[i])
            transition = Transition(
                observations[i].tolist(),
                np.flatnonzero(masks[i]).tolist(),
                result.rewards[i],
                terminated,
                bool(ends and ends.truncated[i]) and not terminated,
                ends and ends.final_observations.get(i),  # not copied: it must outlast later steps
            )
            transitions[i].append(transition)
    return transitions, fillers


def true_transitions(env, episodes):
    ending = ENDINGS[env]
    for episode in range(episodes):
        for step in range(ending.length):
            is_last = step + 1 == ending.length
            timed_out = is_last and ending.is_timeout
            yield Transition(
                observation=[env, episode, step],
                allowed_actions=[(env + episode + step) % NUM_ACTIONS],
                reward=step + 1,
                terminated=is_last and not timed_out,
                timed_out=timed_out,
                final_observation=[env, episode, step + 1] if timed_out else None,
            )


def test_each_env_gives_its_true_transitions(envs):
    transitions, _ = play(envs, steps=18)
    for env in range(NUM_ENVS):
        expected = list(true_transitions(env, episodes=3))
        np.testing.assert_equal(transitions[env][: len(expected)], expected)


@pytest.mark.parametrize("kind", ["built", "user's", "reusing"])
def test_a_step_that_only_resets_has_a_first_observation_a_full_mask_and_no_reward(kind):
    with closing(ADAPTERS[kind]("next-step")) as envs:
        _, fillers = play(envs, steps=6)
    assert len(fillers) == 6  # two for the first env, and one for each other
    for observation, mask, reward in fillers:
        assert observation.tolist() == [0, 0, 0] and mask.all() and reward == 0


def test_a_reset_right_after_an_episodes_end_starts_afresh(envs):
    play(envs, steps=ENDINGS[0].length)
    transitions, fillers = play(envs, steps=1)
    assert not fillers and transitions[0] == list(true_transitions(0, episodes=1))[:1]


def test_envs_that_are_not_playing_give_no_rewards_and_no_episodes(envs):
    playing = np.arange(NUM_ENVS) == 1
    envs.reset(seed=0)
    rewards, ended = np.zeros((2, NUM_ENVS))
    for _ in range(3):
        result = envs.step(ACTIONS, playing)
        assert result.valid.tolist() == playing.tolist()
        rewards += result.rewards
        if result.episode_ends:
            ended += result.episode_ends.terminated | result.episode_ends.truncated
    assert (rewards.tolist(), ended.tolist()) == ([0, 6, 0, 0, 0], [0, 1, 0, 0, 0])


def test_an_earlier_final_observation_never_stands_in_for_a_missing_one():
    class GivesItOnce(ReusingArrays):
        def step(self, actions):
            *result, infos = super().step(actions)
            if self.singles[1].label[1] > 1:
                del infos["final_obs"]
            return *result, infos

    transitions, _ = play(adapt(GivesItOnce("same-step")), steps=6)
    finals = [transition.final_observation for transition in transitions[1] if transition.timed_out]
    np.testing.assert_equal(finals, [[1, 0, 3], None])


def test_a_final_observation_that_the_reset_overwrote_gives_one_warning(recwarn):
    class Overwriting(ReusingArrays):
        def step(self, actions):
            observations, *result, infos = super().step(actions)
            return observations.copy(), *result, infos | {"final_obs": observations}

    play(adapt(ReusingArrays("same-step")), steps=9)
    assert not recwarn
    play(adapt(Overwriting("same-step")), steps=9)
    (warning,) = recwarn
    assert "a final observation equals the reset's" in str(warning.message)
