"""One adapter for each way in which a gymnasium vector env resets finished episodes."""

import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from vecpg.config.options import AUTORESETS
from vecpg.envs.actions import ActionCodec
from vecpg.envs.adapters import other_libraries
from vecpg.envs.adapters.async_vector_env import death_in
from vecpg.envs.adapters.user_vector_env import IN_PLACE, checking_each_env, seed_workers
from vecpg.envs.checks import BadEnvOutput, checked_column, length_of
from vecpg.envs.group import common_description
from vecpg.envs.infos import (
    FINAL_KEYS,
    FROM_METHOD,
    IN_INFO,
    MASK_KEY,
    MASK_METHOD,
    InfoSums,
    has_mask,
    info_entry,
    late_mask,
    mask_source,
    takes_masks,
)
from vecpg.envs.interface import (
    ENV_FAULTS,
    EnvDescription,
    EnvFlags,
    EpisodeEnds,
    Peeking,
    ResetResult,
    StepResult,
    check_normalising,
    env_failure,
)
from vecpg.envs.source import describe
from vecpg.envs.spaces import leaves, map_leaves
from vecpg.errors import EnvError, InputError


class VectorAdapter(Peeking):
    """A vector env behind the `Envs` interface. It is closed only if `close` is given.

    `device` is that of an env whose observations are tensors, once it has been reset. `reset` and
    `step` copy those to the host, for evaluation; training uses `raw_reset` and `raw_step`.
    """

    mode: str

    def __init__(
        self, envs: Any, close: Callable[[], None] | None, key: str | None, reads_masks: bool
    ) -> None:
        self.envs, self._base, self._close = envs, other_libraries.base_of(envs), close
        self.num_envs: int = getattr(envs, "num_envs", None) or self._base.num_envs
        self._space, actions = other_libraries.single_spaces(envs)
        self.description = EnvDescription(self._space, actions, _time_limit(self._base))
        self.timeout_keys, self._actions = other_libraries.timeout_keys(key), ActionCodec(actions)
        self._leaves = [leaf for leaf in leaves(self._space) if leaf.is_supported]
        self.device: Any = None
        self.mask_source: str | None = None
        self._mask_method = other_libraries.env_methods(self._base, MASK_METHOD)
        for layer in other_libraries.wrapper_chain(envs):
            check_normalising(layer)
        self._reads_masks, self._borrowed = reads_masks and takes_masks(actions), ExitStack()
        self._is_each_env_checked = bool(close) or self._borrowed.enter_context(
            checking_each_env(self._base, self.mode == "same-step")
        )

    def raw_reset(self, seed: int | None) -> tuple[Any, Any]:
        self._peeked = None
        if seed is not None and isinstance(self._base, AsyncVectorEnv) and not self._close:
            self._guarded(seed_workers, self._base, seed)
        observations, infos = self._guarded(other_libraries.seeded_reset, self.envs, seed)
        for leaf in self._leaves[:1]:
            first = self._guarded(leaf.pick, observations)
            self.device = first.device if hasattr(first, "is_cuda") else None
            if length_of(first) not in (None, self.num_envs):
                raise InputError(
                    f"the vector env has {self.num_envs} envs, but its reset gave {len(first)} "
                    "rows. All envs must step together: leave out any batch_size."
                )
        if self._reads_masks:
            reset_infos = other_libraries.infos_after_reset(self._base, infos)
            self.mask_source = mask_source(self._space, reset_infos, bool(self._mask_method))
        return observations, infos

    def raw_step(self, actions: Any) -> tuple[Any, ...]:
        """`truncated` is None from an env that gives one flag."""
        result = self._guarded(self.envs.step, actions)
        try:
            if type(result) is not tuple or len(result) != 5:
                result = other_libraries.with_two_flags(result, None)
            observations, rewards, terminated, truncated, infos = result
            rewards = checked_column(rewards, self.num_envs, "rewards")
            terminated = checked_column(terminated, self.num_envs, "flags")
            if truncated is not None:
                truncated = checked_column(truncated, self.num_envs, "flags")
            if self._reads_masks and not self.mask_source and length_of(infos):  # noqa: SIM102
                if has_mask(infos[0] if isinstance(infos, list | tuple) and infos else infos):
                    raise late_mask()
        except BadEnvOutput as misfit:
            raise misfit.in_env(None) from None
        return observations, rewards, terminated, truncated, infos

    def raw_masks(self, observations: Any, infos: Any) -> Any:
        if self.mask_source == FROM_METHOD:
            return self._guarded(self._mask_method)
        is_in_info = self.mask_source == IN_INFO
        return info_entry(
            other_libraries.infos_after_reset(self._base, infos) if is_in_info else observations,
            MASK_KEY,
        )

    def _reset(self, seed: int | None) -> ResetResult:
        observations, infos = self._on_host(self.raw_reset(seed))
        return ResetResult(observations, self._masks(observations, infos), self.mask_source)

    def step(self, actions: Any, playing: EnvFlags | None = None) -> StepResult:
        if self.device is None:
            result = self.raw_step(actions)
        else:
            from vecpg.envs.tensors import to_device

            result = self._on_host(self.raw_step(to_device(actions, self.device)))
        observations, rewards, terminated, truncated, infos = result
        terminated = np.asarray(terminated, bool)
        flags = terminated, terminated & False if truncated is None else np.asarray(truncated, bool)
        valid = self._valid()
        if playing is not None:
            valid = playing if valid is None else valid & playing
        ended, episode_ends = flags[0] | flags[1], None
        if valid is not None:
            rewards, flags = np.where(valid, rewards, 0), (flags[0] & valid, flags[1] & valid)
        if np.count_nonzero(ended):
            episode_ends = self._endings(flags, observations, infos)
            observations, masks = self._after_ending(observations, infos, ended)
        else:
            masks = self._masks(observations, infos)
        return StepResult(observations, masks, rewards, valid, episode_ends)

    def close(self) -> None:
        self._borrowed.close()
        if self._close:
            self._close()

    def _endings(
        self, flags: tuple[EnvFlags, EnvFlags], observations: Any, infos: Any
    ) -> EpisodeEnds:
        info_sums = InfoSums()
        if infos:
            for marks in other_libraries.timeout_marks(infos, self.timeout_keys):
                flags = other_libraries.with_marks(*flags, np.asarray(marks, bool).reshape(-1))
            info_sums.add_batch(infos, flags[0] | flags[1])
        timed_out = (flags[1] > flags[0]).nonzero()[0].tolist()
        return EpisodeEnds(
            *flags, self._final_observations(timed_out, observations, infos), info_sums
        )

    def _masks(self, observations: Any, infos: Any, ended: EnvFlags | None = None) -> Any:
        """Envs that have `ended` allow everything, and need not give a mask."""
        if not self.mask_source:
            return None
        masks = self._on_host(self.raw_masks(observations, infos))
        if ended is None:
            return self._flat_masks(masks)
        if masks is None or isinstance(masks, list) or getattr(masks, "dtype", 0) == "O":
            free = np.ones(self._actions.logits, bool)
            given = [None] * self.num_envs if masks is None else masks
            masks = [free if is_over else own for own, is_over in zip(given, ended, strict=True)]
        return self._flat_masks(masks) | ended[:, None]

    def _flat_masks(self, masks: Any) -> Any:
        try:
            return self._actions.flat_masks(masks, self.num_envs)
        except BadEnvOutput as misfit:
            raise misfit.in_batch_from(0) from None

    def _on_host(self, tree: Any) -> Any:
        if self.device is None:
            return tree
        from vecpg.envs.tensors import to_host

        return to_host(tree)

    def _row(self, observations: Any, env: int) -> Any:
        return map_leaves(self._space, lambda batch: np.array(batch[env]), observations)

    def _replaced(self, observations: Any, envs: EnvFlags, others: Any) -> Any:
        """`others` has a row for every env, for each of `envs`, or one for all of them."""

        def replaced(batch: Any, other: Any) -> Any:
            batch, other = np.array(batch), np.asarray(other)
            batch[envs] = other[envs] if len(other) == self.num_envs else other
            return batch

        return map_leaves(self._space, replaced, observations, others)

    def _valid(self) -> EnvFlags | None:
        return None

    def _final_observations(self, envs: list[int], observations: Any, infos: Any) -> dict[int, Any]:
        return {env: self._row(observations, env) for env in envs}

    def _after_ending(self, observations: Any, infos: Any, ended: EnvFlags) -> tuple[Any, Any]:
        """What the envs act on next, and its masks."""
        return observations, self._masks(observations, infos)

    def _guarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except EnvError as error:
            raise EnvError(str(error)) from error.__cause__
        except ENV_FAULTS as error:
            raise _blame(self._base, error) from error


