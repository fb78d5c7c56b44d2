"""Envs and wrappers from elsewhere: other libraries, older simulators and a user's files."""

import io
import tempfile
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import MODES, examples, probe_rollouts, python, trained, trainer, weights
from hypothesis import example, given
from hypothesis import strategies as st
from rich_envs import Gated, OldSimulator
from toy_envs import Counter

import vecpg
from vecpg.commands.cli import main
from vecpg.runs.folder import read_summary


@pytest.mark.parametrize("key", ["is_timeout", "time_outs", "TimeLimit.truncated", "late"])
def test_an_older_simulators_timeouts_count_as_truncations(key):
    make = partial(OldSimulator, key)
    options = {"timeout_key": key} if key == "late" else {}
    _, _, returns = probe_rollouts(make, **options).T
    np.testing.assert_allclose(returns[:3], [34.39, 37.1, 39], rtol=1e-6)
    if options:  # without the option, an unknown key means that the episode terminated
        _, _, returns = probe_rollouts(make).T
        assert returns[2] == 3


def test_envpool_is_exact_and_learns():
    envpool = pytest.importorskip("envpool")
    envs = envpool.make("Pendulum-v1", "gymnasium", num_envs=2, max_episode_steps=3)
    with trainer(envs, num_steps=8) as run:
        buffer = run.collector.collect()
    assert buffer.valid[:, 0].tolist() == [True, True, True, False] * 2
    assert buffer.finals.rows.tolist() == [4, 5, 12, 13]
    # A step turns the pendulum by its new speed times 0.05 s; a reset would not.
    before, final = buffer.observations[2], buffer.finals.observations[:2]
    turn = np.angle((final[:, 0] + 1j * final[:, 1]) / (before[:, 0] + 1j * before[:, 1]))
    np.testing.assert_allclose(turn, final[:, 2] * 0.05, atol=1e-5)

    envs = envpool.make("CartPole-v1", "gymnasium", num_envs=32, num_threads=1)
    assert trained(envs, total_timesteps=100_000, eval_episodes=8).evaluation > 400


def test_atari_learns_from_clipped_rewards_and_reports_scores():
    pytest.importorskip("ale_py")
    options = {"num_envs": 2, "num_steps": 130, "max_episode_steps": 120, "gamma": 0}
    with trainer("ALE/MsPacman-v5", total_timesteps=260, eval_episodes=1, **options) as run:
        buffer = run.collector.collect()
        assert buffer.rewards.max() == 10
        assert run.learner.estimate(buffer).targets.max() == 1
        step = np.flatnonzero(buffer.truncated[:, 0])[0]
        (part,) = buffer.observation_codec.images
        final_stack = part.cells(buffer.finals.observations)[0].reshape(4, 84, 84)
        assert np.array_equal(final_stack[:3], buffer.images[""][step, 0, 1:])
        list(run)
    # A dot scores 10 points. With clipped rewards, 120 steps could not reach 20.
    score = read_summary(run.run_dir)["eval_return"]
    assert score >= 20 and score % 10 == 0


def test_minigrid_trains_once_its_mission_is_left_out():
    pytest.importorskip("minigrid")
    options = {"actor_keys": ["image", "direction"], "num_envs": 2, "vectorization": "async"}
    run = trained("MiniGrid-Empty-5x5-v0", total_timesteps=300, **options)
    env, policy = gym.make("MiniGrid-Empty-5x5-v0"), vecpg.load(run.run_dir)
    observation, _ = env.reset(seed=0)
    assert "mission" in observation and policy.act(observation) in env.action_space
    assert np.array_equal(weights(policy), weights(run.policy))
    assert run.report.episodes_terminated + run.report.episodes_truncated >= 2


class MarkingTimeouts(Counter):
    """It terminates, and says in its info that this was a timeout."""

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"is_timeout": False, "time_outs": result[2]}


@pytest.mark.parametrize("mode", MODES)
def test_timeout_keys_in_a_vector_env_whose_episodes_end_at_different_steps(mode):
    makers = [partial(MarkingTimeouts, ends_at=length) for length in (3, 4)]
    mode = gym.vector.AutoresetMode[mode.upper().replace("-", "_")]
    run = trained(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), total_timesteps=99)
    assert run.report.episodes_terminated == 0 < run.report.episodes_truncated


@pytest.mark.parametrize("where", ["info", "method"])
def test_a_stable_baselines_vec_env_with_masks(where):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    envs, eval_envs = (vec_env.DummyVecEnv([partial(Gated, where)] * 8) for _ in range(2))
    options = {"eval_env": eval_envs, "eval_episodes": 8, "num_steps": 16, "total_timesteps": 3000}
    run = trained(envs, autoreset="same-step", **options)
    assert run.reports[0].episodic_return < run.evaluation == 0  # the return is minus the regret


@pytest.mark.parametrize("mode", MODES)
def test_the_last_step_needs_no_mask(mode):
    class NoLastMask(Gated):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {} if result[2] else info

    assert trained(NoLastMask, autoreset=mode, total_timesteps=200).report.episodes_terminated >= 48


def test_an_env_and_a_wrapper_from_the_current_folder():
    Path("mine.py").write_text(
        "import gymnasium as gym, toy_envs\n"
        "gym.register('Mine-v0', entry_point=toy_envs.Counter, max_episode_steps=3)\n"
        "class Times(gym.RewardWrapper):\n"
        "    def __init__(self, env, factor): super().__init__(env); self.factor = factor\n"
        "    def reward(self, reward): return self.factor * reward\n"
    )
    flags = "--env-id mine:Mine-v0 --total-timesteps 99 --run-dir run --num-workers 1 --no-curves"
    wrappers = "--wrappers", "mine:Times(factor=10)", "ClipReward(0, 25)"
    result = python("-P", "-m", "vecpg", "train", *flags.split(), *wrappers)
    assert "Evaluation: return 55.00" in result.stdout, result.stderr
    assert "return 55.00" in python("-P", "-m", "vecpg", "eval", "run").stdout


WRAPPER_NAMES = ["TimeLimit", "ClipReward", "vecpg.wrappers:KeepFeatures"]
TOKENS = [*WRAPPER_NAMES, "os", "gymnasium", "Wrapper", *"()[]{},.:=*-+ '\"#\\\n\0"]
TOKENS += ["3", "1e999", "None", "x", "max_episode_steps", "lambda", "é"]


@pytest.mark.filterwarnings("ignore")
@examples(150)
@given(
    st.sampled_from(["", *WRAPPER_NAMES, *(f"{name}(" for name in WRAPPER_NAMES)]),
    st.lists(st.sampled_from(TOKENS), max_size=5).map("".join),
    st.sampled_from([")", ""]),
)
@example("TimeLimit(", "3", ")")
def test_any_wrapper_text_trains_or_gets_an_error_message(start, middle, end):
    flags = "train --total-timesteps 1 --num-envs 1 --eval-episodes 0 --no-curves".split()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()) as errors:
        if main([*flags, "--run-dir", folder, f"--wrappers={start}{middle}{end}"]) == 0:
            assert read_summary(Path(folder))["steps"] > 0
        else:
            assert "error: " in errors.getvalue()
            assert start + middle + end != "TimeLimit(3)"
