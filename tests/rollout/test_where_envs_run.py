"""Under defaults, a run trains on the env that a plain loop in the caller's process would see."""

import atexit
import dataclasses
import enum
import itertools
import os
import socket
import sys
import threading
from functools import cache, lru_cache, partial
from pathlib import Path
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import AcrobotEnv, utils
from gymnasium.spaces import Box, Discrete
from helpers import python, train, trained, trainer
from numba.extending import register_jitable
from toy_envs import Endless

import vecpg
from vecpg.rollout import vectorization
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.system import forking

SHORT = {"num_envs": 4, "num_steps": 8, "total_timesteps": 96, "cores": 2}
PATHS = [{}, {"vectorization": "sync"}, {"num_workers": 2}, {"vectorization": "async"}]
HINT = 'vectorization="workers" would use all cores'

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="expects forks")


@pytest.fixture(autouse=True)
def _every_run_is_long(monkeypatch):
    monkeypatch.setattr(vectorization, "_MIN_STEPS_FOR_WORKERS", 1)


class OneStep(Endless):
    """Pays `pay()`, and tells whether it runs in another process than the one that defined it."""

    home = os.getpid()

    def __init__(self, pay=lambda: 1.0):
        self.pay = pay

    def step(self, action):
        info = {"is_away": os.getpid() != self.home}
        return np.zeros(1, np.float32), float(self.pay()), True, False, info


def last_line(env, **options):
    return read_metrics(train(env, **SHORT | options).run_dir)[-1]


def return_and_place(env, **options):
    line = last_line(env, **options)
    return line["charts/episodic_return"], "workers" if line["infos/is_away"] else "here"


@dataclasses.dataclass(slots=True)
class Tariff:
    price: float = 1.0


class Market:
    fee = 1.0


class LocalMarket(Market):
    pass


RULES, TARIFF, GRID, PLACE = {"deep": [{"rate": 1.0}]}, Tariff(), np.ones((300_000, 2)), Path("a")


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
    env = partial(OneStep, pay_by_settings)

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


@pytest.mark.parametrize("options", [{}, {"wrappers": ["OrderEnforcing"]}], ids=["twin", "workers"])
def test_an_installed_class_that_changes_mid_run_is_followed(options, monkeypatch, capsys):
    run = trainer("Acrobot-v1", max_episode_steps=4, quiet=False, **SHORT | options)
    assert (run.config.vectorization, run.config.num_workers) in [
        ("compiled", None),
        ("workers", 2),
    ]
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


def compiled(step):
    spaces = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(2)}
    return vecpg.CompiledEnv(lambda state, rng: None, step, state_size=2, **spaces)


def test_a_compiled_env_stops_when_a_constant_of_its_code_changes():
    prices = np.ones(3)
    with pytest.raises(vecpg.InputError, match=r"prices in .* has changed.*states"):
        for _ in trainer(compiled(lambda state, action, rng: (prices[1], True)), **SHORT):
            prices[1] = 2


def test_a_helper_that_numba_compiled_earlier_is_not_used_stale():
    price = 1.0
    helper = register_jitable(lambda: price)
    env = compiled(lambda state, action, rng: (helper(), True))
    assert trained(env, **SHORT).report.episodic_return == 1
    price = 2.0
    with pytest.raises(vecpg.InputError, match=r"price in .* has changed since Numba compiled"):
        trainer(env, **SHORT)


# With a late write, three rollouts of 8 steps stand, and new envs then take the other 136 steps.
@pytest.mark.parametrize(("first_write", "writes"), [(1, 4 * 160), (30, 4 * (136 - 29))])
def test_envs_that_write_to_shared_state_come_back_to_this_process(first_write, writes, capsys):
    seen = []

    class Noting(OneStep):
        count = 0

        def step(self, action):
            self.count += 1
            seen.extend([action] * (self.count >= first_write))
            return super().step(action)

    line = last_line(Noting, total_timesteps=640, quiet=False)
    assert (line["steps"], line["infos/is_away"]) == (640, 0)
    assert len(seen) == writes
    assert "as they all write to seen" in capsys.readouterr().out


class Threaded(OneStep):
    def __init__(self):
        super().__init__(lambda: self.thread.is_alive())
        self.closing = threading.Event()
        self.thread = threading.Thread(target=self.closing.wait)
        self.thread.start()

    def close(self):
        self.closing.set()
        self.thread.join()


class Connected(OneStep):
    def __init__(self):
        super().__init__()
        self.connection = socket.socketpair()

    def close(self):
        for end in self.connection:
            end.close()


