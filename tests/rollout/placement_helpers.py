"""An env that tells where it runs, and short runs that are nonetheless given workers."""

import os

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import train
from toy_envs import Endless

import vecpg
from vecpg.rollout import vectorization
from vecpg.runs.folder import read_metrics

SHORT = {"num_envs": 4, "num_steps": 8, "total_timesteps": 96, "cores": 2}
PATHS = [{}, {"vectorization": "sync"}, {"num_workers": 2}, {"vectorization": "async"}]
HINT = 'vectorization="workers" would use all cores'

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="expects forks")


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    """Applies to each test module that imports it."""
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


def compiled_env(step):
    spaces = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(2)}
    return vecpg.CompiledEnv(lambda state, rng: None, step, state_size=2, **spaces)
