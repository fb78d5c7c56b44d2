"""Returns at timeouts are exact on every sampling path, through the real collector and learner.

The probe env has a time limit of 3 and pays 1, 2, 3. The critic is frozen at V = 10, 20, 30, 40.
With a discount of 0.9 the last return is 39; the usual mistakes give 3, 30 or 12.
"""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from helpers import MODES, freeze_probe_critic, probe_rollouts, randomised, trained, trainer
from toy_envs import Endless, probe

import vecpg

EPISODE = [[0, 1, 34.39], [1, 2, 37.1], [2, 3, 39]]  # rows of observation, reward and return
PATHS = [
    *({"vectorization": path, "autoreset": mode} for path in ("sync", "async") for mode in MODES),
    {"vectorization": "workers"},
    {"vectorization": "compiled"},
]
QUICK_PATHS = [path for path in PATHS if path["vectorization"] != "async"]


def on_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: "-".join(path.values()))


def probe_for(path, ends_at=-1, offset=0.0, last=0.0):
    """The probe as this path needs it: a gymnasium env or a CompiledEnv."""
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


def steps_for_two_episodes(mode):
    return 8 if mode == "next-step" else 6


def rows_on(path, num_steps=None, ends_at=-1, last=0.0, offset=0.0, **options):
    env = probe_for(path, ends_at, offset, last)
    num_steps = num_steps or steps_for_two_episodes(path.get("autoreset"))
    return probe_rollouts(env, offset=offset, num_envs=3, num_steps=num_steps, **path, **options)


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
def test_a_timeout_may_fall_on_any_row_of_a_rollout(path):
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
def test_the_other_truncation_options(path, truncation, last):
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
    steps = steps_for_two_episodes(path.get("autoreset"))
    run = trained(probe_for(path), num_envs=2, num_steps=steps, total_timesteps=36, **path)
    assert [report.steps for report in run.reports] == [12, 24, 36]
    assert {(r.episodic_return, r.episodic_length) for r in run.reports} == {(6, 3)}
    assert (run.summary["episodes_truncated"], run.summary["episodes_terminated"]) == (12, 0)
    np.testing.assert_allclose(run.policy.observation_normaliser.moments[:, 0], [36, 1, 2 / 3])
    assert run.buffer.rewards[run.buffer.valid].tolist() == [1, 1, 2, 2, 3, 3] * 2


@on_paths(QUICK_PATHS)
def test_whole_episodes_give_the_same_returns(path):
    rows = probe_rollouts(
        probe_for(path), 3, num_envs=2, whole_episodes=True, num_steps=None, **path
    )
    np.testing.assert_allclose(rows, EPISODE * 3, rtol=1e-6)


@on_paths(QUICK_PATHS)
def test_whole_episodes_keep_one_episode_of_each_env(path):
    with trainer("CartPole-v1", num_envs=5, whole_episodes=True, gamma=0.99, **path) as run:
        for _ in range(2):
            buffer = run.collector.collect()
            lengths = buffer.valid.sum(0)
            assert len(set(lengths)) > 1
            assert (buffer.valid == (np.arange(500)[:, None] < lengths)).all()
            assert (buffer.terminated == (np.arange(500)[:, None] == lengths - 1)).all()
            first = run.learner.estimate(buffer).targets[0]
            np.testing.assert_allclose(first, (1 - 0.99**lengths) / 0.01, rtol=1e-5)


@on_paths([path for path in PATHS if path["vectorization"] != "compiled"])
def test_an_env_that_rewrites_its_observation_in_place(path):
    steps = steps_for_two_episodes(path.get("autoreset"))
    rows = probe_rollouts(partial(probe, in_place=True), num_envs=2, num_steps=steps, **path)
    np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)


def test_a_users_sync_env_that_overwrites_its_final_observation_is_refused():
    envs = SyncVectorEnv([partial(probe, in_place=True)], autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(vecpg.EnvError, match="in place"):
        probe_rollouts(envs)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_envs_of_one_class_are_each_read_in_their_own_mode(kind):
    made = {mode: kind([probe] * 2, autoreset_mode=gym_mode(mode)) for mode in MODES}
    for mode, envs in made.items():
        rows = probe_rollouts(envs, num_steps=steps_for_two_episodes(mode))
        np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)
        assert not envs.closed
        envs.close()


@pytest.mark.parametrize(
    "make", [SyncVectorEnv, AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)]
)
def test_a_run_that_stops_on_an_episodes_end_leaves_no_pending_reset(make):
    envs = make([probe] * 2)
    for _ in range(2):
        np.testing.assert_allclose(probe_rollouts(envs, num_steps=3), EPISODE, rtol=1e-6)
    rows = probe_rollouts(envs, rollouts=2, num_steps=3)
    assert rows[:, 1].tolist() == [1, 2, 3, 1, 2]
    envs.close()


