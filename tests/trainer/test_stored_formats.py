"""Runs of every released format open, act as before and resume."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import sample_runs
from helpers import ROOT, trained

import vecpg
from vecpg.commands.cli import main
from vecpg.runs.folder import read_metrics

RUN = Path("run")
RELEASED = ROOT / "tests" / "data" / "run-format-1"


def test_a_run_stored_in_format_1_opens(capsys):
    assert tomllib.loads((RELEASED / "config.toml").read_text())["format_version"] == 1
    assert main(["eval", str(RELEASED)]) == 0
    stored = json.loads((RELEASED / "summary.json").read_text())["eval_return"]
    assert float(capsys.readouterr().out.split()[2]) == pytest.approx(stored, abs=0.5)
    shutil.copytree(RELEASED, "run")
    before = read_metrics(RELEASED)
    assert trained(None, resume="run", total_timesteps=202_000).report.steps == 202_752
    assert read_metrics(Path("run"))[:-1] == before


class Bomb:
    def __reduce__(self):
        return Path("exploded").touch, ()


def test_bad_policy_files_are_refused_and_never_run():
    with np.load(RELEASED / "policy.npz") as archive:
        arrays = dict(archive)
    newer = str(arrays["description"]).replace('"format_version": 1', '"format_version": 9')
    np.savez("newer.npz", **arrays | {"description": newer})
    np.savez("pickled.npz", **arrays | {"actor.log_std": np.array([Bomb()])})
    Path("torn.npz").write_bytes((RELEASED / "policy.npz").read_bytes()[:999])
    for name, message in [
        ("newer", "Upgrade"),
        ("pickled", "damaged"),
        ("torn", "damaged"),
        ("absent", "no policy"),
    ]:
        with pytest.raises(vecpg.InputError, match=message):
            vecpg.load(f"{name}.npz")
    assert not Path("exploded").exists()


@pytest.mark.parametrize("name", ["run-format-1-own-code", "run-format-2"])
def test_a_sample_run_opens_acts_as_before_and_resumes(name):
    shutil.copytree(ROOT / "tests" / "data" / name, RUN)
    expected, code = (
        json.loads((RUN / "expected.json").read_text()),
        {"encoder": sample_runs.encoder},
    )
    policy, observations = vecpg.load(RUN, **code), np.array(sample_runs.OBSERVATIONS)
    np.testing.assert_allclose(policy.act(observations)[:, 0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(policy.value(observations), expected["values"], atol=1e-5)
    np.testing.assert_allclose(
        policy.act(observations + 1e-6)[:, 0], expected["actions"], atol=1e-4
    )
    assert vecpg.load(RUN / "best_policy.npz", **code).act(observations).shape == (3, 1)
    log = read_metrics(RUN)
    run = trained(sample_runs.Dial, resume=RUN, total_timesteps=10_240, eval_episodes=20, **code)
    assert read_metrics(RUN)[: len(log)] == log and run.evaluation > 0.9
    # Format 2 also holds what set_attr did.
    assert (run.report.episodic_return > 1) == (name == "run-format-2")


def test_a_released_run_repeats_from_its_config():
    config = ROOT / "tests" / "data" / "run-format-1" / "config.toml"
    assert trained(None, config=config, total_timesteps=99).config.vectorization == "workers"
