"""What a user's modules compute on fixed inputs. Files hold no code, but with this a module of the
same shapes that computes something else is noticed."""

from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from vecpg.envs.global_generators import GlobalStreams
from vecpg.policy.model import Model
from vecpg.policy.networks import torch_threads

Outputs = dict[str, NDArray[np.float32]]

PREFIX = "probe/"

_ROWS, _MOST_COLUMNS = 4, 256
_TOLERANCES = {"cpu": 1e-3, "cuda": 3e-2}  # a GPU may multiply with 10 bits


def stored_probe(model: Model) -> Outputs:
    """Empty where the modules give no repeatable answer."""
    with suppress(Exception):  # no reason to lose a checkpoint
        outputs, tolerance = _outputs(model), _TOLERANCES.get(model.device.type, 3e-2)
        stored = outputs | {f"{PREFIX}tolerance": np.array(tolerance, np.float32)}
        if differing_module(model, stored) is None:
            return stored
    return {}


def differing_module(model: Model, stored: Outputs) -> str | None:
    """The first of the user's modules whose outputs are not the stored ones."""
    if f"{PREFIX}tolerance" not in stored:
        return None
    for name, outputs in _outputs(model).items():
        allowed = stored[f"{PREFIX}tolerance"] * np.abs(stored[name]).max(initial=0) + 1e-5
        if (
            outputs.shape != stored[name].shape
            or not (abs(outputs - stored[name]) <= allowed).all()
        ):
            return name.removeprefix(PREFIX)
    return None


def _outputs(model: Model) -> Outputs:
    """Stored files depend on these inputs, so they must never change."""
    codec = model.observation_codec
    waves = np.sin(1.7 * np.arange(1, _ROWS * codec.size + 1)).reshape(_ROWS, -1)
    rows = np.zeros(waves.shape, np.float32)
    rows[:, : codec.features] = 2 * waves[:, : codec.features]
    for part in codec.parts:
        cells = part.cells(rows)
        if part.one_hot:
            cells[...] = 0
            cells[
                np.arange(_ROWS)[:, None], part.offsets + np.arange(_ROWS)[:, None] % part.counts
            ] = 1
        elif part.image_axes:
            shades = np.arange(cells.size).reshape(cells.shape) * 37 % 256
            cells[...] = shades if part.is_bytes else shades / 255
    with torch.no_grad(), torch_threads(1), GlobalStreams(0):
        inputs = model.inputs(torch.from_numpy(rows).to(model.device), (0.0, 1.0, 2.0))
        actor_input, critic_input = model.trunk(inputs)
        outputs = {"encoder": actor_input}
        outputs |= {"actor": model.actor(actor_input), "critic": model.critic(critic_input)}
    return {
        PREFIX + role: outputs[role][:, :_MOST_COLUMNS].float().numpy(force=True).copy()
        for role in model.own_modules
    }
