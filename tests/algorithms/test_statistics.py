"""Statistics that no single sample, constant or offset can ruin."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ENGINES, trained, trainer
from toy_envs import Endless, Match

import vecpg
from vecpg.algorithms.running_statistics import FOREVER, RunningMoments, TensorMoments
from vecpg.rollout.device_buffer import DeviceBuffer

ROWS = 2000


def merged(batches, on_tensors):
    """The mean and the scale of each feature after these batches."""
    size = batches[0].shape[1]
    held = np.zeros((3, size)), np.zeros((3, size), "f")
    if on_tensors:
        moments = TensorMoments(*map(torch.from_numpy, held), FOREVER, np.ones(size, bool))
    else:
        moments = RunningMoments(*held, FOREVER, np.ones(size, bool))
    for batch in batches:
        rows = (
            torch.ones(len(batch), dtype=bool) if on_tensors else np.arange(len(batch), dtype="i")
        )
        moments.merge(torch.tensor(batch).float() if on_tensors else batch.astype("f"), rows)
    return held[1][0], held[1][1]


def normal_batches(count, rows=ROWS, size=9):
    return np.random.default_rng(0).normal(3, 2, (count, rows, size))


@pytest.mark.parametrize("on_tensors", [False, True])
class TestOutliers:
    @pytest.mark.parametrize(("batch", "row"), [(0, 0), (0, 77), (9, 0), (19, 5)])
    @pytest.mark.parametrize("spikes", [[1e6], [-1e30], [1e3, 1e9, 1e15]])
    @pytest.mark.parametrize("size", [1, 9])
    def test_a_spike_does_no_harm(self, batch, row, spikes, size, on_tensors):
        batches = normal_batches(20, size=size)
        batches[batch, row : row + len(spikes), 0] = spikes
        mean, scale = merged(batches, on_tensors)
        np.testing.assert_allclose([mean, 1 / scale], [[3] * size, [2] * size], rtol=0.03)

    @pytest.mark.parametrize("rows", [1, 10])
    def test_nor_in_small_batches(self, rows, on_tensors):
        batches = normal_batches(1500 // rows, rows, size=1)
        batches[100, 0] = 1e6
        assert 1 / merged(batches, on_tensors)[1] == pytest.approx(2, rel=0.2)

    def test_nor_an_env_that_is_stuck_for_some_steps(self, on_tensors):
        batches = normal_batches(50, size=1)
        batches[9, : 16 * 50 : 16] = 1e6
        assert 1 / merged(batches, on_tensors)[1] == pytest.approx(2, rel=0.15)

    def test_rare_values_of_a_sparse_feature_count(self, on_tensors):
        batches = np.zeros((5, ROWS, 2))
        batches[:, ::300] = 0.001, 1000
        np.testing.assert_allclose(
            1 / merged(batches, on_tensors)[1], batches.std((0, 1)), rtol=1e-3
        )

    def test_a_feature_that_really_grows_is_followed_at_once(self, on_tensors):
        batches = normal_batches(10)
        batches[-1, : ROWS // 20] *= 1e6
        np.testing.assert_allclose(
            1 / merged(batches, on_tensors)[1], batches.std((0, 1)), rtol=0.02
        )

    def test_a_feature_that_hardly_ever_moves_keeps_its_units(self, on_tensors):
        batches = np.zeros((3, ROWS, 4)) + np.array([0, 5, 0, 0])
        batches[1:, ::2, 2] = 1e-6  # after it was constant
        batches[:, ::2, 3] = 1e-6  # small, but a real signal
        np.testing.assert_allclose(merged(batches, on_tensors)[1], [1, 1, 1, 2e6], rtol=1e-3)


def test_value_targets_count_exactly():
    held, batch = (np.zeros((3, 1)), np.zeros((3, 1), "f")), normal_batches(1, size=1)[0]
    batch[5] = -1e9
    RunningMoments(*held, FOREVER).merge(batch.astype("f"), np.arange(ROWS, dtype="i"))
    np.testing.assert_allclose(held[0][1:, 0], [batch.mean(), batch.var()], rtol=1e-6)


def cued(space, cues):
    return partial(Match, space, np.array(cues, space.dtype), Discrete(2), [0, 1])


@pytest.mark.parametrize(("dtype", "constant"), [("f", 0), ("d", 293.15), ("d", 1.7e9 + 37.1)])
def test_a_constant_feature_that_moves_a_little_moves_the_policy_a_little(dtype, constant):
    env = cued(Box(-1, 2e9, (2,), np.dtype(dtype).type), [[-1, constant], [1, constant]])
    policy = trained(env, total_timesteps=9000).policy
    assert policy.value([1, constant + 1e-6]) == pytest.approx(
        policy.value([1, constant]), abs=1e-5
    )


def test_a_policy_keeps_its_meaning_on_an_env_of_float32():
    cues = [[-1, 9.81], [1, 9.81]]
    source = trained(cued(Box(-1, 99, (2,), np.float64), cues), total_timesteps=9000)
    with trainer(cued(Box(-1, 99, (2,)), cues), init_from=source.run_dir) as run:
        np.testing.assert_allclose(run.policy.value(cues), source.policy.value(cues), atol=1e-4)


FAR = 1.7e9 + 37


@pytest.mark.parametrize("path", [{}, {"num_workers": 2}, {"engine": "torch"}], ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_feature_far_from_zero_is_learned_saved_and_exported(dtype, path):
    cues = np.array([[FAR], [FAR + 10]], dtype)
    env = cued(Box(0, 2e9, (1,), dtype), cues)
    run = trained(env, algo="ppo", total_timesteps=6000, eval_episodes=20, **path)
    policy = vecpg.load(run.run_dir)
    assert (run.evaluation, policy.act(cues).tolist()) == (0, [0, 1])
    if not path:
        onnxruntime = pytest.importorskip("onnxruntime")
        session = onnxruntime.InferenceSession(vecpg.export(policy, "a.onnx").path)
        assert session.run(None, {"observation": cues})[0].tolist() == [0, 1]


class OnTensors(gym.vector.VectorWrapper):
    def reset(self, **kwargs):
        return torch.tensor(self.env.reset(**kwargs)[0]), {}

    def step(self, actions):
        return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}


@pytest.mark.parametrize("loop", ["collector", "tensors", "add"])
def test_a_users_loop_finds_the_origin_too(loop):
    cues = np.array([[FAR], [FAR + 10]])
    make = cued(Box(0, 2e9, (1,), np.float64), cues)
    envs = gym.vector.SyncVectorEnv([make] * 16, autoreset_mode="SameStep")
    policy = vecpg.Policy(envs.single_observation_space, envs.single_action_space)
    learner = vecpg.Learner(policy, algo="ppo", num_steps=32, engine="torch")
    buffer = vecpg.RolloutBuffer.for_policy(policy, 32, 16)
    if loop == "tensors":
        buffer = DeviceBuffer(policy, 32, 16, "cpu")
    collector = vecpg.Collector(
        OnTensors(envs) if loop == "tensors" else envs, learner.actor, buffer
    )
    seen = envs.reset(seed=0)[0] if loop == "add" else None
    for _ in range(8):
        for _ in range(32 * (loop == "add")):
            sample = policy.sample(seen)
            following, *outcome, _ = envs.step(sample.actions)
            buffer.add(seen, sample, *outcome, following)
            seen = following
        learner.update(buffer if loop == "add" else collector.collect())
    assert policy.act(cues).tolist() == [0, 1]


def test_moving_the_origin_changes_no_value():
    run = trainer(cued(Box(0, 2e9, (1,), np.float64), [[3.0], [4.0]]), total_timesteps=4096)
    list(run)
    normaliser, before = run.policy.observation_normaliser, run.policy.value([[3.0], [4.0]])
    normaliser.origin -= 2**13
    normaliser.moments[1] += 2**13
    normaliser.mean_scale_limit[0] += 2**13
    normaliser.recentre(np.array([True]))
    assert normaliser.origin == pytest.approx(3.5, abs=0.1)
    np.testing.assert_allclose(run.policy.value([[3.0], [4.0]]), before, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_entropy_bonus_cannot_raise_the_spread_without_bound(engine):
    class Unrewarding(Endless):
        action_space = Box(np.float32([-5, -np.inf]), np.float32([5, np.inf]))

    options = {"algo": "ppo", "ent_coef": 0.1, "learning_rate": 0.1, "num_steps": 4}
    run = trained(partial(Unrewarding, 0.0), engine=engine, total_timesteps=2000, **options)
    np.testing.assert_allclose(run.policy.actor.log_std.detach().exp(), [4, 100], rtol=1e-5)


@pytest.mark.parametrize("normalises", [False, True])
def test_the_record_of_init_from_says_whether_observations_are_normalised(normalises):
    options = {"env_id": "CartPole-v1", "total_timesteps": 4096}
    vecpg.save(trained(None, norm_obs=normalises, **options).policy, "policy.npz")
    run = trained(None, init_from="policy.npz", **options)
    assert f"norm_obs = {str(normalises).lower()}" in (run.run_dir / "config.toml").read_text()
    assert run.policy.observation_normaliser.is_empty != normalises
    with pytest.raises(vecpg.InputError, match="normalised observations"):
        trainer(None, init_from="policy.npz", norm_obs=not normalises, **options)
