"""A batch of envs as the rest of vecpg sees it. Autoreset conventions end here."""

import traceback
import warnings
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import NDArray

from vecpg.config.options import MAX_ENVS
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import InfoSums
from vecpg.errors import EnvError, InputError

EnvFlags = NDArray[np.bool_]

ENV_FAULTS = Exception, SystemExit  # an env that calls sys.exit has not finished the run
# Added to an env's seed for the global generators' streams: as it is made, and around its steps.
SEED_OFFSET_MAKING, SEED_OFFSET_BETWEEN = 2**31, 2**31 + 2**29
_NORMALISING_WRAPPERS = "NormalizeObservation", "NormalizeReward", "VecNormalize"


class EpisodeEnds(NamedTuple):
    terminated: EnvFlags
    truncated: EnvFlags
    # By env, for those that timed out. An env that gave no final observation is missing.
    final_observations: dict[int, Any]
    info_sums: InfoSums

    @classmethod
    def none_of(cls, num_envs: int) -> "EpisodeEnds":
        return cls(np.zeros(num_envs, bool), np.zeros(num_envs, bool), {}, InfoSums())


class ResetResult(NamedTuple):
    observations: Any  # a list with one for each env, or a tree of arrays with a row for each
    masks: Any
    mask_source: str | None  # None, like the masks, if the envs give none


class StepResult(NamedTuple):
    observations: Any  # what each env acts on next: never a final observation
    masks: Any  # for those observations
    rewards: Any
    valid: EnvFlags | None  # false where the step only reset an env; None if all are true
    episode_ends: EpisodeEnds | None  # None if no episode ended


class EnvDescription(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    time_limit: int | None


class Envs(Protocol):
    num_envs: int
    description: EnvDescription

    def reset(self, seed: int | None) -> ResetResult:
        """Start new episodes, in env i with `seed + i`."""

    def step(self, actions: Any, playing: EnvFlags | None = None) -> StepResult:
        """Step the envs. Those that are not `playing` are invalid, and need not be stepped."""

    def close(self) -> None: ...


class Peeking:
    """Only a reset shows whether envs give masks. `peek` keeps it for the first episodes."""

    _peeked: tuple[int, ResetResult] | None = None

    def peek(self, seed: int) -> ResetResult:
        self._peeked = seed, self._reset(seed)
        return self._peeked[1]

    def reset(self, seed: int | None) -> ResetResult:
        peeked, self._peeked = self._peeked, None
        return peeked[1] if peeked and peeked[0] == seed else self._reset(seed)

    def _reset(self, seed: int | None) -> ResetResult:
        raise NotImplementedError


def env_seed(seed: int, offset: int = 0, *, evaluation: bool = False) -> int:
    """The first env's seed. Training and evaluation each have half of the range of an int32.

    Steps of the golden ratio keep the ranges of nearby seeds as far apart as they can be.
    """
    span = 2**30 - MAX_ENVS
    return (seed * 662_960_887 + offset) % span + evaluation * 2**30


def env_failure(index: int | None, error: BaseException) -> EnvError:
    """An error that carries the traceback as text, and so can cross to another process."""
    if isinstance(error, BadEnvOutput):
        return error.in_env(index)
    culprit = "the vector env" if index is None else f"env {index}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return EnvError(f"{culprit} raised {type(error).__name__}: {error}\n\n{trace}")


def close_env(env: Any) -> None:
    try:
        env.close()
    except Exception as error:  # no reason to lose what comes after
        warnings.warn(f"an env raised {error!r} as it closed", stacklevel=1)


def check_normalising(wrapper: Any, may_refuse: bool = False) -> None:
    """Where vecpg makes the wrapper, the policy would be useless without its statistics."""
    name = type(wrapper).__name__
    if name not in _NORMALISING_WRAPPERS or not getattr(wrapper, "update_running_mean", True):
        return
    message = (
        f"the statistics of the {name} wrapper are not saved with the policy. Remove the wrapper: "
        "vecpg normalises observations and rewards itself."
    )
    if may_refuse and name == "NormalizeObservation":
        raise InputError(message)
    warnings.warn(message, stacklevel=1)
