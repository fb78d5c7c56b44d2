"""How to make one env, from an id or from functions. A source can be sent to another process."""

import reprlib
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecpg.config.options import Config
from vecpg.envs.adapters import atari
from vecpg.envs.adapters.other_libraries import GymApiAdapter, is_batched, wrapper_chain
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.compiled import CompiledEnv
from vecpg.envs.interface import (
    ENV_FAULTS,
    SEED_OFFSET_BETWEEN,
    SEED_OFFSET_MAKING,
    EnvDescription,
    check_normalising,
    close_env,
    env_failure,
    env_seed,
)
from vecpg.envs.isolation.global_generators import RngStreams, branch, seed_process
from vecpg.envs.isolation.isolated_env import IsolatedEnv
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.registry import find_spec, find_wrapper, load_entry_point
from vecpg.errors import EnvError, InputError, VecpgError

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "phys2d": "jax", "tabular": "jax"}
ONE_PER_PROCESS = (
    "If the simulator allows one instance per process, use --vectorization workers with as many "
    "--num-workers as --num-envs."
)


@dataclass(frozen=True)
class EnvSource:
    maker: EnvSpec | Callable[..., Any] | tuple[Callable[..., Any], ...]  # or a function per env
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: tuple[Callable[..., Any], ...] = ()
    timeout_key: str | None = None
    first_seed: int = 0  # that of env 0's first reset
    reads_masks: bool = True
    is_for_evaluation: bool = False
    is_for_new_run: bool = False

    @classmethod
    def for_training(cls, env: Any, config: Config, rank: int = 0) -> "EnvSource":
        """`env` is None where the config has an id."""
        own = config.env_kwargs, config.max_episode_steps, config.wrappers, config.timeout_key
        return replace(
            cls.of(config.env_id or env, *own),
            first_seed=env_seed(config.seed, rank * config.num_envs),
            reads_masks=config.action_masks,
        )

    @classmethod
    def for_evaluation(cls, env: Any, config: Config, eval_env: Any = None) -> "EnvSource":
        """An env of its own does not take the training env's arguments, only its wrappers."""
        other, kwargs = eval_env or config.eval_env_id, config.eval_env_kwargs
        limit = config.eval_max_episode_steps or (None if other else config.max_episode_steps)
        kwargs = kwargs if other else config.env_kwargs | kwargs
        wrappers = config.wrappers if config.eval_wrappers is None else config.eval_wrappers
        return cls.of(other or config.env_id or env, kwargs, limit, wrappers, config.timeout_key)

    @classmethod
    def of(
        cls,
        env: Any,
        kwargs: dict[str, Any],
        max_episode_steps: int | None,
        wrappers: Sequence[Any] = (),
        timeout_key: str | None = None,
    ) -> "EnvSource":
        if isinstance(env, gym.Env):
            raise InputError(
                "one env cannot be stepped as many. Pass a function that makes it, such as "
                "lambda: gymnasium.make(...)."
            )
        if isinstance(env, list | tuple) and env and all(map(callable, env)):
            env = tuple(env)
        elif not (isinstance(env, str | EnvSpec) or callable(env)):
            raise InputError(
                "expected an env id, a function that makes an env, a list of such functions, or a "
                f"VectorEnv; got {reprlib.repr(env)}"
            )
        if "max_episode_steps" in kwargs and isinstance(env, str | EnvSpec):
            raise InputError("set the time limit with --max-episode-steps, not in the env's kwargs")
        maker = find_spec(env) if isinstance(env, str) else env
        found = tuple(own if callable(own) else find_wrapper(own) for own in wrappers)
        return cls(maker, kwargs, max_episode_steps, found, timeout_key)

    def evaluating(self, seed: int, reads_masks: bool) -> "EnvSource":
        first_seed = env_seed(seed, evaluation=True)
        return replace(self, first_seed=first_seed, reads_masks=reads_masks, is_for_evaluation=True)

    @property
    def size(self) -> int | None:
        """The number of envs, if each has a function of its own."""
        return len(self.maker) if isinstance(self.maker, tuple) else None

    @property
    def is_changed(self) -> bool:
        """Whether more than the time limit differs from what the maker alone gives."""
        return bool(self.kwargs or self.wrappers or self.timeout_key)

    @property
    def prefers_native(self) -> bool:
        """Whether the id's own vector env is its only form, or its standard one."""
        spec = self.maker
        is_standard = atari.is_atari(spec) and not self.wrappers
        return is_standard or (isinstance(spec, EnvSpec) and spec.entry_point is None)

    def shared_state(
        self, envs: Sequence[Any] = (), whole_packages: bool = False, **other_code: Any
    ) -> SharedState:
        """A snapshot. `envs` that are already made show classes that the source does not name."""
        maker, kwargs = self.maker, [self.kwargs]
        if isinstance(spec := maker, EnvSpec):
            entry_points = spec.entry_point, *(own.entry_point for own in spec.additional_wrappers)
            maker = self.guarded(lambda: tuple(map(load_entry_point, entry_points)), None)
            kwargs.append(spec.kwargs)
        layers = (type(layer) for env in envs for layer in wrapper_chain(env))
        classes = tuple(kind for kind in dict.fromkeys(layers) if kind.__module__[:6] != "vecpg.")
        return SharedState(
            whole_packages,
            function=maker,
            kwargs=kwargs,
            wrappers=self.wrappers,
            classes=classes,
            **other_code,
        )

    def enter_process(self, first: int, branches: bool = True) -> None:
        """Give a process whose envs start at index `first` random numbers of its own."""
        seed_process(SEED_OFFSET_BETWEEN + self.first_seed + first)
        if first and branches:
            self.branch_generators(first)

    def branch_generators(self, index: int) -> None:
        """Each process has a copy of a generator that envs share, and all would draw alike."""
        for generator in self.shared_state().generators:
            branch(generator, index)

    @property
    def name(self) -> str:
        if isinstance(self.maker, EnvSpec):
            return self.maker.id
        name = getattr(self.maker, "__name__", "")
        return name if name.isidentifier() else "env"

    @property
    def definition(self) -> CompiledEnv | None:
        """The user's CompiledEnv with its time limit, if that alone is what this source makes."""
        maker: Any = self.maker
        limit = self.max_episode_steps
        if isinstance(maker, EnvSpec):
            if maker.kwargs or maker.additional_wrappers:
                return None
            limit, maker = limit or maker.max_episode_steps, maker.entry_point
            maker = self.guarded(lambda: load_entry_point(maker), None)
        if not isinstance(maker, CompiledEnv) or self.is_changed:
            return None
        return replace(maker, max_episode_steps=limit or maker.max_episode_steps)

    def make(self, index: int = 0) -> gym.Env[Any, Any]:
        env: gym.Env[Any, Any]
        if self._is_gymnasiums:
            env = self.guarded(partial(self._make, index), index)
            return env
        with RngStreams(SEED_OFFSET_MAKING + self.first_seed + index):
            env = self.guarded(self.definition or partial(self._make, index), index)
        try:
            for layer in wrapper_chain(env):
                check_normalising(layer, self.is_for_new_run)
        except InputError:
            close_env(env)
            raise
        if self.is_for_evaluation:
            use_true_score(env)
        return IsolatedEnv(env)

    def make_more(self, envs: list[gym.Env[Any, Any]], indices: range) -> None:
        """Add envs to those of this process. If one cannot be made, all are closed."""
        try:
            envs.extend(map(self.make, indices))
        except BaseException as error:
            if envs and isinstance(error, EnvError):
                error = EnvError(f"{error}\n\n{ONE_PER_PROCESS}")
            while envs:
                close_env(envs.pop())
            raise error

    @property
    def _is_gymnasiums(self) -> bool:
        """Its envs are new objects that draw from their own generators."""
        is_own = str(getattr(self.maker, "entry_point", "")).startswith("gymnasium.")
        return is_own and not (self.wrappers or getattr(self.maker, "additional_wrappers", ()))

    def guarded(self, make: Callable[[], Any], index: int | None) -> Any:
        """Call `make`, and turn what it raises into an error that names the remedy."""
        try:
            return make()
        except VecpgError:
            raise
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            entry_point = str(getattr(self.maker, "entry_point", ""))
            extras = [extra for part, extra in _EXTRAS.items() if f"envs.{part}" in entry_point]
            remedy = f'Run: pip install "gymnasium[{extras[0]}]"' if extras else "Install it."
            raise InputError(f"{self.name} needs a missing package ({error}). {remedy}") from error
        except ENV_FAULTS as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                cause = str(error).split(" was raised from")[0]
                raise InputError(f"cannot make {self.name}: {cause}. Check its kwargs.") from error
            raise env_failure(index, error) from error

    def _make(self, index: int) -> gym.Env[Any, Any]:
        maker = self.maker[index] if isinstance(self.maker, tuple) else self.maker
        env = self._from_spec(maker) if isinstance(maker, EnvSpec) else self._from_call(maker)
        for wrap in self.wrappers:
            env = wrap(env)
        return (
            GymApiAdapter(env, self.timeout_key) if self.wrappers else env
        )  # they may mark timeouts

    def _from_spec(self, spec: EnvSpec) -> gym.Env[Any, Any]:
        if spec.entry_point is None:
            raise InputError(f"{spec.id} exists only as a vector env. Use --vectorization auto.")
        creator = load_entry_point(spec.entry_point)
        _keep_mujoco_quiet()
        # The checking wrappers would cost every step; vecpg checks what it needs itself.
        spec = replace(spec, order_enforce=False, disable_env_checker=True)
        # Wrappers around single frames are a user's own preprocessing.
        if atari.is_atari(spec) and not (self.wrappers and self.kwargs.get("frameskip") == 1):
            return atari.make_single(spec, self.kwargs, self.max_episode_steps)
        if self.timeout_key or not str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
            spec = replace(spec, entry_point=partial(self._created, creator))
        return gym.make(spec, max_episode_steps=self.max_episode_steps, **self.kwargs)

    def _from_call(self, function: Callable[..., Any]) -> gym.Env[Any, Any]:
        env, limit = self._created(function, **self.kwargs), self.max_episode_steps
        require_reachable(limit, describe(env).time_limit)
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def _created(self, creator: Any, /, **kwargs: Any) -> gym.Env[Any, Any]:
        env = creator(**kwargs)
        if is_batched(env) or not all(hasattr(env, name) for name in ("step", "action_space")):
            raise InputError(
                f"the env function must return a gymnasium.Env; got {type(env).__name__}. "
                "Pass a batch of envs itself, from Python, and not a function or an id."
            )
        return GymApiAdapter(env, self.timeout_key)


def describe(env: gym.Env[Any, Any]) -> EnvDescription:
    timers = [layer for layer in wrapper_chain(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    limits = [timer._max_episode_steps for timer in timers]
    return EnvDescription(env.observation_space, env.action_space, min(limits, default=None))


def require_reachable(limit: int | None, own_limit: int | None) -> None:
    if limit and own_limit and limit > own_limit:
        raise InputError(
            f"the env has its own time limit of {own_limit} steps, so a limit of {limit} would "
            "never be reached. Make the env with the longer limit."
        )


def _keep_mujoco_quiet() -> None:
    """MuJoCo writes its warnings into the working directory, and one for every HalfCheetah."""

    def warn(message: str) -> None:
        if "settotalmass" not in message:
            warnings.warn(f"MuJoCo: {message}", stacklevel=1)

    mujoco = sys.modules.get("mujoco")
    if mujoco and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(warn)
