"""One adapter for each way in which a vector env resets finished episodes.

    mode        the final observation is     the next episode's first observation comes from
    same-step   in the infos                 the step that ends the episode
    next-step   what the last step returns   one more step, which is no transition
    disabled    what the last step returns   `reset` with a mask

To add a mode, subclass `VectorAdapter`, override its three hooks as needed, and list the class in
`_ADAPTERS` and its name in `AUTORESETS`.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from vecpg.config.options import AUTORESETS
from vecpg.envs.adapters import other_libraries
from vecpg.envs.adapters.checked_vector_env import CheckedVectorEnv
from vecpg.envs.adapters.user_vector_env import REWRITES_IN_PLACE
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import FINAL_KEYS, Infos, InfoSums, info_entry
from vecpg.envs.interface import EnvFlags, EpisodeEnds, ResetResult, StepResult
from vecpg.envs.masks import IN_INFO
from vecpg.envs.spaces import map_leaves
from vecpg.errors import InputError


class VectorAdapter(CheckedVectorEnv):
    """A vector env behind the `Envs` interface. `reset` and `step` copy tensors to the host."""

    def step(self, actions: object, playing: EnvFlags | None = None) -> StepResult:
        if self.device is None:
            result = self.raw_step(actions)
        else:
            from vecpg.envs.tensors import to_device

            result = self._on_host(self.raw_step(to_device(actions, self.device)))
        observations, rewards, terminated, truncated, infos = result
        terminated = np.asarray(terminated, bool)
        if truncated is None:
            truncated = np.zeros(self.num_envs, bool)
        else:
            truncated = np.asarray(truncated, bool)
        ended = terminated | truncated  # also in envs that are not playing, which must still reset

        valid = self._take_valid()
        if playing is not None:
            valid = playing if valid is None else valid & playing
        if valid is not None:
            rewards = np.where(valid, rewards, 0)
            terminated, truncated = terminated & valid, truncated & valid

        if not np.count_nonzero(ended):
            return StepResult(observations, self._masks(observations, infos), rewards, valid, None)
        episode_ends = self._episode_ends(terminated, truncated, observations, infos)
        observations, masks = self._next_observations(observations, infos, ended)
        return StepResult(observations, masks, rewards, valid, episode_ends)

    # The three hooks, in which the modes differ.

    def _take_valid(self) -> EnvFlags | None:
        """The envs for which this step was a transition, or None for all. Called once a step."""
        return None

    def _final_observations(
        self, timed_out: list[int], observations: object, infos: Infos
    ) -> dict[int, object]:
        """A copy of the final observation of each env that timed out."""
        return {env: self._copy_row(observations, env) for env in timed_out}

    def _next_observations(
        self, observations: object, infos: Infos, ended: EnvFlags
    ) -> tuple[object, np.ndarray | None]:
        """The observations and masks to act on, after a step that ended some episodes."""
        return observations, self._masks(observations, infos)

    # What the modes share.

    def _reset(self, seed: int | None) -> ResetResult:
        observations, infos = self._on_host(self.raw_reset(seed))
        return ResetResult(observations, self._masks(observations, infos), self.mask_source)

    def _episode_ends(
        self, terminated: EnvFlags, truncated: EnvFlags, observations: object, infos: Infos
    ) -> EpisodeEnds:
        info_sums = InfoSums()
        if infos:
            for marks in other_libraries.timeout_marks(infos, self.timeout_keys):
                marks = np.asarray(marks, bool).reshape(-1)
                terminated, truncated = other_libraries.apply_timeout_marks(
                    terminated, truncated, marks
                )
            info_sums.add_batch(infos, terminated | truncated)
        timed_out = (truncated > terminated).nonzero()[0].tolist()  # truncated and not terminated
        finals = self._final_observations(timed_out, observations, infos)
        return EpisodeEnds(terminated, truncated, finals, info_sums)

    def _masks(
        self, observations: object, infos: Infos, ended: EnvFlags | None = None
    ) -> np.ndarray | None:
        """[N, logits] flags. Envs that have `ended` allow every action, and need give no mask."""
        if not self.mask_source:
            return None
        masks = self._on_host(self.raw_masks(observations, infos))
        if ended is None:
            return self._flat_masks(masks)
        if masks is None:
            masks = [None] * self.num_envs
        if isinstance(masks, list) or getattr(masks, "dtype", None) == "O":  # may hold None
            allow_all = np.ones(self._action_codec.num_logits, bool)
            masks = [allow_all if done else mask for mask, done in zip(masks, ended, strict=True)]
        return self._flat_masks(masks) | ended[:, None]

    def _flat_masks(self, masks: object) -> np.ndarray:
        try:
            return self._action_codec.flat_masks(masks, self.num_envs)
        except BadEnvOutput as error:
            raise error.in_batch_from(0) from None

    def _on_host(self, tree: object) -> Any:
        if self.device is None:
            return tree
        from vecpg.envs.tensors import to_host

        return to_host(tree)

    def _copy_row(self, observations: object, env: int) -> object:
        return map_leaves(self._space, lambda batch: np.array(batch[env]), observations)

    def _replace_rows(self, observations: object, rows: EnvFlags, replacements: object) -> object:
        """A copy with new `rows`, given for all envs, for the flagged ones, or as a single row."""

        def replace_in_leaf(batch: np.ndarray, new: np.ndarray) -> np.ndarray:
            batch, new = np.array(batch), np.asarray(new)
            batch[rows] = new[rows] if len(new) == self.num_envs else new
            return batch

        return map_leaves(self._space, replace_in_leaf, observations, replacements)


class SameStep(VectorAdapter):
    """The step that ends an episode also resets it, and leaves the final observation in infos."""

    mode = "same-step"
    _may_overwrite = True  # until overwriting has been ruled out, or warned of
    _previous_observations: object = None

    def step(self, actions: object, playing: EnvFlags | None = None) -> StepResult:
        result = super().step(actions, playing)
        self._previous_observations = result.observations
        return result

    def _final_observations(
        self, timed_out: list[int], observations: object, infos: Infos
    ) -> dict[int, object]:
        finals = info_entry(infos, *FINAL_KEYS) if timed_out else None
        if finals is None:
            return {}
        if isinstance(finals, (tuple, Mapping)):  # a tree of batches, like the observations
            return super()._final_observations(timed_out, finals, infos)
        envs = [env for env in timed_out if finals[env] is not None]
        if envs and not self._is_each_env_checked:
            self._warn_if_overwritten(envs[0], finals[envs[0]], observations)
        return {env: map_leaves(self._space, np.array, finals[env]) for env in envs}

    def _warn_if_overwritten(self, env: int, final: object, after_reset: object) -> None:
        """Warn once of a final observation that equals the reset's, and not the previous step's.

        It is no error, because an episode may really end where the next one begins. A vector env
        that reuses its array of observations is never warned of, as the previous step's are gone.
        """
        previous = self._previous_observations
        for leaf in self._leaves:
            value = leaf.pick(final)
            if not (np.ndim(value) and np.array_equal(value, leaf.pick(after_reset)[env])):
                if not leaf.path:  # the whole observation has survived a reset
                    self._may_overwrite = False
                continue
            if not self._may_overwrite or previous is None:
                continue
            if not np.array_equal(value, leaf.pick(previous)[env]):
                self._may_overwrite = False
                warnings.warn(
                    f"a final observation equals the reset's. Perhaps the env {REWRITES_IN_PLACE}",
                    stacklevel=1,
                )


class NextStep(VectorAdapter):
    """The step after an episode's end only resets it, and is no transition."""

    mode = "next-step"
    _resetting: EnvFlags | None = None  # the envs that the next step will reset

    def _reset(self, seed: int | None) -> ResetResult:
        start = super()._reset(seed)
        self._resetting = None
        self._filler = map_leaves(self._space, lambda rows: np.array(rows[:1]), start.observations)
        if isinstance(self._base, AsyncVectorEnv) and not self._base.shared_memory:
            # Its workers keep a pending reset through reset(). One step makes their state known.
            self.step(self._action_codec.first_allowed(start.masks, self.num_envs))
            start = super()._reset(seed)
        return start

    def _take_valid(self) -> EnvFlags | None:
        resetting, self._resetting = self._resetting, None
        return None if resetting is None else ~resetting

    def _next_observations(
        self, observations: object, infos: Infos, ended: EnvFlags
    ) -> tuple[object, np.ndarray | None]:
        self._resetting = ended
        # The actor gets a filler: a terminal observation may be NaN, and its mask may be empty.
        masks = self._masks(observations, infos, ended)
        return self._replace_rows(observations, ended, self._filler), masks


