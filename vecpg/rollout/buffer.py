"""The rollout buffer: T steps of N envs, and the final observations of timeouts."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from vecpg.config.options import check_option
from vecpg.engines.interface import Actor, RolloutSlice
from vecpg.envs.actions import ActionCodec
from vecpg.envs.checks import BadEnvOutput, checked_column
from vecpg.envs.observations import ObservationCodec, Origin
from vecpg.envs.spaces import map_leaves
from vecpg.errors import EnvError, InputError, missing_final_observation, not_finite
from vecpg.kernels.jit import (
    Flags2D,
    Floats2D,
    Floats3D,
    RowIndices,
    helper,
    kernel,
    unshared_zeros,
)
from vecpg.system.machine import require_memory

if TYPE_CHECKING:
    from vecpg.policy.policy import Policy, Sample

Allocate = Callable[[tuple[int, ...], type], Any]

ARRAYS = "observations", "actions", "log_probs", "rewards", "terminated", "truncated", "valid"
_LEARNER_BYTES_PER_ROW = 24  # values, successors, advantages and indices


class FinalObservations(NamedTuple):
    """Final observations, and the rows of the flattened rollout that they end."""

    rows: Any
    observations: Any


class RolloutBuffer:
    """Row [t, n] is env n's transition from `observations[t, n]`, if `valid[t, n]`.

    Observations are rows of an `ObservationCodec`, not normalised, with one more step for what
    follows the rollout. Actions are the actor's raw samples. Rewards are the env's own. `finals`
    holds the final observation of each row that was truncated and not terminated. Features of
    float64 and the like are distances from `origin`, which is 0 unless they lie far from it.
    """

    def __init__(
        self,
        num_steps: int,
        num_envs: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        time_limit: int | None = None,
        allocate: Allocate = np.zeros,
        observation_codec: ObservationCodec | None = None,
    ) -> None:
        self.num_envs: int = check_option("num_envs", num_envs)
        self.observation_codec = observation_codec or ObservationCodec(
            observation_space, time_limit and check_option("max_episode_steps", time_limit)
        )
        self.action_codec = ActionCodec(action_space)
        self._make_arrays(check_option("num_steps", num_steps), allocate)

    def _make_arrays(self, num_steps: int, allocate: Allocate) -> None:
        self.num_steps = num_steps
        shape, features = (num_steps, self.num_envs), self.observation_codec.size
        self._require_room(features + self.action_codec.size)
        self.observations = allocate((shape[0] + 1, shape[1], features), np.float32)
        self.actions = allocate((*shape, self.action_codec.size), np.float32)
        self.log_probs, self.rewards = allocate((2, *shape), np.float32)
        self.terminated, self.truncated, self.valid = allocate((3, *shape), np.bool_)
        self.origin: Origin = allocate((self.observation_codec.features,), np.float64)
        self.finals = self._no_finals = FinalObservations(
            np.zeros(0, int), np.zeros((0, features), np.float32)
        )
        self._added: list[FinalObservations] = []

    @staticmethod
    def for_policy(
        policy: "Policy",
        num_steps: int,
        num_envs: int,
        *,
        allocate: Allocate = np.zeros,
    ) -> "RolloutBuffer":
        """With room for the policy's masks, memory and time left."""
        spaces, observation_codec = (
            (policy.observation_space, policy.action_space),
            policy.observation_codec,
        )
        return RolloutBuffer(
            num_steps, num_envs, *spaces, allocate=allocate, observation_codec=observation_codec
        )

    @property
    def images(self) -> dict[str, Any]:
        """Views of the observations' pixels, by name, as [T + 1, N, ...] in their own dtype."""
        return {
            part.leaf.name: part.cells(self.observations).reshape(
                -1, self.num_envs, *part.space.shape
            )
            for part in self.observation_codec.images
        }

    def add(
        self,
        observations: Any,
        sample: "Sample",
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        next_observations: Any,
        *,
        valid: ArrayLike = True,
        steps_left: Any = None,
    ) -> None:
        """Store one step of a user's own loop. After `num_steps` calls the next starts afresh.

        `next_observations` are the true successors: where an episode ended, its final observation.
        `valid` is false for a step that only reset an env.
        """
        try:
            checked_column(sample.log_probs, self.num_envs, "samples")
            rewards = checked_column(rewards, self.num_envs, "rewards")
            terminated = checked_column(terminated, self.num_envs, "flags")
            truncated = checked_column(truncated, self.num_envs, "flags")
        except BadEnvOutput as misfit:
            raise InputError(f"got {misfit}") from None
        codec = self.observation_codec
        if sample.masks.shape[1] != codec.mask_size:
            raise InputError(
                "the sample was drawn with a mask, which this buffer has no room for. Make the "
                "Policy with masked=True, and the buffer with RolloutBuffer.for_policy."
                if sample.masks.shape[1]
                else "this buffer holds masks, and the sample was drawn without one"
            )
        if sample.states[0].shape[1] != codec.state_size:
            raise InputError(
                "the policy's memory does not fit this buffer: use RolloutBuffer.for_policy"
            )
        if len(self._added) == self.num_steps:
            self._added = []
        step = len(self._added)
        if step == 0:
            self.valid[...] = False
            self.move_origin(sample.origin)
        rows = self.observations[step]
        rows[...] = codec.encode(observations, self.num_envs, self.origin, steps_left)
        rows[:, codec.mask], rows[:, codec.state] = sample.masks, sample.states[0]
        self.actions[step], self.log_probs[step] = sample.raw_actions, sample.log_probs
        self.valid[step], self.rewards[step] = valid, np.where(valid, rewards, 0)
        self.terminated[step] = np.logical_and(terminated, valid)
        self.truncated[step] = np.logical_and(truncated, valid)

        needed = (self.valid[step] > self.terminated[step]).nonzero()[0]
        successors = self.observations[step + 1]
        successors[...] = 0
        left = (
            None if steps_left is None else np.broadcast_to(steps_left, self.num_envs)[needed] - 1
        )
        if isinstance(next_observations, list):
            chosen = [next_observations[env] for env in needed]
        else:
            chosen = map_leaves(codec.space, lambda own: np.asarray(own)[needed], next_observations)
        successors[needed] = codec.encode(chosen, len(needed), self.origin, left)
        successors[:, codec.state] = sample.states[1]
        timed_out = needed[self.truncated[step, needed]]
        self._added.append(
            FinalObservations(step * self.num_envs + timed_out, successors[timed_out])
        )
        if len(self._added) == self.num_steps:
            self.set_finals(self._added)

    def require_fit(self, actor: Actor) -> None:
        """The kernels check no bounds, so this must come before any of them."""
        own, theirs = self.action_codec.space, actor.action_codec.space
        # Comparing spaces is slow, and most often they are one object.
        if self.observation_codec.signature != actor.observation_codec.signature or (
            own is not theirs and own != theirs
        ):
            raise InputError(
                f"the buffer has rows of {self.observation_codec.size} and {own}, the policy of "
                f"{actor.observation_codec.size} and {theirs}. Make the buffer with the policy's "
                "spaces and time_limit, or with RolloutBuffer.for_policy."
            )

    def move_origin(self, origin: Origin) -> None:
        """Measure high-precision features from another origin, also in the stored rows."""
        codec = self.observation_codec
        if (
            codec.has_high_precision
            and origin.shape == self.origin.shape
            and (origin != self.origin).any()
        ):
            shift = self._like_rows(self.origin - origin)
            self.observations[..., : codec.features] += shift
            if self._owns_finals():
                self.finals.observations[:, : codec.features] += shift
            self.origin[...] = origin

    def joined(self, parts: Sequence[Self]) -> Self:
        """A new buffer with the steps of `parts`, each of which goes on from the one before."""
        whole, starts = copy(self), np.cumsum([0, *(part.num_steps for part in parts)]).tolist()
        whole._make_arrays(starts.pop(), self.zeros)
        whole.origin[...] = self.origin
        for start, part in zip(starts, parts, strict=True):
            for name in ARRAYS:
                array = getattr(part, name)
                getattr(whole, name)[start : start + len(array)] = array
        whole._join_finals(parts, [start * self.num_envs for start in starts])
        return whole

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return np.zeros(shape, dtype)

    def _join_finals(self, parts: Sequence[Self], first_rows: list[int]) -> None:
        pairs = zip((part.finals for part in parts), first_rows, strict=True)
        self.set_finals(
            [FinalObservations(rows + first, observations) for (rows, observations), first in pairs]
        )

    def _like_rows(self, array: Any) -> Any:
        return array

    def _owns_finals(self) -> bool:
        return True

    def set_finals(self, parts: Sequence[FinalObservations]) -> None:
        self.finals = self._no_finals
        if parts:
            rows, observations = map(np.concatenate, zip(*parts, strict=True))
            order = rows.argsort()
            self.finals = FinalObservations(rows[order], observations[order])

    def slice_for(self, envs: slice) -> RolloutSlice:
        size = self.action_codec.size
        env_actions = unshared_zeros((envs.stop - envs.start) * size, np.float64).reshape(-1, size)
        arrays = self.observations, self.actions, self.log_probs
        return RolloutSlice(*arrays, env_actions, envs.start, envs.stop)

    def checked_rows(self) -> tuple[RowIndices, int]:
        """The rows of the flattened observations that need a value, and how many are valid.

        The valid rows come first, then the observations that follow the rollout.
        """
        if 0 < len(self._added) < self.num_steps:
            raise InputError(f"the buffer holds {len(self._added)} of its {self.num_steps} steps")
        rows = np.empty(self.valid.size + self.num_envs, np.int32)
        codec = self.observation_codec
        count = _list_valid(self.observations, codec.float_columns, self.rewards, self.valid, rows)
        if count < 0:
            step, env = divmod(-count - 1, self.num_envs)
            observed = step < self.num_steps and codec.are_finite(self.observations[step, env])
            raise not_finite(env, "a reward" if observed else "an observation")
        return rows[:count], count - self.num_envs

    def fault_in_finals(self, timed_out: Any) -> EnvError | None:
        """Why the rows that timed out cannot bootstrap, if they cannot."""
        rows, observations = self.finals
        if np.count_nonzero(timed_out) != len(rows):
            return missing_final_observation(
                np.setxor1d(np.flatnonzero(timed_out), rows)[0] % self.num_envs
            )
        if len(rows) and not (finite := self.observation_codec.are_finite(observations)).all():
            return not_finite(rows[finite.argmin()] % self.num_envs, "a final observation")
        return None

    def _require_room(self, numbers_per_row: int) -> None:
        require_room(self.num_steps, self.num_envs, numbers_per_row)


