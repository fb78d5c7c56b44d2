"""The policy: raw observations in, env actions and values out."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.observations import ObservationPart, Origin, Rows
from vecpg.envs.spaces import unbatch
from vecpg.errors import InputError
from vecpg.policy.memory import State, require_state
from vecpg.policy.model import Model
from vecpg.policy.trunk import Inputs
from vecpg.system.splitting import split_evenly

_MAX_ROWS_PER_PASS = 2048  # so that the layers' outputs stay in cache


class Sample(NamedTuple):
    """Sampled actions for a batch of observations. `RolloutBuffer.add` takes it whole."""

    actions: Any  # for the envs
    raw_actions: np.ndarray  # before scaling and clipping
    log_probs: np.ndarray
    masks: np.ndarray
    states: tuple[np.ndarray, np.ndarray]  # the memory's, before this step and after it
    origin: Origin  # the policy's, for its high-precision features


class Policy(Model):
    """An actor and a critic, with the normalisation of their inputs and outputs.

    `act`, `value` and `sample` take one raw observation, or a batch: either a list of observations,
    or arrays with a row per env, as a vector env returns them.

    Args:
        observation_space: The observation space of a single env.
        action_space: The action space of a single env.
        hidden_sizes: The widths of the actor's hidden layers.
        critic_hidden_sizes: The widths of the critic's. By default, the same as the actor's.
        activation: "tanh" or "relu".
        initial_std: The standard deviation of continuous actions at the start, in units where
            their bounds are -1 and 1.
        memory: "none", "gru" or "lstm".
        memory_size: The size of the memory's hidden state.
        actor_keys: The parts of a Dict or Tuple observation that the actor reads. By default, all.
        critic_keys: The parts that the critic reads. By default, all.
        time_limit: With a limit, the policy observes the time left, as `finite-horizon` needs.
        masked: Whether each step comes with an action mask.
        encoder: Your module, or a function that makes one, from the observation to
            [batch, features] for the memory and both networks. A module is trained in place.
        actor: The same, to replace the actor. It returns the logits, then the continuous means.
        critic: The same, to replace the critic. It returns [batch, 1].
        seed: Seeds the initial weights, and `sample`.
        initialise: False saves the time of initialising weights that will be overwritten.

    Attributes:
        run_dir: The folder of the run that it was trained in or loaded from, if any.
    """

    run_dir: Path | None = None

    def new_state(self, num_envs: int = 1) -> State:
        """Make the memory's state at the start of an episode.

        Args:
            num_envs: The number of observations in each batch.

        Returns:
            The `state` for `act`, `value` and `sample`. It is empty if there is no memory.
        """
        return State(num_envs, self.observation_codec.state_size)

    def act(
        self,
        observation: object,
        *,
        steps_left: ArrayLike | None = None,
        mask: object = None,
        state: State | None = None,
    ) -> Any:
        """Choose the most likely action.

        Args:
            observation: One raw observation, or a batch.
            steps_left: The steps until the time limit. Needed after `finite-horizon` training.
            mask: A flag for each discrete option, true where it is allowed. Needed after training
                with masks, unless the observation holds the mask.
            state: From `new_state`. Needed with memory, and advanced in place.

        Returns:
            An action, or a batch of them, ready for `env.step`.
        """
        codec = self.observation_codec
        rows, is_single = self._encode(observation, steps_left, state, codec.actor_parts)
        masks = self._flat_masks(observation, mask, len(rows), is_single)
        actions = self.act_on_rows(rows, masks)
        if state is not None and codec.state_size:
            state.array[...] = rows[:, codec.state]
        return unbatch(actions)[0] if is_single else actions

    def value(
        self,
        observation: object,
        *,
        steps_left: ArrayLike | None = None,
        mask: object = None,
        state: State | None = None,
    ) -> Any:
        """Estimate the expected discounted return, in the env's reward units.

        Args:
            observation: One raw observation, or a batch.
            steps_left: As in `act`.
            mask: Ignored, so that `act` and `value` can be given the same arguments.
            state: As in `act`, but not advanced. At each step, call `value` before `act`.

        Returns:
            A float, or for a batch an array of them.
        """
        codec = self.observation_codec
        shares_features = codec.state_size or "encoder" in self.user_modules
        parts = [part for part in codec.parts if part.for_critic or shares_features]
        rows, is_single = self._encode(observation, steps_left, state, parts)
        with torch.inference_mode():
            normalised = self.evaluate_actions(self._to_inputs(rows), None).values
        mean, scale, _ = self.value_normaliser.mean_scale_limit.numpy()
        values = normalised.numpy(force=True) / scale + mean
        return float(values[0]) if is_single else values

    def sample(
        self,
        observations: object,
        *,
        steps_left: ArrayLike | None = None,
        mask: object = None,
        state: State | None = None,
    ) -> Sample:
        """Sample actions, as training does.

        Args:
            observations: A batch of raw observations, or a single one.
            steps_left: As in `act`.
            mask: As in `act`.
            state: As in `act`, and advanced in place.

        Returns:
            The `actions` for `env.step`, with what `RolloutBuffer.add` stores about them.
        """
        codec = self.observation_codec
        rows, is_single = self._encode(observations, steps_left, state, codec.actor_parts)
        masks = self._flat_masks(observations, mask, len(rows), is_single)
        state_before = rows[:, codec.state].copy()
        raw_actions, log_probs = self._sample_on_rows(rows, masks, self._rng)
        state_after = rows[:, codec.state]
        if state is not None and codec.state_size:
            state.array[...] = state_after
        actions = self.action_codec.decode(raw_actions)
        return Sample(
            unbatch(actions)[0] if is_single else actions,
            raw_actions,
            log_probs,
            rows[:, codec.mask] if masks is None else masks.astype(np.float32),
            (state_before, state_after),
            self.origin.copy(),
        )

    def act_on_rows(
        self, rows: Rows, masks: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> Any:
        """Env actions for encoded observations: the most likely ones, or with `rng` sampled ones.

        The memory's state is in the rows, and is advanced there.
        """
        if rng is not None:
            return self.action_codec.decode(self._sample_on_rows(rows, masks, rng)[0])
        return self.action_codec.decode(self._most_likely_on_rows(rows, masks))

    @property
    def origin(self) -> Origin:
        """What is subtracted from high-precision features before they become float32."""
        return self.observation_normaliser.origin.numpy()

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _most_likely_on_rows(self, rows: Rows, masks: np.ndarray | None) -> np.ndarray:
        if len(rows) > _MAX_ROWS_PER_PASS:
            chunks = [
                self._most_likely_on_rows(rows[chunk], None if masks is None else masks[chunk])
                for chunk in split_evenly(len(rows), math.ceil(len(rows) / _MAX_ROWS_PER_PASS))
            ]
            return np.concatenate(chunks)
        with torch.inference_mode():
            raw_actions, state = self.most_likely_actions(self._to_inputs(rows, masks))
        self._write_state(state, rows)
        return raw_actions.numpy(force=True)

    def _sample_on_rows(
        self, rows: Rows, masks: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Raw actions and their log-probabilities."""
        noise = np.empty((len(rows), self.action_codec.size), np.float32)
        self.action_codec.draw_noise(rng, noise)
        with torch.inference_mode():
            actions, log_probs, state = self.sample_actions(
                self._to_inputs(rows, masks), torch.from_numpy(noise).to(self.device)
            )
        self._write_state(state, rows)
        return actions.numpy(force=True), log_probs.numpy(force=True)

    def _to_inputs(self, rows: Rows, masks: np.ndarray | None = None) -> Inputs:
        device = self.device
        mean_scale_limit = self.observation_normaliser.mean_scale_limit.to(device)
        inputs = self.inputs(torch.from_numpy(rows).to(device), mean_scale_limit)
        if masks is None:
            return inputs
        return inputs._replace(mask=torch.from_numpy(masks).to(device))

    def _write_state(self, state: torch.Tensor | None, rows: Rows) -> None:
        if state is not None:
            rows[:, self.observation_codec.state] = state.numpy(force=True)

    def _encode(
        self,
        observation: object,
        steps_left: ArrayLike | None,
        state: State | None,
        parts: list[ObservationPart],
    ) -> tuple[Rows, bool]:
        """Rows with these parts of a user's observations, and whether there was a single one."""
        codec = self.observation_codec
        count = _batch_size(observation, parts[0])
        batch = [observation] if count is None else observation
        origin = self.origin if codec.has_high_precision else None
        rows = codec.encode(batch, 1 if count is None else count, origin, steps_left, parts)
        require_state(state, len(rows), codec.state_size)
        if state is not None and codec.state_size:
            rows[:, codec.state] = state.array
        if not codec.are_finite(rows).all():
            raise InputError("the observation is NaN or infinite")
        return rows, count is None

    def _flat_masks(
        self, observation: object, mask: object, count: int, is_single: bool
    ) -> np.ndarray | None:
        """A user's masks as [count, logits] flags, or None if none is passed or needed."""
        if mask is None:
            if not self.observation_codec.mask_size:
                return None
            mask = _mask_in(observation)
        try:
            masks = self.action_codec.flat_masks([mask] if is_single else mask, count)
        except BadEnvOutput as error:
            raise InputError(f"got {error}") from None
        if not self.action_codec.num_logits or not self.action_codec.allows_something(masks).all():
            raise InputError("the mask allows no action")
        return masks


def _mask_in(observation: object) -> object:
    """The mask that an observation holds, or those of a list of observations."""
    if isinstance(observation, list):
        return list(map(_mask_in, observation))
    if not (isinstance(observation, Mapping) and MASK_KEY in observation):
        raise InputError("this policy was trained with action masks: pass mask=")
    return observation[MASK_KEY]


def _batch_size(observation: object, part: ObservationPart) -> int | None:
    """The number of observations in a batch, judged by one part. None for a single observation."""
    path, expected = part.leaf.path, part.space.shape
    if path and isinstance(observation, list) and isinstance(path[0], str):  # a list of dicts
        return len(observation)
    try:
        shape = np.shape(part.leaf.pick(observation))
    except LookupError, TypeError, ValueError:
        raise InputError(f"the observation lacks the part {part.leaf.name}, or is ragged") from None
    if shape == expected:
        return None
    if not shape or shape[1:] != expected:
        raise InputError(
            f"expected {part.leaf.name or 'an observation'} of shape {expected}, or a batch of "
            f"them; got shape {shape}"
        )
    return len(observation) if isinstance(observation, list) else shape[0]
