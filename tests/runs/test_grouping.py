"""Which runs `plot` merges, and how it names their metrics."""

from functools import partial
from pathlib import Path

import pytest
from helpers import train
from torch import nn
from toy_envs import Endless, probe

import vecpg
from vecpg.commands.cli import main

RUN = Path("run")
SHORT = {"num_envs": 2, "num_steps": 4, "total_timesteps": 32}


def paying(amount):
    return lambda: probe(reward=amount)


@pytest.mark.parametrize(
    "differing",
    [
        lambda amount: {"env": paying(amount)},
        lambda amount: {"env": "Probe-v0", "eval_env": paying(amount)},
        lambda amount: {"env": "Probe-v0", "wrappers": [lambda env: env]},
        lambda amount: {"env": "Probe-v0", "encoder": partial(nn.Linear, 1, amount)},
        lambda amount: {"env": "Probe-v0", "extra_loss": lambda _, batch: amount * batch.values},
    ],
)
def test_runs_with_unnamed_code_merge_only_within_one_folder(differing):
    for amount in (1, 2):
        train(seed=amount, run_dir=f"runs/{amount}", **SHORT | differing(amount))
    assert list(vecpg.plot("runs/1", "runs/2").curves) == [str(Path("runs", n)) for n in "12"]
    assert [curve.seeds for curve in vecpg.plot("runs").curves.values()] == [2]


def test_a_run_with_an_encoder_is_no_seed_of_one_without():
    train("Probe-v0", run_dir="runs/a", algo="ppo", engine="torch", **SHORT)
    train("Probe-v0", run_dir="runs/b", seed=1, encoder=partial(nn.Linear, 1, 2), **SHORT)
    assert list(vecpg.plot("runs").curves) == ["no own code", "own encoder"]


def test_info_keys_are_plotted_as_text(capsys):
    class Reporting(Endless):
        def step(self, action):
            info = {
                "episodic_return": 7,
                r"$\nonsense_$": 8,
                "steps": 9,
                "a": {"x": 1},
                "b": {"x": 2},
            }
            return *super().step(action)[:2], True, False, info

    train(Reporting, run_dir=RUN, **SHORT)
    for metric, value in [
        ("episodic_return", 1),
        ("infos/episodic_return", 7),
        (r"$\nonsense_$", 8),
    ]:
        (curve,) = vecpg.plot(RUN, metric=metric, output="plot.png").curves.values()
        assert curve.estimate.iqm[-1] == value
    assert main(["plot", "run", "--metric", "x"]) == 2
    assert "ambiguous. Give one of: infos/a/x, infos/b/x" in capsys.readouterr().err
