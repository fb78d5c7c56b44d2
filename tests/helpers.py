import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from hypothesis import settings

import vecpg

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
MODES = ["same-step", "next-step", "disabled"]
ALGOS = ["reinforce", "a2c", "ppo"]
ENGINES = ["compiled", "torch"]
QUIET = {"quiet": True, "eval_episodes": 0, "curves": False}


def examples(count):
    """Hypothesis settings. VECPG_TEST_EFFORT=100 tries a hundred times as many examples."""
    return settings(max_examples=count * int(os.environ.get("VECPG_TEST_EFFORT", 1)))


def train(env, **options):
    return vecpg.train(env, **QUIET | options)


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def trainer(env, **options):
    return vecpg.Trainer(env, **QUIET | options)


def trained(env, **options):
    run = trainer(env, **options)
    run.reports = list(run)
    return run


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        **{"capture_output": True, "text": True, "env": ENVIRONMENT, "timeout": 240} | options,
    )


def weights(policy):
    tensors = [
        *policy.parameters(),
        policy.observation_normaliser.moments,
        policy.value_normaliser.moments,
    ]
    return np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])


def randomised(policy, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in policy.parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.dim() == 2 else 0.3
            parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))
    return policy


def freeze_probe_critic(policy, offset=0.0):
    """V = 10, 20, 30, 40 for step counts 0 to 3, through a normaliser that is not the identity."""
    head = policy.critic.layers[-1]
    with torch.no_grad():
        policy.observation_normaliser.mean_scale_limit[:, 0] = torch.tensor([offset + 1, 0.5, 10])
        head.weight[0, 0], head.bias[0] = 20, 20
    return policy


def probe_rollouts(env, rollouts=1, offset=0.0, **options):
    """Collect with the product, and return env 0's valid (observation, reward, return) rows."""
    options = {"algo": "reinforce", "num_steps": 6, "gamma": 0.9, "hidden_sizes": []} | options
    with trainer(env, **options) as run:
        freeze_probe_critic(run.policy, offset)
        rows = []
        for _ in range(rollouts):
            buffer = run.collector.collect()
            table = np.stack(
                [
                    buffer.observations[:-1, :, 0],
                    buffer.rewards,
                    run.learner.estimate(buffer).targets,
                ]
            )
            assert (table[:, buffer.valid[:, 0]] == table[:, buffer.valid[:, 0], :1]).all()
            rows += table[:, buffer.valid[:, 0], 0].T.tolist()
    return np.array(rows)
