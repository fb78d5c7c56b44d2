"""Each env is made by a call of the user's function, or of its entry in a list of functions."""

import itertools
from functools import partial

import gymnasium as gym
import pytest
from helpers import train, trained, trainer
from placement_helpers import (
    PATHS,
    SHORT,
    OneStep,
    every_run_is_long,  # noqa: F401
    needs_fork,
    return_and_place,
)

import vecpg
from vecpg.runs.folder import read_metrics, read_summary

pytestmark = needs_fork


@pytest.mark.parametrize("path", PATHS[:3], ids=str)
@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_one_env_object_cannot_be_many(wrap, path):
    env = OneStep()
    with pytest.raises(vecpg.InputError, match="already in use"):
        train(lambda: wrap(env), **SHORT | path)


def test_one_env_object_cannot_be_trained_and_evaluated_at_once():
    env = OneStep()
    options = SHORT | {"num_envs": 1, "eval_episodes": 1}
    assert trained(lambda: env, **options).evaluation == 1
    with pytest.raises(vecpg.InputError, match="already in use"):
        trainer(lambda: env, eval_every=32, **options)


def paying(amount):
    return OneStep(lambda: amount)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_list_of_functions_gives_each_env_its_own(path):
    functions = [partial(paying, 10**power) for power in range(4)]
    run_dir = train(functions, eval_episodes=8, num_steps=8, total_timesteps=32, **path).run_dir
    assert read_metrics(run_dir)[-1]["charts/episodic_return"] == 1111 / 4
    assert read_summary(run_dir)["eval_return"] == 1111 / 4
    assert vecpg.evaluate(vecpg.load(run_dir), functions, 4).returns.tolist() == [1, 10, 100, 1000]


def test_a_list_must_fit_num_envs_and_have_one_pair_of_spaces():
    with pytest.raises(vecpg.InputError, match="the list has 2 envs"):
        trainer([OneStep] * 2, num_envs=3)
    for path in PATHS:
        with pytest.raises(vecpg.InputError, match="same spaces"):
            trainer([OneStep, partial(gym.make, "CartPole-v1")], **path)


def test_a_function_that_counts_its_calls_works_on_all_cores():
    powers = itertools.count()
    assert return_and_place(lambda: paying(10 ** next(powers))) == (1111 / 4, "workers")
