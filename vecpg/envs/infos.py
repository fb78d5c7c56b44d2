"""Reading an env's infos: the keys that vecpg knows, and the metrics of finished episodes."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from vecpg.envs.checks import NUMERIC_KINDS

Info = Mapping[str, Any]
# A vector env's infos: one dict of batches, or a dict for each env.
Infos = Info | list[Info] | tuple[Info, ...] | np.ndarray

MASK_KEY = "action_mask"
FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"
TIMEOUT_KEYS = "is_timeout", "time_outs", "TimeLimit.truncated"
MAPPINGS = dict, Mapping  # isinstance is far quicker for the first

NOT_METRICS = {MASK_KEY, *FINAL_KEYS, *TIMEOUT_KEYS, "final_info", "env_id", "players"}
_MAX_METRICS = 100
_SEQUENCES = list, tuple, np.ndarray


def info_entry(infos: Infos, *keys: str) -> Any:
    """A vector env's batch under the first of `keys` that it has, or None."""
    if isinstance(infos, _SEQUENCES):
        values = [info_entry(info or {}, *keys) for info in infos]
        return values if any(value is not None for value in values) else None
    for key in keys:
        if key in infos:
            return infos[key]
    return None


def final_infos_in(infos: Info) -> Infos | None:
    """The infos of the steps that ended episodes, where a same-step vector env keeps them apart."""
    final_infos = infos.get("final_info")
    return final_infos if final_infos is not None and len(final_infos) else None


def metric_entries(info: Info, prefix: str = "") -> Iterator[tuple[str, Any, np.ndarray | None]]:
    """The entries that may be metrics, as (name, value, flags of the envs that set it or None)."""
    for key, value in info.items():
        if key in NOT_METRICS or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from metric_entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value, info.get(f"_{key}")


def metrics_in(info: object) -> dict[str, float]:
    """The numbers in one env's info, by name."""
    if not (isinstance(info, MAPPINGS) and info):
        return {}
    metrics = {}
    for name, value, _ in metric_entries(info):
        value = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(value, (float, Real)):
            metrics[name] = float(value)
    return metrics


class InfoSums(dict[str, tuple[float, float]]):
    """The sum and the count of each metric that envs reported at their episodes' ends."""

    def add(self, name: str, total: float, count: float = 1) -> None:
        if count and math.isfinite(total) and (name in self or len(self) < _MAX_METRICS):
            old_total, old_count = self.get(name, (0.0, 0.0))
            self[name] = old_total + total, old_count + count

    def add_episode(self, info: object) -> None:
        for name, value in metrics_in(info).items():
            self.add(name, value)

    def add_batch(self, infos: Infos, ended: np.ndarray) -> None:
        """Add a vector env's infos, for the envs that have `ended`."""
        if not isinstance(infos, MAPPINGS):
            for env in ended.nonzero()[0]:
                info = infos[env] or {}
                self.add_episode(info.get("final_info") or info)
        elif (final_infos := final_infos_in(infos)) is not None:
            self.add_batch(final_infos, ended)
        else:
            for name, values, is_set in metric_entries(infos):
                counted = ended if is_set is None else ended & np.asarray(is_set, bool).ravel()
                if not isinstance(values, (np.ndarray, np.generic, int, float)):
                    continue
                values = np.asarray(values)
                if values.dtype.kind in NUMERIC_KINDS and values.shape in ((), ended.shape):
                    counted = counted & np.isfinite(values)
                    total = np.where(counted, values, 0).sum(dtype=np.float64)
                    self.add(name, float(total), int(counted.sum()))
                elif values.shape == ended.shape:
                    for value in values[counted]:  # objects, of which some may be numbers
                        self.add_episode({name: value})

    def merge(self, other: InfoSums) -> None:
        for name, (total, count) in other.items():
            self.add(name, total, count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.items()}
