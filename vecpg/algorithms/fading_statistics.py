"""Letting early observations fade from the normaliser's statistics, without moving the policy.

A bad first policy can let a feature, such as a stock or a queue, grow a thousandfold. If those
samples counted for ever, the range that matters later would stay too flat to learn from.
"""

from collections.abc import Mapping

import numpy as np
import torch

from vecpg.engines.torch.placement import on_device
from vecpg.policy.networks import MLP
from vecpg.policy.policy import Policy
from vecpg.system.files import finite_floats

# After this many rollouts, each displaces earlier samples by this fraction of its size. A sample's
# weight then grows with the cube of its time, and the statistics still settle.
_ROLLOUTS_BEFORE_FADING, DISPLACED = 8, 0.75
_MAX_WIDENING = 4.0  # of a feature in one update, for the actor's weights to follow
_STATE_KEY = "fading/widest_std"


class FadingStatistics:
    """For an actor that is a plain MLP, whose first layer can undo a change of the normaliser.

    It does not undo it for a feature that is wider than ever, or suddenly much wider. The weights
    would grow with such a feature until it saturated the network. The critic just learns anew.
    """

    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy.actor, MLP)
        self._policy, self._first_layer = policy, policy.actor.linear_layers[0]
        self._widest_std = np.zeros(policy.observation_normaliser.moments.shape[1], np.float32)

    def transform(self) -> np.ndarray:
        """A copy of the normaliser's mean and scale, for `follow`."""
        return self._policy.observation_normaliser.mean_scale_limit.numpy()[:2].copy()

    def follow(self, old_transform: np.ndarray, num_samples: float) -> None:
        """Call this once the normaliser has taken in a rollout of so many samples."""
        weight, bias = self._first_layer.weight, self._first_layer.bias
        if not (weight.requires_grad and bias.requires_grad):
            return
        counts = self._policy.observation_normaliser.moments.numpy()[0]
        counts[counts > _ROLLOUTS_BEFORE_FADING * num_samples] -= DISPLACED * num_samples

        (old_mean, old_scale), (mean, scale) = old_transform, self.transform()
        has_varied = old_scale != 1  # the normaliser leaves a constant feature unscaled
        np.maximum(self._widest_std, has_varied / old_scale, out=self._widest_std)
        widening = old_scale / scale
        is_followed = (1 / scale < self._widest_std) & (widening < _MAX_WIDENING)
        shift_and_factor = np.stack([(mean - old_mean) * old_scale, widening])
        shift_and_factor[:, ~is_followed] = [[0], [1]]
        columns = self._policy.observation_codec.actor
        shift, factor = on_device(shift_and_factor[:, columns], weight.device)
        with torch.no_grad():
            bias.add_((weight * shift).sum(1))
            weight.mul_(factor)

    def state(self) -> dict[str, np.ndarray]:
        return {_STATE_KEY: self._widest_std.copy()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """A run at a fixed learning rate has no such state."""
        stored, shape = arrays.get(_STATE_KEY, self._widest_std), self._widest_std.shape
        self._widest_std = finite_floats(stored, shape, "the widest spread of its observations")
