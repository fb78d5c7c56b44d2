"""The probe, through the product's own collector and learner.

Its limit is 3, it pays 1, 2, 3, and the critic is frozen at V = 10, 20, 30, 40. With a discount of
0.9 the last return is 39; the usual mistakes give 3, 30 or 12.
"""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from helpers import MODES, freeze_probe_critic, probe_rollouts, trained, trainer
from toy_envs import Counter, Endless, probe

import vecpg

EPISODE = [[0, 1, 34.39], [1, 2, 37.1], [2, 3, 39]]
PATHS = [
    *({"vectorization": path, "autoreset": mode} for path in ("sync", "async") for mode in MODES),
    {"vectorization": "workers"},
    {"vectorization": "compiled"},
]
QUICK_PATHS = [path for path in PATHS if path["vectorization"] != "async"]


def on_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: "-".join(path.values()))


def probe_for(path, ends_at=-1, offset=0.0, last=0.0):
    if path["vectorization"] != "compiled":
        return partial(probe, ends_at=ends_at, offset=offset, last=last)

    def reset(state, rng):
        state[0] = 0

    def step(state, action, rng):
        state[0] += 1
        return state[0], state[0] == ends_at

    def observe(state, observation):
        observation[0] = last if state[0] == 3 and last != 0 else state[0] + offset

    spaces = {"observation_space": Box(-np.inf, np.inf, (1,)), "action_space": Discrete(2)}
    return vecpg.CompiledEnv(reset, step, observe, state_size=1, max_episode_steps=3, **spaces)


def rows_on(path, num_steps=None, **options):
    own = {name: options.pop(name) for name in ("ends_at", "last") if name in options}
    env = probe_for(path, offset=options.get("offset", 0.0), **own)
    num_steps = num_steps or (8 if path.get("autoreset") == "next-step" else 6)
    return probe_rollouts(env, num_envs=3, num_steps=num_steps, **path, **options)


def gym_mode(mode):
    return AutoresetMode[mode.upper().replace("-", "_")]


