"""Each side's microseconds per env step, by phase, for one shape of PPO on one device.

All sides are warmed up and timed by `time_phases`, and the peers get their best thread count.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, flatdim

import vecpg
from benchmarks.devices import eager
from benchmarks.harness import at_each_thread_count, scratch_trainer
from benchmarks.sides.with_vecpg import options_for
from benchmarks.workloads import Workload
from vecpg.envs.builtin.tensor_cartpole import TensorCartPole

STEPS, EPOCHS, MINIBATCHES = 32, 4, 4
MIN_SECONDS = 1.0  # of each measurement

Phases = dict[str, float]  # microseconds per env step


class Update(NamedTuple):
    """An update that is timed by itself, on random data."""

    observation_space: Box
    action_space: Box | Discrete
    envs: int
    steps: int
    epochs: int
    minibatches: int


UPDATES = {
    "HalfCheetah-sized MLP": Update(Box(-9, 9, (17,)), Box(-1, 1, (6,)), 1, 2048, 10, 32),
    "Atari-sized CNN": Update(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6), 8, 128, 4, 4),
}


def time_phases(device: str, samples: int, **phases: Callable[[], object]) -> Phases:
    """Run the phases in turn for `MIN_SECONDS`, after enough rounds to record any CUDA graphs."""
    for _ in range(1 if device == "cpu" else 5):
        for phase in phases.values():
            phase()
    synchronize = torch.get_device_module(device).synchronize
    seconds, rounds = dict.fromkeys(phases, 0.0), 0
    while sum(seconds.values()) < MIN_SECONDS:
        for name, phase in phases.items():
            synchronize()
            started = time.perf_counter()
            phase()
            synchronize()
            seconds[name] += time.perf_counter() - started
        rounds += 1
    return {name: 1e6 * total / (rounds * samples) for name, total in seconds.items()}


def time_peer(device: str, samples: int, **phases: Callable[[], object]) -> Phases:
    """As `time_phases`, at the fastest of torch's thread counts."""
    results = at_each_thread_count(partial(time_phases, device, samples, **phases))
    return min(results, key=lambda result: sum(result.values()))


def cartpole_workload(device: str, width: int, envs: int) -> Workload:
    shape = envs, STEPS, EPOCHS, MINIBATCHES
    return Workload(
        "CartPole-v1", shape, "auto", 1, 0, 0, engine="auto", width=width, device=device
    )


def with_vecpg(device: str, width: int, envs: int, graphs: bool = False) -> Phases:
    """Sample from CartPole's compiled twin on the CPU, and from its tensor form on a GPU."""
    env_id = "CartPole-v1" if device == "cpu" else "vecpg/TensorCartPole-v0"
    options = options_for(cartpole_workload(device, width, envs))
    del options["total_timesteps"]  # so that `auto` samples as it would in a long run
    with scratch_trainer(env_id, cuda_graphs=graphs, **options) as trainer:
        update = partial(trainer.learner.update, trainer.buffer)
        return time_phases(device, envs * STEPS, collect=trainer.collector.collect, update=update)


def with_eager(device: str, width: int, envs: int) -> Phases:
    """Sample from CartPole's tensor form."""
    agent = eager.Agent((4,), width, outputs=2, continuous=False).to(device)
    optimiser = torch.optim.Adam(agent.parameters())
    env = TensorCartPole(envs, device=device)
    observation, _ = env.reset(seed=0)
    batches: list[eager.Batch] = []

    def collect() -> None:
        nonlocal observation
        observation, batch = eager.collect(agent, env, observation, STEPS)
        batches.append(batch)

    def update() -> None:
        eager.update(agent, optimiser, batches.pop(), EPOCHS, MINIBATCHES)

    return time_peer(device, envs * STEPS, collect=collect, update=update)


def with_sb3(device: str, width: int, envs: int) -> Phases:
    """Sample from gymnasium's CartPole."""
    from stable_baselines3.common.callbacks import CallbackList

    from benchmarks.sides.with_sb3 import make_envs, make_model

    workload = cartpole_workload(device, width, envs)
    vec_env = make_envs(workload)
    model = make_model(workload, vec_env)
    no_callbacks = CallbackList([])
    no_callbacks.init_callback(model)
    collect = partial(model.collect_rollouts, vec_env, no_callbacks, model.rollout_buffer, STEPS)
    return time_peer(device, envs * STEPS, collect=collect, update=model.train)


def update_of_vecpg(job: Update, device: str, graphs: bool = False) -> float:
    """Microseconds per sample. They include the upload, the values and the advantages."""
    is_image = len(job.observation_space.shape) == 3
    hidden_sizes = () if is_image else (64, 64)
    policy = vecpg.Policy(job.observation_space, job.action_space, hidden_sizes=hidden_sizes)
    options = {"update_epochs": job.epochs, "num_minibatches": job.minibatches}
    learner = vecpg.Learner(policy, algo="ppo", device=device, cuda_graphs=graphs, **options)
    buffer = vecpg.RolloutBuffer.for_policy(policy, job.steps, job.envs)
    rng, no_ends = np.random.default_rng(0), np.zeros(job.envs, bool)
    for _ in range(job.steps):
        observations = np.stack([job.observation_space.sample() for _ in range(job.envs)])
        sample, rewards = policy.sample(observations), rng.random(job.envs)
        buffer.add(observations, sample, rewards, no_ends, no_ends, observations)
    with closing(learner):
        update = partial(learner.update, buffer)
        return time_phases(device, job.envs * job.steps, update=update)["update"]


def update_of_eager(job: Update, device: str) -> float:
    """Microseconds per sample, from a batch that is ready on the device."""
    space, samples = job.observation_space, job.envs * job.steps
    outputs, continuous = flatdim(job.action_space), isinstance(job.action_space, Box)
    agent = eager.Agent(space.shape, 64, outputs, continuous).to(device)
    observations = torch.tensor(np.stack([space.sample() for _ in range(samples)])).to(device)
    with torch.no_grad():
        distribution, values = agent(observations)
        actions = distribution.sample()
        log_probs = distribution.log_prob(actions)
    batch = eager.Batch(observations, actions, log_probs, torch.randn_like(values), values + 1)
    optimiser = torch.optim.Adam(agent.parameters(), 3e-4)
    update = partial(eager.update, agent, optimiser, batch, job.epochs, job.minibatches)
    return time_peer(device, samples, update=update)["update"]
