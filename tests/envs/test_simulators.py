"""Real simulators: one to a process, with children of their own, with lives, with long limits."""

import multiprocessing
import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import trained, trainer
from toy_envs import Counter, Endless, probe

import vecpg
from vecpg.commands.cli import main
from vecpg.envs.builtin.tensor_cartpole import TensorCartPole

SHORT = {"num_envs": 2, "num_steps": 6, "total_timesteps": 24, "eval_episodes": 3}


class Singleton(Counter):
    """It can start once in a process's life."""

    def __init__(self, reward=None):
        if "SIMULATOR_HAS_STARTED" in os.environ:
            raise RuntimeError("the simulator cannot start twice")
        os.environ["SIMULATOR_HAS_STARTED"] = "1"
        super().__init__(ends_at=3, reward=reward)


@pytest.fixture
def _own_environ(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.usefixtures("_own_environ")
class TestOneInstancePerProcess:
    @pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
    def test_it_trains_and_is_evaluated(self, path):
        run = trained(Singleton, eval_every=12, eval_env_kwargs={"reward": 1}, **SHORT | path)
        assert [(r.episodic_return, r.evaluation) for r in run.reports] == [(6, 3), (6, 3)]
        assert run.evaluation == 3 and "SIMULATOR_HAS_STARTED" not in os.environ

    @pytest.mark.parametrize("options", [{}, {"num_envs": 1, "eval_every": 12}], ids=str)
    def test_elsewhere_it_is_refused_before_training(self, options):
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


class Game(gym.Env):
    """Two lives of three steps, each of which pays 10."""

    observation_space, action_space = Discrete(7), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 10.0, self.time == 6, False, {}


class EndAtEachLife(gym.Wrapper):
    def reset(self, **kwargs):
        return (3, {}) if getattr(self.unwrapped, "time", 0) == 3 else self.env.reset(**kwargs)

    def step(self, action):
        time, reward, *_, info = self.env.step(action)
        return time, reward, time % 3 == 0, False, info


gym.register("Game-v0", entry_point=Game)
FOR_TRAINING = [f"{__name__}:EndAtEachLife", "ClipReward(0, 1)"]


def test_wrappers_for_training_only(capsys):
    flags = ["--env-id", "Game-v0", "--total-timesteps", "96", "--run-dir", "run", "--no-curves"]
    assert main(["train", *flags, "--wrappers", *FOR_TRAINING, "--eval-wrappers"]) == 0
    assert main(["eval", "run"]) == main(["eval", "run", "--wrappers", "ClipReward(0, 2)"]) == 0
    trained_on, *evaluated = capsys.readouterr().out.split("return")[1:]
    assert [float(text.split()[0]) for text in (trained_on, *evaluated)] == [3, 60, 60, 12]


@pytest.mark.parametrize("path", [{}, {"num_workers": 1}, {"vectorization": "async"}], ids=str)
def test_the_score_that_the_env_records_is_what_is_judged(path, capsys):
    options = {"wrappers": ["RecordEpisodeStatistics", *FOR_TRAINING], "target_return": 60}
    run = trained("Game-v0", quiet=False, **SHORT | options | path)
    (report,) = run.reports
    assert (report.episodic_return, report.infos["episode/r"]) == (3, 60)
    assert report.evaluation == run.evaluation == run.summary["best_eval_return"] == 60
    assert run.evaluation.lengths.tolist() == [6] * 3
    assert "score 60" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_the_recorded_score_in_the_users_own_vector_env(kind):
    with closing(
        kind([lambda: EndAtEachLife(gym.wrappers.RecordEpisodeStatistics(Game()))] * 2)
    ) as envs:
        for _ in range(2):
            run = trained(envs, num_steps=8, total_timesteps=9, eval_episodes=3)
            assert (run.report.episodic_return, run.evaluation) == (30, 60)
        assert vecpg.evaluate(run.policy, envs, 2) == 60


def test_a_wrapper_that_really_ends_a_recorded_game_ends_its_evaluation():
    class GiveUp(gym.Wrapper):
        def step(self, action):
            time, _, *_, info = self.env.step(action)
            return time, -1.0, time == 2, False, info

    env = GiveUp(gym.wrappers.RecordEpisodeStatistics(Game()))
    policy = vecpg.Policy(Game.observation_space, Game.action_space)
    assert vecpg.evaluate(policy, env, 3).returns.tolist() == [20] * 3


class Uneven(Counter):
    """Env i ends after 300 i + 2 steps of reward 1: the last by a timeout."""

    def step(self, action):
        observation, *_ = super().step(action)
        is_over, is_last = self.count == 300 * self.seeds[0] + 2, self.seeds[0] == 2
        return observation, 1.0, is_over and not is_last, is_over and is_last, {}


WHOLE = {"whole_episodes": True, "max_episode_steps": 10**6}


@pytest.mark.parametrize(
    "path", [{}, {"num_workers": 3}, {"autoreset": "next-step"}, {"memory": "gru"}], ids=str
)
def test_whole_episodes_take_only_the_room_that_they_need(path):
    with trainer(Uneven, num_envs=3, total_timesteps=9, gamma=0.99, **WHOLE | path) as run:
        run.policy.critic.head.bias.data[0] = 7
        for _ in range(2):
            rollout = run.collector.collect()
            targets = run.learner.estimate(rollout).targets
            assert rollout.num_steps < 1000 and rollout.valid.sum(0).tolist() == [2, 302, 602]
            sums = [(1 - 0.99**steps) / 0.01 for steps in (2, 302, 602)]
            np.testing.assert_allclose(targets[0], np.add(sums, [0, 0, 7 * 0.99**602]), rtol=1e-5)
            assert rollout.observations[:602, 2, 0].tolist() == list(range(602))
            assert rollout.finals.observations[:, 0].tolist() == [602]
        assert run.collector.episodes.take().mean_length == 302


def test_long_whole_episodes_of_a_compiled_env():
    def reset(state, rng):
        state[0] = 0

    def step(state, action, rng):
        state[0] += 1
        return 1.0, state[0] == state[1]

    spaces = {"observation_space": Box(0, 9999, (1,)), "action_space": Discrete(2)}
    env = vecpg.CompiledEnv(reset, step, state_size=2, max_episode_steps=1100, **spaces)
    run = trainer(env, num_envs=3, total_timesteps=9, whole_episodes=True)
    run.envs.states[:, 1] = 5, 700, 9999
    (report,) = run
    assert (report.steps, report.episodes_terminated, report.episodes_truncated) == (1805, 2, 1)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_long_whole_episodes_on_a_device(mode):
    envs = TensorCartPole(2, 1030, "cpu", mode)
    envs.step = partial(upright_step, envs, envs.step)
    with trainer(envs, total_timesteps=9, whole_episodes=True, gamma=0.5) as run:
        run.policy.critic.head.bias.data[0] = 8
        rollout = run.collector.collect()
        assert rollout.valid.sum() == 2060
        assert run.learner.estimate(rollout).targets[1028:1030, 0].tolist() == [3.5, 5]


def upright_step(envs, step, actions):
    envs.state = torch.zeros_like(envs.state)
    return step(actions)


def test_a_whole_episode_that_passes_a_long_declared_limit_is_an_error():
    envs = gym.vector.SyncVectorEnv([Endless])
    with pytest.raises(vecpg.EnvError, match="past the time limit of 1100 steps"):
        trained(envs, whole_episodes=True, max_episode_steps=1100)
