"""Random numbers that do not come from vecpg's own generators."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import python, train, trained, trainer, weights
from toy_envs import Endless

import vecpg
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


class Noisy(Endless):
    """Draws as it is made, and then at each step from `first_step` on."""

    def __init__(self, draw, first_step=0, seeds=False):
        if seeds:
            np.random.seed(1), random.seed(1), torch.manual_seed(1)
        self.draw, self.wait, self.drawn = draw, first_step, []
        self.luck = np.random.random() + random.random() + torch.rand(()).item()

    def step(self, action):
        self.wait -= 1
        self.drawn += [self.draw(self)] if self.wait < 0 else []
        return np.zeros(1, np.float32), self.luck + action * sum(self.drawn[-1:]), True, False, {}


def test_streams_are_those_of_the_generators_own_seeding():
    streams, python_stream = RngStreams(5), random.Random(5)
    torch_stream = torch.Generator().manual_seed(5)
    numpy_stream = np.random.RandomState(5 ^ 0x9E3779B9)
    for _ in range(700):  # past the generators' 624 words
        with streams:
            drawn = random.random(), np.random.random(), torch.rand(()).item()
        random.random(), np.random.random(), torch.rand(())
        expected = python_stream.random(), numpy_stream.random_sample()
        assert drawn == (*expected, torch.rand((), generator=torch_stream).item())


@pytest.mark.parametrize("first_step", [0, 40])
@pytest.mark.parametrize("path", [{}, {"num_workers": 2}, {"vectorization": "async"}], ids=str)
@pytest.mark.parametrize("source", DRAWS)
def test_one_seed_gives_the_same_bits(source, path, first_step):
    def run(seed):
        np.random.random(), random.random(), torch.rand(())
        options = SHORT | path | {"total_timesteps": 320, "eval_episodes": 2, "seed": seed}
        run = trained(partial(Noisy, DRAWS[source], first_step), **options)
        return weights(run.policy).tobytes(), run.evaluation

    assert run(0) == run(0) != run(1)


def test_the_callers_generators_are_left_alone():
    def next_draws(work):
        np.random.seed(3), random.seed(3), torch.manual_seed(3)
        work()
        return np.random.random(), random.random(), torch.rand(()).item()

    env = partial(Noisy, DRAWS["numpy"], seeds=True)
    assert next_draws(partial(train, env, eval_episodes=2, **SHORT)) == next_draws(tuple)


def streams_in(run):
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
        assert streams_in(trainer(partial(Noisy, draw, seeds=True), **SHORT | path)) == 4


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_the_users_own_vector_env(kind):
    def drawn():
        with closing(kind([partial(Noisy, DRAWS["numpy"])] * 4)) as envs:
            trained(envs, **SHORT)
            return envs.get_attr("drawn")

    first = drawn()
    assert first == drawn() and len(set(map(tuple, first))) == 4


def test_a_module_that_draws_as_it_loads():
    source = (
        "from toy_envs import *\ngym.register('A-v0', Counter, kwargs={'reward': np.random.rand()})"
    )
    Path("mine.py").write_text(source)
    flags = "--env-id mine:A-v0 --max-episode-steps 2 --total-timesteps 9 --no-curves --run-dir"
    for folder in "ab":
        assert python("-m", "vecpg", "train", *flags.split(), folder).returncode == 0
    assert read_summary(Path("a"))["eval_return"] == read_summary(Path("b"))["eval_return"]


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


def test_a_sweep_with_a_number_of_trials_repeats():
    def search(folder):
        options = {"seeds_per_trial": 2, "final_seeds": 0, "quiet": True, "cores": 2}
        options |= {"total_timesteps": 512, "eval_episodes": 2, "max_episode_steps": 20}
        result = vecpg.sweep("Pendulum-v1", trials=14, run_dir=folder, **options)
        return result, [(trial.params, trial.state.name) for trial in result.study.trials]

    (first, trials), (second, again) = search("a"), search("b")
    assert trials == again and first.options == second.options
    assert len({str(params) for params, _ in trials}) == 14
    complete = [trial for trial in first.study.trials if trial.state.name == "COMPLETE"]
    assert 4 <= len(complete) < 14
    best = max(complete, key=lambda trial: trial.value)
    assert first.options["learning_rate"] == pytest.approx(best.params["learning_rate"], rel=0.01)
