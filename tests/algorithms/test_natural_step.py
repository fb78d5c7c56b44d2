"""The natural step against the exact Fisher matrix, and the KL that updates really make."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import ENGINES, randomised, trained, weights
from torch.distributions import Categorical, Normal, kl_divergence

import vecpg
from vecpg.algorithms import kronecker
from vecpg.rollout.device_buffer import DeviceBuffer

ACTIONS = {
    "discrete": Discrete(3),
    "continuous": Box(-1, 1, (2,)),
    "bits": MultiBinary(3),
    "mixed": Tuple([MultiDiscrete([2, 4]), Box(-1, 1, (1,))]),
}
PATHS = [*ENGINES, "tensors"]


class Job:
    """A policy with random weights on a one-step task, whose reward is a function of the action."""

    def __init__(self, actions, path, rows=512, masked=False, features=3, hidden=(5,), **options):
        space = Box(-9, 9, (features,))
        policy = vecpg.Policy(space, actions, hidden_sizes=hidden, masked=masked)
        self.policy, self.rows, self.path = randomised(policy), rows, path
        engine = "compiled" if path == "compiled" else "torch"
        options = {"norm_obs": False, "ent_coef": 0.0, "min_std": 0.0, **options}
        self.learner = vecpg.Learner(policy, engine=engine, **options)
        self.rng = np.random.default_rng(0)

    def collect(self, pay=1.0):
        """The last row is filler."""
        policy, rows, rng = self.policy, self.rows, self.rng
        self.buffer = buffer = vecpg.RolloutBuffer.for_policy(policy, 1, rows)
        codec = policy.observation_codec
        features = rng.normal(size=(rows, codec.num_features)).cumsum(1) / 2  # correlated
        buffer.observations[0, :, : codec.num_features] = features
        if codec.mask_size:
            buffer.observations[:, :, codec.mask] = 1
            buffer.observations[0, ::2, codec.mask.start] = 0
        buffer.draw_noise(rng)
        inputs = policy.inputs(torch.from_numpy(buffer.observations[0]), (0.0, 1.0, np.inf))
        with torch.no_grad():
            actions, log_probs, _ = policy.sample_actions(inputs, torch.tensor(buffer.actions[0]))
        buffer.actions[0], buffer.log_probs[0] = actions, log_probs
        buffer.rewards[0] = pay * np.sin(buffer.actions[0].sum(1) + features[:, 0])
        buffer.terminated[:], buffer.truncated[:] = True, False
        buffer.valid[0] = np.arange(rows) < rows - 1
        self.observations = torch.tensor(buffer.observations[0, :-1])
        self.actions = actions[:-1]

    def update(self, progress=0.0):
        buffer = self.buffer
        if self.path == "tensors":
            buffer = DeviceBuffer(self.policy, 1, self.rows, "cpu").copied_from(buffer)
        return self.learner.update(buffer, progress)

    def distributions(self, actor):
        """One for each choice, and one for each continuous value."""
        codec, sizes = self.policy.observation_codec, self.policy.action_codec.choice_sizes
        outputs = actor(self.observations[:, : codec.num_features])
        logits, means = outputs[:, : sizes.sum()], outputs[:, sizes.sum() :]
        if codec.mask_size:
            logits = logits.masked_fill(self.observations[:, codec.mask] == 0, -np.inf)
        parts = [Categorical(logits=part) for part in logits.split(sizes.tolist(), 1) if len(sizes)]
        return parts + [Normal(mean, actor.log_std[i].exp()) for i, mean in enumerate(means.T)]

    def kl_from(self, old_actor):
        pairs = zip(*map(self.distributions, (old_actor, self.policy.actor)), strict=True)
        return sum(kl_divergence(*pair) for pair in pairs).mean().item()

    def scores(self):
        """∇log π of each sample, as [samples, weights], by autograd."""
        actor = copy.deepcopy(self.policy.actor)
        pairs = zip(self.distributions(actor), self.actions.T, strict=True)
        log_probs = sum(distribution.log_prob(action) for distribution, action in pairs)
        grads = torch.autograd.grad(
            log_probs, list(actor.parameters()), torch.eye(len(log_probs)), is_grads_batched=True
        )
        return torch.cat([grad.flatten(1) for grad in grads], 1).double()

    def gradient(self, scores):
        advantages = torch.as_tensor(self.learner.estimate(self.buffer).advantages)[0, :-1].double()
        return (advantages - advantages.mean()) @ scores

    def step(self):
        before = flat(self.policy.actor)
        self.update()
        return (flat(self.policy.actor) - before).double()


def cosine(first, second):
    return torch.cosine_similarity(first, second, 0).item()


def flat(actor):
    return torch.cat([parameter.detach().flatten() for parameter in actor.parameters()])


@pytest.mark.parametrize("path", PATHS)
def test_a_linear_gaussian_policy_steps_along_the_exact_natural_gradient(path, monkeypatch):
    """Its Fisher matrix has a closed form, in which K-FAC's factorisation is exact."""
    monkeypatch.setattr(kronecker, "INPUT_DAMPING", 0.0)
    monkeypatch.setattr(kronecker, "GRAD_DAMPING", 0.0)
    job = Job(ACTIONS["continuous"], path, hidden=())
    job.collect()
    old_actor = copy.deepcopy(job.policy.actor)

    def kl(vector):
        shapes = dict(old_actor.named_parameters())
        pieces = vector.split([parameter.numel() for parameter in shapes.values()])
        log_std, weight, bias = (x.view_as(shapes[n]) for x, n in zip(pieces, shapes, strict=True))
        new = Normal(job.observations @ weight.T + bias, log_std.exp())
        old = Normal(old_actor(job.observations).detach(), old_actor.log_std.detach().exp())
        return kl_divergence(old, new).sum(1).mean()

    fisher = torch.autograd.functional.hessian(kl, flat(old_actor)).double()
    gradient = job.gradient(job.scores())
    exact, step = torch.linalg.solve(fisher, gradient), job.step()
    assert cosine(step, exact) > 0.995  # the gradients' factor is estimated from 511 samples
    assert cosine(gradient, exact) < 0.9


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ACTIONS)
def test_a_step_solves_with_the_damped_kronecker_product(kind, path):
    job = Job(ACTIONS[kind], path, masked=kind in ("discrete", "mixed"), target_kl=0.01)
    job.collect()
    actor, scores = copy.deepcopy(job.policy.actor), job.scores()
    gradient = job.gradient(scores)
    expected, inputs = torch.zeros_like(gradient), job.observations[:, :3]
    start = 0 if actor.log_std is None else len(actor.log_std)
    expected[:start] = gradient[:start] / 2

    def damped(vectors, damping):
        factor = vectors.T @ vectors / len(vectors)
        return factor + damping * factor.diag().mean() * torch.eye(len(factor))

    for layer in actor.layers:
        matrix = start + torch.arange(layer.weight.numel()).view_as(layer.weight)
        bias = matrix.max() + 1 + torch.arange(layer.out_features)
        indices = torch.cat([matrix, bias[:, None]], 1).flatten()
        with_ones = torch.nn.functional.pad(inputs.double(), (0, 1), value=1)
        fisher = torch.kron(  # a bias's score is the gradient at the layer's output
            damped(scores[:, bias], kronecker.GRAD_DAMPING),
            damped(with_ones, kronecker.INPUT_DAMPING),
        )
        expected[indices] = torch.linalg.solve(fisher, gradient[indices])
        inputs, start = layer(inputs).tanh().detach(), bias.max() + 1
    assert cosine(job.step(), expected) > 0.99999


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ACTIONS)
@pytest.mark.parametrize(("target", "pay"), [(1e-4, 1e-6), (0.01, 1), (0.2, 1e6)])
def test_the_kl_comes_out_as_asked_and_is_reported(kind, path, target, pay):
    job = Job(ACTIONS[kind], path, masked=kind == "mixed", target_kl=target, norm_adv=False)
    for progress in 0, 0.25, 0.5:
        job.collect(pay)
        old_actor = copy.deepcopy(job.policy.actor)
        losses = job.update(progress)
        assert job.kl_from(old_actor) == pytest.approx(target * (1 - progress), rel=0.11)
        assert losses.approx_kl == pytest.approx(job.kl_from(old_actor), rel=0.01)


