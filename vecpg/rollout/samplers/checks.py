"""Checks that the step loops share: of the time left, and of actions that are not finite."""

import warnings

import numpy as np

from vecpg.arrays import ArrayT
from vecpg.errors import VecpgError, diverged, no_action_allowed, not_finite
from vecpg.rollout.buffer import RolloutBuffer


def restart_countdowns(
    steps_left: ArrayT, terminated: ArrayT, truncated: ArrayT, time_limit: int
) -> ArrayT:
    """Set `steps_left` to the limit where an episode has ended.

    Return the steps that were left at each timeout. All are 0 if the envs keep to the limit.
    """
    unused_steps = steps_left * (truncated > terminated)  # truncated and not terminated
    steps_left[terminated | truncated] = time_limit
    return unused_steps


def warn_of_early_truncation(time_limit: int) -> None:
    warnings.warn(
        f"an episode was truncated before the time limit of {time_limit} steps, so the time left "
        "that the policy observes is wrong. Apply TimeLimit as the last wrapper.",
        stacklevel=1,
    )


def bad_action_error(buffer: RolloutBuffer, rows: np.ndarray, first_env: int) -> VecpgError:
    """Why an action for one of these observations is not finite: the env's doing or the actor's."""
    codec, rows = buffer.observation_codec, rows.copy()
    rows[:, codec.state] = 0  # the memory's state is the actor's output
    finite = codec.are_finite(rows)
    if not finite.all():
        return not_finite(first_env + int(finite.argmin()), "an observation")
    if codec.mask_size:
        can_act = buffer.action_codec.allows_something(rows[:, codec.mask])
        if not can_act.all():
            return no_action_allowed(first_env + int(can_act.argmin()))
    return diverged("the actor's output")
