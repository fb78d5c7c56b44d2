"""Runs with CUDA graphs match eager ones. Without a GPU, a stand-in records and replays."""

import numpy as np
import pytest
import torch
from helpers import trainer, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vecpg.engines.torch import actor, engine
from vecpg.engines.torch.cuda_graphs import GraphedFunction


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it keeps operations with the addresses and numbers that they had."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "read from the device"
        result = operation(*args, **kwargs or {})
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace == "aten" and not is_view:
            # An alias stays at this address if the tensor is later given other data.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.operations.append((operation, *aliases))
        return result

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            result = operation(*args, **kwargs)
            for target, value in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if target is not None:
                    target.copy_(value)


class Replayed:
    """Calls `function` eagerly once, records the second call, and from then on runs no Python."""

    replays = 0

    def __init__(self, function):
        self.function, self.calls, self.recording = function, 0, Recording()

    def __call__(self, *arguments):
        self.calls += 1
        if self.calls == 1:
            return self.function(*arguments)
        if self.calls == 2:
            with self.recording:
                self.result = self.function(*arguments)
        else:
            self.recording.replay()
            Replayed.replays += 1
        return self.result


def record_on_the_cpu(monkeypatch):
    def graphed(function, device):  # off a GPU, it only copies the arguments to fixed addresses
        return GraphedFunction(Replayed(function), device)

    init = engine.TorchEngine.__init__
    monkeypatch.setattr(Replayed, "replays", 0)
    monkeypatch.setattr(actor, "GraphedFunction", graphed)
    monkeypatch.setattr(engine, "GraphedFunction", graphed)
    # The option is refused on a CPU.
    monkeypatch.setattr(
        engine.TorchEngine, "__init__", lambda *args, **kw: init(*args, **kw | {"graphs": True})
    )


def trained_weights(env, **options):
    """Half-way, the weights move to other addresses, as a user's code may move them."""
    options |= {"engine": "torch", "num_envs": 4, "num_steps": 4, "max_episode_steps": 7}
    run = trainer(env, total_timesteps=160, report_steps=16, hidden_sizes=[8], **options)
    for report in run:
        if report.steps == 80:
            for parameter in run.policy.parameters():
                parameter.data = parameter.data.clone()
    return weights(run.policy)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("env", ["Pendulum-v1", "vecpg/TensorCartPole-v0"])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_the_recorded_functions_do_what_the_eager_ones_do(device, env, algo, monkeypatch):
    eager = trained_weights(env, algo=algo, device=device)
    if device == "cpu":
        record_on_the_cpu(monkeypatch)
    recorded = trained_weights(env, algo=algo, device=device, cuda_graphs=device == "cuda")
    assert device == "cuda" or Replayed.replays > 40
    np.testing.assert_allclose(recorded, eager, atol=1e-4)


def test_the_stand_in_goes_stale_as_a_graph_does():
    weight, shift, x = torch.nn.Parameter(torch.tensor(2.0)), 1, torch.zeros(())
    function = Replayed(lambda: weight * x + shift)
    with torch.no_grad():
        function(), function()
        x.fill_(5)
        weight.data, shift = torch.tensor(100.0), 100
        assert function() == 2 * 5 + 1
