"""Calling a vector env of any library, checking what it returns, and naming the env that failed."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecpg.envs.actions import ActionCodec
from vecpg.envs.adapters import other_libraries
from vecpg.envs.adapters.async_vector_env import process_death_error
from vecpg.envs.adapters.user_vector_env import checking_each_env, for_each_env, seed_worker
from vecpg.envs.checks import BadEnvOutput, checked_column, length_of
from vecpg.envs.infos import MASK_KEY, Infos, info_entry
from vecpg.envs.interface import ENV_EXCEPTIONS, EnvDescription, PeekableEnvs, env_failure
from vecpg.envs.masks import (
    FROM_METHOD,
    IN_INFO,
    MASK_METHOD,
    find_mask_source,
    has_mask,
    late_mask_error,
    takes_masks,
)
from vecpg.envs.spaces import leaves
from vecpg.errors import EnvError, InputError

if TYPE_CHECKING:
    import torch


class CheckedVectorEnv(PeekableEnvs):
    """The part of an adapter that does not interpret episodes' ends.

    The `raw_` methods return the env's own arrays or tensors, which the device sampler uses as
    they are. `close` is None for a vector env that the user made: it is borrowed, and stays open.
    """

    mode: str  # the autoreset mode, as --autoreset spells it

    def __init__(
        self,
        envs: Any,
        close: Callable[[], None] | None,
        timeout_key: str | None,
        reads_masks: bool,
    ) -> None:
        self.envs, self._base, self._close = envs, other_libraries.unwrapped_env(envs), close
        self.num_envs: int = getattr(envs, "num_envs", None) or self._base.num_envs
        self._space, action_space = other_libraries.single_spaces(envs)
        time_limit = other_libraries.vector_time_limit(self._base)
        self.description = EnvDescription(self._space, action_space, time_limit)
        self.timeout_keys = other_libraries.timeout_keys(timeout_key)
        self.device: torch.device | None = None  # set by a reset that returns tensors
        self.mask_source: str | None = None  # set by a reset
        self._action_codec = ActionCodec(action_space)
        self._leaves = [leaf for leaf in leaves(self._space) if leaf.is_supported]
        self._reads_masks = reads_masks and takes_masks(action_space)
        self._mask_method = other_libraries.batched_method(self._base, MASK_METHOD)
        for layer in other_libraries.wrapper_chain(envs):
            other_libraries.check_normalising(layer)
        self._undo = ExitStack()
        self._is_each_env_checked = True  # vecpg adds the checks to the envs that it makes
        if close is None:
            checking = checking_each_env(self._base, self.mode == "same-step")
            self._is_each_env_checked = self._undo.enter_context(checking)

    def raw_reset(self, seed: int | None) -> tuple[Any, Infos]:
        """Reset all envs, and return (observations, infos)."""
        self._peeked = None
        if seed is not None and isinstance(self._base, AsyncVectorEnv) and not self._close:
            self._call(for_each_env, self._base, seed_worker, seed)
        observations, infos = self._call(other_libraries.seeded_reset, self.envs, seed)
        if self._leaves:
            batch = self._call(self._leaves[0].pick, observations)
            self.device = batch.device if hasattr(batch, "is_cuda") else None
            if length_of(batch) not in (None, self.num_envs):
                raise InputError(
                    f"the vector env has {self.num_envs} envs, but its reset gave {len(batch)} "
                    "rows. All envs must step together: leave out any batch_size."
                )
        if self._reads_masks:
            reset_infos = other_libraries.infos_after_reset(self._base, infos)
            self.mask_source = find_mask_source(self._space, reset_infos, bool(self._mask_method))
        return observations, infos

    def raw_step(self, actions: object) -> tuple[Any, ...]:
        """Step all envs, and return (observations, rewards, terminated, truncated, infos).

        `truncated` is None if the env gives a single `done` flag.
        """
        result = self._call(self.envs.step, actions)
        try:
            if type(result) is not tuple or len(result) != 5:
                result = other_libraries.with_two_flags(result, truncated=None)
            observations, rewards, terminated, truncated, infos = result
            rewards = checked_column(rewards, self.num_envs, "rewards")
            terminated = checked_column(terminated, self.num_envs, "flags")
            if truncated is not None:
                truncated = checked_column(truncated, self.num_envs, "flags")
            if self._reads_masks and not self.mask_source and length_of(infos):
                info = infos[0] if isinstance(infos, (list, tuple)) else infos
                if has_mask(info):
                    raise late_mask_error()
        except BadEnvOutput as error:
            raise error.in_env(None) from None
        return observations, rewards, terminated, truncated, infos

    def raw_masks(self, observations: Any, infos: Infos) -> Any:
        """The masks for `observations`, from wherever the envs give them."""
        if self.mask_source == FROM_METHOD:
            assert self._mask_method
            return self._call(self._mask_method)
        if self.mask_source == IN_INFO:
            return info_entry(other_libraries.infos_after_reset(self._base, infos), MASK_KEY)
        return info_entry(observations, MASK_KEY)

    def close(self) -> None:
        self._undo.close()
        if self._close:
            self._close()

    def _call[Result](
        self, function: Callable[..., Result], *args: object, **kwargs: object
    ) -> Result:
        """Call into the envs, and turn whatever they raise into an EnvError."""
        try:
            return function(*args, **kwargs)
        except EnvError as error:  # raised anew, to leave out the vector env's frames
            raise EnvError(str(error)) from error.__cause__
        except ENV_EXCEPTIONS as error:
            raise _error_naming_env(self._base, error) from error


def _error_naming_env(envs: object, error: BaseException) -> EnvError:
    """An EnvError for `error`, with the index of the failed env if the traceback shows it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(envs, SyncVectorEnv):
        callers = {id(frame.f_locals.get("self")) for frame in frames}
        for index, env in enumerate(envs.envs):
            if id(env) in callers:
                return env_failure(index, error)
    elif isinstance(envs, AsyncVectorEnv):
        for frame in frames:
            # Read what the worker sent: gymnasium garbles it if it has a "%" or an unusual type.
            if frame.f_code.co_name == "_raise_if_errors" and "trace" in frame.f_locals:
                index, trace = frame.f_locals["index"], frame.f_locals["trace"]
                return EnvError(f"env {index} raised {trace.rstrip().splitlines()[-1]}\n\n{trace}")
        if isinstance(error, EOFError | ConnectionError):
            return process_death_error(envs)
    return env_failure(None, error)
