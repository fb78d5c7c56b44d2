"""What `auto` takes as the algorithm and the optimiser, and defaults that follow the problem."""

import shutil
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import ROOT, trained, trainer
from torch import nn
from toy_envs import Bandit

import vecpg


def method_of(config):
    return config.algo, config.optimizer, config.target_kl > 0


def config_for(actions, features=4, **options):
    return vecpg.Learner(vecpg.Policy(Box(-1, 1, (features,)), actions), **options).config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("a2c", "natural", True)),
        ({"algo": "auto", "optimizer": "auto", "update_epochs": 1}, ("a2c", "natural", True)),
        ({"gae_lambda": 0.5}, ("a2c", "natural", True)),
        ({"baseline": "value"}, ("reinforce", "natural", True)),
        ({"whole_episodes": True}, ("reinforce", "natural", True)),
        ({"critic_minibatches": 2}, ("reinforce", "natural", True)),
        ({"learning_rate": 1e-3}, ("a2c", "adam", False)),
        ({"learning_rate": 1e-3, "target_kl": 0.1}, ("a2c", "adam", True)),
        ({"algo": "reinforce", "optimizer": "adam"}, ("reinforce", "adam", False)),
        ({"clip_coef": 0.2}, ("ppo", "adam", True)),
        ({"update_epochs": 3, "learning_rate": 1e-3}, ("ppo", "adam", False)),
        ({"algo": "ppo", "target_kl": 0}, ("ppo", "adam", False)),
        ({"memory": "gru"}, ("ppo", "adam", True)),
        ({"memory": "gru", "baseline": "none"}, ("reinforce", "adam", False)),
        ({"encoder": lambda: nn.Linear(4, 4)}, ("ppo", "adam", True)),
    ],
)
def test_auto_follows_its_rule(options, expected):
    with trainer("CartPole-v1", **options) as run:
        assert method_of(run.config) == expected


