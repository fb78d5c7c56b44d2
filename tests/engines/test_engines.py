"""The compiled engine against the torch engine, and the torch engine against textbook losses."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import ENGINES, python, randomised, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, Normal

import vecpg
from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.engines.compiled.engine import CompiledEngine
from vecpg.engines.interface import POLICY_LOSS, Batch, Objective
from vecpg.engines.torch.engine import TorchEngine


def make_policy(features, hidden, activation, outputs, action_kind, seed=0):
    actions = {
        "continuous": Box(-2, 3, (outputs,)),
        "discrete": Discrete(outputs),
        "mixed": Dict(a=Box(0, 1, (outputs,)), b=MultiDiscrete([3, outputs]), c=MultiBinary(2)),
    }[action_kind]
    policy = vecpg.Policy(
        Box(-9, 9, (features,)), actions, hidden_sizes=hidden, activation=activation
    )
    policy.observation_normaliser.mean_scale_limit[:] = torch.tensor([[0.3], [1.5], [2.5]])
    return randomised(policy, seed)


policies = st.builds(
    make_policy,
    st.sampled_from([1, 3, 16, 21]),
    st.lists(st.sampled_from([1, 7, 16, 33, 64, 100, 128]), max_size=3),
    st.sampled_from(["tanh", "relu"]),
    st.sampled_from([1, 2, 5, 19]),
    st.sampled_from(["continuous", "discrete", "mixed"]),
    st.integers(0, 99),
)
objectives = st.builds(
    Objective,
    st.sampled_from([0.2, np.inf]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from([0.1, 1e6]),
)
sizes = st.sampled_from([1, 2, 3, 17, 64, 65, 151])


def engines(policy, cores=2):
    """Each engine with its own copy of the policy: the compiled one, then torch's."""
    twin = copy.deepcopy(policy)
    return (policy, CompiledEngine(policy, cores)), (twin, TorchEngine(twin, cores, "cpu"))


def make_batch(policy, size):
    rng = np.random.default_rng(size)
    observations = rng.normal(size=(size, *policy.observation_space.shape)).astype(np.float32)
    sample = policy.sample(observations)
    noise, advantages, targets = rng.normal(size=(3, size)).astype(np.float32)
    old_log_probs, valid = sample.log_probs + 0.3 * noise, np.ones(size, bool)
    return Batch(observations, sample.raw_actions, old_log_probs, advantages, targets, valid)


def plan(size, epochs=1, minibatches=1, learning_rate=0.0):
    rows = np.arange(size, dtype=np.int32)
    return next(MinibatchPlanner(0).plans(rows, epochs, minibatches, learning_rate))


def gradient(policy):
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in policy.parameters()])


@settings(max_examples=60)
@given(policies, sizes)
def test_samples_and_values_agree(policy, size):
    batch, results = make_batch(policy, size), []
    for _, engine in engines(policy):
        buffer = vecpg.RolloutBuffer(1, size, policy.observation_space, policy.action_space)
        buffer.observations[0] = batch.observations
        buffer.action_codec.draw_noise(np.random.default_rng(0), buffer.actions)
        rollout, values = buffer.slice_for(slice(0, size)), np.zeros(size, np.float32)
        assert engine.actor.bind(rollout)(0)
        engine.values(batch.observations, plan(size).rows, values)
        results.append((buffer.actions, buffer.log_probs, rollout.env_actions, values))
    for compiled, reference in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, reference, rtol=2e-5, atol=2e-5)


@settings(max_examples=80)
@given(policies, sizes, objectives)
def test_gradients_and_totals_agree(policy, size, objective):
    batch, results = make_batch(policy, size), []
    objective = objective._replace(max_grad_norm=1e9)  # torch clips `grad` in place
    for trained, engine in engines(policy):
        totals = engine.train(batch, objective, plan(size), plan(size))
        results.append((totals / size, gradient(trained)))
    for compiled, reference in zip(*results, strict=True):
        np.testing.assert_allclose(
            compiled, reference, rtol=1e-3, atol=2e-5 * abs(reference).max() + 1e-6
        )


@settings(max_examples=40)
@given(policies, sizes, objectives)
def test_updates_agree(policy, size, objective):
    batch, steps = make_batch(policy, size), plan(size, 2, 3, 1e-3)
    start, results = weights(policy), []
    for trained, engine in engines(policy):
        engine.train(batch, objective, steps, steps)
        results.append(weights(trained) - start)
    assert abs(results[1]).max() > 5e-4
    # Adam blows a saturated unit's tiny gradient up to a full step, and its rounding error with it.
    np.testing.assert_allclose(*results, atol=2e-4)
    assert np.isclose(*results, atol=2e-5).mean() > 0.95


