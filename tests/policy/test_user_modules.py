"""A user's own encoder, actor, critic and extra loss."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ALGOS, trained, trainer, weights
from rich_envs import Cued
from torch import nn

import vecpg

CUES = np.float32([[0, 1], [1, 0]])
cued = partial(Cued, gym.spaces.Box(0, 1, (2,)), CUES, gym.spaces.Discrete(2), [1, 0])
QUICK = {"num_steps": 4, "total_timesteps": 2000}


def network(outputs):
    return nn.Sequential(nn.LazyLinear(16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, outputs))


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("roles", [{"encoder": 5}, {"actor": 2, "critic": 1}], ids=str)
def test_user_modules_learn_and_load(roles, algo):
    modules = {role: partial(network, size) for role, size in roles.items()}
    run = trained(cued, algo=algo, **QUICK, **modules)
    assert run.config.engine == "torch"
    with pytest.raises(vecpg.InputError, match=f"pass {next(iter(roles))}= again"):
        vecpg.load(run.run_dir)
    policy = vecpg.load(run.run_dir, **{role: make() for role, make in modules.items()})
    assert policy.act(CUES).tolist() == [1, 0]
    assert np.array_equal(weights(policy), weights(run.policy))


def test_modules_that_cannot_work_are_refused():
    for options, message in [
        ({"actor": network(3)}, r"shape \[batch, 2\]"),
        ({"encoder": nn.Linear(7, 3)}, "your encoder raised"),
        ({"encoder": network(3), "engine": "compiled"}, "Use --engine torch"),
        ({"extra_loss": 3}, "must be a function"),
    ]:
        with pytest.raises(vecpg.InputError, match=message):
            trainer(cued, **options)


@pytest.mark.parametrize("algo", ALGOS)
def test_an_extra_loss_can_outweigh_the_rewards(algo):
    def prefer_zero(policy, batch):
        return -50 * policy.actor(batch.features).log_softmax(1)[:, 0].mean()

    run = trained(cued, algo=algo, extra_loss=prefer_zero, **QUICK)
    assert run.policy.act(CUES).tolist() == [0, 0]
    assert run.reports[0].metrics["losses/extra_loss"] > run.report.metrics["losses/extra_loss"] > 0


def test_a_module_can_be_used_again_after_it_was_refused():
    encoder = nn.Linear(7, 3)
    with pytest.raises(vecpg.InputError, match="your encoder raised") as raised:
        vecpg.Policy(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2), encoder=encoder)
    policy = vecpg.Policy(gym.spaces.Box(0, 1, (7,)), gym.spaces.Discrete(2), encoder=encoder)
    assert policy.trunk.encoder is encoder
    del raised  # until here, its traceback kept the half-built policy alive


def test_dropout_does_not_make_learning_differ_from_acting():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.BatchNorm1d(8))
    with trainer(cued, encoder=encoder, clip_coef=1e-3, update_epochs=1, num_minibatches=1) as run:
        torch.nn.init.normal_(run.policy.actor.head.weight)
        assert run.learner.update(run.collector.collect()).clipfrac == 0
        buffer = run.collector.collect()
        encoder.train()  # shows that the divergence would notice
        assert run.learner.update(buffer).approx_kl > 1e-2


def test_an_extra_loss_is_never_silently_left_out():
    head = nn.Linear(2, 1)

    def loss_with_outside_weights(_, batch):
        return head(batch.features)[:, 0]

    with pytest.warns(UserWarning, match="neither trains nor saves"):
        run = trained(cued, extra_loss=loss_with_outside_weights, total_timesteps=9)
    with pytest.raises(vecpg.InputError, match="pass extra_loss= again"):
        trainer(cued, resume=run.run_dir)


def test_a_module_that_cannot_be_pickled_acts_in_this_process():
    encoder = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
    with trainer(cued, encoder=encoder, cores=2) as run:
        assert run.collector.collect().valid.all()
        assert run.config.num_workers == 0
