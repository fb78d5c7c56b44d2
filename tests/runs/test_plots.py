"""Statistics over seeds, and comparing runs."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import train, trainer

from vecpg.commands.cli import main
from vecpg.runs.plotting.aggregate import estimate
from vecpg.runs.plotting.groups import find_runs, group_runs


def test_the_interquartile_mean_and_its_interval():
    assert estimate([1000, 2, 4, 3, 5, -1000, 6, 1]).iqm == 3.5
    assert str(estimate([7.0])) == "7.00"
    intervals = estimate(np.random.default_rng(0).normal(size=(40, 300)))
    assert 0.9 < np.mean((intervals.low < 0) & (intervals.high > 0)) < 0.99


def fake_run(folder, lines, **options):
    with trainer("CartPole-v1", run_dir=folder, **{"algo": "reinforce"} | options):
        Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_seeds_from_separate_jobs_make_one_curve(capsys):
    for seed, slope in enumerate([1, 2, 4, 100]):
        steps = np.linspace(10, 50, 3 + seed).tolist()
        lines = [{"steps": x, "seconds": x / 10, "losses/entropy": slope * x} for x in steps]
        fake_run(f"job-{seed}", lines, seed=seed, cores=1 + seed)
    with open("job-0/metrics.jsonl", "a") as file:
        file.write('{"steps": 6')  # it is still running
    folders = [f"job-{seed}" for seed in (0, 1, 2, 3, 3)]
    assert main(["plot", *folders, *"--metric entropy --x seconds --csv out.csv".split()]) == 0
    assert re.search(r"CartPole-v1, reinforce +4 +5.00 +150 \[", capsys.readouterr().out)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    with open("out.csv") as file:
        rows = [
            [float(row[key]) for key in ("seconds", "iqm", "low", "high")]
            for row in csv.DictReader(file)
        ]
    seconds, iqm, low, high = np.transpose(rows)
    np.testing.assert_allclose(iqm, 30 * seconds)
    assert (seconds[0], seconds[-1]) == (1, 5) and (low < iqm).all() and (iqm < high).all()

    assert main(["plot", "job-0", "--metric", "absent"]) == 2
    assert "losses/entropy" in capsys.readouterr().err
    assert main(["plot", "nowhere"]) == 2


def test_labels_leave_out_defaults_that_follow_from_the_envs_spaces():
    for algo in "a2c", "ppo":
        train("Pendulum-v1", algo=algo, preset=False, total_timesteps=64, run_dir=f"runs/{algo}")
    assert list(group_runs(find_runs(["runs"]))[0]) == ["a2c", "ppo"]


def test_a_metric_that_ends_in_nan_is_shown_as_that(capsys):
    fake_run("run", [{"steps": 1, "seconds": 1, "losses/entropy": np.nan}])
    assert main(["plot", "run", "--metric", "entropy"]) == 0
    assert re.search(r"reinforce +1 +1 +nan ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{}, {"algo": "ppo"}], ["reinforce", "ppo"]),
        (
            [{"algo": "a2c", "critic_minibatches": 1}, {"algo": "a2c"}],
            ["critic-minibatches=1", "critic-minibatches=4"],
        ),
        ([{"num_envs": 8}, {"num_envs": 32}], ["num-envs=8", "num-envs=32"]),
        ([{}, {"hidden_sizes": [8], "seed": 1}], ["hidden-sizes=64x64", "hidden-sizes=8"]),
        ([{"cores": 1}, {"cores": 2}], ["cores=1", "cores=2"]),
        ([{}, {}], ["CartPole-v1, reinforce", "CartPole-v1, reinforce (runs/1)"]),
        ([{"algo": "a2c"}, {"algo": "a2c", "preset": False}], ["gamma=0.5", "gamma=0.995"]),
    ],
)
def test_labels_name_what_differs_and_not_what_follows_from_it(runs, labels, monkeypatch):
    monkeypatch.setattr(
        "vecpg.config.defaults._presets", lambda: [{"ids": "Cart*", "a2c": {"gamma": 0.5}}]
    )
    for index, options in enumerate(runs):
        fake_run(f"runs/{index}", [], **options)
    assert list(group_runs(find_runs(["runs"]))[0]) == labels