@pytest.mark.parametrize(("env", "reason"), [(Threaded, "thread"), (Connected, "connections")])
def test_envs_that_a_fork_could_not_take_over_stay(env, reason, capsys):
    assert return_and_place(env, quiet=False) == (1, "here")
    assert reason in capsys.readouterr().out.splitlines()[0]
    assert return_and_place(env, vectorization="workers") == (1, "workers")


def test_envs_that_share_a_connection_stay():
    sender, receiver = socket.socketpair()
    with sender, receiver:
        env = partial(OneStep, lambda: sender.send(b"\5") and receiver.recv(1)[0])
        assert return_and_place(env) == (5, "here")


@pytest.mark.parametrize("remember", [cache, lru_cache(9)])
def test_what_a_cached_function_holds_is_shared_too(remember):
    counter = remember(lambda: itertools.count(1))
    assert return_and_place(partial(OneStep, lambda: next(counter()) > 32)) == (1, "here")
    sender, receiver = socket.socketpair()
    with sender, receiver:
        connect = remember(lambda address: socket.socket(fileno=os.dup(address)))
        with connect(address := sender.fileno()):
            assert return_and_place(partial(OneStep, lambda: connect(address).send(b"1"))) == (
                1,
                "here",
            )


class Settings(dict):
    __getattr__ = dict.__getitem__


def test_ordinary_globals_keep_all_cores():
    settings, table, log = Settings(pay=2), MappingProxyType({"pay": 3}), sys.__stderr__
    lights, square = enum.Flag("Lights", "RED GREEN"), cache(lambda number: number**2)

    def pay():
        log.flush()
        return settings.pay + table["pay"] + (lights.RED | lights.GREEN).value + square(2)

    assert return_and_place(partial(OneStep, pay)) == (12, "workers")


def test_a_loop_that_changes_another_module_of_the_envs_package_is_followed(monkeypatch):
    run, starts = trainer("CartPole-v1", max_episode_steps=4, **SHORT), []
    for _ in run:
        starts.append(run.buffer.observations[4].max())
        monkeypatch.setattr(utils, "maybe_parse_reset_bounds", lambda *_: (0.1, 0.1))
    assert starts[0] < 0.05 and starts[1:] == [np.float32(0.1)] * 2


@pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
def test_a_fork_can_use_torchs_threads(path):
    script = f"""
import torch, toy_envs, vecpg
torch.set_num_threads(2)
def make():
    torch.set_num_threads(2)
    return toy_envs.probe(reward=torch.ones(10**6).exp().log().mean())
make()
print(vecpg.Trainer(make, num_envs=2, quiet=True, **{path}).envs.get_attr("reward")[1].round())
"""
    assert python("-c", script).stdout == "tensor(1.)\n"


def test_exit_handlers_run_in_the_process_that_registered_them():
    class Leaving(OneStep):
        def reset(self, **kwargs):
            atexit.register(Path(f"left-{os.getpid()}").touch)
            return super().reset(**kwargs)

    assert return_and_place(Leaving) == (1, "workers")
    assert len(list(Path().glob("left-*"))) == 2


def test_a_command_uses_all_cores_also_for_envs_with_threads():
    gym_id = "gym.register('Threaded-v0', entry_point=Threaded)"
    find_tests = f"import sys; sys.path.append({str(Path(__file__).parent)!r})"
    Path("mine.py").write_text(f"{find_tests}\nfrom test_where_envs_run import *\n{gym_id}")
    flags = "--env-id mine:Threaded-v0 --total-timesteps 5e4 --cores 2 --no-curves"
    result = python("-m", "vecpg", "train", *flags.split())
    assert "workers (2 processes)" in result.stdout, result.stderr
    assert "return 1.00 ± 0.00" in result.stdout


def test_each_env_is_closed_once():
    class Closing(OneStep):
        def close(self):
            with open("closed", "a") as file:
                file.write("x")

    assert return_and_place(Closing) == (1, "workers")
    assert Path("closed").read_text() == "xxxx"


@pytest.mark.parametrize("path", PATHS[:3], ids=str)
@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_one_env_object_cannot_be_many(wrap, path):
    env = OneStep()
    with pytest.raises(vecpg.InputError, match="already in use"):
        train(lambda: wrap(env), **SHORT | path)


def test_one_env_object_cannot_be_trained_and_evaluated_at_once():
    env, options = OneStep(), SHORT | {"num_envs": 1, "eval_episodes": 1}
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
    run, returns = trainer(env, max_episode_steps=5, **SHORT | path), []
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
    env = compiled(lambda state, action, rng: (state[1], True))
    run = trainer(env, run_dir="run", **SHORT)
    for _ in run:
        run.envs.states[:, 1] = 4
        break
    assert [report.episodic_return for report in run] == [4, 4]
    assert trained(env, resume="run", total_timesteps=128).report.episodic_return == 4
