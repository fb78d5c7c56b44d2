"""Runs that survive: signals, kills, full disks and divergence; resuming and fine-tuning."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALGOS, ENGINES, ENVIRONMENT, ROOT, python, trained, trainer, weights
from toy_envs import Bandit, probe

import vecpg
from vecpg.commands.cli import main
from vecpg.config.toml_file import read_options
from vecpg.runs.folder import read_metrics, read_summary

RUN = Path("run")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def log_of(folder):
    timed = "seconds", "charts/SPS"
    return [{k: v for k, v in line.items() if k not in timed} for line in read_metrics(folder)]


class Killed(BaseException):
    """Nothing in vecpg saves after this."""


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("algo", ALGOS)
def test_a_resumed_run_equals_one_that_was_never_stopped(algo, engine):
    options = {"algo": algo, "engine": engine, "num_steps": 32, "total_timesteps": 3072}
    options |= {"report_steps": 1024, "learning_rate": 1e-4, "checkpoint_seconds": 0}
    whole, run = trained(Bandit, **options), trainer(Bandit, run_dir=RUN, **options)
    collect = run.collector.collect

    def collect_until_killed():
        if run.collector.episodes.steps and run.report.steps:  # between two reports
            raise Killed
        return collect()

    run.collector.collect = collect_until_killed
    with pytest.raises(Killed):
        list(run)
    with (RUN / "metrics.jsonl").open("a") as log:
        log.write('{"steps": 2048}\n{"ste')
    resumed = trained(Bandit, resume=RUN)
    assert [report.steps for report in resumed.reports] == [2048, 3072]
    assert np.array_equal(weights(resumed.policy), weights(whole.policy))
    assert log_of(RUN) == log_of(whole.run_dir)


def test_one_command_starts_goes_on_and_is_done(capsys):
    command = "train --run-dir run --resume --no-curves --eval-episodes 1 --total-timesteps 4096"
    command += " --num-steps 128"
    assert main(command.split()) == 0
    log, policy = log_of(RUN), weights(vecpg.load(RUN))
    assert main(command.split()) == 0
    assert log_of(RUN) == log
    assert np.array_equal(weights(vecpg.load(RUN)), policy)
    longer = "train --resume run --total-timesteps 8192 --engine torch --vectorization sync"
    assert main(longer.split()) == 0
    assert [line["steps"] for line in log_of(RUN)] == [2048, 4096, 6144, 8192]
    assert read_summary(RUN)["gradient_steps"] == 4
    assert read_options(RUN)["total_timesteps"] == 8192
    assert main([*command.split(), "--gamma", "0.5"]) == 2
    assert "--gamma 0.995, not 0.5" in capsys.readouterr().err
    assert main([*command.split(), "--max-episode-steps", "5"]) == 2


def test_a_users_own_config_is_no_run():
    RUN.mkdir()
    (RUN / "config.toml").write_text(text := "num_seeds = 2  # mine")
    with pytest.raises(vecpg.InputError, match="never overwrites"):
        vecpg.train(config=RUN / "config.toml", run_dir=RUN, resume=True)
    assert [path.read_text() for path in RUN.iterdir()] == [text]


def test_a_log_that_was_cut_short_gets_no_torn_line():
    trained(probe, run_dir=RUN, num_steps=3, total_timesteps=96)
    os.truncate(RUN / "metrics.jsonl", (RUN / "metrics.jsonl").stat().st_size - 9)
    with pytest.warns(UserWarning, match="will have a gap"):
        trained(probe, resume=RUN, total_timesteps=144)
    assert [line["steps"] for line in log_of(RUN)] == [48, 144]


def test_an_interrupted_evaluation_is_made_up_for():
    def held_out():
        raise KeyboardInterrupt

    options = {"eval_every": 48, "eval_episodes": 1, "num_steps": 3, "total_timesteps": 96}
    env = probe()
    env.step = lambda _: held_out()
    with pytest.raises(KeyboardInterrupt):
        trained(probe, run_dir=RUN, eval_env=env, **options)
    reports = trained(probe, resume=RUN, eval_episodes=1).reports
    assert [(r.steps, r.episodic_return, r.evaluation) for r in reports] == [(48, 6, 6), (96, 6, 6)]


def test_a_run_by_id_goes_on_with_an_env_from_python():
    trained("CartPole-v1", run_dir=RUN, total_timesteps=32)
    assert (
        trained(lambda: gym.make("CartPole-v1"), resume=RUN, total_timesteps=64).report.steps == 64
    )
    assert trained(gym.make_vec("CartPole-v1", 4, "sync"), resume=RUN, total_timesteps=65).reports
    for source in ("config", "init_from"):
        with pytest.raises(vecpg.InputError, match="env from Python"):
            trainer(None, **{source: RUN})


def test_resuming_takes_own_code_again():
    encoder = partial(torch.nn.Linear, 1, 3)
    first = trained(probe, encoder=encoder, run_dir=RUN, total_timesteps=96, num_steps=3)
    for env, message in [(None, "env from Python"), (probe, "pass encoder= again")]:
        with pytest.raises(vecpg.InputError, match=message):
            trainer(env, resume=RUN)
    with trainer(probe, encoder=encoder, resume=RUN, total_timesteps=144) as run:
        assert np.array_equal(weights(run.policy), weights(first.policy))
        assert [report.steps for report in run] == [144]


def test_several_seeds_resume():
    options = {"quiet": True, "curves": False, "cores": 1}
    vecpg.train(probe, num_seeds=2, run_dir=RUN, total_timesteps=96, num_steps=3, **options)
    assert len(vecpg.train(probe, resume=RUN, total_timesteps=144, **options)) == 2
    assert [line["steps"] for line in log_of(RUN / "seed-1")] == [48, 96, 144]
    assert read_summary(RUN)["steps"] == 288


def test_fine_tuning_takes_the_weights_and_nothing_else():
    options = {"algo": "ppo", "hidden_sizes": [9], "activation": "relu", "total_timesteps": 3000}
    source = trained("Pendulum-v1", run_dir=RUN, **options)
    with trainer(None, init_from=RUN, env_kwargs={"g": 5}, total_timesteps=32, num_steps=2) as run:
        assert np.array_equal(weights(run.policy), weights(source.policy))
        assert (run.config.env_id, run.config.algo) == ("Pendulum-v1", "ppo")
        assert not run.learner.state().arrays["adam/steps/actor.log_std"]
        (report,) = run
    assert (report.steps, report.learning_rate) == (32, run.config.learning_rate)
    with pytest.raises(vecpg.InputError, match="does not fit this network"):
        trainer("CartPole-v1", init_from=RUN)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.2, 0.7]), ({"initial_std": 0.1}, [0.1, 0.7]), ({"min_std": 0}, [0.01, 0.7])],
)
def test_fine_tuning_starts_with_enough_noise_to_learn(options, expected):
    def env():
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: a[:1], actions)

    actions = gym.spaces.Box(-1, 1, (2,))
    policy = vecpg.Policy(env().observation_space, actions)
    policy.actor.log_std.data[:] = torch.tensor([0.01, 0.7]).log()
    vecpg.save(policy, "policy.npz")
    with trainer(env, init_from="policy.npz", **options) as run:
        assert run.policy.actor.log_std.exp().tolist() == pytest.approx(expected)


def test_two_processes_cannot_write_one_run():
    with trainer(probe, run_dir=RUN, total_timesteps=9):
        code = "import toy_envs, vecpg; vecpg.train(toy_envs.probe, resume='run')"
        assert "another process is writing run" in python("-c", code).stderr
    assert trained(probe, resume=RUN).report.steps == 16


def test_a_damaged_or_newer_checkpoint_changes_nothing():
    trained("CartPole-v1", run_dir=RUN, total_timesteps=99)
    file = RUN / "checkpoint.npz"
    whole = file.read_bytes()
    with np.load(file) as archive:
        newer = str(archive["description"]).replace('"format_version": 2', '"format_version": 9')
        np.savez("newer.npz", **dict(archive) | {"description": newer})
    flipped = whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]
    cases = [(whole[:999], "damaged"), (flipped, "damaged"), (b"", "damaged"), (None, "is missing")]
    for content, message in [(Path("newer.npz").read_bytes(), "Upgrade"), *cases]:
        file.unlink() if content is None else file.write_bytes(content)
        before = {path: path.read_bytes() for path in RUN.glob("[!.]*")}
        with pytest.raises(vecpg.InputError, match=message):
            trainer(None, resume=RUN, total_timesteps=999)
        assert before == {path: path.read_bytes() for path in RUN.glob("[!.]*")}


@posix_only
@pytest.mark.parametrize(
    ("number", "arguments", "code"),
    [
        (signal.SIGINT, "-m vecpg train --total-timesteps 1e12 --run-dir run --no-curves", 130),
        (signal.SIGTERM, "-m vecpg train --total-timesteps 1e12 --run-dir run --no-curves", 143),
        (signal.SIGTERM, "script.py", -signal.SIGTERM),
    ],
)
def test_a_signal_saves(number, arguments, code):
    Path("script.py").write_text(
        "import time, vecpg\n"
        "for _ in vecpg.Trainer(total_timesteps=1e12, run_dir='run', curves=False): time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, *arguments.split()], env=ENVIRONMENT) as process:
        while process.poll() is None and not read_metrics(RUN):
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(30) == code
    steps = read_summary(RUN)["steps"]
    with trainer(None, resume=RUN) as run:
        assert run.report.steps == read_metrics(RUN)[-1]["steps"] == steps > 0
        assert run.report.gradient_steps * 1024 == run.report.steps


@posix_only
def test_a_signal_waits_for_the_update():
    def interrupt(policy, batch):
        calls.append(0)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return batch.values * 0

    calls, options = [], {"algo": "ppo", "update_epochs": 2, "num_minibatches": 4}
    with pytest.raises(KeyboardInterrupt):
        trained(probe, extra_loss=interrupt, run_dir=RUN, num_steps=3, **options)
    assert (read_summary(RUN)["steps"], read_summary(RUN)["gradient_steps"]) == (48, 8)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@posix_only
def test_kills_at_random_moments_lose_nothing():
    result = python("-m", "benchmarks.survival", "kills", "--kills", 3, cwd=ROOT)
    assert "nothing lost" in result.stdout, result.stderr


@posix_only
@pytest.mark.parametrize("victim", ["metrics.jsonl", "checkpoint.npz"])
def test_a_full_disk(victim):
    import resource

    options = {"num_steps": 3, "hidden_sizes": [], "report_steps": 1, "total_timesteps": 48 * 99}
    run = trainer(probe, run_dir=RUN, checkpoint_seconds=0, **options)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (RUN / "checkpoint.npz").stat().st_size + (2000 if victim == "metrics.jsonl" else -1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(vecpg.StorageError, match=f"cannot write .*{victim}"):
            list(run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(map(json.loads, (RUN / "metrics.jsonl").read_text().splitlines()))
    trained(probe, resume=RUN, checkpoint_seconds=60)
    assert [line["steps"] for line in log_of(RUN)] == list(range(48, 48 * 100, 48))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("network", ["actor", "critic"])
def test_divergence_keeps_the_last_good_checkpoint(network, engine):
    run = trainer(
        probe, run_dir=RUN, num_steps=3, report_steps=1, checkpoint_seconds=0, engine=engine
    )
    with pytest.raises(vecpg.DivergenceError, match=r"NaN or infinite(?s:.*)from step 48\."):
        for _ in run:
            good = weights(run.policy)
            getattr(run.policy, network).head.bias.data[0] = np.nan
    assert np.array_equal(weights(vecpg.load(RUN)), good)
    assert trained(probe, resume=RUN, total_timesteps=96, learning_rate=1e-4).report.steps == 96
