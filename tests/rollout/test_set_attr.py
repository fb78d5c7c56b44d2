"""Changes made through `trainer.envs` reach the envs, and outlast a pause or a resume."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from helpers import trained, trainer
from placement_helpers import (
    PATHS,
    SHORT,
    compiled_env,
    every_run_is_long,  # noqa: F401
    needs_fork,
)

pytestmark = needs_fork


class OldStyle:
    observation_space, action_space, pay = Discrete(1), Discrete(2), 1

    def reset(self):
        return 0

    def step(self, action):
        return 0, self.pay + getattr(self, "bonus", 0), True, {}

    def raise_pay(self, amount):
        self.pay += amount


class OldWrapper:
    def __init__(self):
        self.env = OldStyle()

    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.mark.parametrize("path", PATHS, ids=str)
@pytest.mark.parametrize("env", [OldStyle, OldWrapper])
def test_set_attr_reaches_an_env_with_the_old_api(env, path):
    run = trainer(env, max_episode_steps=5, **SHORT | path)
    returns = []
    for report, name in zip(run, ["pay", "bonus", "pay"], strict=True):
        returns.append(report.episodic_return)
        run.envs.set_attr(name, 10)
    assert returns == [1, 10, 20]


def test_set_attr_is_replayed_in_a_new_loop_and_after_a_resume(capsys):
    run = trainer(OldStyle, run_dir="run", **SHORT)
    for _ in run:
        run.envs.set_attr("pay", [1, 2, 3, np.float32(6)])
        run.envs.set_attr("hook", print)
        break
    assert [report.episodic_return for report in run] == [3, 3]
    assert run.envs.get_attr("pay") == (1, 2, 3, 6)
    run.close()
    resumed = trainer(OldStyle, resume="run", total_timesteps=128, quiet=False)
    assert 'lack your earlier set_attr("hook")' in capsys.readouterr().out.splitlines()[0]
    for report in resumed:
        assert report.episodic_return == 3
        resumed.envs.call("raise_pay", 1)
    capsys.readouterr()
    with trainer(OldStyle, resume="run", num_envs=2, quiet=False):
        assert 'call("raise_pay"), set_attr("pay")' in capsys.readouterr().out.splitlines()[0]


def test_the_states_of_compiled_envs_are_carried_over():
    env = compiled_env(lambda state, action, rng: (state[1], True))
    run = trainer(env, run_dir="run", **SHORT)
    for _ in run:
        run.envs.states[:, 1] = 4
        break
    assert [report.episodic_return for report in run] == [4, 4]
    assert trained(env, resume="run", total_timesteps=128).report.episodic_return == 4
