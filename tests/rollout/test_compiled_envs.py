"""Compiled envs: the twins of gymnasium's classic control envs, and those that users write."""

from dataclasses import replace

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, pendulum
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from helpers import trained, trainer, weights

import vecpg
from vecpg.envs.builtin.twins import twin_of
from vecpg.envs.source import EnvSource

# States from which one step can reach each bound and each way of terminating.
RANGES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Pendulum-v1": ([-12, -8], [12, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12.5, -28], [np.pi, np.pi, 12.5, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


def twin(env_id):
    return twin_of(EnvSource.of(env_id, {}, None))


@pytest.mark.parametrize("env_id", RANGES)
def test_a_compiled_step_is_gymnasiums_step(env_id):
    real = gym.make(env_id).unwrapped
    low, high = RANGES[env_id]
    starts = np.random.default_rng(0).uniform(low, high, (3000, len(low))).astype(np.float32)
    with trainer(env_id, num_envs=len(starts), num_steps=1, max_episode_steps=1) as run:
        assert run.config.vectorization == "compiled"
        run.envs.states[:] = starts
        buffer = run.collector.collect()
    actions = buffer.action_codec.decode(buffer.actions[0])
    finals = dict(zip(*buffer.finals, strict=True))
    for index, (start, action) in enumerate(zip(starts, actions, strict=True)):
        real.reset()
        real.state = start.astype(float)
        observation, reward, terminated, *_ = real.step(action)
        assert buffer.terminated[0, index] == terminated
        assert buffer.rewards[0, index] == pytest.approx(reward, rel=1e-6, abs=1e-6)
        if not terminated:
            np.testing.assert_allclose(finals[index], observation, rtol=1e-6, atol=1e-6)

    assert buffer.truncated.all()
    assert buffer.terminated.any() == (env_id != "Pendulum-v1")
    if env_id != "CartPole-v1":  # whose only bounds are its terminations
        assert (buffer.finals.observations[:, -1] == real.observation_space.high[-1]).any()
    if "MountainCar" in env_id:
        assert (buffer.finals.observations == np.float32([-1.2, 0])).all(1).any()


@pytest.mark.parametrize("env_id", RANGES)
def test_whole_episodes_match_up_to_the_time_limit(env_id):
    real, plain = gym.make(env_id), twin(env_id)()
    assert plain.observation_space == real.observation_space
    assert plain.action_space == real.action_space
    real.action_space.seed(0)
    for seed in range(3):
        np.testing.assert_allclose(plain.reset(seed=seed)[0], real.reset(seed=seed)[0], atol=1e-7)
        flags = [False]
        while not any(flags):
            action = real.action_space.sample()
            plain.unwrapped.state[:] = real.unwrapped.state  # chaos would magnify rounding
            observation, reward, *flags, _ = real.step(action)
            twin_observation, twin_reward, *twin_flags, _ = plain.step(action)
            np.testing.assert_allclose(
                [*twin_observation, twin_reward], [*observation, reward], atol=1e-5
            )
            assert twin_flags == flags


@pytest.mark.parametrize("env_id", RANGES)
def test_the_start_distribution_and_the_time_limit_in_the_loop(env_id):
    real, limit = gym.make(env_id), gym.spec(env_id).max_episode_steps
    real.reset(seed=1)
    expected = np.array([real.reset()[0] for _ in range(4000)])
    with trainer(env_id, num_envs=4000, num_steps=1, max_episode_steps=1) as run:
        observations = run.collector.collect().observations
    for starts in observations:  # the first reset, and the one inside the loop
        for feature, reference in zip(starts.T, expected.T, strict=True):
            cdf = np.searchsorted(np.sort(feature), reference) / 4000
            reference_cdf = np.searchsorted(np.sort(reference), reference) / 4000
            assert abs(cdf - reference_cdf).max() < 0.045  # Kolmogorov-Smirnov, at p = 0.001
    if env_id != "CartPole-v1":
        with trainer(env_id, num_envs=4, num_steps=limit + 1) as run:
            assert set(run.collector.collect().truncated.nonzero()[0]) == {limit - 1}


def test_a_twin_stands_in_only_for_the_unmodified_env(monkeypatch):
    def is_compiled(env_id, **options):
        with trainer(env_id, total_timesteps=10, **options) as run:
            return run.config.vectorization == "compiled"

    assert not is_compiled("CartPole-v1", env_kwargs={"sutton_barto_reward": True})
    spec = gym.spec("Pendulum-v1")
    wrappers = gym.wrappers.ClipAction(gym.make("Pendulum-v1")).spec.additional_wrappers
    for change in (
        {"kwargs": {"g": 1}},
        {"entry_point": "toy_envs:Endless"},
        {"additional_wrappers": wrappers},
    ):
        monkeypatch.setitem(gym.registry, "Pendulum-v1", replace(spec, **change))
        assert not is_compiled("Pendulum-v1")
    monkeypatch.undo()
    for env_id, *patch in [
        ("Acrobot-v1", AcrobotEnv, "LINK_MASS_1", 2.0),
        ("Pendulum-v1", pendulum, "DEFAULT_X", 0.1),
        ("CartPole-v1", CartPoleEnv, "close", lambda self: None),
    ]:
        assert twin(env_id)
        monkeypatch.setattr(*patch)
        assert not twin(env_id)


