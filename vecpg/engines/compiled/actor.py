"""Sampling actions with the compiled network. This module and its imports need no torch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from vecpg import formulas
from vecpg.engines.compiled.distributions import chosen_log_prob, get, put, softmax, standardise
from vecpg.engines.compiled.network import (
    BLOCK,
    Network,
    apply_mask,
    build_network,
    forward,
    log_std_of,
    outputs_of,
    set_input,
    spare_of,
    with_own_scratch,
)
from vecpg.engines.interface import RolloutSlice
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, Origin
from vecpg.formulas import where
from vecpg.kernels.jit import Doubles2D, Floats, Floats2D, helper, inlined, kernel, unchecked
from vecpg.kernels.simd import LANES, Pointer, Vector, at, zeros
from vecpg.kernels.vector_math import exp

_in_env_units = inlined(formulas.in_env_units)


class CompiledActor:
    def __init__(
        self,
        sizes: list[int],
        activation: str,
        observation_codec: ObservationCodec,
        codec: ActionCodec,
        normaliser: Floats2D,
        origin: Origin,
    ) -> None:
        self._arguments, self.origin = (
            (sizes, activation, observation_codec, codec, normaliser, origin),
            origin,
        )
        mask = observation_codec.mask.start if observation_codec.mask_size else -1
        self.network = build_network(sizes, activation, normaliser, 0, codec.groups, mask)
        self.observation_codec, self.action_codec, self.units = (
            observation_codec,
            codec,
            codec.units,
        )
        self.on_refresh: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledActor, self._arguments  # built anew, as pickle would lose the alignment

    def refresh(self) -> None:
        self.on_refresh()

    def bind(self, rollout: RolloutSlice) -> Callable[[int], bool]:
        return partial(unchecked(_act_once), with_own_scratch(self.network), self.units, rollout)

    def arrays(self) -> list[Floats]:
        return [self.network.weights, self.network.normaliser]

    def load(self, arrays: list[Floats]) -> None:
        for own, new in zip(self.arrays(), arrays, strict=True):
            own[...] = new


@inlined
def _sample_categorical(logits: Pointer, count: int, action: Pointer, probs: Pointer) -> Vector:
    """The last possible option that starts at or below the noise: rounding picks no other."""
    softmax(logits, count, probs)
    left, choice = get(action, 0), zeros(LANES)
    for i in range(count):
        choice = where((get(probs, i) > 0.0) > (left < 0.0), i, choice)
        left = left - get(probs, i)
    put(choice, action, 0)
    return chosen_log_prob(logits, count, choice)


@inlined
def _sample_gaussian(means: Pointer, count: int, log_std: Pointer, actions: Pointer) -> Vector:
    for i in range(count):
        put(get(means, i) + exp(zeros(LANES) + log_std[i]) * get(actions, i), actions, i)
    # From the stored action, not the noise, so that training finds a ratio of 1.
    return standardise(means, count, log_std, actions)


@helper
def act(network: Network, units: Doubles2D, rollout: RolloutSlice, step: int) -> bool:
    """Replace one step's noise with samples; return whether all of them are finite."""
    outputs, count = outputs_of(network)
    log_std, log_probs = log_std_of(network, network.weights), spare_of(network)
    actions = at(log_probs, BLOCK)
    _, envs, features = rollout.observations.shape
    size, finite = units.shape[1], True
    probs = at(actions, size * BLOCK)
    for first in range(rollout.start, rollout.stop, BLOCK):
        rows, cell = min(BLOCK, rollout.stop - first), step * envs + first
        stored = at(rollout.actions, cell * size)
        for row in range(rows):
            set_input(network, row, at(rollout.observations, (cell + row) * features))
            for i in range(size):
                actions[i * BLOCK + row] = stored[row * size + i]
        forward(network, rows)
        for row in range(rows if network.mask >= 0 else 0):
            apply_mask(network, row, at(rollout.observations, (cell + row) * features))
        for row in range(0, rows, LANES):
            own, action, left = at(outputs, row), at(actions, row), count
            log_prob = zeros(LANES)
            for options in network.groups:
                log_prob = log_prob + _sample_categorical(own, options, action, probs)
                own, action, left = at(own, options * BLOCK), at(action, BLOCK), left - options
            put(log_prob + _sample_gaussian(own, left, log_std, action), at(log_probs, row), 0)
        for row in range(rows):
            at(rollout.log_probs, cell)[row] = log_probs[row]
            finite &= math.isfinite(log_probs[row])
            env_action = at(rollout.env_actions, (first - rollout.start + row) * size)
            for i in range(size):
                stored[row * size + i] = action = actions[i * BLOCK + row]
                env_action[i] = _in_env_units(
                    action, units[0, i], units[1, i], units[2, i], units[3, i]
                )
    return finite


@kernel
def _act_once(network: Network, units: Doubles2D, rollout: RolloutSlice, step: int) -> bool:
    return act(network, units, rollout, step)
