"""A run as its user sees it: the terminal, the folder and the Python loop."""

import json
import os
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import ROOT, python, trained, trainer, weights
from toy_envs import probe

import vecpg
from vecpg.commands.cli import main
from vecpg.runs.folder import read_metrics


def test_the_default_command():
    result = python(ROOT / "scripts" / "train_vec.py", "--num-envs", 64)
    assert result.returncode == 0, result.stderr
    first, *lines = result.stdout.splitlines()
    assert re.fullmatch("CartPole-v1 .*sampling compiled.*engine compiled.*device cpu.*", first)
    assert sum("steps/s" in line and "return" in line for line in lines) == 10
    assert "\r" not in result.stdout + result.stderr

    (folder,) = Path("runs").iterdir()
    files = "checkpoint.npz config.toml curves.png metrics.jsonl policy.npz summary.json"
    assert sorted(set(os.listdir(folder)) - {".lock"}) == files.split()
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    summary, last = json.loads((folder / "summary.json").read_text()), read_metrics(folder)[-1]
    assert summary["eval_return"] >= 475
    assert summary["steps"] == last["steps"] == summary["gradient_steps"] * 4096
    assert summary["steps_per_second"] == pytest.approx(summary["steps"] / summary["seconds"])
    assert {"charts/episodic_return", "charts/SPS", "losses/value_loss"} <= set(last)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    arguments = "-m", "vecpg", "train", "--total-timesteps", 20000, "--eval-episodes", 0
    python(*arguments, capture_output=False, stdout=theirs, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert re.search(r"100%\|.* steps/s, return \d", terminal.read(65536).decode())


def test_help_and_option_errors_import_nothing_heavy():
    code = (
        "import sys; from vecpg.commands.cli import main; main(['train', '--gamma', '2']);"
        "print({'torch', 'numba', 'gymnasium'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"
    assert "--no-preset" in python("-m", "vecpg", "train", "--help").stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--env-id Pendulum-v1 --algo ppo --env-kwargs g=5.5 --truncation finite-horizon",
        "--env-id FrozenLake-v1 --env-kwargs is_slippery=false map_name=4x4 desc=None --algo a2c",
        "--whole-episodes --max-episode-steps 30 --vectorization native --eval-max-episode-steps 9",
        "--env-id toy_envs:Probe-v0 --eval-env-kwargs reward=4 --hidden-sizes 5 --no-norm-obs",
    ],
)
def test_the_config_reproduces_a_run_and_eval_its_evaluation(flags, capsys):
    assert main(["train", *flags.split(), "--total-timesteps", "2e3", "--run-dir", "run"]) == 0
    (printed,) = re.findall("Evaluation: (.*)", capsys.readouterr().out)
    assert main(["eval", "run"]) == 0
    assert printed in capsys.readouterr().out
    assert main(["train", "--config", "run/config.toml", "--run-dir", "again", "--no-curves"]) == 0
    assert np.array_equal(weights(vecpg.load("again")), weights(vecpg.load("run")))


def test_eval_takes_other_options(capsys):
    trained(probe, total_timesteps=10, run_dir="run")
    assert main(["eval", "run"]) == 2
    assert "--env-id" in capsys.readouterr().err
    flags = "--env-id Probe-v0 --episodes 3 --max-episode-steps 4"
    assert main(["eval", "run", *flags.split()]) == 0
    assert "return 10.00 ± 0.00 over 3 episodes" in capsys.readouterr().out


def test_a_preset_applies_unless_overridden_or_switched_off(capsys):
    def std(**options):
        with vecpg.Trainer("MountainCarContinuous-v0", **options) as run:
            return run.config.initial_std, "preset --initial-std" in capsys.readouterr().out

    assert std() == (2, True)
    assert std(initial_std=0.1) == (0.1, False)
    assert std(no_preset=True) == std(preset=False) == (0.5, False)


def test_an_existing_run_is_never_overwritten():
    first, second = (trained(probe, total_timesteps=10).run_dir for _ in range(2))
    assert first != second
    before = {path: path.read_bytes() for path in first.iterdir()}
    with pytest.raises(vecpg.InputError, match="never overwrites"):
        trained(probe, total_timesteps=10, run_dir=first)
    assert before == {path: path.read_bytes() for path in first.iterdir()}


def test_break_saves_and_a_new_loop_goes_on():
    run = trainer(probe, num_envs=2, num_steps=3, total_timesteps=24, eval_episodes=1, curves=True)
    for report in run:
        if report.steps == 12:
            break
    summary = json.loads((run.run_dir / "summary.json").read_text())
    assert (summary["steps"], summary["eval_return"]) == (12, 6)
    assert np.array_equal(weights(vecpg.load(run.run_dir)), weights(run.policy))
    assert [(report.steps, report.episodic_return) for report in run] == [(18, 6), (24, 6)]
    assert [line["steps"] for line in read_metrics(run.run_dir)] == [6, 12, 18, 24]
    assert (run.run_dir / "curves.png").exists()


def test_a_policy_acts_the_same_in_a_new_process():
    policy = trained("Pendulum-v1", total_timesteps=5000).policy
    code = "import sys, vecpg; print(vecpg.load(sys.argv[1]).act([0.6, 0.8, -3]).tolist())"
    assert python("-c", code, policy.run_dir).stdout == f"{policy.act([0.6, 0.8, -3]).tolist()}\n"


def test_closing_a_trainer_ends_its_loop_and_saves():
    with trainer(probe, eval_episodes=1, total_timesteps=9000) as run:
        loop = iter(run)
        steps = next(loop).steps
    assert json.loads((run.run_dir / "summary.json").read_text())["steps"] == steps
    assert (run.evaluation, list(loop)) == (6, [])


def test_an_env_that_fails_to_close_costs_nothing(monkeypatch):
    monkeypatch.setattr(toy_envs, "PAY", -1.0)
    with pytest.warns(UserWarning, match="the simulator is gone"):
        assert trained(toy_envs.Paying, total_timesteps=10, eval_episodes=1).evaluation == -1


def test_normalising_wrappers_are_warned_of():
    with pytest.warns(UserWarning, match="NormalizeReward wrapper"):
        trainer(gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2))).close()


def test_native_envs_say_that_they_have_no_single_envs():
    with (
        trainer("CartPole-v1", vectorization="native") as run,
        pytest.raises(vecpg.InputError, match="vectorization='workers'"),
    ):
        run.envs.set_attr("gravity", 1.0)
