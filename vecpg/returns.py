"""Discounted returns and advantages for a batch of envs, exact at timeouts.

Arrays are [T, N]: T consecutive steps of N envs. The results are NumPy arrays for NumPy arrays,
and tensors on the same device for tensors. No argument is changed.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import types

from vecpg import formulas
from vecpg.arrays import Array, ArrayT
from vecpg.config.options import TRUNCATIONS
from vecpg.errors import InputError
from vecpg.kernels.jit import compile_cached, inlined

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["discounted_returns", "gae", "successor_values"]

_td_error = inlined(formulas.td_error)
_gae_step = inlined(formulas.gae_step)


def discounted_returns(
    rewards: ArrayT, next_values: ArrayT, terminated: ArrayT, truncated: ArrayT, gamma: float = 0.99
) -> ArrayT:
    """The discounted return G of each row, as [T, N].

    G[t] = rewards[t]                            if terminated[t]
           rewards[t] + gamma * next_values[t]   if truncated[t], or t is the last row
           rewards[t] + gamma * G[t + 1]         otherwise

    Args:
        rewards: [T, N].
        next_values: [T, N] values of each row's true successor. For a truncated row that is the
            episode's final observation, not the one after the reset. See `successor_values`.
        terminated: [T, N] flags of terminal states. They win where both flags are set.
        truncated: [T, N] flags of timeouts.
        gamma: The discount, in [0, 1].
    """
    return _scan([rewards, next_values, next_values, terminated, truncated], True, gamma, 1.0)


def gae(
    rewards: ArrayT,
    values: ArrayT,
    next_values: ArrayT,
    terminated: ArrayT,
    truncated: ArrayT,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> ArrayT:
    """The generalised advantage estimate A of each row, as [T, N]. `A + values` is the target.

    δ[t] = rewards[t] + gamma * (0 if terminated[t] else next_values[t]) - values[t]
    A[t] = δ[t] + gamma * gae_lambda * (0 if the episode or rollout ends at t else A[t + 1])

    Args:
        rewards: [T, N].
        values: [T, N] values of each row's observation.
        next_values: [T, N] values of each row's true successor, as in `discounted_returns`.
        terminated: [T, N] flags of terminal states. They win where both flags are set.
        truncated: [T, N] flags of timeouts.
        gamma: The discount, in [0, 1].
        gae_lambda: From 0, for the one-step TD error, to 1, for the return less the value.
    """
    return _scan([rewards, values, next_values, terminated, truncated], False, gamma, gae_lambda)


def successor_values(
    values: ArrayT,
    truncated: ArrayT,
    final_values: ArrayT | None = None,
    truncation: str = "bootstrap",
) -> ArrayT:
    """The [T, N] `next_values` of a rollout, under one of the four treatments of truncation.

    Args:
        values: [T + 1, N]. The last row is for the observations that follow the rollout.
        truncated: [T, N] flags of timeouts.
        final_values: The values of the timeouts' final observations: one for each true entry of
            `truncated` in row-major order, or [T, N]. Only "bootstrap" reads them.
        truncation: What follows a timeout: its final value for "bootstrap", the row's own value
            for "last-value", and 0 for "terminal" and "finite-horizon".
    """
    if truncation not in TRUNCATIONS:
        raise InputError(f"truncation must be one of {', '.join(TRUNCATIONS)}; got {truncation!r}")
    if tuple(values[1:].shape) != tuple(truncated.shape):
        raise InputError(
            f"values must have one row more than truncated; got shapes {tuple(values.shape)} "
            f"and {tuple(truncated.shape)}"
        )
    truncated = truncated != 0
    if truncation != "bootstrap":
        stand_in = values[:-1] if truncation == "last-value" else 0.0
        return formulas.where(truncated, stand_in, values[1:])
    if final_values is None:
        raise InputError("bootstrap needs final_values; without them use truncation='last-value'")
    if np.ndim(final_values) == 2:
        return formulas.where(truncated, final_values, values[1:])
    next_values = values[1:] * 1.0  # a floating-point copy, of an array or a tensor
    next_values[truncated] = final_values
    return next_values


def _scan(arrays: list[Array], as_return: bool, gamma: float, gae_lambda: float) -> Any:
    """Check the arguments, and run the recurrence in the way that suits their kind.

    `arrays` are rewards, values, next values, terminated and truncated. With `as_return` the
    values count as 0, except where the return bootstraps.
    """
    if not (0 <= gamma <= 1 and 0 <= gae_lambda <= 1):
        raise InputError(f"gamma and gae_lambda must be in [0, 1]; got {gamma} and {gae_lambda}")
    shapes = [tuple(np.shape(array)) for array in arrays]
    if len(shapes[0]) != 2 or shapes.count(shapes[0]) != len(shapes):
        raise InputError(f"expected arrays of one shape [T, N]; got {sorted(set(shapes))}")

    torch = sys.modules.get("torch")  # if it was never imported, there are no tensors
    devices = [array.device for array in arrays if isinstance(array, torch.Tensor)] if torch else []
    if not (torch and devices):
        return _scan_arrays(arrays, as_return, gamma, gae_lambda)
    tensors = [torch.as_tensor(array, device=devices[0]) for array in arrays]
    has_doubles = any(tensor.dtype == torch.float64 for tensor in tensors[:3])
    dtype = torch.float64 if has_doubles else torch.float32
    tensors[:3] = [tensor.to(dtype) for tensor in tensors[:3]]
    if devices[0].type != "cpu" or any(tensor.requires_grad for tensor in tensors):
        return _scan_tensors(tensors, as_return, gamma, gae_lambda)
    views = [tensor.numpy() for tensor in tensors]
    return torch.from_numpy(_scan_arrays(views, as_return, gamma, gae_lambda))


def _scan_tensors(
    tensors: list[Tensor], as_return: bool, gamma: float, gae_lambda: float
) -> Tensor:
    """Each pass doubles the steps that a row sums, so a device gets log T launches and not T."""
    import torch

    rewards, values, next_values, terminated, truncated = tensors
    terminated, truncated = terminated.bool(), truncated.bool()
    if as_return:
        bootstraps = torch.cat([truncated[:-1], torch.ones_like(truncated[-1:])])
        values, next_values = rewards.new_zeros(()), next_values.where(bootstraps, 0.0)
    sums = formulas.td_error(rewards, values, next_values, terminated, gamma)
    ended = terminated | truncated
    span = 1
    while span < len(sums):
        decay = (gamma * gae_lambda) ** span
        longer_sums = formulas.gae_step(sums[:-span], sums[span:], ended[:-span], decay)
        sums = torch.cat([longer_sums, sums[-span:]])
        ended = torch.cat([ended[:-span] | ended[span:], ended[-span:]])
        span *= 2
    return sums


def _scan_arrays(
    arrays: list[Array], as_return: bool, gamma: float, gae_lambda: float
) -> np.ndarray:
    rewards, values, next_values = map(np.asarray, arrays[:3])
    has_doubles = "d" in (rewards.dtype.char, values.dtype.char, next_values.dtype.char)
    dtype = np.float64 if has_doubles else np.float32
    result = np.empty(rewards.shape, dtype)
    compiled_scan(dtype)(
        *[np.ascontiguousarray(floats, dtype) for floats in (rewards, values, next_values)],
        *[np.ascontiguousarray(flags, np.bool_) for flags in arrays[3:]],
        as_return,
        gamma,
        gae_lambda,
        np.empty(rewards.shape[1]),
        result,
    )
    return result


@cache
def compiled_scan(dtype: type) -> Callable[..., None]:
    """`_scan_kernel` for float32 or float64, compiled on first use."""
    element = types.float64 if dtype is np.float64 else types.float32
    floats = types.Array(element, 2, "C", readonly=True)
    flags = types.Array(types.boolean, 2, "C", readonly=True)
    options = types.boolean, types.float64, types.float64
    outputs = types.float64[::1], element[:, ::1]
    signature = types.none(floats, floats, floats, flags, flags, *options, *outputs)
    return compile_cached(_scan_kernel, signature)


def _scan_kernel(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    as_return: bool,
    gamma: float,
    gae_lambda: float,
    carry: np.ndarray,  # [N]: the next step's results, in float64
    result: np.ndarray,
) -> None:
    steps, envs = rewards.shape
    gamma_lambda = gamma * gae_lambda
    for steps_done in range(steps):
        # A range that counts down makes LLVM give up on vectorising the loop over envs.
        step = (-1 - steps_done) % steps
        is_last = steps_done == 0
        for env in range(envs):
            is_terminal = terminated[step, env]
            is_cut = truncated[step, env] | is_last
            skips_next_value = as_return > is_cut  # "and not", without a branch
            value = formulas.where(as_return, 0.0, values[step, env])
            next_value = formulas.where(skips_next_value, 0.0, next_values[step, env])
            td_error = _td_error(rewards[step, env], value, next_value, is_terminal, gamma)
            carry[env] = _gae_step(td_error, carry[env], is_cut | is_terminal, gamma_lambda)
            result[step, env] = carry[env]
