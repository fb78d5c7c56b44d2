"""What a user's modules compute on fixed inputs. Files hold no code, but with this a module of the
same shapes that computes something else is noticed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray

from vecpg import formulas
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.policy.model import Model
from vecpg.policy.networks import torch_threads

Outputs = dict[str, NDArray[np.float32]]

_PREFIX = "probe/"
_FEATURES, _TOLERANCE = f"{_PREFIX}features", f"{_PREFIX}tolerance"
_ROWS, _MAX_COLUMNS = 4, 256
_TOLERANCES = {"cpu": 1e-3, "cuda": 3e-2}  # a GPU may multiply with 10 bits


def stored_probe(model: Model) -> Outputs:
    """Empty where the modules give no repeatable answer."""
    with suppress(Exception):  # no reason to lose a checkpoint
        features, tolerance = _features(model), _TOLERANCES.get(model.device.type, 3e-2)
        stored = {_FEATURES: features, _TOLERANCE: np.array(tolerance, np.float32)}
        stored |= _outputs(model, features)
        if differing_module(model, stored) is None:
            return stored
    return {}


def differing_module(model: Model, stored: Outputs) -> str | None:
    """The first of the user's modules whose outputs are not the stored ones."""
    if _FEATURES not in stored:
        return None
    for name, outputs in _outputs(model, stored[_FEATURES]).items():
        allowed = stored[_TOLERANCE] * np.abs(stored[name]).max(initial=0) + 1e-5
        if (
            outputs.shape != stored[name].shape
            or not (abs(outputs - stored[name]) <= allowed).all()
        ):
            return name.removeprefix(_PREFIX)
    return None


def _features(model: Model) -> NDArray[np.float32]:
    """Those of some typical members of the observation space, normalised."""
    codec, rng = model.observation_codec, np.random.default_rng(0)
    mean, scale, limit = model.observation_normaliser.mean_scale_limit.numpy()
    origin = model.observation_normaliser.origin.numpy()
    raw = origin + mean + 1.5 * rng.standard_normal((_ROWS, codec.features)) / scale
    for part in (part for part in codec.parts if not part.image_axes):
        cells, space = raw[:, part.columns], part.space
        if part.one_hot:
            chosen = part.offsets + rng.integers(part.counts, size=(_ROWS, part.entries))
            cells[...] = 0
            cells[np.arange(_ROWS)[:, None], chosen] = 1
        else:
            bounds = (np.ravel(getattr(space, *end)) for end in (("low", 0), ("high", 1)))
            cells[...] = np.clip(cells if space.dtype.kind == "f" else cells.round(), *bounds)
    return formulas.normalised((raw - origin).astype(np.float32), mean, scale, limit)


def _outputs(model: Model, features: NDArray[np.float32]) -> Outputs:
    """Stored files depend on the pixels and on `_folded`, so those must never change."""
    codec = model.observation_codec
    rows = np.zeros((_ROWS, codec.size), np.float32)
    rows[:, : codec.features] = features
    for part in codec.images:
        cells = part.cells(rows)
        shades = np.arange(cells.size).reshape(cells.shape) * 37 % 256
        cells[...] = shades if part.is_bytes else shades / 255
    with torch.no_grad(), torch_threads(1), RngStreams(0), _undoing_changes(model):
        inputs = model.inputs(torch.from_numpy(rows).to(model.device), (0.0, 1.0, np.inf))
        actor_input, critic_input = model.trunk(inputs)
        outputs = {"encoder": actor_input}
        outputs |= {"actor": model.actor(actor_input), "critic": model.critic(critic_input)}
    return {_PREFIX + role: _folded(outputs[role].numpy(force=True)) for role in model.user_modules}


def _folded(outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """At most `_MAX_COLUMNS` columns, which all of the outputs' columns add to."""
    starts = range(0, outputs.shape[1], -(-outputs.shape[1] // _MAX_COLUMNS))
    return np.add.reduceat(outputs, starts, 1)


@contextmanager
def _undoing_changes(model: Model) -> Iterator[None]:
    """A module may keep state in `forward`, such as a running mean."""
    before = [(module, dict(vars(module))) for module in model.modules()]
    for module, attributes in before:
        buffers = attributes["_buffers"].items()
        module._buffers = {name: None if one is None else one.clone() for name, one in buffers}
    try:
        yield
    finally:
        for module, attributes in before:
            vars(module).update(attributes)
