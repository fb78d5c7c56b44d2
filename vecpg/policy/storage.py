"""The policy file: a NumPy archive of plain arrays and one JSON text. It holds no pickle."""

from collections.abc import Collection
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Space

from vecpg.config.options import POLICY_OPTIONS, check_option, check_options
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, observation_parts
from vecpg.envs.spaces import Leaf, leaves
from vecpg.errors import InputError
from vecpg.policy.model import ROLES, UserModule, copy_modules, min_weights
from vecpg.policy.policy import Policy
from vecpg.policy.probe import differing_module, make_probe
from vecpg.policy.stored_spaces import describe_space, difference, flat_size, read_space
from vecpg.system.files import (
    Archive,
    JsonObject,
    read_archive,
    reporting_damage,
    require_valid,
    write_archive,
)
from vecpg.system.run_files import policy_file

_SETTINGS = (POLICY_OPTIONS - {"seed", "initial_std"}) | {"time_limit", "masked"}
_REQUIRED_OPTIONS = {"hidden_sizes", "activation", "memory", "memory_size"}
_USER_MODULE_PREFIXES = "trunk.encoder.", "actor.module.", "critic.module."
# A space may be this much larger than its file, as a user's module needs no weight for each entry.
_SPACE_SIZE_ALLOWANCE = 1 << 20
_FLOAT32_MAX = np.finfo(np.float32).max


class _Architecture(NamedTuple):
    """The stored arguments of `Policy`."""

    observation_space: Space[object]
    action_space: Space[object]
    settings: JsonObject


def save(policy: Policy, path: str | PathLike[str]) -> None:
    """Write a policy's spaces, weights and statistics to a file, atomically.

    Args:
        policy: The policy to save.
        path: The file to write, or an existing folder to write policy.npz in.
    """
    write_archive(policy_file(path), to_archive(policy))


def load(
    path: str | PathLike[str],
    *,
    encoder: UserModule = None,
    actor: UserModule = None,
    critic: UserModule = None,
) -> Policy:
    """Read a policy. Files hold no code, and nothing in them is run.

    Args:
        path: A run's folder, or a policy file.
        encoder: Your encoder, or a function that makes it, if the policy was trained with one.
            The stored weights go into a copy of it.
        actor: The same for your actor.
        critic: The same for your critic.

    Returns:
        The policy, on the CPU.

    Raises:
        InputError: If the file is missing or damaged, or the modules are not the trained ones.
    """
    file = policy_file(path)
    if not file.is_file():
        raise InputError(f"there is no policy at {file}; give the folder of a run or of one seed")
    archive = read_archive(file)
    observation_space, action_space, settings = _read_architecture(archive, file)
    modules = {"encoder": encoder, "actor": actor, "critic": critic}
    _require_same_roles(archive, [role for role in modules if modules[role] is not None], file)
    with suppress(InputError):  # a module that cannot be copied is used as it is
        modules = copy_modules(modules)
    settings.update(modules)
    policy = Policy(observation_space, action_space, **settings, initialise=False)
    _load_weights(policy, archive, file)
    policy.run_dir = Path(path) if Path(path).is_dir() else None
    return policy


def to_archive(policy: Policy) -> Archive:
    """A snapshot of the policy, which further training does not change."""
    arrays = {name: tensor.numpy(force=True).copy() for name, tensor in policy.state_dict().items()}
    description = {"settings": policy.settings, "own_modules": policy.user_modules}
    for name in ("observation_space", "action_space"):
        description[name] = describe_space(getattr(policy, name), name, arrays)
    if policy.user_modules:
        arrays |= make_probe(policy)
    return Archive(description, arrays)


def restore(policy: Policy, archive: Archive, file: Path, is_same_task: bool) -> None:
    """Load stored weights and statistics into a policy, after checking that they fit it.

    Resuming needs `is_same_task`. Fine-tuning allows other masks, and other observation bounds.
    """
    stored = _read_architecture(archive, file)
    _require_same_roles(archive, policy.user_modules, file)
    if mismatch := _mismatch(stored, policy, is_same_task):
        raise InputError(f"{file} does not fit this network: {mismatch}. Use the env that it had.")
    _load_weights(policy, archive, file)
    policy.observation_normaliser.drop_origin(~policy.observation_codec.high_precision)


