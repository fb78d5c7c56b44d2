"""Discounted returns and advantages for a batch of envs, exact at timeouts.

Every array is [T, N]: T consecutive steps of N envs. The results are NumPy arrays for NumPy
arrays, and tensors on the same device for tensors. No argument is changed.

`next_values[t]` is the value of row t's true successor. For a truncated row that is the episode's
final observation, not the observation after the reset. Termination wins when both flags are set.
"""

import sys
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numba import types

from vecpg import formulas
from vecpg.config.options import TRUNCATIONS
from vecpg.errors import InputError
from vecpg.kernels.jit import compile_cached, inlined

__all__ = ["discounted_returns", "gae", "successor_values"]

Array: TypeAlias = Any  # a NumPy array or a torch tensor

_td_error = inlined(formulas.td_error)
_gae_step = inlined(formulas.gae_step)


def discounted_returns(
    rewards: Array, next_values: Array, terminated: Array, truncated: Array, gamma: float = 0.99
) -> Array:
    """The return G of each row.

    G[t] = rewards[t]                            if terminated[t]
           rewards[t] + gamma * next_values[t]   if truncated[t], or t is the last row
           rewards[t] + gamma * G[t + 1]         otherwise
    """
    return _scan(rewards, None, next_values, terminated, truncated, gamma, 1.0)


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> Array:
    """The generalised advantage estimate A of each row; the critic's target is `A + values`.

    error[t] = rewards[t] + gamma * (0 if terminated[t] else next_values[t]) - values[t]
    A[t] = error[t] + gamma * gae_lambda * (0 if the episode or rollout ends at t else A[t + 1])
    """
    return _scan(rewards, values, next_values, terminated, truncated, gamma, gae_lambda)


def successor_values(
    values: Array, truncated: Array, final_values: Array = None, truncation: str = "bootstrap"
) -> Array:
    """The `next_values` of a rollout under one of the four treatments of truncation.

    `values` is [T + 1, N]: its last row is for the observations that follow the rollout.
    `final_values`, which only `bootstrap` reads, has one value for each true entry of the boolean
    array `truncated`, in row-major order; or it is [T, N], and is read where `truncated` is true.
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
        return formulas.where(
            truncated, values[:-1] if truncation == "last-value" else 0.0, values[1:]
        )
    if final_values is None:
        raise InputError("bootstrap needs final_values; without them use truncation='last-value'")
    if np.ndim(final_values) == 2:
        return formulas.where(truncated, final_values, values[1:])
    successors = values[1:] * 1.0  # a copy, of an array or a tensor
    successors[truncated] = final_values
    return successors


def _scan(
    rewards: Array,
    values: Array | None,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """GAE, or the discounted return where there are no `values`."""
    if not (0 <= gamma <= 1 and 0 <= gae_lambda <= 1):
        raise InputError(f"gamma and gae_lambda must be in [0, 1]; got {gamma} and {gae_lambda}")
    arrays = [rewards, next_values if values is None else values, next_values]
    arrays += [terminated, truncated]
    shapes = [tuple(np.shape(array)) for array in arrays]
    if len(shapes[0]) != 2 or shapes.count(shapes[0]) != len(shapes):
        raise InputError(f"expected arrays of one shape [T, N]; got {sorted(set(shapes))}")

    torch = sys.modules.get("torch")
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)] if torch else []
    if not (torch and tensors):
        return _scan_arrays(arrays, values is None, gamma, gae_lambda)
    arrays = [torch.as_tensor(array, device=tensors[0].device) for array in arrays]
    precise = any(array.dtype == torch.float64 for array in arrays[:3])
    arrays[:3] = [array.to(torch.float64 if precise else torch.float32) for array in arrays[:3]]
    if tensors[0].device.type != "cpu" or any(array.requires_grad for array in arrays):
        return _scan_tensors(arrays, values is None, gamma, gae_lambda)
    views = [array.numpy() for array in arrays]
    return torch.from_numpy(_scan_arrays(views, values is None, gamma, gae_lambda))


def _scan_tensors(tensors: list[Array], as_return: bool, gamma: float, gae_lambda: float) -> Array:
    import torch

    rewards, values, next_values = tensors[:3]
    terminated, truncated = tensors[3].bool(), tensors[4].bool()
    if as_return:
        cut = torch.cat([truncated[:-1], torch.ones_like(truncated[-1:])])
        values, next_values = 0.0, formulas.where(cut, next_values, 0.0)
    errors = formulas.td_error(rewards, values, next_values, terminated, gamma)
    # Each pass doubles the reach of every row's sum, so a device gets log T launches and not T.
    ended, reach, decay = terminated | truncated, 1, gamma * gae_lambda
    while reach < len(errors):
        longer = formulas.gae_step(errors[:-reach], errors[reach:], ended[:-reach], decay**reach)
        errors = torch.cat([longer, errors[-reach:]])
        ended = torch.cat([ended[:-reach] | ended[reach:], ended[-reach:]])
        reach *= 2
    return errors


def _scan_arrays(arrays: list[Array], as_return: bool, gamma: float, gae_lambda: float) -> Array:
    rewards, values, next_values = map(np.asarray, arrays[:3])
    precise = "d" in (rewards.dtype.char, values.dtype.char, next_values.dtype.char)
    dtype = np.float64 if precise else np.float32
    result = np.empty(rewards.shape, dtype)
    loop_for(dtype)(
        *[np.ascontiguousarray(numbers, dtype) for numbers in (rewards, values, next_values)],
        *[np.ascontiguousarray(flags, np.bool_) for flags in arrays[3:]],
        as_return,
        gamma,
        gae_lambda,
        np.empty(rewards.shape[1]),  # the next row's results, in full precision
        result,
    )
    return result


@cache
def loop_for(dtype: type) -> Any:
    number = types.float64 if dtype is np.float64 else types.float32
    numbers = types.Array(number, 2, "C", readonly=True)
    flags = types.Array(types.boolean, 2, "C", readonly=True)
    options = (types.boolean, types.float64, types.float64, types.float64[::1])
    signature = types.none(numbers, numbers, numbers, flags, flags, *options, number[:, ::1])
    return compile_cached(_loop, signature)


def _loop(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    as_return: bool,
    gamma: float,
    gae_lambda: float,
    later: Array,
    result: Array,
) -> None:
    steps, envs = rewards.shape
    decay = gamma * gae_lambda
    for done in range(steps):
        # Counting down in plain sight makes LLVM give up on vectorising the loop over envs.
        step, last = (-1 - done) % steps, done == 0
        for env in range(envs):
            stops, cut = terminated[step, env], truncated[step, env] | last
            value = formulas.where(as_return, 0.0, values[step, env])
            next_value = formulas.where(as_return > cut, 0.0, next_values[step, env])
            error = _td_error(rewards[step, env], value, next_value, stops, gamma)
            later[env] = _gae_step(error, later[env], cut | stops, decay)
            result[step, env] = later[env]
