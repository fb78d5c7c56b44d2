"""Periodic evaluation, TensorBoard and video."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import trained, trainer, weights
from toy_envs import Counter, probe

import vecpg
from vecpg.commands.cli import main
from vecpg.runs.folder import read_metrics


class Noisy(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, action * np.random.random() + random.random(), *rest


def test_evaluating_leaves_training_alone():
    def run(**options):
        np.random.seed(0)
        random.seed(0)
        options |= {"max_episode_steps": 5, "num_steps": 4, "total_timesteps": 640}
        return trained(Noisy, eval_episodes=2, vectorization="sync", **options)

    watched = run(eval_every=128)
    assert np.array_equal(weights(watched.policy), weights(run().policy))
    assert [r.steps for r in watched.reports if r.evaluation] == [128, 256, 384, 512, 640]


def test_the_best_policy_is_kept_also_across_a_resume():
    held_out, pay = probe(reward=1), iter([3, 2, 1])
    options = {"eval_env": held_out, "eval_episodes": 1, "eval_every": 48, "num_steps": 3}
    seen = {}
    for total in (96, 144):
        for report in (
            run := trainer(probe, run_dir="run", resume=True, total_timesteps=total, **options)
        ):
            seen[float(report.evaluation)] = weights(run.policy)
            held_out.unwrapped.reward = next(pay)
    assert [line["eval/episodic_return"] for line in read_metrics(run.run_dir)] == [3, 9, 6]
    assert np.array_equal(weights(vecpg.load("run/best_policy.npz")), seen[9])


def test_training_stops_at_the_target_and_stays_stopped(capsys):
    command = ["train", "--target-return", "475", "--run-dir", "run", "--resume", "--no-curves"]
    assert main(command) == 0
    log = read_metrics(Path("run"))
    returns = [line["eval/episodic_return"] for line in log if "eval/episodic_return" in line]
    assert max(returns[:-1], default=0) < 475 <= returns[-1]
    assert log[-1]["steps"] < 500_000
    assert "Reached the target" in capsys.readouterr().out
    assert main(command) == main(["eval", "run", "--best", "--sample", "--episodes", "2"]) == 0
    assert read_metrics(Path("run")) == log


def test_sampled_actions_follow_the_policy():
    class Pays(Counter):
        def step(self, action):
            return self.observe(), float(action), True, False, {}

    policy = vecpg.Policy(Pays().observation_space, Pays().action_space)
    policy.actor.head.bias.data[1] = np.log(3)
    assert vecpg.evaluate(policy, Pays, 99) == 1
    assert vecpg.evaluate(policy, Pays, 2000, sample=True) == pytest.approx(0.75, abs=0.03)


def test_tensorboard_has_the_log_under_cleanrls_names():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trained(probe, tensorboard=True, run_dir="run", num_steps=3, total_timesteps=96)
    trained(probe, resume="run", total_timesteps=144)
    board = events.EventAccumulator("run/tensorboard").Reload()
    points = [(event.step, event.value) for event in board.Scalars("charts/episodic_return")]
    assert points == [(48, 6), (96, 6), (144, 6)]
    assert {"charts/SPS", "losses/value_loss", "losses/approx_kl"} <= {*board.Tags()["scalars"]}


@pytest.mark.parametrize("name", ["a.mp4", "films/a b.gif"])
def test_a_video_needs_no_display(name, monkeypatch, capsys):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "DISPLAY" not in k})
    trained("Pendulum-v1", run_dir="run", total_timesteps=99, max_episode_steps=6)
    assert main(["eval", "run", "--video", name, "--episodes", "2"]) == 0
    description, *frames = ffmpeg.read_frames(name)
    assert (description["size"], len(frames)) == ((500, 500), 14)
    assert frames[0] != frames[6]
    assert main(["eval", "run", "--video", "a.txt"]) == 2
    assert ".mp4 or .gif" in capsys.readouterr().err


def test_a_window(monkeypatch):
    pygame, shown = pytest.importorskip("pygame"), []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(0))
    trained("Pendulum-v1", run_dir="run", total_timesteps=99, max_episode_steps=3)
    assert main(["eval", "run", "--render"]) == 0
    assert len(shown) >= 4
