"""A stored policy goes on only with envs and modules that mean the same to it."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import files_in, train, trained, trainer, weights
from torch import nn

import vecpg

RUN = Path("run")
SHORT = {"num_envs": 2, "num_steps": 4, "total_timesteps": 32}


class Spaced(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def spaced(observations=None, actions=None, limit=5):
    observations = observations or Dict([("a", Box(0, 1, (2,))), ("b", Box(0, 1, (2,)))])
    actions = actions or Box(0, 1e-9, (2,))
    return lambda: gym.wrappers.TimeLimit(Spaced(observations, actions), limit)


@pytest.mark.parametrize(
    ("other", "can_start_from_it"),
    [
        (spaced(Dict(a=Box(0, 1, (2,)), c=Box(0, 1, (2,)))), False),
        (spaced(Dict([("b", Box(0, 1, (2,))), ("a", Box(0, 1, (2,)))])), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Discrete(2))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=MultiBinary(2))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Box(0, 1, (1, 2)))), False),
        (spaced(actions=Box(0, 5e-9, (2,))), False),
        (spaced(Dict(a=Box(0, 1, (2,)), b=Box(0, 7, (2,)))), True),
        (spaced(limit=6), True),
    ],
)
def test_a_run_goes_on_only_with_an_env_that_means_the_same(other, can_start_from_it):
    train(spaced(), run_dir=RUN, **SHORT)
    before = files_in(RUN)
    with pytest.raises(vecpg.InputError, match=r"does not fit|time limit 5, not 6"):
        train(other, resume=RUN, total_timesteps=64)
    assert files_in(RUN) == before
    if can_start_from_it:
        assert trained(other, init_from=RUN, **SHORT).report.steps == 32
    else:
        with pytest.raises(vecpg.InputError, match="does not fit"):
            trainer(other, init_from=RUN)


def test_a_policy_that_observes_the_time_needs_its_own_limit():
    train(spaced(), truncation="finite-horizon", run_dir=RUN, **SHORT)
    with pytest.raises(vecpg.InputError, match="is 5 in the file, but 6 in this run"):
        trainer(spaced(limit=6), init_from=RUN)


def small(activation=nn.Tanh, outputs=2):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, outputs))


def test_policies_that_were_given_one_module_are_independent():
    module, options = small(), {"num_steps": 8, "total_timesteps": 384}
    first = train("CartPole-v1", encoder=module, **options)
    assert first.trunk.encoder is module
    trained_weights = weights(first)
    loaded = vecpg.load(first.run_dir, encoder=module)
    second = train("CartPole-v1", encoder=lambda: module, seed=1, **options)
    vecpg.load(first.run_dir, encoder=module)
    for policy in (first, loaded):
        assert np.array_equal(weights(policy), trained_weights)
    assert np.array_equal(weights(second), weights(vecpg.load(second.run_dir, encoder=small)))


def test_a_run_whose_module_is_given_to_another_goes_on_with_a_copy():
    def run(module):
        return trainer("CartPole-v1", encoder=module, num_steps=8, total_timesteps=512)

    module, same = small(), small()
    same.load_state_dict(module.state_dict())
    disturbed, alone = run(module), run(same)
    for _ in disturbed:
        list(run(module))
    list(alone)
    assert np.array_equal(weights(disturbed.policy), weights(alone.policy))


@pytest.mark.parametrize(("role", "outputs"), [("encoder", 3), ("actor", 2), ("critic", 1)])
def test_a_module_that_computes_something_else_is_refused(role, outputs):
    right, wrong = ({role: partial(small, kind, outputs)} for kind in (nn.ReLU, nn.GELU))
    policy = train("CartPole-v1", run_dir=RUN, **SHORT | right)
    assert np.array_equal(weights(vecpg.load(RUN, **right)), weights(policy))
    for attempt in (partial(vecpg.load, RUN), partial(trainer, None, resume=RUN)):
        with pytest.raises(vecpg.InputError, match=f"your {role} computes something else"):
            attempt(**wrong)


class Unusual(nn.Module):
    """It looks its input up, counts its calls, and has a marker of NaN and a derived weight."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.table, self.activation = nn.Embedding(3, 300), activation
        self.linear = nn.utils.weight_norm(nn.Linear(300, 9))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("unset", torch.tensor(np.nan))

    def forward(self, observations):
        self.calls += 1
        rows = self.table(observations["a"][:, 0].long())
        return torch.cat([rows, self.activation(self.linear(rows))], 1)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_an_unusual_module_and_a_huge_part_that_no_network_reads():
    env = spaced(Dict(a=Box(0, 2, (1,), np.int64), b=Discrete(2**40)))
    options = SHORT | {"norm_obs": False, "actor_keys": ["a"], "critic_keys": ["a"]}
    calls = train(env, encoder=Unusual, checkpoint_seconds=0, **options).trunk.encoder.calls
    policy = train(env, encoder=(module := Unusual()), run_dir=RUN, **options)
    loaded = vecpg.load(RUN, encoder=module)
    assert np.array_equal(weights(loaded), weights(policy))
    assert loaded.trunk.encoder.calls == module.calls == calls
    with pytest.raises(vecpg.InputError, match="computes something else"):
        vecpg.load(RUN, encoder=Unusual(torch.relu))


def test_an_image_of_another_brightness_is_not_evaluated():
    dark, bright = (Box(0, high, (16, 16, 1)) for high in (1, 255))
    with pytest.raises(vecpg.InputError, match="the env that it was trained on"):
        vecpg.evaluate(vecpg.Policy(dark, Discrete(2)), spaced(bright, Discrete(2)))
