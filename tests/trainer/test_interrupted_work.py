"""What a run keeps, and what it must not keep, when it stops and goes on."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import train, trained, trainer, weights
from toy_envs import Bandit, probe

import vecpg
from vecpg.runs.folder import read_metrics, read_summary

RUN = Path("run")
SHORT = {"num_envs": 2, "num_steps": 3, "total_timesteps": 18, "run_dir": RUN}


def test_a_resumed_run_counts_its_earlier_time():
    before = trained(probe, **SHORT).summary
    with trainer(probe, resume=RUN, total_timesteps=24) as run:
        assert run.summary["seconds_by_phase"] == before["seconds_by_phase"]
        (report,) = run
    assert report.seconds > before["seconds"] > before["seconds_by_phase"]["collect"] > 0


def test_a_second_loop_goes_on_with_the_same_noise():
    options = {"num_steps": 8, "total_timesteps": 512, "report_steps": 256}
    whole, parts = trained(Bandit, **options), trainer(Bandit, **options)
    for _ in parts:
        break
    assert [report.steps for report in parts] == [512]
    assert np.array_equal(weights(parts.policy), weights(whole.policy))


def test_a_resumed_run_does_not_replay_its_first_episodes():
    def first_observations(**options):
        with trainer("CartPole-v1", **options) as run:
            observations = run.buffer.observations[-1].copy()
            list(run)
        return observations

    first, later = first_observations(**SHORT), first_observations(resume=RUN, total_timesteps=24)
    assert first.all() and (first != later).all()


def test_a_rollout_that_was_not_learned_from_is_not_counted(monkeypatch):
    def fail_the_second_time(rollout, progress):
        if progress:
            raise vecpg.EnvError("a reward is NaN")
        return update(rollout, progress)

    run = trainer(probe, report_steps=18, **SHORT)
    update = run.learner.update
    monkeypatch.setattr(run.learner, "update", fail_the_second_time)
    with pytest.raises(vecpg.EnvError):
        list(run)
    assert (read_summary(RUN)["steps"], read_summary(RUN)["episodes_truncated"]) == (6, 2)


def second_ctrl_c():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("misbehave", "error"), [(second_ctrl_c, KeyboardInterrupt), (str, vecpg.InputError)]
)
def test_weights_from_half_an_update_are_not_saved(misbehave, error):
    def loss(policy, batch):
        calls.append(None)
        return misbehave() if len(calls) == 3 else batch.values * 0

    calls = []
    run = trainer(Bandit, algo="ppo", extra_loss=loss, **SHORT)
    initial = weights(run.policy)
    with pytest.raises(error):
        list(run)
    assert not np.array_equal(weights(run.policy), initial)
    assert np.array_equal(weights(vecpg.load(RUN)), initial)


def test_weights_that_are_not_finite_are_not_saved():
    run = trainer(probe, checkpoint_seconds=0, **SHORT)
    for _ in run:
        finite = weights(run.policy)
        run.policy.actor.head.bias.data[0] = np.inf
        break
    with pytest.raises(vecpg.DivergenceError, match="the weights"):
        run.close()
    assert np.array_equal(weights(vecpg.load(RUN)), finite)


def test_the_log_is_on_disk_before_the_checkpoint_that_counts_it(monkeypatch):
    synced, run = [], trainer(probe, **SHORT)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    list(run)
    names = "metrics.jsonl", "checkpoint.npz", "policy.npz"
    assert synced[-3:] == [(RUN / name).stat().st_ino for name in names]


@pytest.mark.parametrize(("limit", "best"), [(None, 6), (1, 1)])
def test_the_best_return_is_forgotten_if_the_evaluation_changes(limit, best):
    train("Probe-v0", eval_every=6, eval_episodes=1, **SHORT)
    options = {"total_timesteps": 24, "eval_episodes": 1, "eval_max_episode_steps": limit}
    assert trained(None, resume=RUN, **options).summary["best_eval_return"] == best


def test_a_trainer_notices_that_another_has_gone_on_with_its_run():
    run = trainer(probe, **SHORT)
    for _ in run:
        break
    train(probe, resume=RUN)
    with pytest.raises(vecpg.InputError, match="another process has changed"):
        list(run)
    assert [line["steps"] for line in read_metrics(RUN)] == [6, 12, 18]
