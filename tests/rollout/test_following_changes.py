"""A run follows what the caller or the envs change in objects that they share."""

import dataclasses
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import AcrobotEnv, utils
from helpers import train, trained, trainer
from numba.extending import register_jitable
from placement_helpers import (
    HINT,
    PATHS,
    SHORT,
    OneStep,
    compiled_env,
    every_run_is_long,  # noqa: F401
    last_line,
    needs_fork,
    return_and_place,
)

import vecpg
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.system import forking

pytestmark = needs_fork


@dataclasses.dataclass(slots=True)
class Tariff:
    price: float = 1.0


class Market:
    fee = 1.0


class LocalMarket(Market):
    pass


RULES = {"deep": [{"rate": 1.0}]}
TARIFF = Tariff()
GRID = np.ones((300_000, 2))
PLACE = Path("a")


def pay_by_settings():
    return RULES["deep"][0]["rate"] + TARIFF.price + GRID[7, 1] + LocalMarket.fee + len(PLACE.name)


@pytest.fixture
def _changed_settings(monkeypatch):
    monkeypatch.setitem(RULES["deep"][0], "rate", 10.0)
    monkeypatch.setattr(TARIFF, "price", 100.0)
    monkeypatch.setattr(Market, "fee", 1000.0)
    monkeypatch.setitem(globals(), "PLACE", Path("abc"))
    GRID[7, 1] = 10_000
    yield
    GRID[7, 1] = 1


@pytest.mark.usefixtures("_changed_settings")
class TestSettingsThatTheCallerChanged:
    env = staticmethod(partial(OneStep, pay_by_settings))

    @pytest.mark.parametrize("path", PATHS, ids=str)
    def test_training_and_evaluation(self, path):
        run_dir = train(self.env, eval_episodes=4, **SHORT | path).run_dir
        line = read_metrics(run_dir)[-1]
        assert line["charts/episodic_return"] == read_summary(run_dir)["eval_return"] == 11_113
        assert line["infos/is_away"] == (path.get("vectorization") != "sync")

    @pytest.mark.parametrize("path", PATHS[2:], ids=str)
    def test_processes_that_were_asked_for_beside_a_thread(self, path):
        timer = threading.Timer(999, print)
        timer.start()
        try:
            assert trained(self.env, eval_episodes=4, **SHORT | path).evaluation == 11_113
        finally:
            timer.cancel()

    @pytest.mark.parametrize("obstacle", [None, "CUDA is in use"])
    def test_seeds_and_sweeps(self, obstacle, monkeypatch):
        monkeypatch.setattr(forking, "fork_obstacle", lambda **_: obstacle)
        train(self.env, num_seeds=2, eval_episodes=1, run_dir="run", **SHORT)
        assert read_summary(Path("run"))["eval_returns"] == [11_113] * 2
        assert read_summary(Path("run/seed-1"))["eval_infos"]["is_away"] == (not obstacle)
        options = {"trials": 1, "seeds_per_trial": 1, "final_seeds": 0, "quiet": True}
        assert vecpg.sweep(self.env, **options, **SHORT).study.best_value == 11_113

    def test_where_a_fork_is_unsafe(self, monkeypatch, capsys):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        assert return_and_place(self.env, quiet=False) == (11_113, "here")
        assert f"as CUDA is in use; {HINT}" in capsys.readouterr().out.splitlines()[0]


def test_a_loop_that_changes_a_shared_object_is_followed_also_after_a_resume(capsys):
    level = {"pay": 1}
    env = partial(OneStep, lambda: level["pay"])
    assert return_and_place(env, run_dir="run") == (1, "workers")
    returns = []
    for report in trainer(env, resume="run", total_timesteps=192, quiet=False):
        returns.append(report.episodic_return)
        level["pay"] += 1
    assert returns == [1, 2, 3]
    assert HINT in capsys.readouterr().out.splitlines()[0]


def test_a_loop_keeps_the_users_modules_in_its_process():
    options = {"encoder": partial(torch.nn.Linear, 16, 2), **SHORT}
    with trainer("FrozenLake-v1", **options) as run:
        assert run.config.num_workers == 0
    with trainer("FrozenLake-v1", **SHORT) as run:
        assert run.config.num_workers == 2


