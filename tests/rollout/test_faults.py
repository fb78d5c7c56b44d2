"""Envs that fail, and processes that die."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import ENVIRONMENT, python, trainer, weights
from toy_envs import Faulty

import vecpg

pytestmark = pytest.mark.filterwarnings("ignore:.*ERROR")
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def assert_fails(env, message, **options):
    """The env fails in the second rollout. No process is left, and the first update is saved."""
    children = set(psutil.Process().children())
    run = trainer(env, num_steps=3, **options)
    with pytest.raises(vecpg.EnvError, match=message):
        list(run)
    assert set(psutil.Process().children()) <= children
    saved = vecpg.load(run.run_dir)
    assert saved.value([0.0]) > 0.5  # each step paid 1
    assert np.array_equal(weights(saved), weights(run.policy))


@pytest.mark.parametrize("path", ["sync", "async", "workers"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r'(?s)env 2 raised ValueError: the gearbox jammed.*toy_envs.py", line \d+'),
        ("unpicklable", "env 2 raised Unpicklable: the gearbox jammed"),
        ("quit", "env 2 raised SystemExit"),
        ("nan", "env 2 returned an observation that is NaN"),
        ("inf", "env 2 returned an observation that is NaN or infinite"),
        ("reward", "env 2 returned a reward that is NaN"),
    ],
)
def test_the_error_names_the_env_and_the_cause(path, fault, message):
    assert_fails(partial(Faulty, fault), message, num_envs=4, vectorization=path)


@pytest.mark.parametrize("path", ["async", "workers"])
def test_a_process_that_dies(path):
    workers = {"num_workers": 2} if path == "workers" else {}
    message = "process of env 2 died with exit code 7"
    assert_fails(partial(Faulty, "exit"), message, num_envs=4, vectorization=path, **workers)


def test_an_observation_of_the_wrong_shape():
    assert_fails(partial(Faulty, "shape"), "env 2 .* does not fit Box", num_envs=4, num_workers=2)


@pytest.mark.parametrize("fault", ["raise", "exit"])
@pytest.mark.parametrize("path", [{"num_workers": 2}, {"vectorization": "async"}], ids=str)
def test_a_stuck_env_does_not_hold_up_the_error(fault, path):
    assert_fails(partial(Faulty, fault, others_sleep=3600), "env 2", num_envs=4, **path)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_env_that_the_user_made(kind):
    envs = kind([partial(Faulty, "raise")] * 4)
    assert_fails(envs, "env 2 raised ValueError.*the gearbox jammed at 100% load")
    envs.close(terminate=True)


@pytest.mark.parametrize("path", ["async", "workers"])
def test_the_command_exits_with_1_and_the_original_traceback(path):
    flags = f"--env-id toy_envs:Faulty-v0 --env-kwargs fault=raise --vectorization {path}"
    result = python("-m", "vecpg", "train", "--num-envs", 4, *flags.split())
    assert result.returncode == 1
    assert result.stderr.count('raise ValueError("the gearbox jammed') == 1


def shared_inodes(process_ids):
    """Those of the files in /dev/shm that these processes map. Other tests have files there too."""
    maps = [file for pid in process_ids for file in Path(f"/proc/{pid}").glob("maps")]
    lines = [line for file in maps for line in file.read_text().splitlines()]
    return {int(line.split()[4]) for line in lines if "/dev/shm/" in line}


@posix_only
@pytest.mark.parametrize("path", ["async", "workers"])
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", 9)])
def test_nothing_outlives_the_parent(path, signum):
    flags = f"--num-envs 4 --vectorization {path} --total-timesteps 1e9 --run-dir run"
    with subprocess.Popen(
        [sys.executable, "-m", "vecpg", "train", "--report-steps", "1", *flags.split()],
        env=ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        metrics = Path("run", "metrics.jsonl")
        while not (metrics.exists() and metrics.stat().st_size):
            with pytest.raises(subprocess.TimeoutExpired):
                parent.wait(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
        inodes = shared_inodes([parent.pid, *(child.pid for child in children)])
        (os.killpg if signum == signal.SIGINT else os.kill)(parent.pid, signum)
        _, errors = parent.communicate(timeout=60)  # returns once every child has let go of stderr
    assert children
    psutil.wait_procs(children, timeout=2)
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
    assert not (inodes and [file for file in os.scandir("/dev/shm") if file.inode() in inodes])
    if signum != signal.SIGKILL:
        assert (parent.returncode, b"Traceback" in errors) == (128 + signum, False)
        assert vecpg.load("run").act([0, 0, 0, 0]) in (0, 1)