def test_the_final_evaluation_runs_on_gymnasiums_env(monkeypatch):
    run = trainer("CartPole-v1", total_timesteps=100, eval_episodes=2)
    for _ in run:  # the only report
        monkeypatch.setattr(CartPoleEnv, "step", lambda *_: (np.zeros(4), -3.0, True, False, {}))
    assert (run.summary["vectorization"], run.summary["eval_return"]) == ("compiled", -3)


def corridor_reset(state, rng):
    state[0] = 2


def corridor_step(state, action, rng):
    state[0] = max(state[0] + action, 2)
    return -1.0, state[0] == 6


CORRIDOR = vecpg.CompiledEnv(
    corridor_reset,
    corridor_step,
    state_size=1,
    observation_space=Discrete(5, start=2),
    action_space=Discrete(3, start=-1),
    max_episode_steps=12,
)
gym.register(
    "Corridor-v0", entry_point=replace(CORRIDOR, max_episode_steps=None), max_episode_steps=12
)


@pytest.mark.parametrize(
    "options", [{}, {"truncation": "finite-horizon"}, {"whole_episodes": True}], ids=str
)
def test_a_users_env_trains_as_its_plain_form_does(options):
    options = {"total_timesteps": 20_000, "eval_episodes": 1, **options}
    run = trained("Corridor-v0", **options)
    plain = trained(CORRIDOR, vectorization="sync", **options)
    assert (run.config.vectorization, run.evaluation) == ("compiled", -4)
    assert np.array_equal(weights(run.policy), weights(plain.policy))


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_matrix_spaces_and_integer_actions(dtype):
    def step(state, action, rng):
        state[:] = action
        return action.sum(), False

    spaces = {"observation_space": Box(-9, 9, (2, 2)), "action_space": Box(2, 7, (2, 2), dtype)}
    env = vecpg.CompiledEnv(
        lambda state, rng: None, step, state_size=4, max_episode_steps=5, **spaces
    )
    runs = [trained(env, vectorization=path, total_timesteps=5000) for path in ("compiled", "sync")]
    assert np.array_equal(*(weights(run.policy) for run in runs))


def test_the_plain_form_is_a_valid_gymnasium_env():
    env = CORRIDOR()
    check_env(env.unwrapped, skip_render_check=True)
    assert (env.reset()[0], env.step(1)[:3]) == (2, (3, -1, False))


def test_errors_in_a_users_functions():
    def raises(state, action, rng):
        if state[1]:
            raise ValueError("the gearbox jammed")
        return 0.0, False

    run = trainer(replace(CORRIDOR, step=raises, state_size=2))
    run.envs.states[11, 1] = 1
    with pytest.raises(vecpg.EnvError, match="env 11 raised ValueError: the gearbox jammed"):
        list(run)
    for step, error, message in [
        (raises, vecpg.EnvError, "IndexError"),
        (lambda state, action, rng: (np.nan, False), vecpg.EnvError, "a reward that is NaN"),
        (lambda state, action, rng: open("x"), vecpg.InputError, "Numba cannot compile"),  # noqa: SIM115
        (lambda state, action: (0.0, False), vecpg.InputError, "Numba cannot compile"),
    ]:
        with pytest.raises(error, match=message):
            trained(replace(CORRIDOR, step=step))
    with pytest.raises(vecpg.InputError, match="state_size"):
        replace(CORRIDOR, observation_space=Box(0, 1, (3,)))
    with pytest.raises(vecpg.InputError, match="vectorization='workers'"):
        trainer("CartPole-v1").envs.set_attr("gravity", 1)


def test_observe_starts_from_zeros():
    def observe(state, observation):
        observation[int(state[0])] = 1

    env = replace(
        CORRIDOR, observe=observe, observation_space=Box(0, 1, (7,)), max_episode_steps=np.int64(9)
    )
    run = trained(env, total_timesteps=9000, truncation="finite-horizon")
    assert (run.buffer.observations[..., :7].sum(2) == 1).all()
    assert vecpg.load(run.run_dir).time_limit == 9


def test_functions_that_are_already_jitted_are_not_compiled_again():
    jitted = numba.njit(corridor_step)
    run = trained(replace(CORRIDOR, step=jitted), total_timesteps=9000)
    assert len(jitted.signatures) == 1
    plain = trained(CORRIDOR, total_timesteps=9000)
    assert np.array_equal(weights(run.policy), weights(plain.policy))
