"""A workload under vecpg."""

import json
import sys
from typing import Any

from benchmarks.harness import Result, scratch_trainer
from benchmarks.workloads import FEATURES, Workload


def options_for(workload: Workload) -> dict[str, Any]:
    envs, steps, epochs, minibatches = workload.shape
    return {
        "algo": workload.algo,
        "num_envs": envs,
        "num_steps": steps,
        "update_epochs": epochs,
        "num_minibatches" if workload.algo == "ppo" else "critic_minibatches": minibatches,
        "total_timesteps": workload.steps,
        "vectorization": workload.vectorization,
        "engine": workload.engine,
        "hidden_sizes": [workload.width] * 2,
        "activation": workload.activation,
        "learning_rate": workload.learning_rate,
        "critic_learning_rate": workload.learning_rate,
        "gamma": workload.gamma,
        "gae_lambda": 0.95,
        "ent_coef": 0.0,
        "initial_std": 1.0,
        "eval_episodes": 0,
        # What the peers do not do by default.
        **dict.fromkeys(("preset", "norm_obs", "norm_reward", "anneal_lr"), False),
        "device": workload.device,
        **FEATURES[workload.feature],
    }


def run(workload: Workload, **overrides: Any) -> Result:
    with scratch_trainer(workload.env_id, **options_for(workload) | overrides) as trainer:
        returns = [report.episodic_return for report in trainer]
    first_return = next((value for value in returns if value is not None), None)
    return trainer.summary | {"first_return": first_return}


if __name__ == "__main__":
    workload, settings = json.loads(sys.argv[1])
    print(json.dumps(run(Workload(*workload), **settings)))
