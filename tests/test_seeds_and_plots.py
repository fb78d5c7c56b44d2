import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import randomised, trained, trainer, weights
from toy_envs import probe

import vecpg
from vecpg.cli import main
from vecpg.runs.aggregate import estimate
from vecpg.runs.config_file import read_options
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.runs.groups import find_runs, grouped


@pytest.mark.parametrize("env", ["Pendulum-v1", lambda: probe()])
def test_each_seed_equals_its_own_one_core_run(env):
    options = {"total_timesteps": 50_000, "eval_episodes": 2, "curves": False}
    policies = vecpg.train(env, num_seeds=3, seed=5, quiet=True, run_dir="run", **options)
    for seed, policy in enumerate(policies, 5):
        alone = trained(env, seed=seed, cores=1, **options)
        assert policy.run_dir == Path("run", f"seed-{seed}").absolute()
        assert np.array_equal(weights(policy), weights(alone.policy))
        assert read_summary(policy.run_dir)["eval_return"] == alone.evaluation
        assert read_options(policy.run_dir) == read_options(alone.run_dir)


def test_seeds_from_the_command_line(capsys):
    flags = "--num-seeds 3 --total-timesteps 4096 --eval-episodes 2 --run-dir run"
    assert main(["train", *flags.split()]) == 0
    assert re.search("sampling compiled.*seeds 0 to 2", capsys.readouterr().out)
    summary = read_summary(Path("run"))
    assert (summary["steps"], len(summary["eval_returns"])) == (3 * 4096, 3)
    assert Path("run/curves.png").exists() and Path("run/seed-2/curves.png").exists()
    assert read_options(Path("run"))["num_seeds"] == 3
    assert main(["eval", "run"]) == 0
    printed = re.findall(r"seed-\d, CartPole-v1: return (\S+)", capsys.readouterr().out)
    assert list(map(float, printed)) == summary["eval_returns"]


def test_bad_input_that_only_a_seed_finds_leaves_no_folder(capsys):
    assert main(["train", "--num-seeds", "2", "--actor-keys", "a", "--run-dir", "run"]) == 2
    assert "no Dict or Tuple" in capsys.readouterr().err
    assert not Path("run").exists()


def test_seeds_see_what_this_process_changed(monkeypatch):
    monkeypatch.setattr(toy_envs, "PAY", 5.0)
    vecpg.train(toy_envs.Paying, num_seeds=2, total_timesteps=10, run_dir="run", quiet=True)
    assert read_summary(Path("run"))["eval_returns"] == [5, 5]


def test_the_interquartile_mean_and_its_interval():
    assert estimate([1000, 2, 4, 3, 5, -1000, 6, 1]).iqm == 3.5
    assert str(estimate([7.0])) == "7.00"
    intervals = estimate(np.random.default_rng(0).normal(size=(40, 300)))
    assert 0.9 < np.mean((intervals.low < 0) & (intervals.high > 0)) < 0.99


def fake_run(folder, lines, **options):
    with trainer("CartPole-v1", run_dir=folder, **options):
        Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_separate_jobs_merge_and_the_csv_has_the_numbers(capsys):
    for seed, slope in enumerate([1, 2, 4, 100]):
        steps = np.linspace(10, 50, 3 + seed).tolist()
        lines = [{"steps": x, "seconds": x / 10, "losses/entropy": slope * x} for x in steps]
        fake_run(f"job-{seed}", lines, seed=seed, cores=1 + seed)
    with open("job-0/metrics.jsonl", "a") as file:
        file.write('{"steps": 6')  # it is still running
    folders = [f"job-{seed}" for seed in (0, 1, 2, 3, 3)]
    assert (
        main(["plot", *folders, "--metric", "entropy", "--x", "seconds", "--csv", "out.csv"]) == 0
    )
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


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{}, {"algo": "ppo"}], ["reinforce", "ppo"]),
        ([{"num_envs": 8}, {"num_envs": 32}], ["num-envs=8", "num-envs=32"]),
        ([{}, {"hidden_sizes": [8], "seed": 1}], ["hidden-sizes=64x64", "hidden-sizes=8"]),
        ([{"cores": 1}, {"cores": 2}], ["cores=1", "cores=2"]),
        ([{}, {}], ["CartPole-v1, reinforce", "CartPole-v1, reinforce (runs/1)"]),
        ([{"algo": "a2c"}, {"algo": "a2c", "preset": False}], ["gamma=0.5", "gamma=0.99"]),
    ],
)
def test_labels_name_what_differs_and_not_what_follows_from_it(runs, labels, monkeypatch):
    monkeypatch.setattr(
        "vecpg.defaults._presets", lambda: [{"ids": "Cart*", "a2c": {"gamma": 0.5}}]
    )
    for index, options in enumerate(runs):
        fake_run(f"runs/{index}", [], **options)
    assert list(grouped(find_runs(["runs"]))[0]) == labels


@pytest.mark.parametrize(
    "options", [{"algo": "ppo", "gae_lambda": 0.8}, {"vectorization": "native"}]
)
def test_the_timeout_report_equals_what_the_other_treatments_compute(options):
    with trainer(
        "CartPole-v1", max_episode_steps=14, num_steps=40, norm_obs=False, **options
    ) as run:
        randomised(run.policy)
        buffer, shared = (
            run.collector.collect(),
            {"algo": run.config.algo, "gae_lambda": run.config.gae_lambda},
        )
        exact, expected = run.learner.estimate(buffer), []
        for treatment in ("terminal", "last-value"):
            other = vecpg.Learner(run.policy, truncation=treatment, **shared).estimate(buffer)
            moved = (other.targets - exact.targets)[buffer.valid]
            expected.append(np.sqrt(np.mean(moved**2)) / exact.advantages[buffer.valid].std())
        run.learner.update(buffer)
    assert buffer.terminated.any() and min(expected) > 0
    assert run.learner.timeouts.overall() == pytest.approx(expected, rel=1e-3)


def test_a_run_logs_and_prints_its_timeouts(capsys):
    run = trained(probe, total_timesteps=9000, truncation="terminal", quiet=False)
    figures = read_summary(run.run_dir)["timeouts"]
    assert figures["share"] == read_metrics(run.run_dir)[-1]["timeouts/share"] == 1
    assert (
        f"terminal would move the targets by {figures['terminal_shift']:.2f}"
        in capsys.readouterr().out
    )
    never = trained(lambda: probe(ends_at=2), total_timesteps=100).summary["timeouts"]
    assert never == {"share": 0, "terminal_shift": 0, "last_value_shift": 0}
