"""An exported ONNX graph acts as the policy does."""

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
    session = onnxruntime.InferenceSession("run/policy.onnx")
    for size in (1, 70):
        seen = np.random.default_rng(0).normal(0, 30, (size, 3)).astype(np.float32)
        (actions,) = session.run(None, {"observation": seen})
        np.testing.assert_allclose(actions, policy.act(seen), atol=1e-5)


@pytest.mark.parametrize(("memory", "encoder"), [("gru", None), ("lstm", None), ("none", "own")])
def test_everything_around_the_network_is_inside(memory, encoder):
    observations = Dict(
        eye=Box(0, 255, (16, 20, 3), np.uint8),
        arm=Tuple([Box(-9, 9, (2, 2), np.float64), MultiDiscrete([2, 3], start=[1, -4])]),
        hint=Discrete(3, start=2),
        secret=Box(0, 1, (2,)),
    )
    actions = Dict(gear=Discrete(3, start=-1), grip=MultiBinary(2), push=Box(1, 1.2, (2,)))

    class Own(torch.nn.Module):
        def forward(self, seen):
            return torch.cat([seen["eye"].mean((2, 3)), seen["arm"][0].flatten(1)], 1)

    settings = {"memory": memory, "time_limit": 9, "masked": True, "encoder": encoder and Own}
    policy = vecpg.Policy(observations, actions, actor_keys=["eye", "arm", "hint"], **settings)
    randomised(policy).observation_normaliser.mean_scale_limit[:] = torch.tensor(
        [[0.3], [0.5], [2.0]]
    )
    session = onnxruntime.InferenceSession(vecpg.export(policy, "a.onnx").path)
    batches, rng, state = (
        batch_space(observations, 5),
        np.random.default_rng(0),
        policy.new_state(5),
    )
    batches.seed(0)
    carried = {"state": state.array.copy()} if memory != "none" else {}
    for left in (20, 4, 1):
        seen, mask = batches.sample(), np.tile(rng.permutation([1, 1, 0]), (5, 3))[:, :7] > 0
        feed = {f"observation.{key}": seen[key] for key in ("eye", "hint")}
        feed |= {f"observation.arm.{index}": own for index, own in enumerate(seen["arm"])}
        feed |= {"steps_left": np.full(5, left), "mask": mask} | carried
        outputs = session.run(None, feed)
        expected = policy.act(seen, steps_left=left, mask=mask, state=state)
        for own, right in zip(outputs, expected.values(), strict=False):
            np.testing.assert_allclose(own, right, atol=1e-5, strict=True)
        if carried:
            np.testing.assert_allclose(outputs[-1], state.array, atol=1e-4)
            carried = {"state": outputs[-1]}
