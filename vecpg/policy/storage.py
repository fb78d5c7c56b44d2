"""The policy file: a NumPy archive of plain arrays and one JSON text. It holds no pickle."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vecpg.config.options import POLICY_OPTIONS, check_option, check_options
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, observation_parts
from vecpg.envs.spaces import Leaf, leaves
from vecpg.errors import InputError
from vecpg.policy.model import ROLES, Module, copied, min_weights
from vecpg.policy.policy import Policy
from vecpg.policy.probe import differing_module, stored_probe
from vecpg.policy.stored_spaces import describe_space, difference, flat_size, read_space
from vecpg.system.files import Archive, damage_in, read_archive, require, write_archive
from vecpg.system.run_files import POLICY_FILE

_SPACES = "observation_space", "action_space"
_SETTINGS = POLICY_OPTIONS - {"seed", "initial_std"} | {"time_limit", "masked"}
_USERS_PREFIXES = "trunk.encoder.", "actor.module.", "critic.module."
_SPARE_NUMBERS = 1 << 20  # of a space that the file need hold no weights for
_LARGEST = np.finfo(np.float32).max


def save(policy: Policy, path: str | PathLike[str]) -> None:
    """Write a policy to a file, or into a folder, atomically."""
    write_archive(policy_file(path), to_archive(policy))


def load(
    path: str | PathLike[str],
    *,
    encoder: Module = None,
    actor: Module = None,
    critic: Module = None,
) -> Policy:
    """Open the policy of a run folder, or a policy file. Nothing in the file is run.

    Files hold no code, so a policy with a user's own modules takes those again. It gets copies.
    """
    file = policy_file(path)
    modules: dict[str, Any] = {"encoder": encoder, "actor": actor, "critic": critic}
    if not file.is_file():
        raise InputError(f"there is no policy at {file}; give the folder of a run or of one seed")
    archive = read_archive(file)
    blueprint = read_blueprint(archive, file)
    _require_modules(archive, [role for role in modules if modules[role] is not None], file)
    with suppress(InputError):  # the policy then takes the module itself
        modules = copied(modules)
    policy = Policy(**blueprint | modules, initialise=False)
    _fill(policy, archive, file)
    policy.run_dir = Path(path) if Path(path).is_dir() else None
    return policy


def policy_file(path: str | PathLike[str]) -> Path:
    return Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)


def to_archive(policy: Policy) -> Archive:
    arrays = {name: tensor.numpy(force=True).copy() for name, tensor in policy.state_dict().items()}
    description = {"settings": policy.settings, "own_modules": policy.user_modules}
    for name in _SPACES:
        description[name] = describe_space(getattr(policy, name), name, arrays)
    return Archive(description, arrays | (stored_probe(policy) if policy.user_modules else {}))


def read_blueprint(archive: Archive, file: Path) -> dict[str, Any]:
    """The arguments that make the stored policy, which is known to be no larger than its file."""
    description, arrays = archive.description, dict(archive.arrays)
    numbers = sum(array.size for array in arrays.values())
    with damage_in(file, including_input_errors=True):
        settings, roles = dict(description["settings"]), description["own_modules"]
        require(settings.keys() == _SETTINGS and type(settings["masked"]) is bool, "its settings")
        require([role for role in ROLES if role in roles] == list(roles), "its own modules")
        options = check_options({name: settings[name] for name in _SETTINGS & POLICY_OPTIONS})
        require(
            {"hidden_sizes", "activation", "memory", "memory_size"} <= {*options}, "its settings"
        )
        if settings["time_limit"] is not None:
            check_option("max_episode_steps", settings["time_limit"])

        observations, actions = (read_space(description[name], arrays) for name in _SPACES)
        keys = options.get("actor_keys"), options.get("critic_keys")
        parts = observation_parts(observations, *keys, settings["masked"])
        for used in ([part.leaf for part in parts], _usable(actions)):
            size = sum(flat_size(leaf.space) for leaf in used)
            require(size <= numbers + _SPARE_NUMBERS, "the size of a space")
        action_codec = ActionCodec(actions)
        choices = len(action_codec.groups) * int(action_codec.groups.max(initial=0))
        require(choices <= 16 * (numbers + _SPARE_NUMBERS), "the size of a space")
        codec = ObservationCodec(
            observations, None, *keys, action_codec.logits * settings["masked"]
        )
        weights = min_weights(codec, action_codec.outputs, options, roles)
        require(weights <= numbers, "the size of its networks")
    return {"observation_space": observations, "action_space": actions, **settings}


def restore(policy: Policy, archive: Archive, file: Path, is_same_task: bool) -> None:
    """Give a policy the stored weights and statistics, if they mean the same to it.

    A policy for another task may have other masks, and observations of other bounds.
    """
    blueprint = read_blueprint(archive, file)
    _require_modules(archive, policy.user_modules, file)
    used = {part.leaf.path for part in policy.observation_codec.parts}
    observations = [_usable(blueprint["observation_space"]), _usable(policy.observation_space)]
    if not is_same_task and blueprint["actor_keys"] and blueprint["critic_keys"]:
        observations = [[leaf for leaf in found if leaf.path in used] for found in observations]
    actions = leaves(blueprint["action_space"]), leaves(policy.action_space)
    faults = {
        "observation": difference(observations[0], observations[1], is_same_task, is_same_task),
        "action": difference(*actions, True, is_same_task),
    }
    if blueprint["time_limit"] != policy.time_limit:
        limits = blueprint["time_limit"] or "none", policy.time_limit or "none"
        faults["time limit under finite-horizon"] = "is {} there, and {} here".format(*limits)
    if is_same_task and blueprint["masked"] != policy.settings["masked"]:
        faults["policy"] = f"has masks only {'there' if blueprint['masked'] else 'here'}"
    for what, fault in faults.items():
        if fault:
            raise InputError(
                f"{file} does not fit this network: the {what} {fault}. Use the env that it had."
            )
    _fill(policy, archive, file)
    policy.observation_normaliser.drop_origin(~policy.observation_codec.high_precision)


def _usable(space: Any) -> list[Leaf]:
    return [leaf for leaf in leaves(space) if leaf.is_supported]


def _require_modules(archive: Archive, given: Any, file: Path) -> None:
    needed = archive.description["own_modules"]
    if missing := [role for role in needed if role not in given]:
        raise InputError(
            f"{file} was trained with your own {' and '.join(missing)}, and files hold no code. "
            f"In Python, pass {missing[0]}= again."
        )
    if extra := [role for role in given if role not in needed]:
        raise InputError(f"{file} was trained without your own {extra[0]}; leave it out")


def _fill(policy: Policy, archive: Archive, file: Path) -> None:
    arrays = {name: array for name, array in archive.arrays.items() if "/" not in name}
    state = policy.state_dict()
    for name in sorted(state.keys() | arrays.keys()):
        there, here = (
            tuple(own[name].shape) if name in own else "absent" for own in (arrays, state)
        )
        if there != here:
            raise InputError(
                f"{file} is damaged, or does not fit this network: {name} is {there} there and "
                f"{here} here." + " Use the modules that it had." * bool(policy.user_modules)
            )
    with damage_in(file):
        buffers = dict(policy.named_buffers(remove_duplicate=False))
        for name, array in arrays.items():
            is_users_buffer = name.startswith(_USERS_PREFIXES) and name in buffers
            require(is_users_buffer or _is_sound(name, array), name)
        policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        role = differing_module(policy, archive.arrays)
    if role:
        raise InputError(
            f"with the weights in {file}, your {role} computes something else than the one that "
            "was trained. Pass the same module, with the same activations and settings."
        )


def _is_sound(name: str, array: Any) -> bool:
    if name.startswith(_USERS_PREFIXES):
        return not np.isnan(array).any()
    if array.dtype.kind != "f" or np.isnan(array).any():
        return False
    if name.endswith("normaliser.numbers"):  # mean, scale and limit
        return bool((abs(array[:2]) <= _LARGEST).all() and (array[1:] > 0).all())
    if name.endswith("normaliser.moments"):  # count, mean and variance
        return bool(np.isfinite(array).all() and (array[::2] >= 0).all())
    return bool(
        np.isfinite(array).all() if name.endswith("origin") else (abs(array) <= _LARGEST).all()
    )