@pytest.mark.parametrize(("target", "samples"), [(0.01, 512), (0.02, 2047)])
def test_a_long_step_measures_the_fisher_matrix_each_time_on_all_samples(target, samples):
    job = Job(ACTIONS["continuous"], "compiled", rows=2048, target_kl=target)
    counts = [0.0]
    for earlier_steps in 0, 101:
        job.learner.gradient_steps = earlier_steps
        job.collect()
        job.update()
        counts.append(job.learner.state().arrays["natural/factors"][-1])
    assert counts[1] == pytest.approx(samples, abs=1)
    assert (counts[2] > counts[1]) == (target == 0.02)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_large_rollout_of_wide_observations_is_measured_in_part(engine):
    job = Job(ACTIONS["continuous"], engine, rows=4096, features=1100, target_kl=0.01)
    job.collect()
    old_actor = copy.deepcopy(job.policy.actor)
    job.update()
    assert job.kl_from(old_actor) == pytest.approx(0.01, rel=0.3)
    assert job.learner.state().arrays["natural/factors"].size < 1100**2 / 2


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "options", [{"algo": "reinforce"}, {"algo": "a2c"}, {"algo": "ppo"}], ids=str
)
def test_adam_reports_the_kl_that_it_made(options, engine):
    job = Job(ACTIONS["mixed"], engine, learning_rate=0.01, **options)
    job.collect()
    old_actor = copy.deepcopy(job.policy.actor)
    assert job.update().approx_kl == pytest.approx(job.kl_from(old_actor), rel=0.35)


