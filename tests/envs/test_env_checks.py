"""One set of rules for what an env may return, with one message on every path."""

from contextlib import closing
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import trained
from toy_envs import Endless

import vecpg

PATHS = [{"vectorization": "sync"}, {"vectorization": "async"}, {"num_workers": 2}]
SHORT = {"num_steps": 4, "total_timesteps": 12}


class Scripted(gym.Env):
    """Starts with a member of its space. The env with seed 1 then returns the `wrong` values."""

    action_space = Discrete(2)

    def __init__(self, space, first_info=None, **wrong):
        self.observation_space, self.wrong, self.first_info = space, wrong, first_info or {}
        space.seed(0)
        self.right = {"observation": space.sample(), "reward": 1.0, "info": self.first_info}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.right["observation"], self.first_info

    def step(self, action):
        values = self.right | (self.wrong if self.np_random_seed == 1 else {})
        return values["observation"], values["reward"], False, False, values["info"]


class Batch(VectorEnv):
    """Three envs whose outputs pass through `convert`. Env 1 steps to `observation`."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    num_envs, single_action_space = 3, Discrete(2)

    def __init__(self, space, convert, observation=None, rewards=(1.0, 1.0, 1.0)):
        self.single_observation_space, self.convert, self.rewards = space, convert, rewards
        space.seed(0)
        self.first = np.array([space.sample()] * 3)
        self.later = list(self.first)
        if observation is not None:
            self.later[1] = observation

    def reset(self, *, seed=None, options=None):
        return self.convert(self.first), {}

    def step(self, actions):
        terminated, truncated = self.convert(np.ones(3, bool)), self.convert(np.zeros(3, bool))
        rewards = self.rewards and self.convert(np.array(self.rewards))
        return self.convert(np.array(self.later)), rewards, terminated, truncated, {}


def error_of(env, **options):
    with pytest.raises(vecpg.EnvError) as raised:
        trained(env, **SHORT | options)
    return str(raised.value)


def errors_on_all_paths(env):
    return {error_of(env, num_envs=3, **path) for path in PATHS}


@pytest.mark.filterwarnings("ignore:.*(ERROR|WARN)")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("wrong", [{"observation": np.full(2, 0.5)}, {"reward": None}], ids=str)
def test_the_users_own_vector_env_gets_the_same_error(kind, wrong):
    env = partial(Scripted, Box(0, 255, (2,), np.uint8), **wrong)
    envs = kind([env] * 3)
    assert error_of(envs) == error_of(env, num_envs=3)
    assert not any("step" in vars(single) for single in getattr(envs, "envs", ()))
    envs.close(**({"terminate": True} if kind is AsyncVectorEnv else {}))


@pytest.mark.parametrize(
    "reward", [Fraction(3), np.array([3]), torch.tensor([3.0], requires_grad=True).bfloat16()]
)
def test_a_reward_may_be_any_kind_of_number(reward):
    envs = SyncVectorEnv([partial(Scripted, Discrete(2), reward=reward)] * 2)
    assert trained(envs, **SHORT).buffer.rewards[0].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(0, 255, (2,), np.uint8), [0.25, 0], "holds 0.25, not a whole number from 0 to 255"),
        (Box(0, 255, (2,), np.uint8), [0, 300], "holds 300, not a whole number from 0 to 255"),
        (Box(0, 255, (16, 16), np.uint8), np.full((16, 16), 0.5), "holds 0.5, not a whole"),
        (Discrete(3, start=5), 4, "holds 4, not a whole number from 5 to 7"),
        (Discrete(3), 0.5, "holds 0.5, not a whole number from 0 to 2"),
        (MultiDiscrete([9, 2]), [3, 3], "holds 3, not a whole number from 0 to 1"),
    ],
)
def test_values_that_the_space_cannot_hold_give_one_error_on_all_paths(space, observation, message):
    errors = errors_on_all_paths(partial(Scripted, space, observation=observation))
    errors |= {error_of(Batch(space, kind, observation)) for kind in (np.array, torch.tensor)}
    (error,) = errors
    assert error.startswith(
        f"env 1 returned an observation that does not fit {space}: it {message}"
    )


@pytest.mark.parametrize(
    ("space", "wrong", "message"),
    [
        (Box(0, 9, (2, 3)), {"observation": np.ones((3, 2), "f")}, "shape (3, 2), not (2, 3)"),
        (Box(0, 9, (2,)), {"observation": 1.0}, "shape (), not (2,)"),
        (Box(0, 9, (2,)), {"observation": None}, "None, which is no array of numbers"),
        (Dict(arm=Box(0, 9, (2,))), {"observation": {}}, "lacks the part arm"),
        (Discrete(2), {"reward": [1.0, 2.0]}, "the reward [1.0, 2.0]"),
        (Discrete(2), {"reward": None}, "the reward None"),
        (Discrete(2), {"reward": "1"}, "the reward '1'"),
        (Discrete(2), {"reward": np.ones(2)}, "the reward array([1., 1.])"),
        (Discrete(2), {"info": {"action_mask": [1, 0]}}, "--no-action-masks"),
        (
            Discrete(2),
            {"first_info": {"action_mask": [1, 1]}, "info": {}},
            'no info["action_mask"]',
        ),
        (
            Discrete(2),
            {"first_info": {"action_mask": [1, 1]}, "info": {"action_mask": [1, 1, 1]}},
            "each of the 2 discrete choices",
        ),
    ],
)
def test_bad_observations_rewards_and_masks_give_one_error_on_all_paths(space, wrong, message):
    (error,) = errors_on_all_paths(partial(Scripted, space, **wrong))
    assert error.startswith("env 1 returned ") and message in error


def test_masks_that_come_too_late_can_be_left_out():
    env = partial(Scripted, Discrete(2), info={"action_mask": [1, 0]})
    assert trained(env, num_envs=3, action_masks=False, **SHORT).report.steps == 12


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_vector_envs_rewards_must_be_one_number_per_env(kind):
    column = Batch(Discrete(2), kind, rewards=[[1.0], [2.0], [6.0]])
    assert trained(column, **SHORT).report.episodic_return == 3
    assert "returned rewards None" in error_of(Batch(Discrete(2), kind, rewards=None))
    assert "rewards of shape (3, 2)" in error_of(Batch(Discrete(2), kind, rewards=[[1, 2]] * 3))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_vector_env_with_swapped_axes_is_refused(kind):
    envs = Batch(Box(0, 9, (2, 4)), kind)
    envs.later = np.ones((3, 4, 2), "f")
    assert "it has shape (4, 2), not (2, 4)" in error_of(envs)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_whole_floats_and_a_reward_in_an_array_are_accepted(path):
    wrong = {"observation": np.array([3.0, 255.0]), "reward": np.array([4])}
    env = partial(Scripted, Box(0, 255, (2,), np.uint8), **wrong)
    run = trained(env, num_envs=3, max_episode_steps=3, **SHORT | path)
    assert run.buffer.observations[1, 1].tolist() == [3, 255]
    assert run.report.episodic_return == (3 + 12 + 3) / 3


@pytest.mark.parametrize("space", [Discrete(3), Box(0, 9, (1,), np.int32)])
def test_a_compiled_env_gets_the_same_error(space):
    def step(state, action, rng):
        state[0] = 0.5
        return 0.0, False

    spaces = {"observation_space": space, "action_space": Discrete(2)}
    env = vecpg.CompiledEnv(lambda state, rng: None, step, state_size=1, **spaces)
    (error,) = {error_of(env, num_envs=1, vectorization=path) for path in ("compiled", "sync")}
    assert "it holds 0.5, not a whole number" in error


def test_a_nan_in_a_rollouts_last_observation_is_found():
    for kind in (np.array, torch.tensor):
        envs = Batch(Box(0, 9, (1,)), kind, np.float32([np.nan]))
        assert "env 1 returned an observation that is NaN" in error_of(envs, num_steps=1)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_info_counts_only_for_the_envs_that_set_it(kind):
    envs = Batch(Discrete(2), kind)
    infos, step = {"cost": kind([0.0, 4, 0]), "_cost": kind([False, True, False])}, envs.step
    envs.step = lambda actions: (*step(actions)[:4], infos)
    assert trained(envs, **SHORT).report.infos == {"cost": 4}


class Reporting(Endless):
    def step(self, action):
        cost = [0, 0.5, None, np.float32(1)][self.np_random_seed]
        return np.zeros(1, np.float32), 0.0, True, False, {"cost": cost}


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_infos_of_mixed_types_keep_their_values(path):
    assert trained(Reporting, num_envs=4, **SHORT | path).report.infos == {"cost": 0.5}


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_infos_of_mixed_types_in_the_users_vector_env(kind, mode):
    with closing(kind([Reporting] * 4, autoreset_mode=mode)) as envs:
        assert trained(envs, num_steps=4, total_timesteps=1).report.infos == {"cost": 0.5}
        assert "_add_info" not in vars(envs)


def test_a_policy_checks_its_input_by_the_same_rules():
    policy = vecpg.Policy(Box(0, 255, (2,), np.uint8), Discrete(2))
    with pytest.raises(vecpg.InputError, match=r"holds 0\.5, not a whole number from 0 to 255"):
        policy.act([0.5, 1])


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("outsider", [4, 8])
def test_one_discrete_value_outside_is_found_in_small_and_large_batches(count, outsider):
    policy, batch = vecpg.Policy(Discrete(3, start=5), Discrete(2)), np.resize([5, 6, 7], count)
    assert len(policy.act(batch)) == count
    batch[1] = outsider
    with pytest.raises(vecpg.InputError, match=f"holds {outsider}, not a whole number from 5 to 7"):
        policy.act(batch)


def test_a_mask_that_the_buffer_would_lose_is_refused():
    spaces, rows, zeros = (Box(0, 1, (1,)), Discrete(2)), np.zeros((2, 1)), np.zeros(2)
    sample = vecpg.Policy(*spaces).sample(rows, mask=[[1, 0], [1, 0]])
    with pytest.raises(vecpg.InputError, match="masked=True"):
        vecpg.RolloutBuffer(4, 2, *spaces).add(rows, sample, zeros, zeros, zeros, rows)
