"""How to make one env, from an id or from functions."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecpg.config.options import Config
from vecpg.envs.adapters import atari
from vecpg.envs.adapters.other_libraries import (
    GymApiAdapter,
    check_normalising,
    describe,
    is_batched,
    quieten_mujoco,
    wrapper_chain,
)
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.compiled import CompiledEnv
from vecpg.envs.interface import (
    ENV_EXCEPTIONS,
    SEED_OFFSET_BETWEEN,
    SEED_OFFSET_MAKING,
    GymEnv,
    close_env,
    env_failure,
    env_seed,
)
from vecpg.envs.isolation.global_generators import RngStreams, branch, seed_process
from vecpg.envs.isolation.imports import load_entry_point
from vecpg.envs.isolation.isolated_env import IsolatedEnv
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.registry import find_spec, find_wrapper
from vecpg.errors import EnvError, InputError, VecpgError

EnvFunction = Callable[..., Any]  # returns an env of gymnasium or of another library
_Maker = EnvSpec | EnvFunction | tuple[EnvFunction, ...]  # a tuple has a function per env

# What to install for each of gymnasium's families of envs.
_GYMNASIUM_EXTRAS = {
    "box2d": '"gymnasium[box2d]" (which needs SWIG and a C++ compiler)',
    "mujoco": '"gymnasium[mujoco]"',
    "phys2d": '"gymnasium[jax]"',
    "tabular": '"gymnasium[jax]"',
}
ONE_PER_PROCESS = (
    "If the simulator allows one instance per process, use --vectorization workers with as many "
    "--num-workers as --num-envs."
)


@dataclass(frozen=True)
class EnvSource:
    """All that is needed to make a run's envs. It can be pickled and sent to a worker."""

    maker: _Maker
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    wrappers: tuple[EnvFunction, ...] = ()
    timeout_key: str | None = None  # the info key that marks a timeout, if not a usual one
    first_seed: int = 0  # of env 0's first reset
    reads_masks: bool = True
    is_for_evaluation: bool = False  # envs then give their true score
    is_for_new_run: bool = False  # NormalizeObservation is then an error, and not only a warning

    @classmethod
    def of(
        cls,
        env: object,
        kwargs: dict[str, object],
        max_episode_steps: int | None,
        wrappers: Sequence[str | EnvFunction] = (),
        timeout_key: str | None = None,
    ) -> EnvSource:
        """The source for an id, a spec, a function that makes an env, or a list of functions."""
        maker = _as_maker(env, kwargs)
        functions = tuple(wrap if callable(wrap) else find_wrapper(wrap) for wrap in wrappers)
        return cls(maker, kwargs, max_episode_steps, functions, timeout_key)

    @classmethod
    def for_training(cls, env: object, config: Config, rank: int = 0) -> EnvSource:
        """The source of one rank's training envs. `env` is None if the config has an id."""
        env, limit = config.env_id or env, config.max_episode_steps
        source = cls.of(env, config.env_kwargs, limit, config.wrappers, config.timeout_key)
        first_seed = env_seed(config.seed, rank * config.num_envs)
        return replace(source, first_seed=first_seed, reads_masks=config.action_masks)

    @classmethod
    def for_evaluation(cls, env: object, config: Config, eval_env: object = None) -> EnvSource:
        """The source of evaluation envs. A separate env gets no training kwargs or time limit."""
        kwargs, limit = config.eval_env_kwargs, config.eval_max_episode_steps
        eval_env = eval_env or config.eval_env_id
        if not eval_env:
            eval_env = config.env_id or env
            kwargs = config.env_kwargs | kwargs
            limit = limit or config.max_episode_steps
        wrappers = config.wrappers if config.eval_wrappers is None else config.eval_wrappers
        return cls.of(eval_env, kwargs, limit, wrappers, config.timeout_key)

    def evaluating(self, seed: int, reads_masks: bool) -> EnvSource:
        """A copy whose envs have evaluation seeds and give their true score."""
        first_seed = env_seed(seed, evaluation=True)
        return replace(self, first_seed=first_seed, reads_masks=reads_masks, is_for_evaluation=True)

    @property
    def name(self) -> str:
        if isinstance(self.maker, EnvSpec):
            return self.maker.id
        name = getattr(self.maker, "__name__", "")
        return name if name.isidentifier() else "env"

    @property
    def entry_point(self) -> str:
        """The spec's entry point as text. Empty if the maker is no spec."""
        return str(getattr(self.maker, "entry_point", ""))

    @property
    def size(self) -> int | None:
        """The number of envs, if each has its own function."""
        return len(self.maker) if isinstance(self.maker, tuple) else None

    @property
    def has_wrappers(self) -> bool:
        """Whether the options or the spec add wrappers."""
        return bool(self.wrappers or getattr(self.maker, "additional_wrappers", ()))

    @property
    def is_changed(self) -> bool:
        """Whether the options change more about the env than its time limit."""
        return bool(self.kwargs or self.wrappers or self.timeout_key)

    @property
    def prefers_native(self) -> bool:
        """Whether the id's own vector env is its only form, or its standard one."""
        is_vector_only = isinstance(self.maker, EnvSpec) and self.maker.entry_point is None
        return is_vector_only or (atari.is_atari(self.maker) and not self.wrappers)

    @property
    def definition(self) -> CompiledEnv | None:
        """The user's CompiledEnv with its time limit, if that alone is what this source makes."""
        maker: object = self.maker
        limit = self.max_episode_steps
        if isinstance(maker, EnvSpec):
            if maker.kwargs or maker.additional_wrappers:
                return None
            limit = limit or maker.max_episode_steps
            maker = self._load(maker.entry_point)
        if not isinstance(maker, CompiledEnv) or self.is_changed:
            return None
        return replace(maker, max_episode_steps=limit or maker.max_episode_steps)

    def make(self, index: int = 0) -> GymEnv:
        """Make env `index`, with its wrappers and time limit."""
        make_wrapped = partial(self._make_wrapped, index)
        if self.entry_point.startswith("gymnasium.") and not self.has_wrappers:
            # Gymnasium's envs are new objects with their own generators, and need no isolation.
            return self.call_explaining_errors(make_wrapped, index)
        with RngStreams(SEED_OFFSET_MAKING + self.first_seed + index):
            env = self.call_explaining_errors(self.definition or make_wrapped, index)
        layers = list(wrapper_chain(env))
        try:
            for layer in layers:
                check_normalising(layer, may_refuse=self.is_for_new_run)
        except InputError:
            close_env(env)
            raise
        if self.is_for_evaluation:
            use_true_score(env)
        return IsolatedEnv(env, innermost=layers[-1])

    def make_more(self, envs: list[GymEnv], indices: range) -> None:
        """Append envs to `envs`. If one cannot be made, all are closed."""
        try:
            envs.extend(map(self.make, indices))
        except BaseException as error:
            if envs and isinstance(error, EnvError):
                error = EnvError(f"{error}\n\n{ONE_PER_PROCESS}")
            while envs:
                close_env(envs.pop())
            raise error

    def call_explaining_errors[Result](
        self, make: Callable[[], Result], index: int | None
    ) -> Result:
        """Call `make`, and turn what it raises into an error that names the remedy."""
        try:
            return make()
        except VecpgError:
            raise
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            remedy = "Install it."
            for family, extra in _GYMNASIUM_EXTRAS.items():
                if f"envs.{family}" in self.entry_point:
                    remedy = f"Run: pip install {extra}"
            raise InputError(f"{self.name} needs a missing package ({error}). {remedy}") from error
        except ENV_EXCEPTIONS as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                cause = str(error).split(" was raised from")[0]
                raise InputError(f"cannot make {self.name}: {cause}. Check its kwargs.") from error
            raise env_failure(index, error) from error

    def shared_state(
        self, envs: Sequence[object] = (), whole_packages: bool = False, **other_code: object
    ) -> SharedState:
        """A snapshot of the state that the envs share.

        `envs` that are already made add the classes that the source does not name.
        """
        function: object = self.maker
        kwargs = [self.kwargs]
        if isinstance(self.maker, EnvSpec):
            wrappers = (wrapper.entry_point for wrapper in self.maker.additional_wrappers)
            function = tuple(map(self._load, (self.maker.entry_point, *wrappers)))
            kwargs.append(self.maker.kwargs)
        classes = dict.fromkeys(type(layer) for env in envs for layer in wrapper_chain(env))
        return SharedState(
            whole_packages,
            function=function,
            kwargs=kwargs,
            wrappers=self.wrappers,
            classes=tuple(cls for cls in classes if not cls.__module__.startswith("vecpg.")),
            **other_code,
        )

    def enter_process(self, first: int, branches: bool = True) -> None:
        """Seed the global generators of a process whose envs start at index `first`."""
        seed_process(SEED_OFFSET_BETWEEN + self.first_seed + first)
        if first and branches:
            self.branch_generators(first)

    def branch_generators(self, index: int) -> None:
        """Reseed the generators that the envs share, or each process's copy would draw alike."""
        for generator in self.shared_state().generators:
            branch(generator, index)

    def _load(self, entry_point: object) -> object:
        return self.call_explaining_errors(partial(load_entry_point, entry_point), None)

    def _make_wrapped(self, index: int) -> GymEnv:
        maker = self.maker[index] if isinstance(self.maker, tuple) else self.maker
        env = self._from_spec(maker) if isinstance(maker, EnvSpec) else self._from_function(maker)
        if not self.wrappers:
            return env
        for wrap in self.wrappers:
            env = wrap(env)
        return GymApiAdapter(env, self.timeout_key)  # again, as a wrapper may mark timeouts

    def _from_spec(self, spec: EnvSpec) -> GymEnv:
        if spec.entry_point is None:
            raise InputError(f"{spec.id} exists only as a vector env. Use --vectorization auto.")
        creator = load_entry_point(spec.entry_point)
        quieten_mujoco()
        # Gymnasium's checking wrappers would slow every step, and vecpg has its own checks.
        spec = replace(spec, order_enforce=False, disable_env_checker=True)
        has_user_preprocessing = self.wrappers and self.kwargs.get("frameskip") == 1
        if atari.is_atari(spec) and not has_user_preprocessing:
            return atari.make_single(spec, self.kwargs, self.max_episode_steps)
        if self.timeout_key or not self.entry_point.startswith(("gymnasium.", "ale_py.")):
            spec = replace(spec, entry_point=partial(self._create_adapted, creator))
        return gym.make(spec, max_episode_steps=self.max_episode_steps, **self.kwargs)

    def _from_function(self, function: EnvFunction) -> GymEnv:
        env, limit = self._create_adapted(function, **self.kwargs), self.max_episode_steps
        require_reachable(limit, describe(env).time_limit)
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def _create_adapted(self, creator: EnvFunction, /, **kwargs: object) -> GymEnv:
        env = creator(**kwargs)
        if is_batched(env) or not (hasattr(env, "step") and hasattr(env, "action_space")):
            raise InputError(
                f"the env function must return a gymnasium.Env; got {type(env).__name__}. "
                "Pass a batch of envs itself, from Python, and not a function or an id."
            )
        return GymApiAdapter(env, self.timeout_key)


def require_reachable(limit: int | None, env_limit: int | None) -> None:
    """Refuse a time limit that is longer than the one that the env already has."""
    if limit and env_limit and limit > env_limit:
        raise InputError(
            f"the env has its own time limit of {env_limit} steps, so a limit of {limit} would "
            "never be reached. Make the env with the longer limit."
        )


def _as_maker(env: object, kwargs: dict[str, object]) -> _Maker:
    if isinstance(env, gym.Env):
        raise InputError(
            "one env cannot be stepped as many. Pass a function that makes it, such as "
            "lambda: gymnasium.make(...)."
        )
    if isinstance(env, str | EnvSpec):
        if "max_episode_steps" in kwargs:
            raise InputError("set the time limit with --max-episode-steps, not in the env's kwargs")
        return find_spec(env) if isinstance(env, str) else env
    if isinstance(env, list | tuple) and env and all(map(callable, env)):
        return tuple(env)
    if callable(env):
        return env
    raise InputError(
        "expected an env id, a function that makes an env, a list of such functions, or a "
        f"VectorEnv; got {reprlib.repr(env)}"
    )
