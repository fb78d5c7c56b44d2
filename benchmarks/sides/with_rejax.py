"""A workload under Rejax. It runs in Rejax's own environment, so it must not import vecpg."""

import json
import os
import sys
import time
from typing import Any

from benchmarks.workloads import Workload


def run(workload: Workload, threads: int) -> dict[str, Any]:
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this, as it loads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import jax
    from rejax import PPO

    envs, steps, epochs, minibatches = workload.shape
    algorithm = PPO.create(
        env=workload.env_id,
        total_timesteps=workload.steps,
        eval_freq=workload.steps,
        skip_initial_evaluation=True,
        num_envs=envs,
        num_steps=steps,
        num_epochs=epochs,
        num_minibatches=minibatches,
        learning_rate=workload.learning_rate,
        gamma=workload.gamma,
        ent_coef=0.0,
        max_grad_norm=0.5,
        agent_kwargs={
            "hidden_layer_sizes": [workload.width] * 2,
            "activation": workload.activation,
        },
    ).replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.train).lower(key).compile()
    started = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    seconds = time.perf_counter() - started
    return {"steps_per_second": int(state.global_step) / seconds, "seconds": seconds}


if __name__ == "__main__":
    workload, settings = json.loads(sys.argv[1])
    print(json.dumps(run(Workload(*workload), **settings)))