class SameStep(VectorAdapter):
    """The step that ends an episode also resets it, and leaves the final observation in infos."""

    mode = "same-step"
    _is_cleared = False
    _previous: Any = None

    def step(self, actions: Any, playing: EnvFlags | None = None) -> StepResult:
        step = super().step(actions, playing)
        self._previous = step.observations
        return step

    def _final_observations(self, envs: list[int], observations: Any, infos: Any) -> dict[int, Any]:
        if not envs or (given := info_entry(infos, *FINAL_KEYS)) is None:
            return {}
        if isinstance(given, Mapping | tuple):  # a tree of batches, like the observations
            return super()._final_observations(envs, given, infos)
        envs = [env for env in envs if given[env] is not None]
        if envs and not self._is_each_env_checked:
            self._look_for_overwriting(envs[0], given[envs[0]], observations)
        return {env: map_leaves(self._space, np.array, given[env]) for env in envs}

    def _look_for_overwriting(self, env: int, final: Any, after_reset: Any) -> None:
        """From outside a vector env this is only a suspicion: an episode may end where it began."""
        for leaf in self._leaves:
            own = leaf.pick(final)
            if not np.ndim(own) or not np.array_equal(own, leaf.pick(after_reset)[env]):
                self._is_cleared |= not leaf.path
            elif not self._is_cleared and self._previous is not None:
                self._is_cleared = not np.array_equal(own, leaf.pick(self._previous)[env])
                if self._is_cleared:
                    message = "a final observation equals the reset's. Perhaps the env rewrites "
                    warnings.warn(message + IN_PLACE, stacklevel=1)


