"""Everything that is settled before a run's first step, so that bad input fails early."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.spaces import Dict

from vecpg.algorithms.learner import Learner
from vecpg.config.defaults import preset_for, resolve
from vecpg.config.devices import JobTraits, best_device
from vecpg.config.options import POLICY_OPTIONS, Config, flag
from vecpg.config.precedence import layered
from vecpg.envs.actions import ActionCodec
from vecpg.envs.adapters.other_libraries import base_of, is_batched
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.interface import (
    SEED_OFFSET_BETWEEN,
    SEED_OFFSET_MAKING,
    EnvDescription,
    ResetResult,
    env_seed,
)
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.observations import ObservationCodec
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.policy.model import min_weights
from vecpg.policy.policy import Policy
from vecpg.policy.storage import policy_file, restore, to_archive
from vecpg.policy.traits import traits_of
from vecpg.rollout.buffer import RolloutBuffer, require_room
from vecpg.rollout.collector import Collector
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.vectorization import kind_of
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.runs.folder import require_unused
from vecpg.system.distributed import local_rank
from vecpg.system.files import read_archive
from vecpg.system.gpus import checked_device, gpu_count
from vecpg.system.machine import require_memory
from vecpg.system.run_files import CHECKPOINT_FILE, seed_folders
from vecpg.trainer.envs import TrainingEnvs

_BYTES_PER_WEIGHT = 24  # the weight, its gradient, Adam's moments and copies
# Whole episodes with a longer time limit are collected in pieces, for as long as they last.
_LONGEST_IN_ONE_PIECE, _STEPS_PER_PIECE = 1024, 256


class Setup:
    """A run's envs, config, policy and learner. `notes` says what was found or chosen, and why."""

    def __init__(
        self,
        env: Any,
        options: dict[str, Any],
        modules: dict[str, Any],
        extra_loss: Any,
        in_loop: bool,
    ) -> None:
        """`in_loop`: whether the caller's code runs between reports."""
        given, self.process_group = layered(env, options)
        if "num_seeds" in given:
            raise InputError("a Trainer trains one seed; pass num_seeds to vecpg.train")
        if extra_loss is not None and not callable(extra_loss):
            raise InputError("extra_loss must be a function of the policy and a batch")
        self._given = _with_given_envs(env, given) if is_batched(env) else given
        self.preset = preset_for(given)
        gpus = min(self.process_group.all_gather(gpu_count() // local_rank()[1]))  # for each rank
        if gpus and self.process_group.size > 1 and given.get("device", "auto") == "auto":
            checked_device("cuda")  # envs that are made on "cuda" then land on this rank's GPU
        has_modules = any(module is not None for module in modules.values())
        has_own_code = extra_loss or has_modules
        self._traits = JobTraits(gpus, "your own code" if has_own_code else None)
        config = resolve(self._given, self._traits)
        checked_device(config.device)
        if config.run_dir and not config.resume:
            self.process_group.on_rank_zero(
                partial(require_unused, Path(config.run_dir).expanduser())
            )
        if not config.whole_episodes:
            require_room(config.num_steps, config.num_envs, 2)
        self._is_resumed = self._has_checkpoint(config)
        self._first_seed = env_seed(config.seed, self.process_group.rank * config.num_envs)
        self.streams = RngStreams(SEED_OFFSET_MAKING + self._first_seed - 1)
        source = env if is_batched(env) else self._source(env, config)
        with ExitStack() as on_error, self.streams.in_effect():
            self.envs = TrainingEnvs(source, config, in_loop, has_modules)
            on_error.callback(self.envs.close)
            self.config = replace(config, **self.envs.choices)
            self._fit_to_envs(modules, extra_loss)
            on_error.pop_all()

    @property
    def name(self) -> str:
        if isinstance(source := self.envs.source, EnvSource):
            return source.name
        return getattr(getattr(source, "spec", None), "id", None) or type(base_of(source)).__name__

    def new_learner(self, extra_loss: Any) -> Learner:
        if extra_loss:
            streams = RngStreams(SEED_OFFSET_MAKING + self._first_seed - 2)
            extra_loss = partial(_called_inside, streams, extra_loss)
        return Learner.from_config(self.policy, self.config, extra_loss, self.process_group)

    def episode_seed(self, steps: int) -> int:
        """After `steps` steps, new episodes are not a replay of the first ones."""
        return self.config.seed + (steps << 32)

    def new_collector(self, learner: Learner, steps: int) -> Collector:
        config, envs, seed = self.config, self.envs.current, self.episode_seed(steps)
        shape = config.num_steps, config.num_envs
        buffer: RolloutBuffer
        if self._traits.env_device == (device := checked_device(config.device)):
            buffer = DeviceBuffer(self.policy, *shape, device)
        else:
            allocate = envs.allocate if isinstance(envs, WorkerPool) else np.zeros
            buffer = RolloutBuffer.for_policy(self.policy, *shape, allocate=allocate)
        self.streams.seed(
            SEED_OFFSET_BETWEEN + env_seed(seed, self.process_group.rank * config.num_envs)
        )
        with self.streams.in_effect():
            return Collector(
                envs,
                learner.actor,
                buffer,
                seed=seed,
                whole_episodes=config.whole_episodes,
                rank=self.process_group.rank,
                longest_episode=self.time_limit,
            )

    def _source(self, env: Any, config: Config) -> EnvSource:
        source = EnvSource.for_training(env, config, self.process_group.rank)
        if self.process_group.rank:
            source.branch_generators(self.process_group.rank * config.num_envs)
        return replace(source, is_for_new_run=not self._is_resumed)

    def _peek(self) -> ResetResult | None:
        """The first reset. Compiled envs have no masks, and need none."""
        if not hasattr(self.envs.current, "peek"):
            return None
        start: ResetResult = self.envs.current.peek(self._first_seed)
        if self.envs.are_in_auto_workers:
            self.envs.current.check_shared_state()
        if reason := self.envs.change_by_envs():
            self.envs.move_here(reason)
            start = self.envs.current.peek(self._first_seed)
        return start

    def _fit_to_envs(self, modules: dict[str, Any], extra_loss: Any) -> None:
        """Defaults depend on the spaces, and the device and the engine on the policy."""
        description, config = self.envs.current.description, self.config
        self.time_limit = limit = _time_limit(config, description)
        actions, start = ActionCodec(description.action_space), self._peek()
        masks = start and start.mask_source
        if not config.actor_keys and (keys := _without_critics_group(description[0])):
            self._given["actor_keys"] = keys
            config = replace(config, actor_keys=keys)
        codec = ObservationCodec(description[0], None, config.actor_keys, config.critic_keys)
        continuous = actions.outputs > actions.logits
        config = self._resolved(
            self._traits._replace(images=bool(codec.images), continuous=continuous)
        )
        roles = [role for role in modules if modules[role] is not None]
        weights = min_weights(codec, actions.outputs, vars(config), roles)
        require_memory(
            weights * _BYTES_PER_WEIGHT, f"a network of {weights:,} weights", "--hidden-sizes"
        )
        self.policy = Policy(
            description.observation_space,
            description.action_space,
            time_limit=limit if config.truncation == "finite-horizon" else None,
            masked=bool(masks),
            **{name: getattr(config, name) for name in POLICY_OPTIONS},
            **modules,
        )
        if start and config.norm_obs and self.policy.observation_codec.has_high_precision:
            _guess_origin(self.policy, start, config.num_envs)
        self._share_weights()

        env_device = (
            None
            if self._given.get("engine") == "compiled"
            else getattr(self.envs.current, "device", None)
        )
        self._traits = traits_of(self.policy, extra_loss, env_device)._replace(
            gpus=self._traits.gpus
        )
        self._keep_unportable_policy_here()
        self.notes: dict[str, Any] = {"masks": masks, "ranks": self.process_group.size}
        if self._given.get("device", "auto") == "auto":
            config = replace(self._resolved(self._traits), engine=self._given.get("engine", "auto"))
            # Rank 0 decides, as ranks on different devices could not sum their gradients.
            choice = self.process_group.on_rank_zero(partial(best_device, config, self._traits))
            self._given["device"], self.notes["device"] = choice
        self.config = config = self._resolved(self._traits)
        if limit and config.whole_episodes:
            steps = limit if limit <= _LONGEST_IN_ONE_PIECE else _STEPS_PER_PIECE
            self.config = config = replace(config, num_steps=steps)
        if config.num_minibatches > (samples := config.num_steps * config.num_envs):
            raise InputError(f"--num-minibatches must be at most the rollout's {samples:,} samples")

    def _resolved(self, traits: JobTraits) -> Config:
        return resolve(self._given | self.envs.choices, traits)

    def _keep_unportable_policy_here(self) -> None:
        if not (self.policy.user_modules and isinstance(self.envs.current, WorkerPool)):
            return
        try:
            cloudpickle.dumps(deepcopy(self.policy))
        except Exception as error:
            if not self.envs.are_in_auto_workers:
                raise InputError(
                    f"your modules cannot be sent to workers ({error}). Use --num-workers 0."
                ) from error
            self.envs.move_here("as your modules cannot be copied")

    def _share_weights(self) -> None:
        """All ranks start from rank 0's weights, which may be those of `init_from`."""
        config, policy = self.config, self.policy
        if config.init_from and not self._is_resumed:
            seeds = seed_folders(path := Path(config.init_from).expanduser())
            same = [own for own in seeds if own.name == f"seed-{config.seed}"]
            file = policy_file((same or seeds or [path])[0])
            restore(
                policy,
                self.process_group.on_rank_zero(partial(read_archive, file)),
                file,
                is_same_task=False,
            )
            self._keep_its_normalisation()
        elif self.process_group.size > 1:
            archive = self.process_group.on_rank_zero(partial(to_archive, policy))
            restore(policy, archive, Path("rank 0's policy"), is_same_task=False)

    def _keep_its_normalisation(self) -> None:
        """Trained weights suit only the kind of input that they were trained on."""
        if (normalises := self.policy.normalises_observations) is None:
            return
        if self._given.setdefault("norm_obs", normalises) != normalises:
            raise InputError(
                f"the policy of --init-from was trained {'with' if normalises else 'without'} "
                "normalised observations, and its weights need the same. Leave out "
                f"{'--no-norm-obs' if normalises else '--norm-obs'}."
            )

    def _has_checkpoint(self, config: Config) -> bool:
        folder = Path(config.run_dir or "").expanduser()
        return bool(
            config.resume and self.process_group.on_rank_zero((folder / CHECKPOINT_FILE).exists)
        )


def _called_inside(streams: RngStreams, function: Any, *arguments: Any) -> Any:
    with streams:
        return function(*arguments)


def _guess_origin(policy: Policy, start: ResetResult, num_envs: int) -> None:
    codec = policy.observation_codec
    rows = np.zeros((num_envs, codec.size), np.float32)
    try:
        codec.write(start.observations, rows, None)
    except BadEnvOutput as misfit:
        raise misfit.in_batch_from(0) from None
    policy.observation_normaliser.guess_origin(rows[:, : codec.features], codec.high_precision)


def _without_critics_group(space: Any) -> tuple[str, ...]:
    """Robot simulators put privileged observations into a group named `critic`."""
    keys = list(space.spaces) if isinstance(space, Dict) else []
    has_groups = "critic" in keys and {"policy", "actor"} & {*keys}
    return tuple(key for key in keys if key not in ("critic", MASK_KEY)) if has_groups else ()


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


def _with_given_envs(envs: Any, given: dict[str, Any]) -> dict[str, Any]:
    num_envs = getattr(envs, "num_envs", None) or base_of(envs).num_envs
    facts = {"num_envs": num_envs, "vectorization": kind_of(envs)}
    for name in (*facts, "env_kwargs", "wrappers", "num_workers"):
        if given.get(name) and given[name] not in (facts.get(name), "auto"):
            raise InputError(
                f"{flag(name)} cannot change a vector env that is already made. Leave it out, or "
                "pass an id or a function that makes one env."
            )
    needs_limit = given.get("whole_episodes") or given.get("truncation") == "finite-horizon"
    if "max_episode_steps" in given and not needs_limit:
        raise InputError(
            "--max-episode-steps cannot limit a vector env that is already made; it only declares "
            "the limit for finite-horizon and --whole-episodes. Make the env with the limit."
        )
    return given | facts