@pytest.mark.parametrize("dimensions", [1, 17])
@pytest.mark.parametrize("first_rate", [1e-4, 3e-2])
def test_ppo_finds_the_rate_for_its_target_kl(dimensions, first_rate):
    options = {"algo": "ppo", "target_kl": 0.002, "learning_rate": first_rate}
    job, kls = Job(Box(-1, 1, (dimensions,)), "compiled", num_minibatches=4, **options), []
    for _ in range(30):
        job.collect()
        old_actor = copy.deepcopy(job.policy.actor)
        job.update()
        kls.append(job.kl_from(old_actor))
    assert np.median(kls[-12:]) == pytest.approx(0.002, rel=0.4)


@pytest.mark.parametrize("engine", ENGINES)
def test_frozen_weights_stay_and_the_rest_make_the_kl(engine):
    job = Job(ACTIONS["mixed"], engine, target_kl=0.01)
    actor = job.policy.actor
    frozen = [actor.log_std, actor.layers[0].weight, actor.layers[0].bias, actor.head.bias]
    for should_freeze in False, True:  # so that there is momentum
        for parameter in frozen:
            parameter.requires_grad_(not should_freeze)
        job.collect()
        old_actor, before = copy.deepcopy(actor), [parameter.clone() for parameter in frozen]
        job.update()
    assert all(map(torch.equal, frozen, before, strict=True))
    assert job.kl_from(old_actor) == pytest.approx(0.01, rel=0.11)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("updates", [1, 18])  # the factors are not measured at the 19th
def test_a_restored_learner_takes_the_same_step(engine, updates):
    job, restored = (Job(ACTIONS["mixed"], engine, rows=600) for _ in range(2))
    for _ in range(updates):
        job.collect()
        job.update()
    restored.policy.load_state_dict(job.policy.state_dict())
    restored.learner.restore(job.learner.state())
    job.collect()
    assert restored.learner.update(job.buffer) == job.update()
    assert np.array_equal(weights(restored.policy), weights(job.policy))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("actions", [Discrete(1), Discrete(2), Box(-1, 1, (1,))], ids=str)
