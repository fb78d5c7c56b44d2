"""Learning with structured spaces, images and observations that only the critic sees."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import ALGOS, MODES, trained, trainer
from rich_envs import Cued, picture, probe_as
from torch import nn

import vecpg

# Each entry is a space and two of its members: the cues, or the right answers to them.
PAIR = Discrete(2), [0, 1]
OBSERVATIONS = {
    "tuple": (Tuple([Discrete(3, start=-1), Discrete(2)]), [(-1, 1), (1, 1)]),
    "multi-discrete": (MultiDiscrete([2, 3], start=[4, -2]), np.array([[4, -2], [4, 0]])),
    "multi-binary": (MultiBinary([2, 2]), np.int8([[[0, 1], [0, 0]], [[0, 1], [1, 0]]])),
    "flags": (MultiBinary([1]), np.int8([[0], [1]])),
    "nested": (
        Dict(a=Dict(b=Tuple([Box(0, 1, (2,)), Discrete(2)])), c=MultiBinary(1)),
        [{"a": {"b": (np.float32([0, cue]), 1)}, "c": np.int8([1])} for cue in (0, 1)],
    ),
}
ACTIONS = {
    "multi-discrete": (MultiDiscrete([2, 4], start=[-3, 5]), np.array([[-3, 8], [-2, 6]])),
    "multi-binary": (MultiBinary(3), np.int8([[1, 0, 1], [0, 1, 1]])),
    "mixed": (
        Dict(gear=Discrete(3, start=1), arm=Tuple([Box(1.5, 4.5, (1,)), MultiBinary(1)])),
        [{"gear": 1 + 2 * c, "arm": (np.float32([2.5 + c]), np.int8([c]))} for c in (0, 1)],
    ),
}
IMAGES = {
    name: (Box(0, 255, shape, np.uint8), [picture(shape, cue) for cue in (0, 1)])
    for name, shape in {"first": (3, 16, 18), "last": (18, 16, 1)}.items()
}
IMAGES["in a dict"] = (
    Dict(eye=IMAGES["last"][0], speed=Box(0, 1, (1,))),
    [{"eye": image, "speed": np.float32([1])} for image in IMAGES["last"][1]],
)


def assert_learned(observations, actions, **options):
    make = partial(Cued, *observations, *actions)
    options["initial_std"] = 0.3  # wider noise gains from leaning on a bound
    run = trained(make, **{"num_steps": 8, "total_timesteps": 12_000, "eval_episodes": 4} | options)
    policy = vecpg.load(run.run_dir)
    for cue, observation in enumerate(observations[1]):
        assert policy.act(observation) in actions[0]
        assert make().miss(policy.act(observation), cue) < 0.3
    assert vecpg.evaluate(policy, make, 4, num_envs=run.config.num_envs) == run.evaluation
    assert run.evaluation.infos == {"is_success": 1}
    assert run.reports[0].infos["is_success"] < run.report.metrics["infos/is_success"]
    return run


@pytest.mark.parametrize(("name", "algo"), list(zip(OBSERVATIONS, ALGOS * 2, strict=False)))
def test_it_learns_from_structured_observations(name, algo):
    run = assert_learned(OBSERVATIONS[name], PAIR, algo=algo, total_timesteps=3000)
    assert run.config.engine == "compiled"


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ACTIONS)
def test_it_learns_structured_actions(name, algo):
    steps = 4000 if algo == "ppo" else 12_000
    run = assert_learned(PAIR, ACTIONS[name], algo=algo, total_timesteps=steps)
    assert run.config.engine == "compiled"


@pytest.mark.parametrize("path", ["workers", "async"])
def test_structured_observations_and_actions_in_other_processes(path):
    options = {"vectorization": path, "num_envs": 2, "num_steps": 64, "total_timesteps": 4000}
    assert_learned(OBSERVATIONS["nested"], ACTIONS["mixed"], algo="ppo", **options)


@pytest.mark.parametrize(("name", "algo"), list(zip(IMAGES, ALGOS, strict=True)))
def test_it_learns_from_images_and_stores_them_as_bytes(name, algo):
    path = "workers" if name == "in a dict" else "sync"
    run = assert_learned(IMAGES[name], PAIR, algo=algo, total_timesteps=2500, vectorization=path)
    (pixels,) = run.buffer.images.values()
    assert pixels.dtype == np.uint8
    assert run.buffer.observations.nbytes < 1.02 * pixels.size


class ReadsTheCount(nn.Module):
    def forward(self, observation):
        if isinstance(observation, dict):
            return 10 + 10 * observation["inner"][1]
        return 10 + 10 * (observation[:, :1, 0, 0] * 255)


@pytest.mark.parametrize("path", [*MODES, "workers"])
@pytest.mark.parametrize("form", ["dict", "image"])
def test_timeouts_bootstrap_from_structured_final_observations(form, path):
    sampling = {"autoreset": path} if path in MODES else {"vectorization": path, "num_workers": 0}
    options = {"num_envs": 2, "num_steps": 3, "gamma": 0.9, "critic": ReadsTheCount()} | sampling
    options["algo"] = "reinforce"
    with trainer(partial(probe_as, form), **options) as run:
        targets = run.learner.estimate(run.collector.collect()).targets
    np.testing.assert_allclose(targets.T, [[34.39, 37.1, 39]] * 2, rtol=1e-6)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_critic_can_see_more_than_the_actor(engine):
    space = Dict(public=Box(0, 1, (1,)), secret=Discrete(2))
    cues = [{"public": np.float32([1]), "secret": cue} for cue in (0, 1)]

    class Paid(Cued):
        def miss(self, action, cue):
            return -5.0 * cue

    options = {"actor_keys": ["public"], "engine": engine, "num_steps": 4, "total_timesteps": 5000}
    policy = vecpg.load(trained(partial(Paid, space, cues, Discrete(1), [0, 0]), **options).run_dir)
    assert policy.act({"public": np.float32([1])}) == 0
    assert policy.value(cues) == pytest.approx([0, 5], abs=0.1)
    with pytest.raises(vecpg.InputError, match="lacks the part secret"):
        policy.value({"public": np.float32([1])})
