"""The policy: raw observations in, env actions and values out."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.observations import ObservationPart, Origin, Rows
from vecpg.envs.spaces import unbatch
from vecpg.errors import InputError
from vecpg.policy.memory import State, require_state
from vecpg.policy.model import Model
from vecpg.policy.trunk import Inputs
from vecpg.system.splitting import split_evenly

_ROWS_AT_ONCE = 2048  # so that the layers' outputs stay in cache


class Sample(NamedTuple):
    """Sampled actions for a batch of observations. `RolloutBuffer.add` takes it whole."""

    actions: Any  # for the envs
    raw_actions: NDArray[np.float32]  # before scaling and clipping
    log_probs: NDArray[np.float32]
    masks: NDArray[np.float32]
    states: tuple[NDArray[np.float32], NDArray[np.float32]]  # before this step, and after it
    origin: Origin  # the policy's, for its high-precision features


class Policy(Model):
    """`act`, `value` and `sample` take one raw observation or a batch of them.

    They need `steps_left` after training with `finite-horizon`, `mask` after training with masks
    that are not in the observation, and `state` from `new_state` where there is memory.
    """

    run_dir: Path | None = None

    def new_state(self, num_envs: int = 1) -> State:
        """The memory at the start of an episode. Any policy accepts it."""
        return State(num_envs, self.observation_codec.state_size)

    def act(
        self, observation: Any, *, steps_left: Any = None, mask: Any = None, state: Any = None
    ) -> Any:
        """The most likely action, ready for `env.step`. It advances `state`."""
        rows, single = self._rows(
            observation, steps_left, state, self.observation_codec.actor_parts
        )
        flags = self._allowed(observation, mask, len(rows), single)
        actions = self.act_on_rows(rows, flags)
        if state is not None:
            state.array[...] = rows[:, self.observation_codec.state]
        return unbatch(actions)[0] if single else actions

    def value(
        self, observation: Any, *, steps_left: Any = None, mask: Any = None, state: Any = None
    ) -> Any:
        """The expected discounted return in the env's reward units: a float, or one per row.

        It does not advance `state`, so at each step call it before `act`. No mask changes it.
        """
        codec = self.observation_codec
        reads_all = codec.state_size or "encoder" in self.user_modules
        parts = [part for part in codec.parts if part.for_critic or reads_all]
        rows, single = self._rows(observation, steps_left, state, parts)
        mean, scale, _ = self.value_normaliser.mean_scale_limit.numpy()
        with torch.inference_mode():
            values = (
                self.evaluate_actions(self._inputs(rows), None).values.numpy(force=True) / scale
                + mean
            )
        return float(values[0]) if single else values

    def sample(
        self, observations: Any, *, steps_left: Any = None, mask: Any = None, state: Any = None
    ) -> Sample:
        """Draw actions as training does. It advances `state`."""
        codec = self.observation_codec
        rows, single = self._rows(observations, steps_left, state, codec.actor_parts)
        flags, before = (
            self._allowed(observations, mask, len(rows), single),
            rows[:, codec.state] * 1,
        )
        raw_actions, log_probs = self.draw_on_rows(rows, flags, self._rng)
        if state is not None:
            state.array[...] = rows[:, codec.state]
        actions = self.action_codec.decode(raw_actions)
        actions = unbatch(actions)[0] if single else actions
        states = before, rows[:, codec.state]
        masks = rows[:, codec.mask] if flags is None else flags.astype(np.float32)
        return Sample(actions, raw_actions, log_probs, masks, states, self.origin.copy())

    def act_on_rows(self, rows: Rows, flags: Any = None, rng: Any = None) -> Any:
        """`act` for rows as a buffer has them, whose state it advances. With `rng` it samples."""
        if rng is not None:
            return self.action_codec.decode(self.draw_on_rows(rows, flags, rng)[0])
        return self.action_codec.decode(self._most_likely_on_rows(rows, flags))

    def _most_likely_on_rows(self, rows: Rows, flags: Any) -> Any:
        if len(rows) > _ROWS_AT_ONCE:
            parts = split_evenly(len(rows), -(-len(rows) // _ROWS_AT_ONCE))
            pairs = ((rows[own], None if flags is None else flags[own]) for own in parts)
            return np.concatenate([self._most_likely_on_rows(*pair) for pair in pairs])
        with torch.inference_mode():
            samples, state = self.most_likely(self._inputs(rows, flags))
        self._keep(state, rows)
        return samples.numpy(force=True)

    def draw_on_rows(self, rows: Rows, flags: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        noise = np.empty((len(rows), self.action_codec.size), np.float32)
        self.action_codec.draw_noise(rng, noise)
        with torch.inference_mode():
            inputs = self._inputs(rows, flags)
            samples, log_probs, state = self.draw(inputs, torch.from_numpy(noise).to(self.device))
        self._keep(state, rows)
        return samples.numpy(force=True), log_probs.numpy(force=True)

    @property
    def origin(self) -> Origin:
        return self.observation_normaliser.origin.numpy()

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _inputs(self, rows: Rows, flags: Any = None) -> Inputs:
        device, numbers = self.device, self.observation_normaliser.mean_scale_limit
        inputs = self.inputs(torch.from_numpy(rows).to(device), numbers.to(device))
        if flags is None:
            return inputs
        if self.observation_codec.mask_size:
            rows[:, self.observation_codec.mask] = flags
        return inputs._replace(mask=torch.from_numpy(flags).to(device))

    def _keep(self, state: torch.Tensor | None, rows: Rows) -> None:
        if state is not None:
            rows[:, self.observation_codec.state] = state.numpy(force=True)

    def _rows(
        self, observation: Any, steps_left: Any, state: Any, parts: list[ObservationPart]
    ) -> tuple[Rows, bool]:
        codec = self.observation_codec
        count = _batch_size(observation, parts[0])
        batch = [observation] if count is None else observation
        origin = self.origin if codec.has_high_precision else None
        rows = codec.encode(batch, 1 if count is None else count, origin, steps_left, parts)
        require_state(state, len(rows), codec.state_size)
        if codec.state_size:
            rows[:, codec.state] = state.array
        if not codec.are_finite(rows).all():
            raise InputError("the observation is NaN or infinite")
        return rows, count is None

    def _allowed(self, observation: Any, mask: Any, count: int, single: bool) -> Any:
        if mask is None and not self.observation_codec.mask_size:
            return None
        if mask is None:
            first = observation[0] if isinstance(observation, list) else observation
            if not (isinstance(first, Mapping) and MASK_KEY in first):
                raise InputError("this policy was trained with action masks: pass mask=")
            is_listed = isinstance(observation, list)
            mask = [own[MASK_KEY] for own in observation] if is_listed else observation[MASK_KEY]
        try:
            flags = self.action_codec.flat_masks([mask] if single else mask, count)
        except BadEnvOutput as misfit:
            raise InputError(f"got {misfit}") from None
        if not self.action_codec.logits or not self.action_codec.allows_something(flags).all():
            raise InputError("the mask allows no action")
        return flags


def _batch_size(observation: Any, part: ObservationPart) -> int | None:
    """None for a single observation."""
    path, expected = part.leaf.path, part.space.shape
    if path and isinstance(observation, list) and isinstance(path[0], str):
        return len(observation)
    try:
        shape = np.shape(part.leaf.pick(observation))
    except (LookupError, TypeError, ValueError):
        raise InputError(f"the observation lacks the part {part.leaf.name}, or is ragged") from None
    if shape == expected:
        return None
    if not shape or shape[1:] != expected:
        raise InputError(
            f"expected {part.leaf.name or 'an observation'} of shape {expected}, or a batch of "
            f"them; got shape {shape}"
        )
    return len(observation) if isinstance(observation, list) else shape[0]
