"""An exported ONNX graph acts as the policy does."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from helpers import randomised, trained

import vecpg
from vecpg.commands.cli import main

onnxruntime = pytest.importorskip("onnxruntime")


def test_an_exported_run_acts_as_the_policy_does(capsys):
    policy = trained("Pendulum-v1", run_dir="run", total_timesteps=9000).policy
    assert main(["export", "run"]) == 0
    assert "input  observation: float32 [batch, 3]" in capsys.readouterr().out
    assert b"export.py" not in Path("run/policy.onnx").read_bytes()  # no paths of this machine
    session = onnxruntime.InferenceSession("run/policy.onnx")
    for size in (1, 70):
        observations = np.random.default_rng(0).normal(0, 30, (size, 3)).astype(np.float32)
        (actions,) = session.run(None, {"observation": observations})
        np.testing.assert_allclose(actions, policy.act(observations), atol=1e-5)
    assert actions.std() > 0.01  # so the actions that agree depend on the observations


class Encoder(torch.nn.Module):
    def forward(self, observation):
        return torch.cat([observation["eye"].mean((2, 3)), observation["arm"][0].flatten(1)], 1)


@pytest.mark.parametrize(("memory", "encoder"), [("gru", None), ("lstm", None), ("none", Encoder)])
def test_the_graph_includes_encoding_masks_memory_and_action_scaling(memory, encoder):
    observations = Dict(
        eye=Box(0, 255, (16, 20, 3), np.uint8),
        arm=Tuple([Box(-9, 9, (2, 2), np.float64), MultiDiscrete([2, 3], start=[1, -4])]),
        hint=Discrete(3, start=2),
        secret=Box(0, 1, (2,)),
    )
    actions = Dict(gear=Discrete(3, start=-1), grip=MultiBinary(2), push=Box(1, 1.2, (2,)))
    settings = {"memory": memory, "time_limit": 9, "masked": True, "encoder": encoder}
    policy = vecpg.Policy(observations, actions, actor_keys=["eye", "arm", "hint"], **settings)
    randomised(policy)
    policy.observation_normaliser.mean_scale_limit[:] = torch.tensor([[0.3], [0.5], [2.0]])
    policy.origin[policy.observation_codec.high_precision] = 1.5
    session = onnxruntime.InferenceSession(vecpg.export(policy, "a.onnx").path)

    batches = batch_space(observations, 5)
    batches.seed(0)
    rng = np.random.default_rng(0)
    state = policy.new_state(5)
    graph_state = {"state": state.array.copy()} if memory != "none" else {}
    for steps_left in (20, 4, 1):
        batch = batches.sample()
        mask = np.tile(rng.permutation([1, 1, 0]), (5, 3))[:, :7] > 0
        feed = {f"observation.{key}": batch[key] for key in ("eye", "hint")}
        feed |= {f"observation.arm.{index}": part for index, part in enumerate(batch["arm"])}
        feed |= {"steps_left": np.full(5, steps_left), "mask": mask} | graph_state
        outputs = session.run(None, feed)
        expected = policy.act(batch, steps_left=steps_left, mask=mask, state=state)
        for output, action in zip(outputs[:3], expected.values(), strict=True):
            np.testing.assert_allclose(output, action, atol=1e-5, strict=True)
        if graph_state:
            assert state.array.any()
            np.testing.assert_allclose(outputs[-1], state.array, atol=1e-4)
            graph_state = {"state": outputs[-1]}
