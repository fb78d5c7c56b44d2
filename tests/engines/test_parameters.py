"""The policy's parameters behave as any torch module's, under both engines."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ENGINES, randomised, trained, trainer, weights
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import vecpg

SHORT = {"algo": "ppo", "update_epochs": 2, "num_steps": 8, "total_timesteps": 640}


def snapshot(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def moved(module, before):
    """The names of the parameters that differ from a snapshot."""
    return {name for name, now in module.named_parameters() if not now.equal(before[name])}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("frozen", ["actor.layers.1.weight", "actor.log_std", "critic", "actor"])
def test_a_parameter_stays_while_it_is_frozen(engine, frozen):
    run, changes = trainer("Pendulum-v1", engine=engine, **SHORT), []
    parameters = dict(randomised(run.policy).named_parameters())
    chosen = {name for name in parameters if name.startswith(frozen)}

    def freeze(is_frozen):
        for name in chosen:
            parameters[name].requires_grad_(not is_frozen)
        return snapshot(run.policy)

    before = freeze(True)
    for _, is_frozen in zip(run, [False, True, True, False, False], strict=True):
        changes.append(moved(run.policy, before))
        before = freeze(is_frozen)
    others, everything = parameters.keys() - chosen, set(parameters)
    assert changes == [others, everything, others, others, everything]


def test_an_encoder_that_starts_frozen_learns_once_it_is_thawed():
    encoder = nn.Linear(6, 8).requires_grad_(False)
    before, changes = snapshot(encoder), []
    for _ in trainer("Acrobot-v1", encoder=encoder, num_steps=8, total_timesteps=384):
        changes.append(moved(encoder, before))
        encoder.requires_grad_(True)
    assert changes == [set(), {"weight", "bias"}, {"weight", "bias"}]


def test_parameters_can_be_flattened_and_set_mid_run():
    run = trainer("Pendulum-v1", hidden_sizes=[20, 20], **SHORT)
    for _ in run:
        vector = parameters_to_vector(run.policy.parameters()).detach().clone()
        vector_to_parameters(vector, run.policy.parameters())
    expected = trained("Pendulum-v1", hidden_sizes=[20, 20], **SHORT).policy
    assert np.array_equal(weights(run.policy), weights(expected))


def test_parameters_are_contiguous_around_each_call_in_a_users_loop():
    envs = gym.make_vec("CartPole-v1", 4)
    policy = vecpg.Policy(envs.single_observation_space, envs.single_action_space)
    learner, buffer = vecpg.Learner(policy), vecpg.RolloutBuffer.for_policy(policy, 8, 4)
    collector = vecpg.Collector(envs, learner.actor, buffer)
    for call in (
        collector.collect,
        lambda: learner.estimate(buffer),
        lambda: learner.update(buffer),
    ):
        call()
        assert all(parameter.is_contiguous() for parameter in policy.parameters())
    with torch.no_grad():
        policy.actor.layers[1].weight.zero_()
        policy.actor.layers[1].bias.zero_()
        policy.actor.head.bias.zero_()
    np.testing.assert_allclose(collector.collect().log_probs, np.log(0.5), atol=1e-6)