class Disabled(VectorAdapter):
    """Finished envs wait until they are reset by mask."""

    mode = "disabled"

    def _next_observations(
        self, observations: object, infos: Infos, ended: EnvFlags
    ) -> tuple[object, np.ndarray | None]:
        step_masks = self._masks(observations, infos, ended)
        observations = map_leaves(self._space, np.array, observations)  # the reset may overwrite
        options = {"reset_mask": ended.copy()}
        first_observations, infos = self._call(self.envs.reset, options=options)
        observations = self._replace_rows(observations, ended, first_observations)
        if step_masks is None:
            return observations, None
        masks = self.raw_masks(observations, infos)
        if self.mask_source == IN_INFO and not isinstance(masks, Mapping):
            # The reset's infos have no masks for the envs that play on.
            masks = [masks[env] if ended[env] else step_masks[env] for env in range(len(ended))]
        return observations, np.where(ended[:, None], self._flat_masks(masks), step_masks)


_ADAPTERS = {adapter.mode: adapter for adapter in (SameStep, NextStep, Disabled)}


def adapt(
    envs: object,
    autoreset: str | None = None,
    close: Callable[[], None] | None = None,
    timeout_key: str | None = None,
    reads_masks: bool = True,
) -> VectorAdapter:
    """The adapter for the mode that `envs` states, or else for `autoreset`. It never guesses."""
    mode = stated_mode(envs) or autoreset
    if not mode:
        raise InputError(
            f"{type(other_libraries.unwrapped_env(envs)).__name__} does not state how it resets "
            f"finished episodes. Declare it with --autoreset {{{','.join(AUTORESETS)}}}."
        )
    if autoreset and autoreset != mode:
        raise InputError(f"this vector env is in {mode} mode; leave out --autoreset {autoreset}")
    return _ADAPTERS[mode](envs, close, timeout_key, reads_masks)


def stated_mode(envs: object) -> str | None:
    """The autoreset mode that a vector env states, as an enum or in any spelling."""
    # The attribute first: metadata is often a dict that other instances share and overwrite.
    stated = getattr(other_libraries.unwrapped_env(envs), "autoreset_mode", None)
    metadata = getattr(envs, "metadata", {})
    if stated is None and metadata is not VectorEnv.metadata:
        stated = metadata.get("autoreset_mode")
    letters = "".join(filter(str.isalpha, str(getattr(stated, "value", stated)))).lower()
    return next((mode for mode in AUTORESETS if mode.replace("-", "") == letters), None)
