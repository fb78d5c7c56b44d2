"""Unusual observation and action spaces are learned, saved and sampled by workers."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import trained, weights
from toy_envs import Match

import vecpg


def box(low, high, shape=(1,), dtype=np.float32):
    return Box(low, high, shape, dtype)


CUES = box(0, 1), np.float32([[0], [1]])
CHOICES = Discrete(2), [0, 1]
# The arguments of `Match`: an observation space and two cues, an action space and their answers.
SPACES = {
    "offset discrete": (Discrete(19, start=2), [2, 20], Discrete(3, start=-1), [-1, 1]),
    "narrow bounds": (*CUES, box(0.1, 0.2), [[0.12], [0.18]]),
    "far bounds": (*CUES, box(1000, 1010), [[1002], [1008]]),
    "no bounds": (*CUES, box(-np.inf, np.inf), [[-1], [1]]),
    "largest float as bounds": (*CUES, box(-3.4e38, 3.4e38), [[-1], [1]]),
    "one bound": (*CUES, box(50, np.inf), [[50.5], [52]]),
    "float64 actions": (*CUES, box(0.1, 0.7, dtype=np.float64), [[0.1], [0.7]]),
    "integer actions": (*CUES, box(-3, 3, dtype=np.int32), [[-2], [2]]),
    "matrix actions": (*CUES, box(-1, 1, (2, 2)), [np.eye(2) - 0.5, 0.5 - np.eye(2)]),
    "float16 observations": (box(0, 1, dtype=np.float16), np.float16([[0], [1]]), *CHOICES),
    "float64 near 1000": (box(0, 2e3, dtype=np.float64), np.array([[1000], [1000.1]]), *CHOICES),
    "uint8 matrices": (
        box(0, 255, (2, 3), np.uint8),
        np.uint8([[[0] * 3] * 2, [[255] * 3] * 2]),
        *CHOICES,
    ),
    "scalar observations": (box(0, 1, ()), [np.array(0, "f"), np.array(1, "f")], *CHOICES),
    "a constant feature": (box(0, 9, (2,)), np.float32([[7.3, 0], [7.3, 1]]), *CHOICES),
    "rewards near 1e6": (*CUES, *CHOICES, 10.0, 1e6),
}


@pytest.mark.parametrize("name", SPACES)
def test_spaces_are_learned_and_saved(name):
    make_env = partial(Match, *SPACES[name])
    run = trained(
        make_env,
        algo="ppo",
        num_steps=16,
        num_minibatches=4,
        total_timesteps=8000,
        learning_rate=0.01 if isinstance(SPACES[name][2], Box) else None,
        eval_episodes=8,
    )
    env, loaded = make_env(), vecpg.load(run.run_dir)
    assert run.evaluation > env.shift - 0.1 * env.scale
    assert loaded.observation_space == env.observation_space
    assert loaded.action_space == env.action_space
    for cue in env.cues:
        assert loaded.act(cue) in env.action_space
        assert np.array_equal(loaded.act(cue), run.policy.act(cue))
        assert loaded.value(cue) == run.policy.value(cue)


@pytest.mark.parametrize(
    "name",
    [
        "offset discrete",
        "narrow bounds",
        "integer actions",
        "matrix actions",
        "uint8 matrices",
        "scalar observations",
    ],
)
def test_workers_handle_the_same_spaces(name):
    env = partial(Match, *SPACES[name])
    options = {"num_envs": 5, "total_timesteps": 600, "num_steps": 40}
    runs = [trained(env, vectorization=path, **options) for path in ("sync", "workers")]
    assert np.array_equal(*(weights(run.policy) for run in runs))
