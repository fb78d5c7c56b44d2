"""Searching for options."""

from pathlib import Path

import pytest
from helpers import files_in, trained
from toy_envs import Bandit

import vecpg
from vecpg.commands.cli import main
from vecpg.config.toml_file import read_options

pytest.importorskip("optuna")


def test_a_sweep_finds_resumes_and_writes_a_config():
    options = {"run_dir": "sweep", "total_timesteps": 64, "gamma": 0.5, "cores": 1, "quiet": True}
    options |= {"seeds_per_trial": 2, "eval_episodes": 1}
    first = vecpg.sweep(Bandit, trials=3, final_seeds=0, **options)
    assert (
        first.study.trials[0].params["target_kl"]
        == trained(Bandit, total_timesteps=64).config.target_kl
    )
    assert "learning_rate" not in first.study.trials[0].params
    assert "gamma" not in first.study.trials[1].params
    result = vecpg.sweep(Bandit, trials=5, final_seeds=2, **options)
    assert len(result.study.trials) == 5
    assert result.study.trials[1].params == first.study.trials[1].params
    assert result.eval_returns == [1, 1]
    assert [path.name for path in sorted(Path("sweep").glob("*/seed-*"))] == [
        "seed-1000",
        "seed-1001",
    ]
    assert read_options(result.config_file) == result.options
    assert trained(Bandit, config=result.config_file).config.gamma == 0.5
    with pytest.raises(vecpg.InputError, match="other fixed options"):
        vecpg.sweep(Bandit, **options | {"gamma": 0.6})


def test_the_winner_has_the_best_score_and_its_config_repeats_it():
    options = {"total_timesteps": 4096, "eval_episodes": 3, "cores": 1, "quiet": True}
    result = vecpg.sweep("Pendulum-v1", trials=4, seeds_per_trial=1, final_seeds=0, **options)
    scores = [trial.value for trial in result.study.trials]
    assert len(set(scores)) == 4
    assert trained(None, config=result.config_file, **options).evaluation == max(scores)


def test_a_time_budget_cuts_a_trial_short(capsys):
    assert main(["sweep", "--seconds", "0.1", "--total-timesteps", "1e12", "--cores", "1"]) == 2
    assert "no trial finished" in capsys.readouterr().err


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
    assert first.options["target_kl"] == pytest.approx(best.params["target_kl"], rel=0.01)


def test_a_sweep_of_an_earlier_release_is_left_as_it_is():
    Path("sweep").mkdir()
    for name in "fixed.toml", "best.toml":
        Path("sweep", name).write_text("format_version = 1\n")
    before = files_in("sweep")
    with pytest.raises(vecpg.InputError, match="another version"):
        vecpg.sweep(Bandit, run_dir="sweep", total_timesteps=64, cores=1)
    assert files_in("sweep") == before