def test_nothing_to_learn_leaves_the_actor_where_it_is(actions, engine):
    class Idle(gym.Env):
        observation_space, action_space = Box(-1, 1, (2,)), actions

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32), {}

        def step(self, action):
            return np.zeros(2, np.float32), 0.0, True, False, {}

    options = {"engine": engine, "num_envs": 2, "num_steps": 4, "total_timesteps": 200}
    run = trained(Idle, vectorization="sync", **options)
    assert run.config.optimizer == "natural"
    assert run.policy.actor.is_new and not run.policy.actor.head.bias.any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("algo", "min_std"), [("a2c", 0.1), ("a2c", 5), ("ppo", 0.1)])
def test_the_floor_of_an_unbounded_action_follows_its_size(algo, min_std, path):
    bounds = np.float32([np.inf, np.inf, 1])
    actions = Tuple([Discrete(2), Box(-bounds, bounds)])
    job = Job(actions, path, algo=algo, min_std=min_std, target_kl=1e-4)
    actor = job.policy.actor
    actor.log_std.data[:], actor.head.weight.data[:] = np.log(0.01), 0
    actor.head.bias.data[2:] = torch.tensor([-50, 0.5, 50])
    job.collect()
    job.buffer.actions[0, -1, 1:] = 1e6  # filler
    job.update()
    large, small, bounded = actor.log_std.detach().exp().tolist()
    assert large == pytest.approx(50 * min(min_std, 0.2), rel=0.01)
    assert small < 0.011 and bounded < 0.011


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_the_standard_deviation_stops_at_its_floor_and_is_never_raised_to_it(algo):
    job = Job(ACTIONS["continuous"], "compiled", algo=algo, min_std=0.5, target_kl=0.2)
    job.policy.actor.log_std.data[:] = torch.tensor([0.3, 0.1]).log()
    for _ in range(20):
        job.collect()
        means = job.policy.actor(job.observations).detach().numpy()
        job.buffer.rewards[0, :-1] = -np.square((job.actions.numpy() - means) / [1, 0.4]).sum(1)
        job.update(progress=0.5)
    np.testing.assert_allclose(job.policy.actor.log_std.detach().exp(), [0.25, 0.1], rtol=0.02)


@pytest.mark.parametrize("path", PATHS)
def test_the_logits_of_a_nearly_deterministic_policy_do_not_jump(path):
    job = Job(Discrete(2), path, target_kl=0.01, ent_coef=0.05)
    job.policy.actor.head.bias.data[:] = torch.tensor([8.0, -8.0])
    for _ in range(5):
        job.collect()
        before = job.policy.actor(job.observations).detach()
        assert job.update().approx_kl < 0.011
        change = (job.policy.actor(job.observations) - before).diff()
        assert change.square().mean().sqrt() < 3


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("anneal_lr", [True, False])
def test_a_quiet_rollout_takes_a_short_step_unless_annealing_is_off(anneal_lr, path):
    job = Job(ACTIONS["continuous"], path, target_kl=0.03, anneal_lr=anneal_lr)
    job.policy.critic.requires_grad_(False).head.weight.zero_()  # so advantages are rewards
    kls = []
    for pay in 1, 1, 1e-3, 1:
        job.collect(pay)
        kls.append(job.update().approx_kl)
    assert kls == pytest.approx([0.03, 0.03, 0.001 if anneal_lr else 0.03, 0.03], rel=0.11)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "CartPole-v1"])
def test_only_a_tabular_task_gets_the_tabular_damping(env_id, monkeypatch):
    def trained_weights():
        return weights(trained(env_id, total_timesteps=2048, vectorization="sync").policy)

    usual = trained_weights()
    monkeypatch.setattr(kronecker, "TABULAR_INPUT_DAMPING", kronecker.INPUT_DAMPING)
    assert np.array_equal(trained_weights(), usual) == (env_id == "CartPole-v1")