def flat(array: Any) -> Any:
    """[T, N, size] as [T * N, size]."""
    return array.reshape(-1, array.shape[-1])


def require_room(num_steps: int, num_envs: int, numbers_per_row: int) -> None:
    rows = (num_steps + 1) * num_envs
    what = f"a rollout buffer for {num_steps:,} steps of {num_envs:,} envs"
    size = rows * (4 * numbers_per_row + 11 + _LEARNER_BYTES_PER_ROW)
    require_memory(size, what, "--num-steps or --num-envs")
    if rows >= 2**31:
        raise InputError(
            f"{what} is over the limit of 2**31 rows. Lower --num-steps or --num-envs."
        )


@helper
def _is_finite(observations: Floats3D, step: int, env: int, numbers: int) -> bool:
    finite = True
    for feature in range(numbers):
        finite &= abs(observations[step, env, feature]) < math.inf
    return finite


@kernel
def _list_valid(
    observations: Floats3D, numbers: int, rewards: Floats2D, valid: Flags2D, rows: RowIndices
) -> int:
    """Fill `rows` and return their count, or -1 minus the first row that is not finite."""
    steps, envs = valid.shape
    count = 0
    for step in range(steps + 1):
        for env in range(envs):
            if step == steps or valid[step, env]:
                rows[count] = step * envs + env
                reward = rewards[step, env] if step < steps else 0.0
                if not (math.isfinite(reward) and _is_finite(observations, step, env, numbers)):
                    return -1 - (step * envs + env)
                count += 1
    return count
