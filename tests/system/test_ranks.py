"""Several ranks under torchrun, on gloo. This file is also the script that they run."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import ALGOS, ENGINES, ENVIRONMENT, python, trained, weights

import vecpg
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.system.distributed import SINGLE_PROCESS, join_process_group

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs gloo and signals")


def weights_and_losses(algo, engine, columns, process_group):
    """After two updates on these columns of a made-up rollout, in which many rows are invalid."""
    policy, rng = vecpg.Policy(Box(-9, 9, (3,)), Box(-1, 1, (2,))), np.random.default_rng(0)
    one_minibatch = {"num_minibatches" if algo == "ppo" else "critic_minibatches": 1}
    # The defaults follow the size of all ranks' rollouts together.
    options = {"num_envs": 8 // process_group.size, **one_minibatch}
    learner = vecpg.Learner(
        policy, algo=algo, engine=engine, process_group=process_group, cores=1, **options
    )
    buffer = vecpg.RolloutBuffer.for_policy(policy, 6, columns.stop - columns.start)
    for _ in range(2):
        buffer.observations[...] = rng.normal(np.arange(8)[:, None], 2, (7, 8, 3))[:, columns]
        buffer.actions[...] = rng.normal(size=(6, 8, 2))[:, columns]
        buffer.rewards[...] = rng.normal(np.arange(8), 1, (6, 8))[:, columns]
        buffer.valid[...] = (rng.random((6, 8)) < np.linspace(0.2, 1, 8))[:, columns]
        buffer.log_probs[...] = -2.8
        buffer.terminated[...] = buffer.valid
        losses = learner.update(buffer)
    return [*weights(policy), *(loss for loss in losses if loss is not None)]


def std_after_unbounded_actions(size, process_group):
    policy = vecpg.Policy(Box(-9, 9, (3,)), Box(0, np.inf, (1,)))
    buffer = vecpg.RolloutBuffer.for_policy(policy, 2, 4)
    buffer.actions[...], buffer.valid[...], buffer.terminated[...] = size, True, True
    vecpg.Learner(policy, process_group=process_group, cores=1).update(buffer)
    return policy.actor.log_std.exp().item()


def run_as_a_rank():
    process_group, results = join_process_group(), {}
    columns = slice(4 * process_group.rank, 4 * process_group.rank + 4)
    for algo in ALGOS:
        for engine in ENGINES:
            results[f"{algo} {engine}"] = weights_and_losses(algo, engine, columns, process_group)
    options = {"num_envs": 8, "autoreset": "next-step", "eval_every": 30_000, "eval_episodes": 4}
    for total in (40_000, 90_000):
        run = trained("CartPole-v1", run_dir="run", resume=True, total_timesteps=total, **options)
    results |= {"run": weights(run.policy), "observations": run.buffer.observations[-1].ravel()}
    results["std"] = std_after_unbounded_actions([10, 70][process_group.rank], process_group)
    np.savez(f"rank-{process_group.rank}.npz", **results)


def test_two_ranks_make_one_update_and_one_run():
    result = python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, __file__)
    assert result.returncode == 0, result.stderr
    first, second = (dict(np.load(f"rank-{rank}.npz")) for rank in range(2))
    assert not np.array_equal(first.pop("observations"), second["observations"])
    assert first.pop("std") == second["std"] == pytest.approx(0.2 * np.sqrt((10**2 + 70**2) / 2))
    for name in first:
        assert np.array_equal(first[name], second[name]), name
        if name != "run":
            expected = weights_and_losses(*name.split(), slice(0, 8), SINGLE_PROCESS)
            # Solving with the Fisher matrix magnifies the rounding of sums in another order.
            atol = 3e-5 if name.startswith("ppo") else 1e-4
            np.testing.assert_allclose(first[name], expected, atol=atol, rtol=1e-5, err_msg=name)
    without_other_rank = weights_and_losses("ppo", "torch", slice(0, 4), SINGLE_PROCESS)
    assert not np.allclose(first["ppo torch"], without_other_rank, atol=1e-3)
    summary, log = read_summary(Path("run")), read_metrics(Path("run"))
    assert 90_000 <= summary["steps"] <= 92_048
    assert summary["ranks"] == 2
    assert summary["eval_return"] > 300
    assert [line["steps"] for line in log] == sorted({line["steps"] for line in log})


def test_torchrun_restarts_a_job_that_lost_a_rank():
    Path("script.py").write_text(
        "import os, vecpg\n"
        "options = dict(resume=True, checkpoint_seconds=0, curves=False, eval_episodes=0)\n"
        "options |= dict(total_timesteps=8192, num_steps=64)\n"
        "for report in (run := vecpg.Trainer(run_dir='run', **options)):\n"
        "    if run.rank and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os._exit(9)\n"
    )
    launcher = "-m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 1"
    result = python(*launcher.split(), "script.py")
    assert result.returncode == 0, result.stderr
    assert [line["steps"] for line in read_metrics(Path("run"))] == [2048, 4096, 6144, 8192]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_one_rank_is_lost_or_told_to_stop(signal_number):
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    arguments = "-m vecpg train --total-timesteps 1e12 --run-dir run --no-curves".split()
    first, second = (
        subprocess.Popen(
            [sys.executable, *arguments],
            env=ENVIRONMENT | master | {"RANK": rank, "WORLD_SIZE": "2"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        while first.poll() is None and not read_metrics(Path("run")):
            time.sleep(0.05)
        os.kill(second.pid, signal_number)
        errors = first.communicate(timeout=30)[1]
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    if signal_number == signal.SIGKILL:
        assert first.returncode == 1
        assert "rank 0 lost contact with another rank" in errors
    else:
        assert first.returncode == 143, errors
        with np.load("run/checkpoint.npz") as archive:
            saved = json.loads(str(archive["description"]))["run"]["report"]["steps"]
        assert saved == read_metrics(Path("run"))[-1]["steps"]


if __name__ == "__main__":
    run_as_a_rank()
