"""The torch engine's `ActorPasses`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vecpg.arrays import Array
from vecpg.engines.interface import LayerSignals
from vecpg.engines.torch.placement import Placement, on_device
from vecpg.policy.networks import MLP


@dataclass
class TorchActorPasses:
    placement: Placement
    observations: Tensor
    actions: Tensor
    backward: Callable[[Tensor], None]  # the engine's, for the actor

    def sum_gradients(self, rows: Array) -> None:
        with torch.enable_grad():
            self.backward(on_device(rows, self.placement.device))

    def layer_signals(self, rows: Array) -> list[LayerSignals]:
        policy, rows = self.placement.policy, on_device(rows, self.placement.device)
        inputs = self.placement.inputs(self.observations, rows)
        features, _ = policy.trunk.for_actor(inputs)
        assert isinstance(policy.actor, MLP) and isinstance(features, Tensor)
        with torch.enable_grad():
            # So that there is a graph even through frozen layers.
            layer_inputs, layer_outputs = policy.actor.trace(features.detach().requires_grad_())
            log_probs, _ = policy.distribution.log_prob_and_entropy(
                layer_outputs[-1], policy.actor.log_std, inputs.mask, self.actions[rows]
            )
            grads = torch.autograd.grad(log_probs.sum(), layer_outputs)
        return [LayerSignals(x.detach(), g) for x, g in zip(layer_inputs, grads, strict=True)]

    @torch.no_grad()
    def outputs(self, rows: Array) -> Tensor:
        policy, rows = self.placement.policy, on_device(rows, self.placement.device)
        features, _ = policy.trunk.for_actor(self.placement.inputs(self.observations, rows))
        return policy.actor.forward(features)