@pytest.mark.parametrize("action_kind", ["continuous", "discrete"])
@pytest.mark.parametrize("cores", [1, 2, 3, 8])
def test_large_minibatches_agree_when_split_over_threads(action_kind, cores):
    policy = make_policy(11, [256, 130], "tanh", 3, action_kind)
    batch, steps, results = make_batch(policy, 12001), plan(12001, 1, 2, 1e-3), []
    for trained, engine in engines(policy, cores):
        values = np.zeros(12001, np.float32)
        totals = engine.train(batch, Objective(0.2, 0.01, 1e9), steps, steps)
        engine.values(batch.observations, steps.rows, values)
        exp_avg = engine.moments()[trained.critic.head.weight].mean  # shows the gradient's scale
        results.append((totals / 12001, weights(trained), values, exp_avg))
    for compiled, reference in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, reference, atol=1e-4)


@pytest.mark.parametrize("action_kind", ["continuous", "discrete"])
@pytest.mark.parametrize("clip_coef", [0.2, np.inf])
def test_the_gradient_is_that_of_the_textbook_loss(action_kind, clip_coef):
    policy = make_policy(3, [8], "tanh", 4, action_kind)
    batch, textbook = make_batch(policy, 50), copy.deepcopy(policy)
    observations, actions, old_log_probs, advantages, targets = map(torch.from_numpy, batch[:5])
    features = ((observations - 0.3) * 1.5).clamp(-2.5, 2.5)
    outputs = textbook.actor(features)
    if action_kind == "discrete":
        distribution, actions = Categorical(logits=outputs), actions[:, 0]
    else:
        distribution = Independent(Normal(outputs, textbook.actor.log_std.exp()), 1)
    log_probs = distribution.log_prob(actions)
    if clip_coef == np.inf:  # one step on fresh samples
        batch = batch._replace(log_probs=log_probs.detach().numpy())
        gain = advantages * log_probs
    else:
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
    errors = textbook.critic(features)[:, 0] - targets
    (-gain - 0.1 * distribution.entropy() + 0.5 * errors**2).mean().backward()

    for trained, engine in engines(policy):
        totals = engine.train(batch, Objective(clip_coef, 0.1, 1e9), plan(50), plan(50))
        np.testing.assert_allclose(gradient(trained), gradient(textbook), atol=1e-5)
        assert totals[POLICY_LOSS] == pytest.approx(-gain.sum().item(), abs=1e-3)


def test_frozen_parameters_do_not_count_in_the_gradients_norm():
    policy = make_policy(3, [8], "tanh", 4, "discrete")
    policy.actor.layers[0].requires_grad_(False)
    batch = make_batch(policy, 50)
    for trained, engine in engines(policy):
        engine.train(batch, Objective(0.2, 0.0, 0.01), plan(50), plan(50))
        moments = engine.moments()
        exp_avg = [moments[parameter].mean.ravel() for parameter in trained.actor.head.parameters()]
        # After one step it is a tenth of the clipped gradient.
        assert np.linalg.norm(np.concatenate(exp_avg)) == pytest.approx(0.001, rel=1e-3)


def test_extreme_logits_stay_finite():
    policy = make_policy(2, [], "tanh", 3, "discrete")
    with torch.no_grad():
        policy.actor.layers[0].bias[:] = torch.tensor([-500.0, 800, 0])
    batch = make_batch(policy, 20)
    for trained, engine in engines(policy):
        engine.train(batch, Objective(0.2, 0.1, 1e9), plan(20), plan(20))
        np.testing.assert_allclose(trained.actor.layers[0].bias.grad, 0, atol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_sampled_actions_follow_the_probabilities(engine):
    policy, probs = vecpg.Policy(Box(0, 1, (1,)), Discrete(4)), [0.1, 0.6, 1e-20, 0.3]
    actor = vecpg.Learner(policy, engine=engine).actor
    with torch.no_grad():  # after the engine was made: there is one set of weights
        policy.actor.layers[-1].bias[:] = torch.tensor(probs).log()
    buffer = vecpg.RolloutBuffer(1, 1000, policy.observation_space, policy.action_space)
    buffer.actions[0, :, 0] = (np.arange(1000) + 0.5) / 1000
    actor.bind(buffer.slice_for(slice(0, 1000)))(0)
    assert np.bincount(buffer.actions.astype(int).ravel()).tolist() == [100, 600, 0, 300]


def test_new_shapes_compile_nothing():
    code = "import vecpg; vecpg.train('Acrobot-v1', total_timesteps=500, eval_episodes=0, {})"
    assert python("-c", code.format("")).returncode == 0
    result = python("-c", code.format("hidden_sizes=[9, 50, 3], activation='relu', num_envs=3"))
    assert (result.returncode, result.stderr) == (0, "")
