"""Simulators that allow one instance per process, or that start processes of their own."""

import multiprocessing
import os

import pytest
from helpers import trained, trainer
from toy_envs import Counter, probe

import vecpg

SHORT = {"num_envs": 2, "num_steps": 6, "total_timesteps": 24, "eval_episodes": 3}


class Singleton(Counter):
    """It can start once in a process's life."""

    def __init__(self, reward=None):
        if "SIMULATOR_HAS_STARTED" in os.environ:
            raise RuntimeError("the simulator cannot start twice")
        os.environ["SIMULATOR_HAS_STARTED"] = "1"
        super().__init__(ends_at=3, reward=reward)


@pytest.fixture
def _private_environ(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.usefixtures("_private_environ")
class TestOneInstancePerProcess:
    @pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
    def test_it_trains_and_is_evaluated(self, path):
        run = trained(Singleton, eval_every=12, eval_env_kwargs={"reward": 1}, **SHORT | path)
        assert [(r.episodic_return, r.evaluation) for r in run.reports] == [(6, 3), (6, 3)]
        assert run.evaluation == 3 and "SIMULATOR_HAS_STARTED" not in os.environ

    @pytest.mark.parametrize("options", [{}, {"num_envs": 1, "eval_every": 12}], ids=str)
    def test_in_one_process_it_is_refused_before_training(self, options):
        with pytest.raises(vecpg.EnvError, match=r"(?s)start twice.*--vectorization workers"):
            trainer(Singleton, **SHORT | options)
        assert not os.path.exists("runs")


@pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
def test_an_env_can_start_a_process(path):
    def make():
        child = multiprocessing.Process(target=int)
        child.start()
        child.join()
        return probe(reward=1 + child.exitcode)

    assert trained(make, **SHORT | path).evaluation == 3