def test_images_get_ppo():
    policy = vecpg.Policy(Box(0, 255, (36, 36, 3), "uint8"), Box(-1, 1, (1,)))
    config = vecpg.Learner(policy).config
    assert (config.algo, config.initial_std, config.update_epochs) == ("ppo", 0.5, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "natural", "algo": "ppo"}, "is not for ppo"),
        ({"optimizer": "natural", "memory": "gru"}, "this job has memory"),
        ({"optimizer": "natural", "learning_rate": 0.1}, "would ignore --learning-rate"),
        ({"optimizer": "natural", "target_kl": 0}, "--target-kl above 0"),
        ({"ent_coef": 0.1, "ent_fraction": 0.5}, "needs a --final-ent-coef"),
        ({"baseline": "none", "clip_coef": 0.1}, "reinforce would ignore --clip-coef"),
        ({"algo": "a2c", "memory": "gru", "critic_epochs": 2}, "Leave out --critic-epochs"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(vecpg.InputError, match=message):
        trainer("CartPole-v1", **options)


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_more_actions_get_larger_rollouts_longer_steps_and_less_noise(algo):
    few, many = (config_for(Box(-1, 1, (size,)), algo=algo) for size in (1, 17))
    assert many.num_steps > few.num_steps and many.target_kl > few.target_kl
    assert many.initial_std < few.initial_std


@pytest.mark.parametrize(
    ("actions", "samples", "target_kl", "gamma", "gae_lambda", "width"),
    [
        (Discrete(5), 1024, 0.003, 0.995, 0.95, 64),
        (MultiDiscrete([2] * 8), 2048, 0.024, 0.995, 0.95, 64),
        (Box(-1, 1, (3,)), 1024, 0.015, 0.995, 0.9, 64),
        (Box(-1, 1, (4,)), 2048, 0.02, 0.995, 0.9, 128),
        (Box(-1, 1, (8,)), 2048, 0.04, 0.99, 0.85, 128),
        (Box(-1, 1, (16,)), 4096, 0.16, 0.99, 0.85, 128),
        (Box(-1, 1, (64,)), 8192, 0.3, 0.99, 0.85, 128),
    ],
)
def test_the_defaults_are_those_of_the_manual(
    actions, samples, target_kl, gamma, gae_lambda, width
):
    config = config_for(actions)
    assert (config.num_envs * config.num_steps, config.target_kl) == (samples, target_kl)
    assert (config.gamma, config.gae_lambda) == (gamma, gae_lambda)
    assert config.hidden_sizes == (width, width)


@pytest.mark.parametrize(
    ("actions", "samples", "epochs", "target_kl", "width"),
    [
        (MultiDiscrete([2] * 8), 4096, 10, 0.08, 64),
        (Box(-1, 1, (3,)), 2048, 10, 0.03, 64),
        (Box(-1, 1, (4,)), 2048, 5, 0.028, 128),
        (Box(-1, 1, (16,)), 4096, 5, 0.23, 128),
    ],
)
def test_ppos_defaults_are_those_of_the_manual(actions, samples, epochs, target_kl, width):
    config = config_for(actions, algo="ppo")
    assert (config.num_envs * config.num_steps, config.update_epochs) == (samples, epochs)
    assert (config.target_kl, config.hidden_sizes) == (target_kl, (width, width))


@pytest.mark.parametrize(("limit", "gamma"), [(3, 0.98), (50, 0.98), (100, 0.99), (5000, 0.995)])
def test_the_horizon_is_no_longer_than_the_time_limit(limit, gamma):
    with trainer("Pendulum-v1", max_episode_steps=limit) as run:
        assert run.config.gamma == gamma
    with trainer("Pendulum-v1", max_episode_steps=limit, gamma=0.999) as run:
        assert run.config.gamma == 0.999


def test_the_kl_follows_the_rollouts_size():
    small, large = (config_for(Discrete(2), num_steps=steps).target_kl for steps in (16, 256))
    assert large == pytest.approx(4 * small, rel=0.1)


def test_a_given_entropy_bonus_stays_unless_its_end_is_given():
    assert config_for(Discrete(2)).final_ent_coef == 0
    assert config_for(Discrete(2), ent_coef=0.01).final_ent_coef is None
    assert config_for(Discrete(2), final_ent_coef=0.01).ent_fraction == 1


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_entropy_bonus_moves_linearly(engine):
    def head_after(progress, **options):
        options |= {"learning_rate": 0.1, "anneal_lr": False, "engine": engine}
        with trainer(Bandit, num_steps=8, **options) as run:
            for _ in range(3):
                run.learner.update(run.collector.collect(), progress)
            return run.policy.actor.head.bias.tolist()

    scheduled = head_after(0.25, ent_coef=4, final_ent_coef=0)
    assert scheduled == head_after(0, ent_coef=3) != head_after(0, ent_coef=4)
    assert scheduled == head_after(0.125, ent_coef=4, final_ent_coef=0, ent_fraction=0.5)
    assert scheduled == head_after(0.75, ent_coef=4, final_ent_coef=3, ent_fraction=0.5)


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({}, {}, ("a2c", "natural", True)),
        ({}, {"algo": "auto", "target_kl": 0.1}, ("a2c", "natural", True)),
        ({}, {"learning_rate": 3e-3}, ("a2c", "adam", False)),
        ({"optimizer": "adam"}, {"optimizer": "natural"}, ("a2c", "natural", True)),
        ({"algo": "ppo"}, {}, ("ppo", "adam", True)),
        ({"algo": "ppo"}, {"learning_rate": 1e-4}, ("ppo", "adam", False)),
    ],
)
@pytest.mark.parametrize("env", ["CartPole-v1", Bandit])
def test_a_resumed_run_keeps_its_method_unless_told_otherwise(env, first, then, expected):
    trained(env, run_dir="run", total_timesteps=64, **first)
    assert method_of(trained(env, resume="run", total_timesteps=128, **then).config) == expected
    assert method_of(trained(env, resume="run", total_timesteps=192).config) == expected


def test_a_config_can_be_reused_with_another_algorithm():
    trained("CartPole-v1", run_dir="run", total_timesteps=64)
    assert method_of(trained(None, config="run", algo="ppo").config) == ("ppo", "adam", True)


def test_files_of_format_1_mean_adam_at_a_set_rate():
    shutil.copytree(ROOT / "tests" / "data" / "run-format-1", "run")
    config = trained(None, resume="run", total_timesteps=201_000).config
    assert (*method_of(config), config.min_std) == ("ppo", "adam", False, 0)
    Path("best.toml").write_text('format_version = 1\nenv_id = "CartPole-v1"\n')
    config = trained(None, config="best.toml", total_timesteps=64).config
    assert method_of(config) == ("reinforce", "adam", False)
