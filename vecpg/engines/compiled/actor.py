"""Sampling actions with the compiled network. This module and its imports need no torch."""

import math
from collections.abc import Callable
from functools import partial

from vecpg import formulas
from vecpg.engines.compiled.distributions import put, sample_categorical, sample_gaussian
from vecpg.engines.compiled.layers import BLOCK, Layer, head_log_std, head_outputs, head_temporaries
from vecpg.engines.compiled.network import (
    Network,
    apply_mask,
    build_network,
    forward,
    set_input,
    with_new_scratch,
)
from vecpg.engines.interface import RolloutSlice
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, Origin
from vecpg.kernels.jit import Doubles2D, Floats, Floats2D, helper, inlined, kernel, unchecked
from vecpg.kernels.simd import LANES, at, zeros

_in_env_units = inlined(formulas.in_env_units)


class CompiledActor:
    """The compiled engine's `Actor`."""

    def __init__(
        self,
        layers: list[Layer],
        observation_codec: ObservationCodec,
        action_codec: ActionCodec,
        normaliser: Floats2D,
        origin: Origin,
    ) -> None:
        self._arguments = layers, observation_codec, action_codec, normaliser, origin
        self.observation_codec = observation_codec
        self.action_codec = action_codec
        self.units = action_codec.units
        self.origin = origin
        mask_start = observation_codec.mask.start if observation_codec.mask_size else -1
        self.network = build_network(layers, normaliser, 0, action_codec.choice_sizes, mask_start)
        self.refresh: Callable[[], None] = lambda: None  # the engine sets this on its actor

    def __reduce__(self) -> tuple[object, ...]:
        return CompiledActor, self._arguments  # built anew, as pickle would lose the alignment

    def bind(self, rollout: RolloutSlice) -> Callable[[int], bool]:
        return partial(unchecked(_act_once), with_new_scratch(self.network), self.units, rollout)

    def arrays(self) -> list[Floats]:
        return [self.network.weights, self.network.normaliser]

    def load(self, arrays: list[Floats]) -> None:
        for target, source in zip(self.arrays(), arrays, strict=True):
            target[...] = source


@helper
def act(network: Network, units: Doubles2D, rollout: RolloutSlice, step: int) -> bool:
    """Replace one step's noise with samples, and return whether all of them are finite."""
    _, num_envs, columns = rollout.observations.shape
    head, action_size = network.layers[-1], units.shape[1]
    all_outputs, num_outputs = head_outputs(head, network.scratch), head.out_features
    log_std = head_log_std(head, network.weights)
    log_probs = head_temporaries(head, network.scratch)  # [BLOCK]
    actions = at(log_probs, BLOCK)  # [action_size, BLOCK]
    probs = at(actions, action_size * BLOCK)  # [options, BLOCK], for one choice at a time
    all_finite = True
    for first_env in range(rollout.start, rollout.stop, BLOCK):
        rows, first_row = min(BLOCK, rollout.stop - first_env), step * num_envs + first_env
        observations = at(rollout.observations, first_row * columns)
        stored_actions = at(rollout.actions, first_row * action_size)
        for row in range(rows):
            set_input(network, row, at(observations, row * columns))
            for i in range(action_size):
                actions[i * BLOCK + row] = stored_actions[row * action_size + i]

        forward(network, rows)
        if network.mask_start >= 0:
            for row in range(rows):
                apply_mask(network, row, at(observations, row * columns))

        for row in range(0, rows, LANES):
            outputs, action = at(all_outputs, row), at(actions, row)
            log_prob, gaussians = zeros(LANES), num_outputs
            for options in network.choice_sizes:
                log_prob = log_prob + sample_categorical(outputs, options, action, probs)
                outputs, action = at(outputs, options * BLOCK), at(action, BLOCK)
                gaussians -= options
            log_prob = log_prob + sample_gaussian(outputs, gaussians, log_std, action)
            put(log_prob, at(log_probs, row), 0)

        for row in range(rows):
            at(rollout.log_probs, first_row)[row] = log_probs[row]
            all_finite &= math.isfinite(log_probs[row])
            env_action = at(rollout.env_actions, (first_env - rollout.start + row) * action_size)
            for i in range(action_size):
                stored_actions[row * action_size + i] = sample = actions[i * BLOCK + row]
                centre, radius, low, high = units[0, i], units[1, i], units[2, i], units[3, i]
                env_action[i] = _in_env_units(sample, centre, radius, low, high)
    return all_finite


@kernel
def _act_once(network: Network, units: Doubles2D, rollout: RolloutSlice, step: int) -> bool:
    return act(network, units, rollout, step)