@pytest.mark.parametrize(
    ("options", "path", "workers"),
    [({}, "compiled", None), ({"wrappers": ["OrderEnforcing"]}, "workers", 2)],
)
def test_an_installed_class_that_changes_mid_run_is_followed(
    options, path, workers, monkeypatch, capsys
):
    run = trainer("Acrobot-v1", max_episode_steps=4, quiet=False, **SHORT | options)
    assert (run.config.vectorization, run.config.num_workers) == (path, workers)
    fastest = []
    for _ in run:
        fastest.append(abs(run.buffer.observations[1:4, :, 4]).max())
        monkeypatch.setattr(AcrobotEnv, "MAX_VEL_1", 0.01)
    assert fastest[0] > 0.1 and max(fastest[1:]) == pytest.approx(0.01)
    assert "as AcrobotEnv.MAX_VEL_1 has changed" in capsys.readouterr().out


def test_a_twin_that_was_asked_for_stops_at_a_change_in_place(monkeypatch):
    monkeypatch.setattr(AcrobotEnv, "AVAIL_TORQUE", list(AcrobotEnv.AVAIL_TORQUE))
    with pytest.raises(vecpg.InputError, match="AVAIL_TORQUE has changed"):
        for _ in trainer("Acrobot-v1", vectorization="compiled", run_dir="run", **SHORT):
            AcrobotEnv.AVAIL_TORQUE[0] = -9.0
    assert read_summary(Path("run"))["steps"] == 32


def test_new_interpreters_take_an_installed_env_only_if_it_is_unchanged(monkeypatch):
    monkeypatch.setattr(forking, "fork_obstacle", lambda **_: "CUDA is in use")
    options = {"wrappers": ["OrderEnforcing"], **SHORT}
    with trainer("Acrobot-v1", **options) as run:
        assert run.config.num_workers == 2
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 9.0)
    with trainer("Acrobot-v1", **options) as run:
        assert run.config.num_workers == 0


def test_seeds_take_turns_only_if_new_interpreters_would_see_another_env(monkeypatch, capsys):
    monkeypatch.setattr(forking, "fork_obstacle", lambda **_: "CUDA is in use")
    train("Acrobot-v1", num_seeds=2, quiet=False, **SHORT)
    assert "CUDA is in use" not in capsys.readouterr().out
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 9.0)
    train("Acrobot-v1", num_seeds=2, quiet=False, **SHORT)
    assert "CUDA is in use" in capsys.readouterr().out


def test_a_compiled_env_stops_when_a_constant_of_its_code_changes():
    prices = np.ones(3)
    with pytest.raises(vecpg.InputError, match=r"prices in .* has changed.*states"):
        for _ in trainer(compiled_env(lambda state, action, rng: (prices[1], True)), **SHORT):
            prices[1] = 2


def test_a_helper_that_numba_compiled_earlier_is_not_used_stale():
    price = 1.0
    helper = register_jitable(lambda: price)
    env = compiled_env(lambda state, action, rng: (helper(), True))
    assert trained(env, **SHORT).report.episodic_return == 1
    price = 2.0
    with pytest.raises(vecpg.InputError, match=r"price in .* has changed since Numba compiled"):
        trainer(env, **SHORT)


# With a late write, three rollouts of 8 steps stand, and new envs then take the other 136 steps.
@pytest.mark.parametrize(("first_write", "writes"), [(1, 4 * 160), (30, 4 * (136 - 29))])
def test_envs_that_write_to_shared_state_come_back_to_this_process(first_write, writes, capsys):
    action_log = []

    class Noting(OneStep):
        count = 0

        def step(self, action):
            self.count += 1
            if self.count >= first_write:
                action_log.append(action)
            return super().step(action)

    line = last_line(Noting, total_timesteps=640, quiet=False)
    assert (line["steps"], line["infos/is_away"]) == (640, 0)
    assert len(action_log) == writes
    assert "as they all write to action_log" in capsys.readouterr().out


def test_a_loop_that_changes_another_module_of_the_envs_package_is_followed(monkeypatch):
    run = trainer("CartPole-v1", max_episode_steps=4, **SHORT)
    starts = []
    for _ in run:
        starts.append(run.buffer.observations[4].max())
        monkeypatch.setattr(utils, "maybe_parse_reset_bounds", lambda *_: (0.1, 0.1))
    assert starts[0] < 0.05 and starts[1:] == [np.float32(0.1)] * 2
