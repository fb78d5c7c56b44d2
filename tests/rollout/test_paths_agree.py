"""Every sampling path, and short and long runs, give the same result or the same error."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import generated_envs as envs
import pytest
from helpers import QUIET, examples, weights
from hypothesis import given
from hypothesis import strategies as st

import vecpg
from vecpg.rollout import vectorization
from vecpg.runs.folder import read_metrics, read_summary

NUM_ENVS = 4


class Stored(NamedTuple):
    weights: bytes
    metrics: list[dict]


def one_of(names):
    return st.sampled_from(list(names))


@st.composite
def recipes(draw):
    recipe = envs.Recipe(
        leaves=tuple(draw(st.lists(one_of(envs.LEAVES), min_size=1, max_size=3))),
        nesting=draw(one_of(["plain", "tuple", "dict"])),
        form=draw(one_of(["exact", "float64", "list", "in place"])),
        action=draw(one_of(envs.ACTIONS)),
        mask=draw(one_of(["none", "info", "method"])),
        reward=draw(one_of(envs.REWARDS)),
        info=draw(one_of(envs.INFOS)),
        ends_at=draw(one_of([0.2, 0, 1])),
        terminal_observation=draw(one_of(["usual", "nan", "shape"])),
        is_old_api=draw(st.booleans()),
        generator=draw(one_of(envs.GENERATORS)),
        state=draw(one_of(envs.STATES)),
        fault=draw(st.none() | one_of(envs.FAULTS)),
        culprit=draw(st.integers(0, NUM_ENVS - 1)),
    )
    if recipe.is_old_api and recipe.mask == "info":  # its reset has no info
        return recipe._replace(mask="method")
    return recipe


OPTIONS = st.fixed_dictionaries(
    {
        "algo": one_of(["reinforce", "a2c", "ppo"]),
        "truncation": one_of(["bootstrap", "finite-horizon", "last-value"]),
        "max_episode_steps": st.integers(1, 7),
        "num_steps": st.integers(8, 24),
    }
)


def outcome(recipe, is_long=False, is_loop=False, **options):
    """All that a run stores, or the first line of its error."""
    options = QUIET | options | {"num_envs": NUM_ENVS, "total_timesteps": 200, "cores": 2}
    options |= {"hidden_sizes": [8], "eval_episodes": 3}
    env = envs.env_function(recipe)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(vectorization, "_MIN_STEPS_FOR_WORKERS", 1 if is_long else 10**9),
    ):
        try:
            if is_loop:
                list(vecpg.Trainer(env, run_dir=folder, **options))
            else:
                vecpg.train(env, run_dir=folder, **options)
        except vecpg.EnvError as error:
            return str(error).splitlines()[0]
        log = [
            {key: value for key, value in line.items() if key not in ("seconds", "charts/SPS")}
            for line in read_metrics(Path(folder))
        ]
        summary = read_summary(Path(folder))
        evaluation = {"return": summary["eval_return"], **summary["eval_infos"]}
        return Stored(weights(vecpg.load(folder)).tobytes(), [*log, evaluation])


@examples(30)
@given(recipes(), OPTIONS)
def test_all_paths_agree(recipe, options):
    if recipe.fault == "nan":  # the other treatments never read a final observation
        options = options | {"truncation": "bootstrap"}
    paths = {  # the arguments of `outcome`
        "a long run": {"is_long": True},
        "a long loop": {"is_long": True, "is_loop": True},
        "no worker": {"num_workers": 0},
    }
    if not {recipe.generator, recipe.state} & envs.SHARED:
        paths |= {
            "three workers": {"num_workers": 3},
            "async": {"vectorization": "async"},
            "disabled": {"autoreset": "disabled"},
        }
    if recipe.fault:  # its rollouts hold other transitions, so only errors can be compared
        paths["next-step"] = {"autoreset": "next-step"}

    expected = outcome(recipe, **options)
    if recipe.fault:
        assert re.match(f"env {recipe.culprit} .*({envs.FAULTS[recipe.fault]})", expected)
    else:
        assert not isinstance(expected, str), expected
    for name, path in paths.items():
        result = outcome(recipe, **options, **path)
        if recipe.fault:
            assert result == expected, name
        else:
            assert not isinstance(result, str), (name, result)
            assert result.metrics == [pytest.approx(line, rel=1e-9) for line in expected.metrics], (
                name
            )
            assert result.weights == expected.weights, name
