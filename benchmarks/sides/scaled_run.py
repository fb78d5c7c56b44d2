"""A short PPO run on CartPole, with its speed and its memory in bytes."""

import json
import resource
import sys
from typing import Any

import psutil

from benchmarks.harness import scratch_trainer

_PPO = {"algo": "ppo", "update_epochs": 4, "num_minibatches": 4, "eval_episodes": 0}
_TINY = {"num_envs": 4, "num_steps": 16, "total_timesteps": 64}
_ROLLOUT_ARRAYS = (
    "observations",
    "actions",
    "log_probs",
    "rewards",
    "terminated",
    "truncated",
    "valid",
)


def run(options: dict[str, Any]) -> dict[str, float]:
    with scratch_trainer("CartPole-v1", **options | _PPO | _TINY) as trainer:
        list(trainer)  # imports everything
    process = psutil.Process()
    after_imports = process.memory_info().rss
    in_workers = 0
    with scratch_trainer("CartPole-v1", **options | _PPO) as trainer:
        for report in trainer:
            if report.steps >= options["total_timesteps"]:
                in_workers = sum(child.memory_full_info().uss for child in process.children())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":
        peak *= 1024  # from KiB
    return {
        "steps_per_second": trainer.summary["steps_per_second"],
        "peak": peak + in_workers,
        "beyond_imports": peak - after_imports,
        "rollout": sum(getattr(trainer.buffer, name).nbytes for name in _ROLLOUT_ARRAYS),
    }


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
