"""What vecpg reads in an env's infos: masks, marks of timeouts, and figures about an episode."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.spaces import leaves

MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
IN_OBSERVATION, IN_INFO, FROM_METHOD = (
    f'observation["{MASK_KEY}"]',
    f'info["{MASK_KEY}"]',
    f"{MASK_METHOD}()",
)
FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"
TIMEOUT_KEYS = "is_timeout", "time_outs", "TimeLimit.truncated"

_NOT_FIGURES = {MASK_KEY, *FINAL_KEYS, *TIMEOUT_KEYS, "final_info", "env_id", "players"}
_MAX_FIGURES = 100
_SEQUENCES = list, tuple, np.ndarray
_MAPPINGS = dict, Mapping  # the first is far quicker to test for


def takes_masks(action_space: Space[Any]) -> bool:
    return not all(isinstance(leaf.space, Box) for leaf in leaves(action_space))


def mask_source(observation_space: Space[Any], info: Any, has_method: bool) -> str | None:
    """Where an env gives its masks, judged by the info of a reset."""
    if isinstance(observation_space, Dict) and MASK_KEY in observation_space.spaces:
        return IN_OBSERVATION
    if has_mask(info[0] if isinstance(info, list) else info):
        return IN_INFO
    return FROM_METHOD if has_method else None


def has_mask(info: Any) -> bool:
    return isinstance(info, _MAPPINGS) and MASK_KEY in info


def mask_of(env: Any, source: str | None, observation: Any, info: Any) -> Any:
    """One env's mask for `observation`."""
    if source == FROM_METHOD:
        return env.get_wrapper_attr(MASK_METHOD)()
    holder = info if source == IN_INFO else observation
    if not has_mask(holder):
        raise BadEnvOutput(f"no {source}, though its reset gave one. Give a mask at every step.")
    return holder[MASK_KEY]


def late_mask() -> BadEnvOutput:
    return BadEnvOutput(
        f"{IN_INFO} from a step, but not from its reset. Give a mask there too, or train without "
        "masks by --no-action-masks."
    )


def info_entry(infos: Any, *keys: str) -> Any:
    """A vector env's batch under the first of `keys` that it has, or None."""
    if isinstance(infos, _SEQUENCES):
        own = [info_entry(info or {}, *keys) for info in infos]
        return own if any(value is not None for value in own) else None
    for key in keys:
        if key in infos:
            return infos[key]
    return None


def scalar_entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The entries that may be figures, each with the flags of the envs that set it, or None."""
    for key, value in info.items():
        if key in _NOT_FIGURES or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from scalar_entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value, info.get(f"_{key}")


def numbers_in(info: Any) -> dict[str, float]:
    """The figures in one env's info, by name."""
    numbers = {}
    for name, value, _ in scalar_entries(info) if isinstance(info, _MAPPINGS) and info else ():
        value = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(value, float | Real):
            numbers[name] = float(value)
    return numbers


@contextmanager
def keeping_info_types(envs: Any) -> Iterator[None]:
    """Gymnasium casts all envs' infos to the first one's type, so that 0.5 after 0 becomes 0.

    Inside this block, a batch whose entries differ in type or shape holds them as objects.
    """
    merge = envs._add_info

    def add_info(batches: dict[str, Any], info: dict[str, Any], env: int) -> Any:
        for key in batches.keys() & info.keys():
            batch, value = batches[key], info[key]
            if isinstance(batch, np.ndarray) and batch.dtype != object:
                is_plain = isinstance(value, int | float | np.generic | np.ndarray)
                array = np.asarray(value if is_plain else None)
                if (array.dtype, array.shape) != (batch.dtype, batch.shape[1:]):
                    batches[key] = np.fromiter(batch, object, len(batch))
        return merge(batches, info, env)

    envs._add_info = add_info
    try:
        yield
    finally:
        vars(envs).pop("_add_info", None)


class InfoSums(dict[str, tuple[float, float]]):
    """The sum and the count of each number that envs reported at their episodes' ends."""

    def add(self, name: str, total: float, count: float = 1) -> None:
        if count and math.isfinite(total) and (name in self or len(self) < _MAX_FIGURES):
            before = self.get(name, (0.0, 0.0))
            self[name] = before[0] + total, before[1] + count

    def add_episode(self, info: Any) -> None:
        for name, number in numbers_in(info).items():
            self.add(name, number)

    def add_batch(self, infos: Any, ended: Any) -> None:
        """From a vector env's infos, for the envs that are flagged."""
        if not isinstance(infos, _MAPPINGS):
            for env in ended.nonzero()[0]:
                self.add_episode(infos[env].get("final_info", infos[env]) or {})
        elif "final_info" in infos:
            self.add_batch(infos["final_info"], ended)
        else:
            for name, value, given in scalar_entries(infos):
                counted = ended if given is None else ended & given
                kind = getattr(value, "dtype", np.dtype(type(value))).kind
                if kind in "biuf" and np.shape(value) in ((), ended.shape):
                    counted = counted & np.isfinite(value)
                    self.add(name, float(np.where(counted, value, 0).sum()), int(counted.sum()))
                elif isinstance(value, np.ndarray) and value.shape == ended.shape:
                    for mixed in value[counted]:
                        self.add_episode({name: mixed})

    def merge(self, other: "InfoSums") -> None:
        for name, (total, count) in other.items():
            self.add(name, total, count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.items()}
