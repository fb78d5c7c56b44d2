"""Which way of stepping the envs `vectorization="auto"` chooses."""

import os

import gymnasium as gym
from helpers import trainer
from toy_envs import probe


def chosen(env, **options):
    with trainer(env, cores=2, **options) as run:
        return run.config.vectorization


def test_auto_takes_the_fastest_valid_path():
    assert chosen("CartPole-v1") == chosen("Acrobot-v1", max_episode_steps=9) == "compiled"
    assert chosen("CartPole-v1", engine="torch") == "native"
    assert chosen("CartPole-v1", autoreset="disabled") == "sync"
    assert chosen("Pendulum-v1", env_kwargs={"g": 3}) == "workers"
    assert chosen(lambda: gym.make("CartPole-v1")) == "workers"
    assert chosen("FrozenLake-v1", total_timesteps=1000) == "sync"


def test_one_core_needs_no_process():
    with trainer(probe, cores=1) as run:
        assert run.config.num_workers == 0
        assert set(run.envs.call("process_id")) == {os.getpid()}
