from functools import partial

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
    how = {"autoreset": path} if path in MODES else {"num_workers": 2 * (where == "info")}
    options = {"num_steps": 8, "total_timesteps": 3000, "eval_episodes": 8, "quiet": False}
    run = trained(partial(Gated, where, where != "method"), algo="ppo", **options | how)
    assert f"action masks from {SOURCES[where]}" in capsys.readouterr().out
    assert run.evaluation == 0


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("algo", ALGOS)
def test_the_best_allowed_action_is_learned(algo, engine):
    run = trained(Gated, algo=algo, engine=engine, num_steps=8, total_timesteps=3000)
    policy, seen = vecpg.load(run.run_dir), np.float32([0])
    assert [policy.act(seen, mask=mask) for mask in ([1, 1, 1, 1], [1, 1, 0, 0])] == [3, 1]
    for mask, message in [(None, "pass mask="), ([0] * 4, "allows no action"), ([1], "each of")]:
        with pytest.raises(vecpg.InputError, match=message):
            policy.act(seen, mask=mask)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mask_that_allows_nothing(engine):
    with pytest.raises(vecpg.EnvError, match="env 0 gave a mask that allows no action"):
        trained(partial(Gated, blocks_at=2), engine=engine, total_timesteps=100)
    for mode in MODES:  # after the last step it is harmless
        run = trained(
            partial(Gated, blocks_at=3), engine=engine, total_timesteps=99, autoreset=mode
        )
        assert run.report.episodes_terminated >= 32


@pytest.mark.parametrize(
    ("memory", "algo", "how"),
    [
        ("gru", "reinforce", {"whole_episodes": True, "max_episode_steps": 4, "num_envs": 32}),
        ("lstm", "a2c", {"autoreset": "next-step", "num_steps": 10}),
        ("gru", "ppo", {"vectorization": "workers", "num_steps": 18, "memory_steps": 8}),
    ],
)
def test_a_cue_is_remembered(memory, algo, how):
    options = {"memory": memory, "algo": algo, "total_timesteps": 6000, "eval_episodes": 20}
    run = trained(partial(Recall, masked=algo != "a2c"), **options | how)
    assert run.evaluation == 1
    policy, mask = vecpg.load(run.run_dir), Recall.mask
    state = policy.new_state()
    for cue in (0, 1):
        state.reset()
        episode = [[2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]]
        assert [policy.act(seen, state=state, mask=mask) for seen in episode][-1] == cue
    with pytest.raises(vecpg.InputError, match="new_state"):
        policy.act([0, 0], mask=mask)


class Summing(torch.nn.Module):
    """In place of the cell: it counts the observations of its episode."""

    def forward(self, inputs, stored, steps):
        return stored + 1, stored + 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [2, 3, 7])
def test_the_probe_gives_39_from_memory_alone(mode, num_steps):
    options = {"memory": "gru", "memory_size": 1, "hidden_sizes": [], "gamma": 0.9}
    with trainer(
        partial(probe_as, "vector"), autoreset=mode, num_steps=num_steps, **options
    ) as run:
        run.policy.trunk.memory = Summing()
        torch.nn.init.constant_(run.policy.critic.head.weight, 10)
        buffers, targets = (run.collector.collect() for _ in range(3)), []
        for buffer in buffers:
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


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize(("size", "batch", "steps"), [(1, 1, 2), (21, 7, 5), (64, 8, 32)])
def test_the_compiled_recurrence_equals_torchs_cells(kind, size, batch, steps):
    torch.manual_seed(0)
    memory, rows = randomised(Memory(kind, 3, size)), batch * steps
    inputs, grads = torch.randn(rows, 3, requires_grad=True), torch.randn(rows, size)
    stored = torch.randn(rows, state_size(kind, size)) * (torch.rand(rows, 1) < 0.8)
    compiled, reference = (
        [own, *torch.autograd.grad(own, [inputs, *memory.parameters()], grads)]
        for own in (memory(inputs, stored, steps)[0], memory.step_by_step(inputs, stored, steps))
    )
    torch.testing.assert_close(compiled, reference, atol=3e-4, rtol=1e-4)
