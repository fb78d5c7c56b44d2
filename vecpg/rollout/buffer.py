"""The rollout buffer: T steps of N envs, and the final observations of timeouts."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from vecpg.arrays import Array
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

Allocate = Callable[[tuple[int, ...], type], Any]  # zeros of a shape and dtype: array or tensor

ARRAYS = "observations", "actions", "log_probs", "rewards", "terminated", "truncated", "valid"
_BYTES_PER_ROW = 11  # the log-probability, the reward and three flags
_LEARNER_BYTES_PER_ROW = 24  # values, successors, advantages and indices


class FinalObservations(NamedTuple):
    """Final observations, and the rows of the flattened rollout that they end."""

    rows: Any
    observations: Any


class RolloutBuffer:
    """A rollout: row [t, n] is env n's transition from `observations[t, n]`, if `valid[t, n]`.

    Args:
        num_steps: T, the steps of each env in a rollout.
        num_envs: N, the number of envs.
        observation_space: That of a single env.
        action_space: That of a single env.
        time_limit: The policy's `time_limit`, if it observes the time left.
        allocate: Makes each array as `np.zeros` does, for instance in shared memory.
        observation_codec: The layout of an observation's row, which `for_policy` passes.

    Attributes:
        observations: [T + 1, N, size], encoded but not normalised. The last step holds what
            follows the rollout. Features that float32 would round are distances from `origin`,
            which is 0 unless they lie far from it.
        actions: [T, N, size], the actor's raw samples.
        log_probs: [T, N], of those samples.
        rewards: [T, N], as the envs gave them.
        terminated: [T, N].
        truncated: [T, N].
        valid: [T, N], false for a step that is no transition, such as one that only reset an env.
        finals: The final observation of each row that was truncated and not terminated.
    """

    def __init__(
        self,
        num_steps: int,
        num_envs: int,
        observation_space: Space[object],
        action_space: Space[object],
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
        shape, size = (num_steps, self.num_envs), self.observation_codec.size
        self._require_room(size + self.action_codec.size)
        self.observations = allocate((num_steps + 1, self.num_envs, size), np.float32)
        self.actions = allocate((*shape, self.action_codec.size), np.float32)
        self.log_probs, self.rewards = allocate((2, *shape), np.float32)
        self.terminated, self.truncated, self.valid = allocate((3, *shape), np.bool_)
        self.origin: Origin = allocate((self.observation_codec.num_features,), np.float64)
        self.finals = self._no_finals = FinalObservations(
            np.zeros(0, int), np.zeros((0, size), np.float32)
        )
        self._added: list[FinalObservations] = []  # an entry for each call of `add`

    @staticmethod
    def for_policy(
        policy: "Policy | Actor", num_steps: int, num_envs: int, *, allocate: Allocate = np.zeros
    ) -> RolloutBuffer:
        """Make a buffer with room for a policy's masks, memory and time left.

        Args:
            policy: The policy that will act and learn, or its actor.
            num_steps: The steps of each env in a rollout.
            num_envs: The number of envs.
            allocate: Makes each array as `np.zeros` does.

        Returns:
            An empty buffer.
        """
        codec = policy.observation_codec
        spaces = codec.space, policy.action_codec.space
        return RolloutBuffer(
            num_steps, num_envs, *spaces, allocate=allocate, observation_codec=codec
        )

    @property
    def images(self) -> dict[str, np.ndarray]:
        """Views of the observations' pixels, by name, as [T + 1, N, ...] in their own dtype."""
        return {
            part.leaf.name: part.cells(self.observations).reshape(
                -1, self.num_envs, *part.space.shape
            )
            for part in self.observation_codec.images
        }

    def add(
        self,
        observations: object,
        sample: "Sample",
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        next_observations: object,
        *,
        valid: ArrayLike = True,
        steps_left: ArrayLike | None = None,
    ) -> None:
        """Store one step of your own loop. After `num_steps` calls the next starts a new rollout.

        Args:
            observations: What the envs acted on: a batch, or a list with one for each env.
            sample: The result of `policy.sample` for them.
            rewards: One for each env.
            terminated: A flag for each env.
            truncated: A flag for each env.
            next_observations: The true successors: where an episode ended, its final observation.
            valid: False for each env that this step only reset.
            steps_left: What `policy.sample` was given, for a policy that observes the time left.
        """
        try:
            checked_column(sample.log_probs, self.num_envs, "samples")
            rewards = checked_column(rewards, self.num_envs, "rewards")
            terminated = checked_column(terminated, self.num_envs, "flags")
            truncated = checked_column(truncated, self.num_envs, "flags")
        except BadEnvOutput as error:
            raise InputError(f"got {error}") from None
        self._check_sample(sample)
        codec = self.observation_codec
        state, next_state = sample.states
        if len(self._added) == self.num_steps:
            self._added = []
        step = len(self._added)
        if step == 0:
            self.valid[...] = False
            self.move_origin(sample.origin)
        rows = self.observations[step]
        rows[...] = codec.encode(observations, self.num_envs, self.origin, steps_left)
        rows[:, codec.mask], rows[:, codec.state] = sample.masks, state
        self.actions[step], self.log_probs[step] = sample.raw_actions, sample.log_probs
        self.valid[step], self.rewards[step] = valid, np.where(valid, rewards, 0)
        self.terminated[step] = np.logical_and(terminated, valid)
        self.truncated[step] = np.logical_and(truncated, valid)

        needed = np.flatnonzero(self.valid[step] & ~self.terminated[step])  # to bootstrap from
        if steps_left is not None:
            steps_left = np.broadcast_to(steps_left, self.num_envs)[needed] - 1
        if isinstance(next_observations, list):
            chosen = [next_observations[env] for env in needed]
        else:
            chosen = map_leaves(
                codec.space, lambda batch: np.asarray(batch)[needed], next_observations
            )
        successors = self.observations[step + 1]
        successors[...] = 0
        successors[needed] = codec.encode(chosen, len(needed), self.origin, steps_left)
        successors[:, codec.state] = next_state
        timed_out = needed[self.truncated[step, needed]]
        self._added.append(
            FinalObservations(step * self.num_envs + timed_out, successors[timed_out])
        )
        if len(self._added) == self.num_steps:
            self.set_finals(self._added)

    def _check_sample(self, sample: Sample) -> None:
        mask_size = sample.masks.shape[1]
        if mask_size != self.observation_codec.mask_size:
            raise InputError(
                "the sample was drawn with a mask, which this buffer has no room for. Make the "
                "Policy with masked=True, and the buffer with RolloutBuffer.for_policy."
                if mask_size
                else "this buffer holds masks, and the sample was drawn without one"
            )
        if sample.states[0].shape[1] != self.observation_codec.state_size:
            raise InputError(
                "the policy's memory does not fit this buffer: use RolloutBuffer.for_policy"
            )

    def require_fit(self, actor: Actor) -> None:
        """Raise unless the actor has this buffer's layout. The kernels check no bounds."""
        space, actor_space = self.action_codec.space, actor.action_codec.space
        # Comparing spaces is slow, and most often they are one object.
        if self.observation_codec.signature != actor.observation_codec.signature or (
            space is not actor_space and space != actor_space
        ):
            raise InputError(
                f"the buffer has rows of {self.observation_codec.size} and {space}, the policy of "
                f"{actor.observation_codec.size} and {actor_space}. Make the buffer with the "
                "policy's spaces and time_limit, or with RolloutBuffer.for_policy."
            )

    def draw_noise(self, rng: np.random.Generator) -> None:
        """Fill `actions` with the noise that an actor turns into samples."""
        self.action_codec.draw_noise(rng, self.actions)

    def move_origin(self, origin: Origin) -> None:
        """Measure high-precision features from another origin, also in the stored rows."""
        if (
            self.observation_codec.has_high_precision
            and origin.shape == self.origin.shape
            and (origin != self.origin).any()
        ):
            self._shift_features(self.origin - origin)
            self.origin[...] = origin

    def _shift_features(self, shift: Origin) -> None:
        self.observations[..., : len(shift)] += shift
        self.finals.observations[:, : len(shift)] += shift

    def joined(self, parts: Sequence[Self]) -> Self:
        """A new buffer with the steps of `parts`, each of which goes on from the one before."""
        *starts, num_steps = accumulate((part.num_steps for part in parts), initial=0)
        whole = copy(self)
        whole._make_arrays(num_steps, self.zeros)
        whole.origin[...] = self.origin
        for start, part in zip(starts, parts, strict=True):
            for name in ARRAYS:
                array = getattr(part, name)
                getattr(whole, name)[start : start + len(array)] = array
        whole._join_finals(parts, [start * self.num_envs for start in starts])
        return whole

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Array:
        """Zeros of the same kind as this buffer's arrays."""
        return np.zeros(shape, dtype)

    def _join_finals(self, parts: Sequence[Self], first_rows: list[int]) -> None:
        self.set_finals(
            [
                part.finals._replace(rows=part.finals.rows + first_row)
                for part, first_row in zip(parts, first_rows, strict=True)
            ]
        )

    def set_finals(self, parts: Sequence[FinalObservations]) -> None:
        """Make `finals` from its parts, sorted by row."""
        self.finals = self._no_finals
        if parts:
            rows, observations = map(np.concatenate, zip(*parts, strict=True))
            order = rows.argsort()
            self.finals = FinalObservations(rows[order], observations[order])

    def slice_for(self, envs: slice) -> RolloutSlice:
        """What an actor needs to act for these envs."""
        size = self.action_codec.size
        env_actions = unshared_zeros((envs.stop - envs.start) * size, np.float64).reshape(-1, size)
        arrays = self.observations, self.actions, self.log_probs
        return RolloutSlice(*arrays, env_actions, envs.start, envs.stop)

    def checked_rows(self) -> tuple[RowIndices, int]:
        """The rows of the flattened observations that need a value, and how many are valid.

        The valid rows come first, then the observations that follow the rollout. If any of them
        is not finite, this raises.
        """
        if 0 < len(self._added) < self.num_steps:
            raise InputError(f"the buffer holds {len(self._added)} of its {self.num_steps} steps")
        rows = np.empty(self.valid.size + self.num_envs, np.int32)
        codec = self.observation_codec
        count = _list_valid(self.observations, codec.float_columns, self.rewards, self.valid, rows)
        if count < 0:
            raise self.bad_row_error(-1 - count)
        return rows[:count], count - self.num_envs

    def bad_row_error(self, row: int) -> EnvError:
        """The error for row `step * N + env`, whose observation or reward is not finite."""
        step, env = divmod(row, self.num_envs)
        is_observation_finite = self.observation_codec.are_finite(self.observations[step, env])
        return not_finite(env, "a reward" if is_observation_finite else "an observation")

    def final_observation_error(self, timed_out: Any) -> EnvError | None:
        """Why the rows that timed out cannot bootstrap, if they cannot."""
        rows, observations = self.finals
        if np.count_nonzero(timed_out) != len(rows):
            return missing_final_observation(
                np.setxor1d(np.flatnonzero(timed_out), rows)[0] % self.num_envs
            )
        if len(rows) and not (finite := self.observation_codec.are_finite(observations)).all():
            return not_finite(rows[finite.argmin()] % self.num_envs, "a final observation")
        return None

    def _require_room(self, floats_per_row: int) -> None:
        require_room(self.num_steps, self.num_envs, floats_per_row)