class ProbeBatch(VectorEnv):
    """The probe as a same-step vector env with no stated mode. If `stale`, `key` is always set."""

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
def test_either_key_of_final_observations_is_read_only_at_a_timeout(key, stale):
    rows = probe_rollouts(ProbeBatch(key, stale), autoreset="same-step")
    np.testing.assert_allclose(rows, EPISODE * 2, rtol=1e-6)


def test_a_missing_final_observation_is_an_error_unless_truncation_is_last_value():
    with pytest.raises(vecpg.EnvError, match="--truncation last-value"):
        probe_rollouts(ProbeBatch("other"), autoreset="same-step")
    rows = probe_rollouts(ProbeBatch("other"), autoreset="same-step", truncation="last-value")
    assert rows[2, 2] == pytest.approx(30)


def test_a_mode_is_never_guessed(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    with pytest.raises(vecpg.InputError, match="--autoreset"):
        trainer(ProbeBatch("final_obs"))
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


@pytest.mark.parametrize(("mode", "episodes"), [("next-step", 3), ("disabled", 4)])
def test_a_users_own_loop_gives_the_same_returns(mode, episodes):
    envs = SyncVectorEnv([probe] * 2, autoreset_mode=gym_mode(mode))
    spaces = envs.single_observation_space, envs.single_action_space
    policy = freeze_probe_critic(randomised(vecpg.Policy(*spaces, hidden_sizes=[])))
    learner, buffer = (
        vecpg.Learner(policy, algo="reinforce", gamma=0.9),
        vecpg.RolloutBuffer(12, 2, *spaces),
    )
    observations, valid = envs.reset(seed=0)[0], np.ones(2, bool)
    for step in range(24):
        if step == 5:
            with pytest.raises(vecpg.InputError, match="5 of its 12 steps"):
                learner.update(buffer)
        sample = policy.sample(observations)
        next_observations, rewards, terminated, truncated, _ = envs.step(sample.actions)
        buffer.add(
            observations, sample, rewards, terminated, truncated, next_observations, valid=valid
        )
        observations = next_observations
        if mode == "next-step":
            valid = ~truncated
        elif truncated.any():
            observations = envs.reset(options={"reset_mask": truncated})[0]
    targets = learner.estimate(buffer).targets[buffer.valid[:, 0], 0]
    np.testing.assert_allclose(targets, [34.39, 37.1, 39] * episodes, rtol=1e-6)
    assert np.ptp(buffer.log_probs) > 0.1  # so a row with another's log-probability would show
    one_step = {"update_epochs": 1, "num_minibatches": 1, "clip_coef": 1e-3}
    assert vecpg.Learner(policy, **one_step).update(buffer).clipfrac == 0


@pytest.mark.parametrize("option", [{"truncation": "finite-horizon"}, {"whole_episodes": True}])
def test_a_declared_limit_that_is_too_short_is_an_error(option):
    with pytest.raises(vecpg.EnvError, match="past the time limit of 2 steps"):
        trained(ProbeBatch("final_obs"), autoreset="same-step", max_episode_steps=2, **option)


def test_final_observations_are_found_in_a_list_of_infos():
    envs = SyncVectorEnv([probe] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    np.testing.assert_allclose(probe_rollouts(DictInfoToList(envs)), EPISODE * 2, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_users_async_env_that_overwrites_its_final_observation_is_refused():
    envs = AsyncVectorEnv([partial(probe, in_place=True)], autoreset_mode=AutoresetMode.SAME_STEP)
    with closing(envs), pytest.raises(vecpg.EnvError, match="in place"):
        probe_rollouts(envs)


def test_episodes_that_end_where_they_start_are_not_mistaken_for_overwriting():
    def make():
        return gym.wrappers.TimeLimit(Endless(), 3)

    with closing(AsyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)) as envs:
        assert trained(envs, total_timesteps=30).report.episodic_return == 3


@pytest.mark.parametrize(
    "path", [{"vectorization": "sync"}, {"vectorization": "async"}, {"num_workers": 2}], ids=str
)
def test_a_wrapper_can_mark_a_timeout(path):
    class Marking(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:2], True, False, {"is_timeout": True}

    report = trained(
        Endless, wrappers=[Marking], num_envs=3, num_steps=4, total_timesteps=12, **path
    ).report
    assert (report.episodes_terminated, report.episodes_truncated) == (0, 12)
