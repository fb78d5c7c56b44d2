"""A batch of envs as the rest of vecpg sees it. Autoreset conventions end here."""

import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from vecpg.config.options import MAX_ENVS
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import InfoSums
from vecpg.envs.spaces import GymSpace
from vecpg.errors import EnvError, InputError

EnvFlags = NDArray[np.bool_]  # a flag for each env
# One gymnasium env, and what its `reset` and `step` return.
GymEnv = gym.Env[Any, Any]
GymReset = tuple[object, dict[str, object]]
GymStep = tuple[object, SupportsFloat, bool, bool, dict[str, Any]]

ENV_EXCEPTIONS = Exception, SystemExit  # an env that calls sys.exit has not finished the run
# Added to an env's seed to seed the global generators: while it is made, and between its steps.
SEED_OFFSET_MAKING = 2**31
SEED_OFFSET_BETWEEN = 2**31 + 2**29


class EpisodeEnds(NamedTuple):
    """The episodes that ended in one step. Where both flags are set, termination wins."""

    terminated: EnvFlags
    truncated: EnvFlags
    # By env, for those that timed out. An env that gave no final observation is missing.
    final_observations: dict[int, object]
    info_sums: InfoSums

    @classmethod
    def none_of(cls, num_envs: int) -> EpisodeEnds:
        return cls(np.zeros(num_envs, bool), np.zeros(num_envs, bool), {}, InfoSums())


class ResetResult(NamedTuple):
    observations: Any  # a list with one for each env, or a tree of arrays with a row for each
    masks: Any
    mask_source: str | None  # None, like the masks, if the envs give none


class StepResult(NamedTuple):
    observations: Any  # what each env acts on next: never a final observation
    masks: Any  # for those observations
    rewards: list[float] | np.ndarray
    valid: EnvFlags | None  # false where the step only reset an env; None if all are true
    episode_ends: EpisodeEnds | None  # None if no episode ended


class EnvDescription(NamedTuple):
    observation_space: GymSpace
    action_space: GymSpace
    time_limit: int | None


class Envs(Protocol):
    """What samplers and evaluation need of a batch of envs."""

    num_envs: int
    description: EnvDescription

    def reset(self, seed: int | None) -> ResetResult:
        """Start new episodes, in env i with `seed + i`."""

    def step(self, actions: object, playing: EnvFlags | None = None) -> StepResult:
        """Step the envs. Those that are not `playing` are invalid, and need not be stepped."""

    def close(self) -> None: ...


class PeekableEnvs:
    """Envs whose first reset can be looked at early, as only a reset shows if they give masks."""

    _peeked: tuple[int, ResetResult] | None = None

    def peek(self, seed: int) -> ResetResult:
        """Reset now, and keep the result for the next `reset` if that has the same seed."""
        self._peeked = seed, self._reset(seed)
        return self._peeked[1]

    def reset(self, seed: int | None) -> ResetResult:
        peeked_seed, result = self._peeked or (None, None)
        self._peeked = None
        return result if result and peeked_seed == seed else self._reset(seed)

    def _reset(self, seed: int | None) -> ResetResult:
        raise NotImplementedError


class TransparentWrapper(gym.Wrapper[object, object, object, object]):
    """The base of the wrappers that vecpg adds. `set_attr` never stops at them."""

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        is_set = self.env.set_wrapper_attr(name, value, force=False)
        return is_set or (force and self.unwrapped.set_wrapper_attr(name, value))


def common_description(descriptions: Sequence[EnvDescription]) -> EnvDescription:
    """The spaces that all envs share, and their time limit if they share that too."""
    first, *others = [(env.observation_space, env.action_space) for env in descriptions]
    for spaces in others:
        if spaces != first:
            raise InputError(f"all envs must have the same spaces; got {first} and {spaces}")
    limits = {env.time_limit for env in descriptions}
    return EnvDescription(*first, limits.pop() if len(limits) == 1 else None)


def env_seed(seed: int, offset: int = 0, *, evaluation: bool = False) -> int:
    """The first env's seed. Training and evaluation each have half of the range of an int32.

    Steps of the golden ratio keep the ranges of nearby seeds as far apart as they can be.
    """
    span = 2**30 - MAX_ENVS
    start = 2**30 if evaluation else 0
    return start + (seed * 662_960_887 + offset) % span


def env_failure(index: int | None, error: BaseException) -> EnvError:
    """An EnvError for what an env raised. It has the traceback as text, to cross processes."""
    if isinstance(error, BadEnvOutput):
        return error.in_env(index)
    culprit = "the vector env" if index is None else f"env {index}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvError(f"{culprit} raised {type(error).__name__}: {error}\n\n{trace}")


def close_env(env: GymEnv) -> None:
    try:
        env.close()
    except Exception as error:  # it must not cost the run its results
        warnings.warn(f"an env raised {error!r} as it closed", stacklevel=1)
