"""Wrappers, and evaluation by the true score under those that change rewards or split lives."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import trained, trainer
from toy_envs import probe

import vecpg
from vecpg.commands.cli import main
from vecpg.wrappers import KeepFeatures

SHORT = {"num_envs": 2, "num_steps": 6, "total_timesteps": 24, "eval_episodes": 3}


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


def test_wrappers_can_be_for_training_only(capsys):
    flags = ["--env-id", "Game-v0", "--total-timesteps", "96", "--run-dir", "run", "--no-curves"]
    assert main(["train", *flags, "--wrappers", *FOR_TRAINING, "--eval-wrappers"]) == 0
    assert main(["eval", "run"]) == main(["eval", "run", "--wrappers", "ClipReward(0, 2)"]) == 0
    trained_on, *evaluated = capsys.readouterr().out.split("return")[1:]
    assert [float(text.split()[0]) for text in (trained_on, *evaluated)] == [3, 60, 60, 12]


@pytest.mark.parametrize("path", [{}, {"num_workers": 1}, {"vectorization": "async"}], ids=str)
def test_evaluation_uses_the_score_that_the_env_records(path, capsys):
    options = {"wrappers": ["RecordEpisodeStatistics", *FOR_TRAINING], "target_return": 60}
    run = trained("Game-v0", quiet=False, **SHORT | options | path)
    (report,) = run.reports
    assert (report.episodic_return, report.infos["episode/r"]) == (3, 60)
    assert report.evaluation == run.evaluation == run.summary["best_eval_return"] == 60
    assert run.evaluation.lengths.tolist() == [6] * 3
    assert "score 60" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_the_recorded_score_in_the_users_own_vector_env(kind):
    def make():
        return EndAtEachLife(gym.wrappers.RecordEpisodeStatistics(Game()))

    with closing(kind([make] * 2)) as envs:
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


def test_a_wrapper_whose_statistics_the_policy_would_lack_is_refused():
    with pytest.raises(vecpg.InputError, match="NormalizeObservation wrapper are not saved"):
        trainer("CartPole-v1", wrappers=["NormalizeObservation"])


@pytest.mark.filterwarnings("ignore:the statistics")
def test_evaluation_bypasses_a_wrapper_that_normalises_rewards():
    envs = gym.wrappers.vector.NormalizeReward(gym.vector.SyncVectorEnv([probe] * 2))
    for env, wrappers in [(probe, ["NormalizeReward"]), (envs, [])]:
        run = trained(env, wrappers=wrappers, eval_episodes=2, num_steps=4, total_timesteps=12)
        assert run.evaluation == 6 != run.report.episodic_return
    assert "step" not in vars(envs)


def test_keep_features_keeps_the_named_entries_and_their_bounds():
    whole, part = gym.make("Pendulum-v1"), KeepFeatures(gym.make("Pendulum-v1"), [2, 0])
    cosine, _, speed = whole.reset(seed=0)[0]
    assert part.reset(seed=0)[0].tolist() == [speed, cosine]
    assert part.observation_space == Box(np.float32([-8, -1]), np.float32([8, 1]))
