"""Everything that is settled before a run's first step, so that bad input fails early."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cloudpickle
from gymnasium.spaces import Dict
from torch import Tensor

from vecpg.algorithms.learner import Learner
from vecpg.config.defaults import resolve
from vecpg.config.options import Config, Role, flag, options_with
from vecpg.config.origins import Origin, Settings
from vecpg.config.traits import JobTraits
from vecpg.engines.torch.engine import ExtraLoss, Minibatch
from vecpg.envs.adapters.other_libraries import is_batched, unwrapped_env
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.interface import SEED_OFFSET_MAKING, EnvDescription, env_seed
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.policy.policy import Policy
from vecpg.policy.storage import restore, to_archive
from vecpg.policy.traits import traits_of
from vecpg.rollout.buffer import require_room
from vecpg.rollout.vectorization import vectorization_of
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.runs.folder import require_unused
from vecpg.system.distributed import ProcessGroup, local_rank
from vecpg.system.gpus import checked_device, gpu_count
from vecpg.system.run_files import CHECKPOINT_FILE
from vecpg.trainer.envs import TrainingEnvs
from vecpg.trainer.initial_policy import (
    load_initial_weights,
    new_policy,
    restore_exploration,
    with_its_normalisation,
)
from vecpg.trainer.job import Job

# Whole episodes with a longer time limit are collected in pieces, for as long as they last.
_MAX_STEPS_IN_ONE_PIECE, _STEPS_PER_PIECE = 1024, 256


class Setup(NamedTuple):
    config: Config
    envs: TrainingEnvs
    policy: Policy
    process_group: ProcessGroup
    rngs: RngStreams  # what the global generators draw from while the run trains
    time_limit: int | None
    mask_source: str | None  # where the envs give action masks, if they do
    env_device: str | None  # where the envs' tensors are, if training is to keep them there
    has_eval_env: bool


def set_up(job: Job, caller_runs_between_reports: bool) -> Setup:
    """Resolve the options, open the envs, make the policy, and resolve them again for those."""
    settings, process_group = job.settings, job.process_group
    if "num_seeds" in settings:
        raise InputError("a Trainer trains one seed; pass num_seeds to vecpg.train")
    if is_batched(job.env):
        settings = _with_vector_env(settings, job.env)
    traits = JobTraits(_gpus_per_rank(job), job.code.description)
    config = resolve(settings, traits)
    is_resumed = _check_before_opening_envs(config, process_group)

    first_seed = _first_env_seed(config, process_group)
    rngs = RngStreams(SEED_OFFSET_MAKING + first_seed - 1)
    source = job.env if is_batched(job.env) else _env_source(job, config, is_resumed)
    with ExitStack() as on_error, rngs.in_effect():
        envs = TrainingEnvs(source, config, caller_runs_between_reports, bool(job.code.modules))
        on_error.callback(envs.close)
        description = envs.current.description
        time_limit, first_reset = _time_limit(config, description), envs.peek(first_seed)
        if not config.actor_keys and (keys := _keys_without_critic_group(description)):
            settings = settings.overridden_by(Settings({"actor_keys": keys}, Origin.DEFAULT))

        policy = new_policy(settings, job.code, description, first_reset, time_limit)
        if config.init_from and not is_resumed:
            load_initial_weights(policy, Path(config.init_from).expanduser(), process_group)
            settings = with_its_normalisation(settings, policy)
        elif process_group.size > 1:
            archive = process_group.on_rank_zero(partial(to_archive, policy))
            restore(policy, archive, Path("rank 0's policy"), is_same_task=False)
        _keep_uncopyable_modules_here(policy, envs)

        env_device = None if settings.get("engine") == "compiled" else envs.device
        traits = traits_of(policy, job.code.extra_loss, env_device)._replace(
            gpus=traits.gpus, time_limit=time_limit
        )
        # The envs are open, so what was chosen about them stands.
        sampling = envs.config.in_effect().only(options_with(Role.SAMPLING))
        settings = settings.without(options_with(Role.SAMPLING)).overridden_by(sampling)
        config = _fit_rollout(resolve(settings, traits, process_group), time_limit)
        if config.init_from and not is_resumed:
            restore_exploration(policy, min(config.min_std, config.initial_std))
        on_error.pop_all()
    return Setup(
        config,
        envs,
        policy,
        process_group,
        rngs,
        time_limit,
        mask_source=first_reset.mask_source if first_reset else None,
        env_device=traits.env_device,
        has_eval_env=job.code.eval_env is not None,
    )


def new_learner(setup: Setup, extra_loss: ExtraLoss | None) -> Learner:
    if extra_loss:
        first_seed = _first_env_seed(setup.config, setup.process_group)
        rngs = RngStreams(SEED_OFFSET_MAKING + first_seed - 2)
        extra_loss = partial(_loss_with_rngs, rngs, extra_loss)
    return Learner.from_config(setup.policy, setup.config, extra_loss, setup.process_group)


def _loss_with_rngs(rngs: RngStreams, loss: ExtraLoss, policy: Policy, batch: Minibatch) -> Tensor:
    with rngs:
        return loss(policy, batch)


def _first_env_seed(config: Config, process_group: ProcessGroup) -> int:
    return env_seed(config.seed, process_group.rank * config.num_envs)


def _gpus_per_rank(job: Job) -> int:
    gpus: int = min(job.process_group.all_gather(gpu_count() // local_rank()[1]))
    if gpus and job.process_group.size > 1 and job.settings.get("device", "auto") == "auto":
        checked_device("cuda")  # envs that are made on "cuda" then land on this rank's GPU
    return gpus


def _check_before_opening_envs(config: Config, process_group: ProcessGroup) -> bool:
    """Check the device, the folder and the memory. Returns whether there is a checkpoint."""
    checked_device(config.device)
    folder = Path(config.run_dir or "").expanduser()
    if config.run_dir and not config.resume:
        process_group.on_rank_zero(partial(require_unused, folder))
    if not config.whole_episodes:
        require_room(config.num_steps, config.num_envs, 2)
    return bool(config.resume and process_group.on_rank_zero((folder / CHECKPOINT_FILE).exists))


def _with_vector_env(settings: Settings, envs: object) -> Settings:
    """Add the options that a vector env which is already made has settled."""
    num_envs = getattr(envs, "num_envs", None) or unwrapped_env(envs).num_envs
    facts = {"num_envs": num_envs, "vectorization": vectorization_of(envs)}
    for name in (*facts, "env_kwargs", "wrappers", "num_workers"):
        if settings.get(name) and settings[name] not in (facts.get(name), "auto"):
            raise InputError(
                f"{flag(name)} cannot change a vector env that is already made. Leave it out, or "
                "pass an id or a function that makes one env."
            )
    needs_limit = settings.get("whole_episodes") or settings.get("truncation") == "finite-horizon"
    if "max_episode_steps" in settings and not needs_limit:
        raise InputError(
            "--max-episode-steps cannot limit a vector env that is already made; it only declares "
            "the limit for finite-horizon and --whole-episodes. Make the env with the limit."
        )
    return settings.overridden_by(Settings(facts, {"vectorization": Origin.AUTO}))


def _env_source(job: Job, config: Config, is_resumed: bool) -> EnvSource:
    rank = job.process_group.rank
    source = EnvSource.for_training(job.env, config, rank)
    if rank:
        source.branch_generators(rank * config.num_envs)
    return replace(source, is_for_new_run=not is_resumed)


def _time_limit(config: Config, description: EnvDescription) -> int | None:
    limit = description.time_limit or config.max_episode_steps
    if config.max_episode_steps not in (None, limit):
        raise InputError(
            f"this vector env has a limit of {limit}, which --max-episode-steps cannot change. "
            "Make it with the limit that you want."
        )
    observes_time = config.truncation == "finite-horizon"
    if not limit and (observes_time or config.whole_episodes):
        option = "--truncation finite-horizon" if observes_time else "--whole-episodes"
        raise InputError(
            f"{option} needs a time limit, and the env has none. Set --max-episode-steps."
        )
    return limit


def _keys_without_critic_group(description: EnvDescription) -> tuple[str, ...]:
    """Robot simulators put privileged observations into a group named `critic`."""
    space = description.observation_space
    keys = list(space.spaces) if isinstance(space, Dict) else []
    has_groups = "critic" in keys and ("policy" in keys or "actor" in keys)
    return tuple(key for key in keys if key not in ("critic", MASK_KEY)) if has_groups else ()


def _fit_rollout(config: Config, time_limit: int | None) -> Config:
    if time_limit and config.whole_episodes:
        fits = time_limit <= _MAX_STEPS_IN_ONE_PIECE
        config = replace(config, num_steps=time_limit if fits else _STEPS_PER_PIECE)
    if config.num_minibatches > (samples := config.num_steps * config.num_envs):
        raise InputError(f"--num-minibatches must be at most the rollout's {samples:,} samples")
    return config


def _keep_uncopyable_modules_here(policy: Policy, envs: TrainingEnvs) -> None:
    if not (policy.user_modules and isinstance(envs.current, WorkerPool)):
        return
    try:
        cloudpickle.dumps(deepcopy(policy))
    except Exception as error:
        if not envs.config.auto_sampling:
            raise InputError(
                f"your modules cannot be sent to workers ({error}). Use --num-workers 0."
            ) from error
        envs.move_here("as your modules cannot be copied")