def _read_architecture(archive: Archive, file: Path) -> _Architecture:
    """Validate the description, so that a damaged file cannot make `Policy` exhaust the memory."""
    description, arrays = archive.description, dict(archive.arrays)
    stored_size = sum(array.size for array in arrays.values())
    max_space_size = stored_size + _SPACE_SIZE_ALLOWANCE
    with reporting_damage(file, wrap_vecpg_errors=True):
        settings, roles = dict(description["settings"]), description["own_modules"]
        require_valid(settings.keys() == _SETTINGS, "its settings")
        require_valid(type(settings["masked"]) is bool, "its settings")
        known_roles = [role for role in ROLES if role in roles]
        require_valid(known_roles == list(roles), "its list of modules")
        options = check_options({name: settings[name] for name in _SETTINGS & POLICY_OPTIONS})
        require_valid(options.keys() >= _REQUIRED_OPTIONS, "its settings")
        if settings["time_limit"] is not None:
            check_option("max_episode_steps", settings["time_limit"])

        observation_space = read_space(description["observation_space"], arrays)
        action_space = read_space(description["action_space"], arrays)
        keys = options.get("actor_keys"), options.get("critic_keys")
        parts = observation_parts(observation_space, *keys, settings["masked"])
        for used in ([part.leaf for part in parts], _supported_leaves(action_space)):
            size = sum(flat_size(leaf.space) for leaf in used)
            require_valid(size <= max_space_size, "the size of a space")
        actions = ActionCodec(action_space)
        padded_logits = len(actions.choice_sizes) * int(actions.choice_sizes.max(initial=0))
        require_valid(padded_logits <= 16 * max_space_size, "the size of a space")

        mask_size = actions.num_logits if settings["masked"] else 0
        codec = ObservationCodec(observation_space, None, *keys, mask_size)
        weights = min_weights(codec, actions.num_outputs, options, roles)
        require_valid(weights <= stored_size, "the size of its networks")
    return _Architecture(observation_space, action_space, settings)


def _mismatch(stored: _Architecture, policy: Policy, is_same_task: bool) -> str | None:
    """Why the stored weights would mean something else to this policy, if they would."""
    settings = stored.settings
    old, new = (_supported_leaves(side.observation_space) for side in (stored, policy))
    if not is_same_task and settings["actor_keys"] and settings["critic_keys"]:
        used = {part.leaf.path for part in policy.observation_codec.parts}
        old = [leaf for leaf in old if leaf.path in used]
        new = [leaf for leaf in new if leaf.path in used]
    if text := difference(old, new, vector_bounds=is_same_task, float_dtypes=is_same_task):
        return f"the observation {text}"
    old, new = leaves(stored.action_space), leaves(policy.action_space)
    if text := difference(old, new, vector_bounds=True, float_dtypes=is_same_task):
        return f"the action {text}"
    if settings["time_limit"] != policy.time_limit:
        return (
            f"the time limit under finite-horizon is {settings['time_limit'] or 'none'} in the "
            f"file, but {policy.time_limit or 'none'} in this run"
        )
    if is_same_task and settings["masked"] != policy.settings["masked"]:
        return f"the policy has masks only in {'the file' if settings['masked'] else 'this run'}"
    return None


def _supported_leaves(space: Space[object]) -> list[Leaf]:
    return [leaf for leaf in leaves(space) if leaf.is_supported]


def _require_same_roles(archive: Archive, roles: Collection[str], file: Path) -> None:
    """Check that the user passed modules for the same roles as in training."""
    stored_roles = archive.description["own_modules"]
    if missing := [role for role in stored_roles if role not in roles]:
        raise InputError(
            f"{file} was trained with your own {' and '.join(missing)}, and files hold no code. "
            f"In Python, pass {missing[0]}= again."
        )
    if extra := [role for role in roles if role not in stored_roles]:
        raise InputError(f"{file} was trained without your own {extra[0]}; leave it out")


def _load_weights(policy: Policy, archive: Archive, file: Path) -> None:
    # Names with a slash belong to the spaces, the probe, or the rest of a checkpoint.
    arrays = {name: array for name, array in archive.arrays.items() if "/" not in name}
    state = policy.state_dict()
    for name in sorted(state.keys() | arrays.keys()):
        stored_shape = arrays[name].shape if name in arrays else "absent"
        shape = tuple(state[name].shape) if name in state else "absent"
        if stored_shape != shape:
            remedy = " Use the modules that it had." if policy.user_modules else ""
            raise InputError(
                f"{file} is damaged, or does not fit this network: {name} is {stored_shape} in "
                f"the file, but {shape} in the network.{remedy}"
            )
    with reporting_damage(file):
        buffers = dict(policy.named_buffers(remove_duplicate=False))
        for name, array in arrays.items():
            is_user_buffer = name.startswith(_USER_MODULE_PREFIXES) and name in buffers
            require_valid(is_user_buffer or _has_valid_values(name, array), name)
        policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        role = differing_module(policy, archive.arrays)
    if role:
        raise InputError(
            f"with the weights in {file}, your {role} computes something else than the one that "
            "was trained. Pass the same module, with the same activations and settings."
        )


def _has_valid_values(name: str, array: np.ndarray) -> bool:
    """Whether training could have left these values under this key of the state dict."""
    if name.startswith(_USER_MODULE_PREFIXES):
        return not np.isnan(array).any()
    if array.dtype.kind != "f" or np.isnan(array).any():
        return False
    if name.endswith("normaliser.numbers"):
        mean, scale, limit = array
        is_valid = (abs(mean) <= _FLOAT32_MAX) & (scale > 0) & (scale <= _FLOAT32_MAX) & (limit > 0)
    elif name.endswith("normaliser.moments"):
        count, _, variance = array
        is_valid = np.isfinite(array) & (count >= 0) & (variance >= 0)
    elif name.endswith("origin"):
        is_valid = np.isfinite(array)
    else:
        is_valid = abs(array) <= _FLOAT32_MAX
    return bool(is_valid.all())
