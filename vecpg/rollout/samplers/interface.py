"""What the collector asks of a sampler, and what it gets back."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvDescription

if TYPE_CHECKING:  # these load Numba, which a worker that only evaluates does not need
    from vecpg.engines.interface import Actor
    from vecpg.rollout.buffer import FinalObservations, RolloutBuffer


class Outcomes(NamedTuple):
    """Copies on the host of these four [T, N] arrays of a buffer."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray


class SamplerOutput(NamedTuple):
    """What a rollout gives beside the buffer's rows."""

    finals: list[FinalObservations] | None  # None if the sampler has put them in the buffer
    info_sums: InfoSums
    outcomes: Outcomes | None = None  # if the buffer is on a device


class Sampler(Protocol):
    """A loop that steps envs with an actor, and fills a buffer."""

    def restart(self, seed: int | None) -> None:
        """Reset the envs, and write their observations into the buffer's last row."""

    def fill(self) -> SamplerOutput:
        """Play from the buffer's first row. The collector has cleared the flags and drawn noise."""


class SelfSamplingEnvs(ABC):
    """Envs that run the actor where they are, in workers or in a kernel, a rollout at a time."""

    num_envs: int
    description: EnvDescription

    @abstractmethod
    def sampler(self, actor: Actor, buffer: RolloutBuffer, whole_episodes: bool) -> Sampler: ...
