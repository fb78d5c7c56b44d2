"""Envs go into forks only if a fork can take them over, and there behave as they would here."""

import atexit
import enum
import itertools
import os
import socket
import sys
import threading
from functools import cache, lru_cache, partial
from pathlib import Path
from types import MappingProxyType

import pytest
from helpers import python
from placement_helpers import (
    OneStep,
    every_run_is_long,  # noqa: F401
    needs_fork,
    return_and_place,
)

pytestmark = needs_fork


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
            env = partial(OneStep, lambda: connect(address).send(b"1"))
            assert return_and_place(env) == (1, "here")


class Settings(dict):
    __getattr__ = dict.__getitem__


def test_ordinary_globals_keep_all_cores():
    settings = Settings(pay=2)
    table = MappingProxyType({"pay": 3})
    log = sys.__stderr__
    lights = enum.Flag("Lights", "RED GREEN")
    square = cache(lambda number: number**2)

    def pay():
        log.flush()
        return settings.pay + table["pay"] + (lights.RED | lights.GREEN).value + square(2)

    assert return_and_place(partial(OneStep, pay)) == (12, "workers")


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
    Path("mine.py").write_text(f"""
import sys, gymnasium as gym
sys.path.append({str(Path(__file__).parent)!r})
from test_fork_safety import Threaded
gym.register("Threaded-v0", entry_point=Threaded)
""")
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
