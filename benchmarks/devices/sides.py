"""Each side's microseconds per env step, by phase, for one shape of PPO on one device."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

import vecpg
from benchmarks.devices import eager
from benchmarks.harness import scratch_trainer
from benchmarks.workloads import Workload
from vecpg.envs.builtin.tensor_cartpole import TensorCartPole
from vecpg.system.machine import usable_cores

STEPS, EPOCHS, MINIBATCHES = 32, 4, 4
# Updates alone. By name: the spaces, the envs, the steps, the epochs and the minibatches.
UPDATES = {
    "HalfCheetah-sized MLP": (Box(-9, 9, (17,)), Box(-1, 1, (6,)), 1, 2048, 10, 32),
    "Atari-sized CNN": (Box(0, 255, (4, 84, 84), np.uint8), Discrete(6), 8, 128, 4, 4),
}

Phases = dict[str, float]


def timed(device: str, samples: int, **phases: Callable[[], Any]) -> Phases:
    """Run the phases in turn for a second, after enough rounds to record any graphs."""
    for _ in range(1 if device == "cpu" else 5):
        for phase in phases.values():
            phase()
    seconds, rounds = dict.fromkeys(phases, 0.0), 0
    while sum(seconds.values()) < 1:
        for name, phase in phases.items():
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            phase()
            torch.get_device_module(device).synchronize()
            seconds[name] += time.perf_counter() - started
        rounds += 1
    return {name: 1e6 * own / (rounds * samples) for name, own in seconds.items()}


def with_vecpg(device: str, width: int, envs: int, graphs: bool = False) -> Phases:
    """On the CPU it samples from CartPole's compiled twin, and on a GPU from its tensor form."""
    shape = {"num_envs": envs, "num_steps": STEPS, "hidden_sizes": [width] * 2}
    shape |= {"update_epochs": EPOCHS, "num_minibatches": MINIBATCHES}
    env = "CartPole-v1" if device == "cpu" else "vecpg/TensorCartPole-v0"
    with scratch_trainer(env, algo="ppo", device=device, cuda_graphs=graphs, **shape) as run:
        phases = {
            "collect": run.collector.collect,
            "update": lambda: run.learner.update(run.buffer),
        }
        return timed(device, envs * STEPS, **phases)


def with_eager(device: str, width: int, envs: int) -> Phases:
    agent, env = eager.Agent((4,), width, 2, False).to(device), TensorCartPole(envs, device=device)
    adam, latest = torch.optim.Adam(agent.parameters()), [env.reset(seed=0)[0], None]

    def collect() -> None:
        latest[:] = eager.collect(agent, env, latest[0], STEPS)

    def update() -> None:
        eager.update(agent, adam, latest[1], EPOCHS, MINIBATCHES)

    return timed(device, envs * STEPS, collect=collect, update=update)


def with_sb3(device: str, width: int, envs: int) -> Phases:
    from benchmarks.sides.with_sb3 import run

    shape, rollouts = (envs, STEPS, EPOCHS, MINIBATCHES), max(256 // envs, 1)
    workload = Workload("CartPole-v1", shape, "sync", rollouts, 0, 0, width=width, device=device)
    seconds = run(workload, usable_cores(), False)["seconds_by_phase"]
    return {name: 1e6 * seconds[name] / workload.steps for name in ("collect", "update")}


def update_of_vecpg(name: str, device: str, graphs: bool = False) -> float:
    """From a rollout on the host, so with its upload, its values and its advantages."""
    observations, actions, envs, steps, epochs, minibatches = UPDATES[name]
    policy = vecpg.Policy(observations, actions, hidden_sizes=() if "CNN" in name else (64, 64))
    options = {"update_epochs": epochs, "num_minibatches": minibatches, "cuda_graphs": graphs}
    learner = vecpg.Learner(policy, algo="ppo", device=device, **options)
    buffer, rng = vecpg.RolloutBuffer.for_policy(policy, steps, envs), np.random.default_rng(0)
    for _ in range(steps):
        seen = np.stack([observations.sample() for _ in range(envs)])
        buffer.add(seen, policy.sample(seen), rng.random(envs), [0] * envs, [0] * envs, seen)
    return timed(device, envs * steps, update=lambda: learner.update(buffer))["update"]


def update_of_eager(name: str, device: str) -> float:
    observations, actions, envs, steps, epochs, minibatches = UPDATES[name]
    agent = eager.Agent(observations.shape, 64, 6, isinstance(actions, Box)).to(device)
    seen = torch.tensor(np.stack([observations.sample() for _ in range(envs * steps)])).to(device)
    with torch.no_grad():
        distribution, values = agent(seen)
        drawn = distribution.sample()
        batch = [seen, drawn, distribution.log_prob(drawn), torch.randn_like(values), values + 1]
    adam = torch.optim.Adam(agent.parameters(), 3e-4)
    phase = {"update": lambda: eager.update(agent, adam, batch, epochs, minibatches)}
    return timed(device, envs * steps, **phase)["update"]