@on_paths(PATHS)
def test_every_path_gives_the_same_transitions_and_returns(path):
    np.testing.assert_allclose(rows_on(path, rollouts=2), EPISODE * 4, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_the_torch_engine_and_observations_near_1000(path):
    engine = "compiled" if path["vectorization"] == "compiled" else "torch"
    rows = rows_on(path, offset=1000.0, engine=engine)
    np.testing.assert_allclose(rows, np.add(EPISODE * 2, [1000, 0, 0]), rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_a_timeout_on_any_row_of_a_rollout(path):
    rows = rows_on(path, num_steps=5, rollouts=6)  # 5 is coprime to both episode periods
    last = rows[rows[:, 1] == 3, 2]
    assert len(last) >= 7
    np.testing.assert_allclose(last, 39, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_termination_wins_and_its_observation_may_be_nan(path):
    rows = rows_on(path, ends_at=3, last=np.nan)
    np.testing.assert_allclose(rows[:, 2], [5.23, 4.7, 3] * 2, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_a_nan_final_observation_after_a_timeout_is_an_error(path):
    with pytest.raises(vecpg.EnvError, match="env 0 returned a final observation that is NaN"):
        rows_on(path, last=np.nan)


@on_paths(QUICK_PATHS)
@pytest.mark.parametrize(("truncation", "last"), [("terminal", 3), ("last-value", 30)])
def test_other_treatments(path, truncation, last):
    np.testing.assert_allclose(rows_on(path, truncation=truncation)[2::3, 2], last, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_finite_horizon_observes_the_time_left(path):
    options = {"num_envs": 2, "num_steps": 5, "truncation": "finite-horizon", "hidden_sizes": []}
    with trainer(probe_for(path), **options, **path) as run:
        freeze_probe_critic(run.policy)
        for _ in range(3):
            buffer = run.collector.collect()
            count, left = buffer.observations[:-1][buffer.valid].T
            np.testing.assert_allclose(left, (3 - count) / 3)
            assert (run.learner.estimate(buffer).targets[buffer.truncated] == 3).all()


@on_paths(QUICK_PATHS)
def test_statistics_and_normalisers_see_only_real_steps(path):
    steps = 8 if path.get("autoreset") == "next-step" else 6
    run = trained(probe_for(path), num_envs=2, num_steps=steps, total_timesteps=36, **path)
    assert [report.steps for report in run.reports] == [12, 24, 36]
    assert {(r.episodic_return, r.episodic_length) for r in run.reports} == {(6, 3)}
    assert (run.summary["episodes_truncated"], run.summary["episodes_terminated"]) == (12, 0)
    np.testing.assert_allclose(run.policy.observation_normaliser.moments[:, 0], [36, 1, 2 / 3])
    assert run.buffer.rewards[run.buffer.valid].tolist() == [1, 1, 2, 2, 3, 3] * 2


@on_paths(QUICK_PATHS)
def test_whole_episodes(path):
    rows = probe_rollouts(
        probe_for(path), 3, num_envs=2, whole_episodes=True, num_steps=None, **path
    )
    np.testing.assert_allclose(rows, EPISODE * 3, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_whole_episodes_keep_one_episode_of_each_env(path):
    with trainer("CartPole-v1", num_envs=5, whole_episodes=True, **path) as run:
        for _ in range(2):
            buffer = run.collector.collect()
            lengths = buffer.valid.sum(0)
            assert len(set(lengths)) > 1
            assert (buffer.valid == (np.arange(500)[:, None] < lengths)).all()
            assert (buffer.terminated == (np.arange(500)[:, None] == lengths - 1)).all()
            first = run.learner.estimate(buffer).targets[0]
            np.testing.assert_allclose(first, (1 - 0.99**lengths) / 0.01, rtol=1e-5)


@on_paths(PATHS[:-1])
def test_an_env_that_rewrites_its_observation_in_place(path):
    steps = 8 if path.get("autoreset") == "next-step" else 6
    rows = probe_rollouts(partial(probe, in_place=True), num_envs=2, num_steps=steps, **path)
    np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)


def test_the_same_in_a_vector_env_that_the_user_made_is_an_error():
    envs = SyncVectorEnv([partial(probe, in_place=True)], autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(vecpg.EnvError, match="in place"):
        probe_rollouts(envs)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_envs_of_one_class_are_each_read_in_their_own_mode(kind):
    made = {mode: kind([probe] * 2, autoreset_mode=gym_mode(mode)) for mode in MODES}
    for mode, envs in made.items():
        rows = probe_rollouts(envs, num_steps=8 if mode == "next-step" else 6)
        np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)
        assert not envs.closed
        envs.close()


@pytest.mark.parametrize(
    "make", [SyncVectorEnv, AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)]
)
def test_no_phantom_step_after_stopping_on_an_episodes_end(make):
    envs = make([probe] * 2)
    for _ in range(2):
        np.testing.assert_allclose(probe_rollouts(envs, num_steps=3), EPISODE, rtol=1e-6)
    rows = probe_rollouts(envs, rollouts=2, num_steps=3)
    assert rows[:, 1].tolist() == [1, 2, 3, 1, 2]
    envs.close()


class Homemade(VectorEnv):
    """The probe as a same-step vector env that states no mode."""

    def __init__(self, key, stale=False):
        self.num_envs, self.key, self.stale = 2, key, stale
        self.single_observation_space, self.single_action_space = Box(0, 3, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        reward = self.count = self.count + 1
        ended = self.count == 3
        finals = np.full((2, 1), 3.0 if ended else np.nan)
        infos = {self.key: finals} if ended or self.stale else {}
        self.count %= 3
        return np.full((2, 1), self.count), [reward] * 2, [0, 0], [ended] * 2, infos


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("stale", [False, True])
def test_either_key_is_read_and_only_when_the_flags_say_so(key, stale):
    rows = probe_rollouts(Homemade(key, stale), autoreset="same-step")
    np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)


def test_a_missing_final_observation_names_last_value():
    with pytest.raises(vecpg.EnvError, match="--truncation last-value"):
        probe_rollouts(Homemade("other"), autoreset="same-step")
    rows = probe_rollouts(Homemade("other"), autoreset="same-step", truncation="last-value")
    assert rows[2, 2] == pytest.approx(30)


def test_a_mode_is_never_guessed(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    with pytest.raises(vecpg.InputError, match="--autoreset"):
        trainer(Homemade("final_obs"))
    with pytest.raises(vecpg.InputError, match="is in next-step mode"):
        trainer(SyncVectorEnv([probe]), autoreset="same-step")


def test_a_native_env_bootstraps_from_what_follows_its_last_step():
    with trainer("CartPole-v1", vectorization="native", max_episode_steps=4, num_steps=9) as run:
        buffer = run.collector.collect()
    assert buffer.valid.all(1).tolist() == [True] * 4 + [False] + [True] * 4
    rows, finals = buffer.finals
    before = buffer.observations.reshape(-1, 4)[rows]
    assert len(rows) == 32
    np.testing.assert_allclose(finals[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-7)


@pytest.mark.parametrize("mode", ["next-step", "disabled"])
def test_a_users_own_loop(mode):
    envs = SyncVectorEnv([probe] * 2, autoreset_mode=gym_mode(mode))
    spaces = envs.single_observation_space, envs.single_action_space
    policy = freeze_probe_critic(vecpg.Policy(*spaces, hidden_sizes=[]))
    learner, buffer = vecpg.Learner(policy, gamma=0.9), vecpg.RolloutBuffer(12, 2, *spaces)
    observations, valid = envs.reset(seed=0)[0], np.ones(2, bool)
    for step in range(24):
        if step == 5:
            with pytest.raises(vecpg.InputError, match="5 of its 12 steps"):
                learner.update(buffer)
        sample = policy.sample(observations)
        following, rewards, terminated, truncated, _ = envs.step(sample.actions)
        buffer.add(observations, sample, rewards, terminated, truncated, following, valid=valid)
        observations = following
        if mode == "next-step":
            valid = ~truncated
        elif truncated.any():
            observations = envs.reset(options={"reset_mask": truncated})[0]
    targets = learner.estimate(buffer).targets[buffer.valid[:, 0], 0]
    np.testing.assert_allclose(targets, [34.39, 37.1, 39] * (len(targets) // 3), rtol=1e-6)
    assert learner.update(buffer).approx_kl == pytest.approx(0, abs=1e-6)


def test_training_and_evaluation_seeds_never_meet():
    made = []

    def make():
        made.append(Counter())
        return gym.wrappers.TimeLimit(made[-1], 3)

    for seed in range(3):
        trained(make, num_envs=50, total_timesteps=50, eval_episodes=70, seed=seed)
    seeds = [seed for env in made for seed in env.seeds]
    assert len(seeds) == len(set(seeds)) >= 3 * 120


@pytest.mark.parametrize("option", [{"truncation": "finite-horizon"}, {"whole_episodes": True}])
def test_a_declared_limit_that_is_too_short_is_an_error(option):
    with pytest.raises(vecpg.EnvError, match="past the time limit of 2 steps"):
        trained(Homemade("final_obs"), autoreset="same-step", max_episode_steps=2, **option)


def test_infos_as_a_list():
    envs = SyncVectorEnv([probe] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    np.testing.assert_allclose(probe_rollouts(DictInfoToList(envs)), EPISODE * 2, rtol=1e-6)


def test_an_async_env_that_the_user_made_is_refused_if_it_overwrites():
    envs = AsyncVectorEnv([partial(probe, in_place=True)], autoreset_mode=AutoresetMode.SAME_STEP)
    with closing(envs), pytest.raises(vecpg.EnvError, match="in place"):
        probe_rollouts(envs)


def test_an_async_env_whose_episodes_end_where_they_start_is_not():
    def make():
        return gym.wrappers.TimeLimit(Endless(), 3)

    with closing(AsyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)) as envs:
        assert trained(envs, total_timesteps=30).report.episodic_return == 3
