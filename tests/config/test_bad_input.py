"""Bad options get a short, clear error before any training."""

import re
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import trained, trainer
from toy_envs import probe

import vecpg
from vecpg.commands.cli import main
from vecpg.config.kinds import literal

gym.register("NeedsPackage-v0", entry_point="a_package_that_is_absent:Env")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CartPol-v1", "Did you mean: `CartPole`"),
        ("--env-id Pendulum-v0", "use `Pendulum-v1`"),
        ("--env-id absent:Thing-v0", "cannot import absent"),
        ("--env-id Absent/Thing-v0", "package:Name-v0"),
        ("--env-id NeedsPackage-v0", "missing package.*a_package_that_is_absent"),
        ("--env-id NeedsPackage-v0 --vectorization workers", "missing package"),
        ("--env-id MiniGrid-Empty-5x5-v0", "part mission.*--actor-keys direction image"),
        ("--actor-keys speed", "names speed.*no Dict or Tuple"),
        ("--wrappers os:system('ls')", "not a subclass of gymnasium.Wrapper"),
        ("--wrappers TimeLimit(len(''))", "must be literals"),
        ("--wrappers Absent", "cannot find the wrapper"),
        ("--memory gru --engine compiled", "Use --engine torch for memory"),
        ("--cuda-graphs --device cpu", "needs --device cuda"),
        ("--resume absent", "no run to resume"),
        ("--init-from absent", "needs a run's folder"),
        ("--config absent.toml", "cannot read absent.toml: No such file"),
        ("--eval-env-id Pendulum-v1", "Evaluate on the env that it was trained on"),
        ("--env-kwargs gravity=3", "unexpected keyword argument 'gravity'"),
        ("--eval-env-kwargs gravity=3", "unexpected keyword argument 'gravity'"),
        ("--vectorization native --eval-env-kwargs gravity=3", "unexpected keyword"),
        ("--env-id FrozenLake-v1 --eval-env-kwargs map_name=8x8", r"Discrete\(64\)"),
        ("--env-kwargs gravity", "KEY=VALUE"),
        ("--num-envs 0", "--num-envs must be a whole number from 1"),
        ("--num-envs 2.5", "--num-envs must be a whole number"),
        ("--gamma 1.01", "--gamma must be .* at most 1"),
        ("--gamma nan", "--gamma must be"),
        ("--learning-rate 0", "above 0"),
        ("--hidden-sizes 64 0", "--hidden-sizes must be"),
        ("--algo dqn", "one of auto, reinforce, a2c, ppo"),
        ("--num-env 4", "did you mean --num-envs"),
        ("--algo reinforce --clip-coef 0.2", "reinforce would ignore --clip-coef.*--algo ppo"),
        ("--baseline none --gae-lambda 0.9", "reinforce would ignore --gae-lambda"),
        ("--algo a2c --update-epochs 4", "a2c would ignore --update-epochs"),
        ("--algo ppo --whole-episodes", "ppo would ignore --whole-episodes"),
        ("--whole-episodes --num-steps 9", "would ignore --num-steps"),
        ("--vectorization workers --autoreset next-step", "would ignore --autoreset"),
        ("--vectorization sync --num-workers 3", "would ignore --num-workers"),
        ("--algo ppo --num-envs 2 --num-steps 4 --num-minibatches 9", "at most the rollout's 8"),
        ("--env-id Endless-v0 --whole-episodes", "needs a time limit.*--max-episode-steps"),
        ("--env-id Endless-v0 --truncation finite-horizon", "needs a time limit"),
        ("--env-id Pendulum-v1 --vectorization native", "no native vector env"),
        ("--env-id FrozenLake-v1 --vectorization compiled", "no compiled form"),
        ("--vectorization compiled --engine torch", "needs --engine compiled"),
        ("--vectorization async --num-envs 5000", "--vectorization workers"),
        ("--engine compiled --device cuda", "runs on the CPU"),
        ("--device cuda:99", "needs a GPU.*--device cpu"),
        ("--num-envs 1000000 --num-steps 1000000", "GiB of memory.*--num-steps"),
        ("--hidden-sizes" + " 16384" * 64, "GiB of memory.*--hidden-sizes"),
    ],
)
def test_a_short_error_before_training(flags, message, capsys):
    assert main(["train", *flags.split()]) == 2
    # The first test on a new installation also gets this notice.
    error = capsys.readouterr().err.removeprefix("Compiling kernels, once per installation ...\n")
    assert re.search(message, error), error
    assert error.startswith("error: ") and error.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {"learningrate": 1}, "learning_rate in Python"),
        ("CartPole-v1", {"num_envs": True}, "whole number"),
        ("CartPole-v1", {"env_id": "Acrobot-v1"}, "not both"),
        (probe(), {}, "Pass a function"),
        (42, {}, "expected an env id"),
        (lambda: 42, {}, "must return a gymnasium.Env"),
        (probe, {"max_episode_steps": 9}, "own time limit of 3"),
        (probe, {"eval_max_episode_steps": 9}, "own time limit of 3"),
        (SyncVectorEnv([probe]), {"num_envs": 4}, "already made"),
        (SyncVectorEnv([probe]), {"max_episode_steps": 2}, "already made"),
        (lambda _=threading.Lock(): probe(), {"vectorization": "workers"}, "cannot be sent"),  # noqa: B008
    ],
)
def test_bad_arguments_in_python(env, options, message):
    with pytest.raises(vecpg.InputError, match=message):
        trainer(env, **{"total_timesteps": 10} | options)


def test_values_on_the_command_line_are_data():
    code = "__import__('os').mkdir('made')"
    texts = ["3", "1e-3", "False", "[1, 'a']", "4x4", code]
    assert list(map(literal, texts)) == [3, 0.001, False, [1, "a"], "4x4", code]
    assert not Path("made").exists()


@pytest.mark.parametrize("path", ["sync", "compiled"])
def test_weights_that_turn_nan_stop_the_run(path):
    run = trainer("Pendulum-v1", vectorization=path, total_timesteps=9000)
    with pytest.raises(vecpg.DivergenceError, match="--learning-rate"):
        for _ in run:
            with torch.no_grad():
                run.policy.actor.layers[0].bias[0] = np.nan


def test_options_that_say_what_the_algorithm_does_anyway_are_fine():
    run = trained(probe, algo="a2c", update_epochs=1, num_minibatches=1, total_timesteps=10)
    assert run.summary["gradient_steps"] == 1
