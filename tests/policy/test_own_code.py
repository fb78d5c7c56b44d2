"""Users' own networks, losses, envs and wrappers, and other libraries' vector envs."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALGOS, MODES, probe_rollouts, python, trained, trainer, weights
from rich_envs import Cued, Gated, OldSimulator
from torch import nn
from toy_envs import Counter, probe

import vecpg

CUES = np.float32([[0, 1], [1, 0]])
cued = partial(Cued, gym.spaces.Box(0, 1, (2,)), CUES, gym.spaces.Discrete(2), [1, 0])
QUICK = {"num_steps": 4, "total_timesteps": 2000}


def network(outputs):
    return nn.Sequential(nn.LazyLinear(16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, outputs))


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("roles", [{"encoder": 5}, {"actor": 2, "critic": 1}], ids=str)
def test_own_modules_learn_and_load(roles, algo):
    modules = {role: partial(network, size) for role, size in roles.items()}
    run = trained(cued, algo=algo, **QUICK, **modules)
    assert run.config.engine == "torch"
    with pytest.raises(vecpg.InputError, match=f"pass {next(iter(roles))}= again"):
        vecpg.load(run.run_dir)
    policy = vecpg.load(run.run_dir, **{role: make() for role, make in modules.items()})
    assert policy.act(CUES).tolist() == [1, 0]
    assert np.array_equal(weights(policy), weights(run.policy))


def test_modules_that_cannot_work_are_refused():
    for options, message in [
        ({"actor": network(3)}, r"shape \[batch, 2\]"),
        ({"encoder": nn.Linear(7, 3)}, "your encoder raised"),
        ({"encoder": network(3), "engine": "compiled"}, "Use --engine torch"),
        ({"extra_loss": 3}, "must be a function"),
    ]:
        with pytest.raises(vecpg.InputError, match=message):
            trainer(cued, **options)


@pytest.mark.parametrize("algo", ALGOS)
def test_an_extra_loss_can_outweigh_the_rewards(algo):
    def prefer_zero(policy, batch):
        return -50 * policy.actor(batch.features).log_softmax(1)[:, 0].mean()

    run = trained(cued, algo=algo, extra_loss=prefer_zero, **QUICK)
    assert run.policy.act(CUES).tolist() == [0, 0]
    assert run.reports[0].metrics["losses/extra_loss"] > run.report.metrics["losses/extra_loss"] > 0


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


@pytest.mark.parametrize("key", ["is_timeout", "time_outs", "TimeLimit.truncated", "late"])
def test_an_older_simulators_timeouts_count_as_truncations(key):
    make, named = partial(OldSimulator, key), {"timeout_key": key} if key == "late" else {}
    np.testing.assert_allclose(probe_rollouts(make, **named)[:3, 2], [34.39, 37.1, 39], rtol=1e-6)
    if named:
        assert probe_rollouts(make)[2, 2] == 3


@pytest.mark.parametrize("held_out", [partial(probe, reward=5), probe(reward=5)])
def test_evaluation_on_a_separate_env(held_out):
    run = trained(probe, eval_env=held_out, eval_episodes=2, eval_every=50, total_timesteps=99)
    assert (run.report.episodic_return, run.report.evaluation, run.evaluation) == (6, 15, 15)


def test_a_fixed_evaluation_seed_gives_all_runs_the_same_episodes():
    first, second = probe(), probe()
    for seed, env in enumerate([first, second]):
        trained(probe, eval_env=env, eval_seed=7, seed=seed, eval_episodes=3, total_timesteps=9)
    assert first.unwrapped.seeds == second.unwrapped.seeds
    assert len(set(first.unwrapped.seeds)) == 3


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
        (step, *_), finals = np.flatnonzero(buffer.truncated[:, 0]), buffer.finals.observations
        (part,) = buffer.observation_codec.images
        final, last = part.cells(finals)[0].reshape(4, 84, 84), buffer.images[""][step, 0]
        assert np.array_equal(final[:3], last[1:])
        list(run)
    assert json.loads((run.run_dir / "summary.json").read_text())["eval_return"] % 10 == 0


def test_minigrid_trains_once_its_mission_is_left_out():
    pytest.importorskip("minigrid")
    options = {"actor_keys": ["image", "direction"], "num_envs": 2, "vectorization": "async"}
    run = trained("MiniGrid-Empty-5x5-v0", total_timesteps=300, **options)
    seen, _ = gym.make("MiniGrid-Empty-5x5-v0").reset(seed=0)
    assert vecpg.load(run.run_dir).act(seen) == run.policy.act(seen)
    assert run.report.episodes_terminated + run.report.episodes_truncated >= 2


def test_dropout_does_not_make_learning_differ_from_acting():
    encoder = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.BatchNorm1d(8))
    with trainer(cued, encoder=encoder, algo="ppo", update_epochs=1, num_minibatches=1) as run:
        torch.nn.init.normal_(run.policy.actor.head.weight)
        assert run.learner.update(run.collector.collect()).approx_kl == pytest.approx(0, abs=1e-6)


class Marking(Counter):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"is_timeout": False, "time_outs": result[2]}


@pytest.mark.parametrize("mode", MODES)
def test_marks_of_timeouts_in_a_vector_env_whose_episodes_differ(mode):
    makers = [partial(Marking, ends_at=length) for length in (3, 4)]
    mode = gym.vector.AutoresetMode[mode.upper().replace("-", "_")]
    run = trained(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), total_timesteps=99)
    assert run.report.episodes_terminated == 0 < run.report.episodes_truncated


@pytest.mark.parametrize("where", ["info", "method"])
def test_a_stable_baselines_batch_with_masks(where):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    envs, others = (vec_env.DummyVecEnv([partial(Gated, where)] * 8) for _ in range(2))
    options = {"eval_env": others, "eval_episodes": 8, "num_steps": 16, "total_timesteps": 3000}
    assert trained(envs, autoreset="same-step", **options).evaluation == 0


@pytest.mark.parametrize("mode", MODES)
def test_the_last_step_needs_no_mask(mode):
    class Sparing(Gated):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {} if result[2] else info

    assert trained(Sparing, autoreset=mode, total_timesteps=200).report.episodes_terminated >= 48


def test_an_extra_loss_is_never_silently_left_out():
    head = nn.Linear(2, 1)
    with pytest.warns(UserWarning, match="neither trains nor saves"):
        run = trained(cued, extra_loss=lambda _, own: head(own.features)[:, 0], total_timesteps=9)
    with pytest.raises(vecpg.InputError, match="pass extra_loss= again"):
        trainer(cued, resume=run.run_dir)


def test_a_module_that_cannot_be_pickled_acts_in_this_process():
    encoder = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
    with trainer(cued, encoder=encoder, cores=2) as run:
        assert run.collector.collect().valid.all()
        assert run.config.num_workers == 0
