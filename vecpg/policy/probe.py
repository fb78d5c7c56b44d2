"""A fingerprint of a user's modules: their outputs on a few fixed observations.

Files hold weights but no code. A module with the right shapes but another activation, say, would
load without an error. So saving stores this probe, and loading recomputes and compares it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import torch
from gymnasium.spaces import Box

from vecpg import formulas
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.policy.model import Model
from vecpg.policy.networks import torch_threads

_FEATURES_KEY, _TOLERANCE_KEY = "probe/features", "probe/tolerance"
_ROWS = 4
_MAX_COLUMNS = 256
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 3e-2  # relative; a GPU may multiply with 10 bits


def make_probe(model: Model) -> dict[str, np.ndarray]:
    """The arrays to store. There are none if the modules raise, or give no repeatable outputs."""
    with suppress(Exception):  # a failed probe is no reason to lose a checkpoint
        features = _typical_features(model)
        tolerance = _CPU_TOLERANCE if model.device.type == "cpu" else _GPU_TOLERANCE
        probe = {_FEATURES_KEY: features, _TOLERANCE_KEY: np.array(tolerance, np.float32)}
        probe |= {f"probe/{role}": outputs for role, outputs in _outputs(model, features).items()}
        if differing_module(model, probe) is None:
            return probe
    return {}


def differing_module(model: Model, arrays: Mapping[str, np.ndarray]) -> str | None:
    """The role of the first module whose outputs differ from the probe in `arrays`, if any."""
    if _FEATURES_KEY not in arrays:
        return None
    for role, outputs in _outputs(model, arrays[_FEATURES_KEY]).items():
        expected = arrays[f"probe/{role}"]
        tolerance = arrays[_TOLERANCE_KEY] * np.abs(expected).max(initial=0) + 1e-5
        if outputs.shape != expected.shape or not (abs(outputs - expected) <= tolerance).all():
            return role
    return None


def _typical_features(model: Model) -> np.ndarray:
    """The normalised features of valid observations near the training mean."""
    codec = model.observation_codec
    rng = np.random.default_rng(0)
    mean, scale, limit = model.observation_normaliser.mean_scale_limit.numpy()
    origin = model.observation_normaliser.origin.numpy()
    raw = origin + mean + 1.5 * rng.standard_normal((_ROWS, codec.num_features)) / scale
    for part in codec.parts:
        if part.image_axes:
            continue
        values, space = raw[:, part.columns], part.space
        if part.one_hot:
            chosen = part.offsets + rng.integers(part.counts, size=(_ROWS, part.entries))
            values[...] = 0
            values[np.arange(_ROWS)[:, None], chosen] = 1
        elif isinstance(space, Box):
            rounded = values if space.low.dtype.kind == "f" else values.round()
            values[...] = np.clip(rounded, space.low.ravel(), space.high.ravel())
        else:  # MultiBinary
            values[...] = np.clip(values.round(), 0, 1)
    return formulas.normalised((raw - origin).astype(np.float32), mean, scale, limit)


def _outputs(model: Model, features: np.ndarray) -> dict[str, np.ndarray]:
    """Each user's module's outputs, by role.

    Stored probes depend on the pixel pattern and on `_sum_columns`, so those must never change.
    """
    codec = model.observation_codec
    rows = np.zeros((_ROWS, codec.size), np.float32)
    rows[:, : codec.num_features] = features
    for part in codec.images:
        pixels = part.cells(rows)
        pattern = np.arange(pixels.size).reshape(pixels.shape) * 37 % 256
        pixels[...] = pattern if part.is_bytes else pattern / 255
    identity = 0.0, 1.0, np.inf  # the features are normalised already
    with torch.no_grad(), torch_threads(1), RngStreams(0), _restoring_module_state(model):
        inputs = model.inputs(torch.from_numpy(rows).to(model.device), identity)
        actor_input, critic_input = model.trunk(inputs)
        outputs = {
            "encoder": actor_input,
            "actor": model.actor(actor_input),
            "critic": model.critic(critic_input),
        }
    return {role: _sum_columns(outputs[role].numpy(force=True)) for role in model.user_modules}


def _sum_columns(outputs: np.ndarray) -> np.ndarray:
    """Add up neighbouring columns, so that at most `_MAX_COLUMNS` are left."""
    width = outputs.shape[1]
    return np.add.reduceat(outputs, range(0, width, math.ceil(width / _MAX_COLUMNS)), 1)


@contextmanager
def _restoring_module_state(model: Model) -> Iterator[None]:
    """Undo what modules change in their buffers and attributes, such as a running mean."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    for module, attributes in saved:
        module._buffers = {
            name: None if buffer is None else buffer.clone()
            for name, buffer in attributes["_buffers"].items()
        }
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).update(attributes)
