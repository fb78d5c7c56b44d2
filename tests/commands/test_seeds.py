"""Several seeds as one run."""

import re
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import trained, weights
from toy_envs import probe

import vecpg
from vecpg.commands.cli import main
from vecpg.config.toml_file import read_options
from vecpg.runs.folder import read_summary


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
