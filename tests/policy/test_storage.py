"""Saving a policy, loading it, and restoring its weights into another."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from helpers import randomised, weights
from torch import nn

import vecpg
from vecpg.policy.storage import restore, to_archive

VECTOR, CHOICE = Box(-9, 9, (2,)), Discrete(3)
FILE = Path("policy.npz")


def test_every_kind_of_space_and_setting_is_loaded_as_it_was_saved():
    observations = Dict(
        [
            ("z", Box(np.array([-1, 0]), np.array([2, np.inf]), dtype=np.float64)),
            ("a", Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3], start=[4, -2])])),
            ("flags", MultiBinary([2, 2])),
            ("mission", Text(5)),
        ]
    )
    actions = Tuple([MultiDiscrete([2, 3], start=[5, -5]), Box(1, 3, (2,))])
    keys = {"actor_keys": ["z", "a"], "critic_keys": ["z", "flags"]}
    sizes = {"hidden_sizes": [5], "critic_hidden_sizes": [3, 4], "activation": "relu"}
    policy = randomised(vecpg.Policy(observations, actions, time_limit=7, **keys, **sizes))
    policy.observation_normaliser.mean_scale_limit[:2] = 0.5
    policy.value_normaliser.mean_scale_limit[:2] = 3
    policy.origin[:2] = 0.25
    vecpg.save(policy, ".")

    loaded = vecpg.load(FILE)
    assert list(loaded.observation_space) == ["z", "a", "flags", "mission"]
    for key in ("z", "a", "flags"):
        assert loaded.observation_space[key] == observations[key]
    assert loaded.action_space == actions
    observations.seed(0)
    batch = [observations.sample() for _ in range(8)]
    for method in ("act", "value"):
        expected = getattr(policy, method)(batch, steps_left=3)
        np.testing.assert_equal(getattr(loaded, method)(batch, steps_left=3), expected)
    assert len(set(policy.value(batch, steps_left=3))) == 8


def test_an_archive_does_not_change_with_its_policy():
    policy, restored = (randomised(vecpg.Policy(VECTOR, CHOICE), seed) for seed in (0, 1))
    archive, expected = to_archive(policy), weights(policy)
    randomised(policy, seed=2)
    restore(restored, archive, FILE, is_same_task=True)
    assert np.array_equal(weights(restored), expected)


def test_weights_for_float64_observations_give_the_same_values_on_float32_ones():
    precise = randomised(vecpg.Policy(Box(-9, 9, (2,), np.float64), CHOICE))
    precise.origin[:] = 4, -2
    rounded = vecpg.Policy(VECTOR, CHOICE)
    restore(rounded, to_archive(precise), FILE, is_same_task=False)
    observations = np.float32([[4, -2], [5, -1.5]])
    np.testing.assert_allclose(rounded.value(observations), precise.value(observations), atol=1e-6)
    with pytest.raises(vecpg.InputError, match=r"float64\) in the file, but .*float32\) in this"):
        restore(rounded, to_archive(precise), FILE, is_same_task=True)


def test_masks_may_be_added_for_another_task_but_not_for_the_same():
    unmasked = randomised(vecpg.Policy(VECTOR, CHOICE))
    masked = vecpg.Policy(VECTOR, CHOICE, masked=True)
    with pytest.raises(vecpg.InputError, match="has masks only in this run"):
        restore(masked, to_archive(unmasked), FILE, is_same_task=True)
    restore(masked, to_archive(unmasked), FILE, is_same_task=False)
    assert np.array_equal(weights(masked), weights(unmasked))


def test_a_module_that_the_policy_never_had_is_refused():
    vecpg.save(vecpg.Policy(VECTOR, CHOICE), FILE)
    with pytest.raises(vecpg.InputError, match="trained without your own encoder"):
        vecpg.load(FILE, encoder=nn.Identity())


def test_loading_leaves_the_module_that_was_passed_alone():
    trained = randomised(vecpg.Policy(VECTOR, CHOICE, encoder=nn.Linear(2, 4)))
    vecpg.save(trained, FILE)
    module = nn.Linear(2, 4)
    nn.init.ones_(module.weight)
    loaded = vecpg.load(FILE, encoder=module)
    assert torch.equal(loaded.trunk.encoder.weight, trained.trunk.encoder.weight)
    assert (module.weight == 1).all()


@pytest.mark.parametrize(
    ("buffer", "row", "value"),
    [
        ("moments", 0, -1),
        ("moments", 1, np.inf),
        ("moments", 2, -1),
        ("mean_scale_limit", 0, np.inf),
        ("mean_scale_limit", 1, 0),
        ("mean_scale_limit", 1, np.inf),
        ("mean_scale_limit", 2, 0),
        ("origin", 0, np.inf),
    ],
)
def test_impossible_statistics_are_refused(buffer, row, value):
    policy = vecpg.Policy(VECTOR, CHOICE)
    getattr(policy.observation_normaliser, buffer)[row] = value
    vecpg.save(policy, FILE)
    with pytest.raises(vecpg.InputError, match=r"damaged.*observation_normaliser"):
        vecpg.load(FILE)


def test_policy_documents_the_arguments_that_it_inherits():
    arguments = inspect.signature(vecpg.Policy).parameters
    assert "hidden_sizes" in arguments
    assert [name for name in arguments if f" {name}: " not in vecpg.Policy.__doc__] == []