def flat(array: Any) -> Any:
    """[T, N, size] as [T * N, size]."""
    return array.reshape(-1, array.shape[-1])


def require_room(num_steps: int, num_envs: int, floats_per_row: int) -> None:
    """Raise unless such a buffer fits into memory, with what the learner adds to it."""
    rows = (num_steps + 1) * num_envs
    what = f"a rollout buffer for {num_steps:,} steps of {num_envs:,} envs"
    size = rows * (4 * floats_per_row + _BYTES_PER_ROW + _LEARNER_BYTES_PER_ROW)
    require_memory(size, what, "--num-steps or --num-envs")
    if rows >= 2**31:
        raise InputError(
            f"{what} is over the limit of 2**31 rows. Lower --num-steps or --num-envs."
        )


@helper
def _is_finite(observations: Floats3D, step: int, env: int, columns: int) -> bool:
    finite = True
    for column in range(columns):
        finite &= abs(observations[step, env, column]) < math.inf
    return finite


@kernel
def _list_valid(
    observations: Floats3D, columns: int, rewards: Floats2D, valid: Flags2D, rows: RowIndices
) -> int:
    """Fill `rows` and return their count, or -1 minus the first row that is not finite."""
    steps, envs = valid.shape
    count = 0
    for step in range(steps + 1):
        for env in range(envs):
            if step == steps or valid[step, env]:
                rows[count] = step * envs + env
                reward = rewards[step, env] if step < steps else 0.0
                if not (math.isfinite(reward) and _is_finite(observations, step, env, columns)):
                    return -1 - (step * envs + env)
                count += 1
    return count
