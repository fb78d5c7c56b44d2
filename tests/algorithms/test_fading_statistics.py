"""Early observations fade from the statistics, and the policy stays as it was meanwhile."""

import copy

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import ENGINES, randomised, weights

import vecpg
from vecpg.rollout.device_buffer import DeviceBuffer

ROWS = 64
PROBES = np.float32([[4, 5], [6, 4], [5, 7]])


class Drift:
    """Rollouts with nothing to learn, whose two features are spread around 5 as a test asks."""

    def __init__(self, path="compiled", **options):
        self.policy = vecpg.Policy(Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,)), hidden_sizes=[4])
        engine = "torch" if path == "tensors" else path
        self.learner = vecpg.Learner(self.policy, engine=engine, **options)
        self.path, self.rng = path, np.random.default_rng(0)
        self.learn_from([300, 2])
        randomised(self.policy.actor)

    def learn_from(self, spreads, rollouts=1):
        for _ in range(rollouts):
            buffer = vecpg.RolloutBuffer.for_policy(self.policy, 1, ROWS)
            buffer.observations[0] = self.rng.normal(5, spreads, (ROWS, 2))
            buffer.actions[:] = buffer.log_probs[:] = buffer.rewards[:] = 0
            buffer.terminated[:], buffer.truncated[:], buffer.valid[:] = True, False, True
            if self.path == "tensors":
                buffer = DeviceBuffer(self.policy, 1, ROWS, "cpu").copied_from(buffer)
            self.learner.update(buffer)

    @property
    def std(self):
        return self.policy.observation_normaliser.moments[2].sqrt().numpy()

    @property
    def first_weights(self):
        return self.policy.actor.layers[0].weight.detach().numpy().copy()


def test_a_wide_start_fades_under_kl_control_and_not_at_a_set_rate():
    fading, lasting = Drift(), Drift(learning_rate=1e-3)
    for job in fading, lasting:
        job.learn_from([1, 1], rollouts=399)
    np.testing.assert_allclose(fading.std, [1, 1], rtol=0.25)
    np.testing.assert_allclose(lasting.std, [300 / np.sqrt(400), 1], rtol=0.15)


@pytest.mark.parametrize("path", [*ENGINES, "tensors"])
def test_the_policy_stays_while_a_feature_narrows(path):
    job = Drift(path)
    actions, std = job.policy.act(PROBES), job.std
    job.learn_from([1, 1], rollouts=30)
    assert job.std[0] < std[0] / 8 and np.ptp(actions) > 0.01
    np.testing.assert_allclose(job.policy.act(PROBES), actions, atol=1e-5)


@pytest.mark.parametrize(
    "spreads",
    [[[300, 1.5**step] for step in range(1, 20)], [[1, 1]] * 200 + [[250, 1]]],
    ids=["beyond all earlier values", "suddenly"],
)
def test_weights_do_not_grow_with_a_feature(spreads):
    job = Drift()
    for spread in spreads[:-1]:
        job.learn_from(spread)
    before, std = job.first_weights, job.std
    job.learn_from(spreads[-1])
    widened = np.argmax(job.std / std)
    assert job.std[widened] > 1.3 * std[widened]
    assert np.array_equal(job.first_weights[:, widened], before[:, widened])


def test_a_frozen_first_layer_stays_and_nothing_fades():
    job = Drift()
    job.policy.actor.layers[0].requires_grad_(False)
    before = job.first_weights
    job.learn_from([1, 1], rollouts=30)
    assert np.array_equal(job.first_weights, before)
    assert job.policy.observation_normaliser.moments[0, 0] == 31 * ROWS


def test_a_restored_learner_knows_how_wide_a_feature_was():
    job, restored = Drift(), Drift()
    job.learn_from([1, 1], rollouts=12)
    restored.policy.load_state_dict(job.policy.state_dict())
    restored.learner.restore(job.learner.state())
    restored.rng = copy.deepcopy(job.rng)
    for each in job, restored:
        each.learn_from([100, 1])
    assert np.array_equal(weights(restored.policy), weights(job.policy))
