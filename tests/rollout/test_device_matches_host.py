"""A vector env gives the same rows, statistics and errors with tensors as with arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers import trainer

import vecpg

NUM_ENVS = 3
NONE, ALL = np.zeros(NUM_ENVS, bool), np.ones(NUM_ENVS, bool)
ZEROS = np.zeros((NUM_ENVS, 1), np.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), None], ids=str)
def device(request):
    """Where the env's tensors are. With None it gives arrays, and the host's loop steps it."""
    return request.param


class Scripted(VectorEnv):
    """Step `t` returns the usual values, except for those that `script(t, actions)` gives."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    num_envs, max_episode_steps = NUM_ENVS, 3
    single_observation_space, single_action_space = Box(-9, 9, (1,)), Discrete(2)

    def __init__(self, device, script=lambda t, actions: {}, first=ZEROS, info=None, **spaces):
        self.device, self.script, self.first, self.info = device, script, first, info or {}
        vars(self).update(spaces)

    def converted(self, tree):
        if isinstance(tree, dict):
            return {key: self.converted(value) for key, value in tree.items()}
        if isinstance(tree, tuple | list):
            return type(tree)(map(self.converted, tree))
        is_numeric = isinstance(tree, np.ndarray) and tree.dtype != object
        return torch.tensor(tree, device=self.device) if self.device and is_numeric else tree

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.converted((self.first, self.info))

    def step(self, actions):
        self.t += 1
        usual = {"observations": self.first, "rewards": np.ones(NUM_ENVS)}
        usual |= {"terminated": NONE, "truncated": NONE, "infos": self.info}
        return self.converted(tuple((usual | self.script(self.t, actions)).values()))


def opened(envs, **options):
    return trainer(envs, num_steps=4, engine="torch", device=envs.device or "cpu", **options)


def collect(envs, rollouts=1, **options):
    """The last rollout's first observations, and the summary of all episodes."""
    with opened(envs, **options) as run:
        for _ in range(rollouts):
            buffer = run.collector.collect()
        assert isinstance(buffer.valid, torch.Tensor) == bool(envs.device)
        run.learner.estimate(buffer)
        return buffer.observations[0].tolist(), run.collector.episodes.take()


def test_observations_of_each_kind_are_encoded(device):
    space = Dict(a=MultiDiscrete([2, 3], start=[1, -1]), b=Box(-9, 9, (1,), np.float16))
    first = {"a": np.array([[1, 1], [2, -1], [2, 0]]), "b": np.full((NUM_ENVS, 1), 0.1)}
    rows, _ = collect(Scripted(device, first=first, single_observation_space=space))
    rounded = float(np.float16(0.1))  # as gymnasium's own vector envs would store it
    assert rows == [[1, 0, 0, 0, 1, rounded], [0, 1, 1, 0, 0, rounded], [0, 1, 0, 1, 0, rounded]]


FLAGS = np.array([[1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 0]])


@pytest.mark.parametrize(
    "masks",
    [FLAGS, list(FLAGS), (FLAGS[:, :2], None, (FLAGS[:, 2:],)), [FLAGS[:, :2], FLAGS[:, 2:]]],
    ids=["flat", "one for each env", "nested", "a list of parts"],
)
def test_masks_in_each_form(device, masks):
    space = Tuple([Discrete(2), Box(-1, 1, (1,)), Tuple([Discrete(2)])])
    rows, _ = collect(Scripted(device, info={"action_mask": masks}, single_action_space=space))
    assert [row[1:] for row in rows] == FLAGS.tolist()


def test_a_large_running_return_does_not_round_away_one_that_ended(device):
    def script(t, actions):
        return {"terminated": ALL} if t == 6 else {"rewards": np.full(3, 1e20 if t > 6 else t)}

    _, episodes = collect(Scripted(device, script), rollouts=2)
    assert episodes[:5] == (24, 3, 0, 1 + 2 + 3 + 4 + 5 + 1, 6)


@pytest.mark.parametrize(
    "infos",
    [
        {"cost": np.array([1, 9, 3]), "log": {"won": np.True_}},
        {"cost": np.array([1.5, 9, 2.5], object), "log": {"won": np.array(1.0)}},
        [{"cost": np.array(cost), "log": {"won": 1}} for cost in (1, 9, 3)],
        {"final_info": np.array([{"cost": 1}, None, {"cost": 3, "log": {"won": True}}])},
        {"cost": np.array([1, 9, 3]), "log": {"won": 1}, "final_info": None, "ids": [4, 5, 6]},
        {"cost": np.array([2, 9, 7]), "_cost": np.array([[1.0], [1], [0]]), "log": {"won": 1}},
        {"cost": 2, "log": {"won": 1}, "final_info": {}, "foreign": SimpleNamespace(dtype="odd")},
    ],
    ids=["batches", "objects", "one for each env", "final_info", "unused", "flags", "foreign"],
)
def test_infos_in_each_form(device, infos):
    ends = {"terminated": np.array([True, False, True]), "infos": infos}
    _, episodes = collect(Scripted(device, lambda t, actions: ends))
    assert episodes.infos == {"cost": 2, "log/won": 1}


def test_a_final_observation_is_not_taken_from_another_env(device):
    ends = {"truncated": ALL, "infos": {"final_obs": [ZEROS[0], None, ZEROS[0]]}}
    with pytest.raises(vecpg.EnvError, match="env 1 was truncated, but its final observation"):
        collect(Scripted(device, lambda t, actions: ends))


def test_the_earliest_value_that_is_not_finite_is_blamed(device):
    changes = {
        1: {"rewards": np.array([1, 1, np.inf])},
        2: {"observations": np.array([[np.inf], [0], [0]])},
    }
    with pytest.raises(vecpg.EnvError, match="env 2 returned a reward that is NaN or infinite"):
        collect(Scripted(device, lambda t, actions: changes.get(t, {})))


@pytest.mark.parametrize(
    "options",
    [
        {"info": {"action_mask": np.ones((NUM_ENVS, 2))}},
        {
            "single_action_space": Box(-1, 1, (1,)),
            "script": lambda t, actions: {"observations": actions},
        },
    ],
    ids=["masks", "observes its action"],
)
def test_a_diverged_actor_is_not_blamed_on_the_env(device, options):
    with opened(Scripted(device, **options)) as run:
        run.policy.actor.layers[-1].bias.data.fill_(np.nan)
        with pytest.raises(vecpg.DivergenceError, match="the actor's output"):
            run.collector.collect()
        run.policy.actor.layers[-1].bias.data.zero_()  # closing saves the policy


def test_a_mask_that_allows_nothing_is_blamed_on_its_env(device):
    envs = Scripted(device, info={"action_mask": np.array([[1, 0], [0, 0], [1, 1]])})
    with pytest.raises(vecpg.EnvError, match="env 1 gave a mask that allows no action"):
        collect(envs)


def test_the_time_left_is_counted_down_and_checked(device):
    def truncating(period, envs=ALL):
        return Scripted(device, lambda t, actions: {} if t % period else {"truncated": envs})

    options = {"truncation": "finite-horizon"}
    rows, _ = collect(truncating(3), rollouts=2, **options)
    assert rows == [[0, pytest.approx(2 / 3)]] * NUM_ENVS
    with pytest.warns(UserWarning, match="truncated before the time limit of 3 steps"):
        collect(truncating(2), **options)
    with pytest.raises(vecpg.EnvError, match="env 1 went on past the time limit of 3 steps"):
        collect(truncating(3, np.array([True, False, True])), **options)
