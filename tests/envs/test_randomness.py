"""Runs repeat exactly, even if the user's code draws from global or shared generators."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import python, train, trained, trainer, weights
from toy_envs import Counter, Endless

from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.runs.folder import read_summary
from vecpg.system import forking

SHORT = {"num_envs": 4, "num_steps": 8, "total_timesteps": 96, "hidden_sizes": [8]}
SHARED = np.random.default_rng(0)
DRAWS = {
    "numpy": lambda env: np.random.normal(),
    "python": lambda env: random.gauss(),
    "torch": lambda env: torch.randn(()).item(),
    "action space": lambda env: float(env.action_space.sample()),
    "observation space": lambda env: env.observation_space.sample()[0],
}


def seed_all(seed):
    np.random.seed(seed)
    random.seed(seed)
    torch.manual_seed(seed)


def draw_from_all():
    return np.random.random(), random.random(), torch.rand(()).item()


class Noisy(Endless):
    """Draws as it is made, and then at each step from `first_step` on. Both affect rewards."""

    def __init__(self, draw, first_step=0, sets_seeds=False):
        if sets_seeds:
            seed_all(1)
        self.draw, self.steps_to_wait, self.drawn = draw, first_step, []
        self.base_reward = sum(draw_from_all())

    def step(self, action):
        self.steps_to_wait -= 1
        reward = self.base_reward
        if self.steps_to_wait < 0:
            self.drawn.append(self.draw(self))
            reward += action * self.drawn[-1]
        return np.zeros(1, np.float32), reward, True, False, {}


def test_streams_equal_separate_generators_with_the_same_seed():
    streams, python_stream = RngStreams(5), random.Random(5)
    torch_stream = torch.Generator().manual_seed(5)
    numpy_stream = np.random.RandomState(5 ^ 0x9E3779B9)
    for _ in range(700):  # past the generators' 624 words
        with streams:
            drawn = draw_from_all()
        draw_from_all()  # which must not disturb the streams
        from_torch = torch.rand((), generator=torch_stream).item()
        assert drawn == (numpy_stream.random_sample(), python_stream.random(), from_torch)


@pytest.mark.parametrize("first_step", [0, 40])
@pytest.mark.parametrize("path", [{}, {"num_workers": 2}, {"vectorization": "async"}], ids=str)
@pytest.mark.parametrize("source", DRAWS)
def test_one_seed_gives_the_same_bits(source, path, first_step):
    def result(seed):
        draw_from_all()
        options = SHORT | path | {"total_timesteps": 320, "eval_episodes": 2, "seed": seed}
        run = trained(partial(Noisy, DRAWS[source], first_step), **options)
        return weights(run.policy).tobytes(), run.evaluation

    assert result(0) == result(0) != result(1)


def test_the_callers_generators_are_left_alone():
    def next_draws(work):
        seed_all(3)
        work()
        return draw_from_all()

    env = partial(Noisy, DRAWS["numpy"], sets_seeds=True)
    assert next_draws(partial(train, env, eval_episodes=2, **SHORT)) == next_draws(lambda: None)


def count_distinct_streams(run):
    for _ in run:
        drawn = run.envs.get_attr("drawn")
    return len({tuple(stream) for stream in drawn})


@pytest.mark.parametrize("obstacle", [None, "CUDA is in use"])
@pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
def test_processes_have_distinct_streams(path, obstacle, monkeypatch):
    monkeypatch.setattr(forking, "fork_obstacle", lambda **_: obstacle)
    starts = Box(0, 1, (), seed=0)
    draws = [DRAWS["numpy"], DRAWS["python"], DRAWS["torch"], lambda env: float(starts.sample())]
    draws.append(lambda env: SHARED.random())
    for draw in draws[-1:] if obstacle else draws:
        assert (
            count_distinct_streams(trainer(partial(Noisy, draw, sets_seeds=True), **SHORT | path))
            == 4
        )


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_users_vector_env_has_distinct_and_repeatable_streams(kind):
    def drawn():
        with closing(kind([partial(Noisy, DRAWS["numpy"])] * 4)) as envs:
            trained(envs, **SHORT)
            return envs.get_attr("drawn")

    first = drawn()
    assert first == drawn() and len(set(map(tuple, first))) == 4


def test_a_module_that_draws_as_it_loads_draws_the_same_in_each_run():
    source = (
        "from toy_envs import *\ngym.register('A-v0', Counter, kwargs={'reward': np.random.rand()})"
    )
    Path("mine.py").write_text(source)
    flags = "--env-id mine:A-v0 --max-episode-steps 2 --total-timesteps 9 --no-curves --run-dir"
    for folder in "ab":
        assert python("-m", "vecpg", "train", *flags.split(), folder).returncode == 0
    first, second = (read_summary(Path(folder))["eval_return"] for folder in "ab")
    assert 0 < first == second < 2


def noisy_loss(policy, batch):
    return (batch.values * torch.randn(len(batch.values))).mean()


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"hidden_sizes": [256, 256]}),
        (partial(Noisy, DRAWS["torch"]), {"encoder": partial(torch.nn.Linear, 1, 9)}),
        (Endless, {"extra_loss": noisy_loss}),
    ],
    ids=["twin", "drawing env", "drawing loss"],
)
def test_runs_in_threads_give_each_seeds_usual_weights(env, options):
    def result(seed):
        return weights(train(env, seed=seed, cores=1, **SHORT | options)).tobytes()

    alone, callers_state = list(map(result, range(4))), random.getstate()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(result, [0, 1, 2, 3] * 3)) == alone * 3
    assert random.getstate() == callers_state


def test_a_seed_does_not_see_what_an_earlier_one_drew_from_a_shared_generator():
    env, options = partial(Noisy, lambda env: SHARED.random()), SHORT | {"cores": 1}
    second = train(env, num_seeds=2, **options)[1]
    assert np.array_equal(weights(second), weights(train(env, seed=1, **options)))


def test_training_and_evaluation_seeds_never_meet():
    made = []

    def make():
        made.append(Counter())
        return gym.wrappers.TimeLimit(made[-1], 3)

    for seed in range(3):
        trained(make, num_envs=50, total_timesteps=50, eval_episodes=70, seed=seed)
    seeds = [seed for env in made for seed in env.seeds]
    assert len(seeds) == len(set(seeds)) >= 3 * 120
