"""The policy that a run starts from: a new one, or that of `--init-from`."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from vecpg.config.defaults import with_defaults
from vecpg.config.options import POLICY_OPTIONS, Config
from vecpg.config.origins import Origin, Settings
from vecpg.envs.actions import ActionCodec
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.interface import EnvDescription, ResetResult
from vecpg.envs.observations import ObservationCodec
from vecpg.errors import InputError
from vecpg.policy.model import min_weights
from vecpg.policy.policy import Policy
from vecpg.policy.storage import restore
from vecpg.policy.traits import traits_of_spaces
from vecpg.system.distributed import ProcessGroup
from vecpg.system.files import read_archive
from vecpg.system.machine import require_memory
from vecpg.system.run_files import policy_file, seed_folders
from vecpg.trainer.job import UserCode

_BYTES_PER_WEIGHT = 24  # the weight, its gradient, Adam's moments and copies


def new_policy(
    settings: Settings,
    code: UserCode,
    description: EnvDescription,
    first_reset: ResetResult | None,
    time_limit: int | None,
) -> Policy:
    observation_space, action_space, _ = description
    actions = ActionCodec(action_space)
    keys = settings.get("actor_keys"), settings.get("critic_keys")
    observations = ObservationCodec(observation_space, None, *keys)
    traits = traits_of_spaces(observations, actions)._replace(user_code=code.description)
    config = Config.from_settings(with_defaults(settings, traits))
    network = {name: getattr(config, name) for name in POLICY_OPTIONS}

    weights = min_weights(observations, actions.num_outputs, network, code.modules)
    require_memory(
        weights * _BYTES_PER_WEIGHT, f"a network of {weights:,} weights", "--hidden-sizes"
    )
    policy = Policy(
        observation_space,
        action_space,
        time_limit=time_limit if config.truncation == "finite-horizon" else None,
        masked=bool(first_reset and first_reset.mask_source),
        encoder=code.encoder,
        actor=code.actor,
        critic=code.critic,
        **network,
    )
    if first_reset and config.norm_obs and policy.observation_codec.has_high_precision:
        _guess_origin(policy, first_reset, config.num_envs)
    return policy


def load_initial_weights(policy: Policy, path: Path, process_group: ProcessGroup) -> None:
    """From a run of several seeds, take the same seed if there is one, and otherwise the first."""
    seeds = seed_folders(path)
    same_seed = [folder for folder in seeds if folder.name == f"seed-{policy.seed}"]
    file = policy_file((same_seed or seeds or [path])[0])
    archive = process_group.on_rank_zero(partial(read_archive, file))
    restore(policy, archive, file, is_same_task=False)


def restore_exploration(policy: Policy, min_std: float) -> None:
    """A finished run leaves too little noise to learn anything new."""
    log_std = policy.actor.log_std
    if log_std is not None and min_std:
        log_std.data.clamp_(min=math.log(min_std))


def with_its_normalisation(settings: Settings, policy: Policy) -> Settings:
    """Trained weights suit only the kind of input that they were trained on."""
    if (normalises := policy.normalises_observations) is None:
        return settings
    if settings.get("norm_obs", normalises) != normalises:
        raise InputError(
            f"the policy of --init-from was trained {'with' if normalises else 'without'} "
            "normalised observations, and its weights need the same. Leave out "
            f"{'--no-norm-obs' if normalises else '--norm-obs'}."
        )
    return settings.overridden_by(Settings({"norm_obs": normalises}, Origin.FILE))


def _guess_origin(policy: Policy, first_reset: ResetResult, num_envs: int) -> None:
    codec = policy.observation_codec
    rows = np.zeros((num_envs, codec.size), np.float32)
    try:
        codec.write(first_reset.observations, rows, None)
    except BadEnvOutput as error:
        raise error.in_batch_from(0) from None
    policy.observation_normaliser.guess_origin(rows[:, : codec.num_features], codec.high_precision)
