"""Policies with action masks, and with a recurrent memory."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALGOS, ENGINES, MODES, randomised, trained, trainer
from rich_envs import Gated, Recall, probe_as

import vecpg
from vecpg.policy.memory import Memory, state_size

SOURCES = {"info": 'info["action_mask"]', "observation": "observation[", "method": "action_masks()"}


@pytest.mark.parametrize("path", [*MODES, "workers"])
@pytest.mark.parametrize("where", SOURCES)
def test_masks_are_found_announced_and_obeyed(where, path, capsys):
    """The env itself fails on a forbidden action."""
    options = {"num_steps": 8, "total_timesteps": 3000, "eval_episodes": 8, "quiet": False}
    if path in MODES:
        options["autoreset"] = path
    else:
        options["num_workers"] = 2 if where == "info" else 0
    run = trained(partial(Gated, where, where != "method"), algo="ppo", **options)
    assert f"action masks from {SOURCES[where]}" in capsys.readouterr().out
    assert run.reports[0].episodic_return < run.evaluation == 0  # the return is minus the regret


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("algo", ALGOS)
def test_the_best_allowed_action_is_learned(algo, engine):
    run = trained(Gated, algo=algo, engine=engine, num_steps=8, total_timesteps=3000)
    policy, observation = vecpg.load(run.run_dir), np.float32([0])
    assert [policy.act(observation, mask=mask) for mask in ([1, 1, 1, 1], [1, 1, 0, 0])] == [3, 1]
    for mask, message in [(None, "pass mask="), ([0] * 4, "allows no action"), ([1], "each of")]:
        with pytest.raises(vecpg.InputError, match=message):
            policy.act(observation, mask=mask)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mask_that_allows_nothing_is_an_error(engine):
    with pytest.raises(vecpg.EnvError, match="env 0 gave a mask that allows no action"):
        trained(partial(Gated, blocks_at=2), engine=engine, total_timesteps=100)
    for mode in MODES:  # after the last step it is harmless
        run = trained(
            partial(Gated, blocks_at=3), engine=engine, total_timesteps=99, autoreset=mode
        )
        assert run.report.episodes_terminated >= 32


@pytest.mark.parametrize(
    ("memory", "algo", "sampling"),
    [
        ("gru", "reinforce", {"whole_episodes": True, "max_episode_steps": 4, "num_envs": 32}),
        ("lstm", "a2c", {"autoreset": "next-step", "num_steps": 10}),
        ("gru", "ppo", {"vectorization": "workers", "num_steps": 18, "memory_steps": 8}),
    ],
)
def test_a_cue_is_remembered(memory, algo, sampling):
    options = {"memory": memory, "algo": algo, "total_timesteps": 6000, "eval_episodes": 20}
    run = trained(partial(Recall, masked=algo != "a2c"), **options | sampling)
    assert run.evaluation == 1
    policy, mask = vecpg.load(run.run_dir), Recall.mask
    state = policy.new_state()
    for cue in (0, 1):
        state.reset()
        episode = [[2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]]
        actions = [policy.act(observation, state=state, mask=mask) for observation in episode]
        assert actions[-1] == cue
    with pytest.raises(vecpg.InputError, match="new_state"):
        policy.act([0, 0], mask=mask)


class StepCounter(torch.nn.Module):
    """A memory whose state is the number of observations in the episode so far."""

    def forward(self, inputs, states, steps):
        return states + 1, states + 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [2, 3, 7])
def test_a_timeout_bootstraps_from_the_memory_after_the_final_observation(mode, num_steps):
    """The final observation is the fourth, so its value is 40 and the target is 3 + 0.9 * 40."""
    options = {"memory": "gru", "memory_size": 1, "hidden_sizes": [], "gamma": 0.9}
    with trainer(
        partial(probe_as, "vector"), autoreset=mode, num_steps=num_steps, **options
    ) as run:
        run.policy.trunk.memory = StepCounter()
        torch.nn.init.constant_(run.policy.critic.head.weight, 10)
        targets = []
        for _ in range(3):
            buffer = run.collector.collect()
            targets += run.learner.estimate(buffer).targets[buffer.truncated].tolist()
    assert len(targets) >= 16
    np.testing.assert_allclose(targets, 39)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("mode", MODES[:2])
def test_learning_replays_the_memory_that_acting_had(memory, mode):
    options = {"algo": "ppo", "update_epochs": 1, "num_minibatches": 1, "norm_obs": False}
    options |= {"memory": memory, "autoreset": mode, "num_steps": 23, "memory_steps": 7}
    with trainer("CartPole-v1", max_episode_steps=12, clip_coef=1e-4, **options) as run:
        randomised(run.policy)
        run.collector.collect()
        assert run.learner.update(run.collector.collect()).clipfrac == 0
        buffer = run.collector.collect()
        buffer.observations[..., run.policy.observation_codec.state] = 0  # as if it had forgotten
        assert run.learner.update(buffer).clipfrac > 0.5


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize(("size", "batch", "steps"), [(1, 1, 2), (21, 7, 5), (64, 8, 32)])
def test_the_compiled_recurrence_equals_torchs_cells(kind, size, batch, steps):
    torch.manual_seed(0)
    memory, rows = randomised(Memory(kind, 3, size)), batch * steps
    inputs, grads = torch.randn(rows, 3, requires_grad=True), torch.randn(rows, size)
    states = torch.randn(rows, state_size(kind, size)) * (torch.rand(rows, 1) < 0.8)

    def with_gradients(outputs):
        return [outputs, *torch.autograd.grad(outputs, [inputs, *memory.parameters()], grads)]

    compiled = with_gradients(memory(inputs, states, steps)[0])
    reference = with_gradients(memory.step_by_step(inputs, states, steps))
    torch.testing.assert_close(compiled, reference, atol=3e-4, rtol=1e-4)


def test_a_policy_without_memory_ignores_its_empty_state():
    spaces = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(5)
    policy, batch = randomised(vecpg.Policy(*spaces)), np.linspace(-1, 1, 8).reshape(4, 2)
    twin, state = copy.deepcopy(policy), policy.new_state(3)
    assert np.array_equal(policy.act(batch, state=state), twin.act(batch))
    assert np.array_equal(policy.sample(batch, state=state).actions, twin.sample(batch).actions)