class NextStep(VectorAdapter):
    """The step after an episode's end only resets it, and is no transition."""

    mode = "next-step"
    _resetting: EnvFlags | None = None

    def _reset(self, seed: int | None) -> ResetResult:
        start, self._resetting = super()._reset(seed), None
        self._placeholder = map_leaves(
            self._space, lambda batch: np.array(batch[:1]), start.observations
        )
        if isinstance(self._base, AsyncVectorEnv) and not self._base.shared_memory:
            # Its workers keep a pending reset through reset(). One step makes their state known.
            self.step(self._actions.first_allowed(start.masks, self.num_envs))
            start = super()._reset(seed)
        return start

    def _valid(self) -> EnvFlags | None:
        resetting, self._resetting = self._resetting, None
        return None if resetting is None else ~resetting

    def _after_ending(self, observations: Any, infos: Any, ended: EnvFlags) -> tuple[Any, Any]:
        # A terminal observation may be NaN, and its mask may allow nothing.
        self._resetting, masks = ended, self._masks(observations, infos, ended)
        return self._replaced(observations, ended, self._placeholder), masks


class Disabled(VectorAdapter):
    """Finished envs wait until they are reset by mask."""

    mode = "disabled"

    def _after_ending(self, observations: Any, infos: Any, ended: EnvFlags) -> tuple[Any, Any]:
        before = self._masks(observations, infos, ended)
        observations = map_leaves(self._space, np.array, observations)
        fresh, infos = self._guarded(self.envs.reset, options={"reset_mask": ended.copy()})
        observations = self._replaced(observations, ended, fresh)
        if before is None:
            return observations, None
        masks = self.raw_masks(observations, infos)
        if self.mask_source == IN_INFO and not isinstance(masks, Mapping):  # holes for the others
            masks = [masks[env] if ended[env] else before[env] for env in range(len(ended))]
        return observations, np.where(ended[:, None], self._flat_masks(masks), before)


