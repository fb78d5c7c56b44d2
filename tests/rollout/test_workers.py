"""Worker processes: they give the results of a plain loop, however they are started."""

import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ENVIRONMENT, python, trained, trainer, weights
from toy_envs import probe

import vecpg
from vecpg.system import forking

NO_FORK = "import torch; torch.cuda.is_initialized = lambda: True"
USER_SCRIPT = """
import gymnasium as gym, numpy as np, vecpg

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, float(action) * PAY, True, False, {}

PAY = 7
gym.register("Mine-v0", entry_point="__main__:Mine")
for env in ("Mine-v0", lambda: gym.make("Mine-v0")):
    run = vecpg.Trainer(env, vectorization="workers", total_timesteps=9000, quiet=True)
    list(run)
    print(run.evaluation)
"""


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_any_number_of_workers_gives_the_bits_of_sync(env_id):
    options = {"num_envs": 7, "algo": "ppo", "total_timesteps": 6000, "max_episode_steps": 30}
    expected = trained(env_id, vectorization="sync", eval_episodes=5, **options)
    for count in (1, 3):
        run = trained(env_id, num_workers=count, eval_episodes=5, **options)
        assert np.array_equal(weights(run.policy), weights(expected.policy))
        assert run.evaluation == expected.evaluation


@pytest.mark.parametrize(("optimizer", "updates"), [("adam", 6), ("natural", 3)])
def test_the_torch_actor_follows_its_weights_into_workers(optimizer, updates):
    """Workers round differently, as their batches are smaller, and natural steps magnify that."""
    options = {"engine": "torch", "optimizer": optimizer, "num_envs": 4, "num_steps": 256}
    options["total_timesteps"] = updates * 1024
    runs = [trained("Pendulum-v1", vectorization=path, **options) for path in ("sync", "workers")]
    np.testing.assert_allclose(*(weights(run.policy) for run in runs), rtol=1e-3, atol=1e-4)


def test_call_and_set_attr_reach_the_envs_in_the_workers():
    parent = os.getpid()

    def make():
        assert os.getpid() != parent
        return probe()

    run = trainer(make, num_envs=5, num_workers=3, num_steps=3, total_timesteps=45, eval_episodes=2)
    processes = set(run.envs.call("process_id"))
    assert len(processes) == 3
    with pytest.raises(AttributeError, match="absent"):
        run.envs.call("absent")
    returns = []
    for report, rewards in zip(run, [[1, 2, 3, 4, 5], 10, None], strict=True):
        returns.append(report.episodic_return)
        run.envs.set_attr("reward", rewards)
        assert run.envs.get_attr("total_steps") == (report.steps // 5,) * 5
    assert returns == [6, 9, 30]
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_new_interpreters_load_no_torch_and_map_nothing_from_dev_shm(monkeypatch):
    monkeypatch.setattr(forking, "fork_obstacle", lambda **_: "CUDA is in use")
    with trainer(probe, num_workers=1) as run:
        run.collector.collect()
        maps = Path(f"/proc/{run.envs.call('process_id')[0]}/maps").read_text()
    assert "memfd:vecpg" in maps
    assert "libtorch" not in maps and "/dev/shm" not in maps


@pytest.mark.parametrize("start", ["", NO_FORK], ids=["fork", "no fork"])
def test_a_script_needs_no_main_guard(start):
    Path("script.py").write_text(start + USER_SCRIPT)
    result = python("script.py")
    assert (result.stdout, result.stderr) == ("7.0\n7.0\n", "")


def test_an_env_defined_in_a_notebook():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=ENVIRONMENT)
    printed = []
    try:
        reply = client.execute_interactive(
            USER_SCRIPT,
            timeout=240,
            output_hook=lambda m: printed.append(m["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(printed) == "7.0\n7.0\n"


def test_closed_workers_say_so():
    with trainer(probe, num_workers=1) as run:
        envs = run.envs
    with pytest.raises(vecpg.InputError, match="closed"):
        envs.call("process_id")
