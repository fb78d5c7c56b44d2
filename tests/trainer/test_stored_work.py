"""A failed save is noticed, an error loses no update, and opening a run changes nothing in it."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import files_in, python, train, trained, trainer, weights
from toy_envs import Endless, Faulty, probe

import vecpg
from vecpg.config.toml_file import read_options
from vecpg.runs.folder import read_summary
from vecpg.system.files import write_archive
from vecpg.trainer import checkpoints

RUN = Path("run")
SHORT = {"num_envs": 2, "num_steps": 4, "total_timesteps": 32}


def full_disk(path, _):
    raise vecpg.StorageError(f"cannot write {path}: No space left on device")


USES = {
    "close": lambda run: run.close(),
    "with": lambda run: run.__exit__(),
    "loop": iter,
    **{
        name: lambda run, name=name: getattr(run, name) for name in ("policy", "summary", "run_dir")
    },
}


@pytest.mark.parametrize("use", USES)
def test_a_save_that_fails_after_break_is_raised_at_the_next_use(use, monkeypatch, capsys):
    run = trainer(probe, run_dir=RUN, quiet=False, **SHORT)
    for _ in run:
        monkeypatch.setattr(checkpoints, "write_archive", full_disk)
        break
    printed = capsys.readouterr()
    assert "No space left" in printed.err and "Saved to" not in printed.out
    with pytest.raises(vecpg.StorageError, match="No space left"):
        USES[use](run)
    monkeypatch.setattr(checkpoints, "write_archive", write_archive)
    assert list(run)[-1].steps == 32
    assert np.array_equal(weights(vecpg.load(RUN)), weights(run.policy))


def test_a_loop_that_is_open_when_python_exits_is_saved():
    script = f"""
import toy_envs, vecpg
loop = iter(vecpg.Trainer(toy_envs.probe, run_dir="run", quiet=True, curves=False, **{SHORT}))
next(loop)
"""
    assert python("-c", script).stderr == ""
    assert read_summary(RUN)["steps"] == 8
    assert trained(probe, resume=RUN).reports[0].steps == 16


def test_an_evaluation_that_fails_after_break_is_raised_too():
    broken = partial(Faulty, "raise", first_seed=2**30, culprit=0)
    with (
        pytest.raises(vecpg.EnvError, match="gearbox"),
        trainer(Endless, eval_env=broken, eval_episodes=1, run_dir=RUN, **SHORT) as run,
    ):
        for _ in run:
            break
    assert np.array_equal(weights(vecpg.load(RUN)), weights(run.policy))


@pytest.mark.parametrize("seeds", [None, 2])
def test_opening_a_finished_run_changes_nothing(seeds):
    train("CartPole-v1", run_dir=RUN, eval_episodes=2, num_seeds=seeds, curves=True, **SHORT)
    folders = [RUN, *RUN.glob("seed-*")]
    before = list(map(files_in, folders))
    if not seeds:
        trainer(None, resume=RUN, total_timesteps=999, learning_rate=1).close()
        assert trained(None, resume=RUN, eval_episodes=0).reports == []
    vecpg.train(resume=RUN, quiet=True)
    assert list(map(files_in, folders)) == before


def test_a_finished_run_that_lacks_its_evaluation_gets_one():
    train(probe, run_dir=RUN, **SHORT)
    train(probe, resume=RUN, eval_episodes=1, total_timesteps=9)
    assert [read_options(RUN)[name] for name in ("eval_episodes", "total_timesteps")] == [1, 32]
    assert (read_summary(RUN)["eval_return"], read_summary(RUN)["steps"]) == (6, 32)


def test_a_fault_in_an_env_loses_no_update():
    options = SHORT | {"num_steps": 2, "report_steps": 32}
    run = trainer(partial(Faulty, "reward", culprit=0), run_dir=RUN, **options)
    with pytest.raises(vecpg.EnvError, match=r"(?s)a reward that is NaN.*from step 8\."):
        list(run)
    with trainer(Endless, resume=RUN) as resumed:
        assert np.array_equal(weights(resumed.policy), weights(run.policy))
        assert [report.steps for report in resumed] == [32]


def test_a_policy_that_is_ahead_of_its_checkpoint_is_not_replaced_by_an_older_one():
    run = trainer(probe, run_dir=RUN, **SHORT | {"total_timesteps": 48})
    first_checkpoint = (RUN / "checkpoint.npz").read_bytes()
    for report in run:
        if report.steps == 24:
            break
    (RUN / "checkpoint.npz").write_bytes(first_checkpoint)
    resumed, stored = trainer(probe, resume=RUN, checkpoint_seconds=0), []
    for _ in resumed:
        stored.append(json.loads(str(np.load(RUN / "policy.npz")["description"]))["steps"])
    assert stored == [24, 24, 24, 32, 40, 48]