_ADAPTERS = {adapter.mode: adapter for adapter in (SameStep, NextStep, Disabled)}


def adapt(
    envs: Any,
    autoreset: str | None = None,
    close: Callable[[], None] | None = None,
    timeout_key: str | None = None,
    reads_masks: bool = True,
) -> VectorAdapter:
    return _ADAPTERS[_autoreset_mode(envs, autoreset)](envs, close, timeout_key, reads_masks)


def stated_mode(envs: Any) -> str | None:
    # The attribute first: metadata is often a dict that other instances share and overwrite.
    stated = getattr(other_libraries.base_of(envs), "autoreset_mode", None)
    if stated is None and (metadata := getattr(envs, "metadata", {})) is not VectorEnv.metadata:
        stated = metadata.get("autoreset_mode")
    spelling = "".join(filter(str.isalpha, str(getattr(stated, "value", stated)))).lower()
    return next((mode for mode in AUTORESETS if mode.replace("-", "") == spelling), None)


def _autoreset_mode(envs: Any, declared: str | None) -> str:
    stated = stated_mode(envs)
    if stated and declared and stated != declared:
        raise InputError(f"this vector env is in {stated} mode; leave out --autoreset {declared}")
    if not (mode := stated or declared):
        raise InputError(
            f"{type(other_libraries.base_of(envs)).__name__} does not state how it resets finished "
            f"episodes. Declare it with --autoreset {{{','.join(AUTORESETS)}}}."
        )
    return mode


def _time_limit(envs: Any) -> int | None:
    if isinstance(envs, SyncVectorEnv):
        return common_description([describe(env) for env in envs.envs]).time_limit
    if isinstance(envs, AsyncVectorEnv):
        # Asking a worker for an attribute that it lacks would end it.
        has_limits = all(envs.call("has_wrapper_attr", "_max_episode_steps"))
        limits = set(envs.get_attr("_max_episode_steps")) if has_limits else set()
        return limits.pop() if len(limits) == 1 else None
    limit = getattr(envs, "max_episode_steps", None) or getattr(envs, "max_episode_length", None)
    with suppress(AttributeError, LookupError, TypeError):
        limit = limit or envs.config["max_episode_steps"]  # EnvPool's, where 2**31 - 1 is none
    return int(limit) if limit and 0 < limit < 2**31 - 1 else None


def _blame(envs: Any, error: BaseException) -> EnvError:
    """The error to raise for `error`, with the index of the env behind it if that can be found."""
    suspects = []
    if isinstance(envs, SyncVectorEnv):
        callers = {
            id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)
        }
        suspects = [index for index, env in enumerate(envs.envs) if id(env) in callers]
    elif isinstance(envs, AsyncVectorEnv):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # What the worker sent. Gymnasium garbles it if it has a "%", or an unusual type.
            if frame.f_code.co_name == "_raise_if_errors" and "trace" in (sent := frame.f_locals):
                cause = sent["trace"].rstrip().splitlines()[-1]
                return EnvError(f"env {sent['index']} raised {cause}\n\n{sent['trace']}")
        if isinstance(error, EOFError | ConnectionError):
            return death_in(envs)
    return env_failure(suspects[0] if suspects else None, error)
