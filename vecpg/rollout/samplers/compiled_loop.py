"""The rollout loop for compiled envs: the actor and the envs in one kernel."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError, NumbaExperimentalFeatureWarning
from numba.core.typing import Signature
from numba.extending import is_jitted, overload
from numba.typed import List

from vecpg.engines.compiled.actor import act
from vecpg.engines.compiled.network import Network
from vecpg.engines.interface import RolloutSlice
from vecpg.envs.compiled import CompiledEnv
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.errors import InputError
from vecpg.kernels.jit import (
    Doubles,
    Doubles2D,
    Flags2D,
    Floats,
    Floats2D,
    Ints,
    compile_cached,
    helper,
    inlined,
    numba_type,
    unchecked,
)
from vecpg.kernels.simd import Pointer, at, view

_RNG = numba.typeof(np.random.default_rng(0))
_STATE = types.float64[::1]
_RESET, _OBSERVE = types.none(_STATE, _RNG), types.none(_STATE, types.float32[::1])
_OUTCOME = types.Tuple((types.float64, types.boolean))
# By whether the action is one discrete choice.
_STEP = {True: _OUTCOME(_STATE, types.int64, _RNG), False: _OUTCOME(_STATE, _STATE, _RNG)}

# The entries of `EnvSlice.status`.
CURRENT_ENV, NUM_FINALS, BAD_ACTION_STEP, HAS_BAD_OBSERVATION = range(4)

_Function = Callable[..., object]
_Step = Callable[..., tuple[float, bool]]
_Env = tuple[_Function, _Step, _Function, np.random.Generator]  # reset, step, observe, rng

_helper_constants: dict[_Function, SharedState] = {}


class EnvSlice(NamedTuple):
    """One thread's envs, and where their transitions go."""

    states: Doubles2D
    elapsed: Ints  # -1 once an env has played its whole episode
    rewards: Floats2D
    terminated: Flags2D
    truncated: Flags2D
    valid: Flags2D
    final_rows: Ints
    final_observations: Floats2D
    status: Ints
    origin: Doubles  # empty where no feature has high precision
    limits: Doubles  # the lowest and the highest observation if they are whole numbers, or empty
    bad_observation: Floats  # an observation outside those limits
    time_limit: int  # 0 for none
    observation_size: int  # of the array that `observe` fills
    one_hot_size: int  # the size of a Discrete observation space, or 0
    observes_time: bool
    rounds_actions: bool
    whole_episodes: bool


# Its last argument says to reset the envs, not to play a rollout.
SeededLoop = Callable[[Network, Doubles2D, RolloutSlice, EnvSlice, bool], None]


class Loop:
    """The rollout kernel together with an env's compiled functions."""

    def __init__(self, definition: CompiledEnv, discrete: bool) -> None:
        functions = definition.reset, definition.step, definition.observe
        self.constants = SharedState(functions=functions)  # the globals that Numba compiles in
        _require_fresh_helpers(set(self.constants.functions) - set(functions))
        self._functions = (
            _compiled(definition.reset, _RESET),
            _compiled(definition.step, _STEP[discrete]),
            _compiled(definition.observe, _OBSERVE),
        )
        self._pack, self._run = _kernels(discrete)

    def seeded(self, seed: int) -> SeededLoop:
        """The loop with a random stream of its own."""
        return partial(self._run, self._pack(*self._functions, np.random.default_rng(seed)))


def _require_fresh_helpers(helpers: Iterable[_Function]) -> None:
    """Raise if a `register_jitable` helper is stale: Numba compiles it once per process."""
    for function in helpers:
        if function not in _helper_constants:
            _helper_constants[function] = SharedState(helper=function)
        if name := _helper_constants[function].changed():
            raise InputError(
                f"{name} has changed since Numba compiled {function.__name__} with it. Define "
                f"{function.__name__} again, or pass the value to it as an argument."
            )


def _compiled(function: _Function, signature: Signature) -> _Function:
    if function.__module__.startswith("vecpg."):
        return _compiled_builtin(function, signature)
    try:
        if is_jitted(function):  # with the options that its author chose
            jitted: Any = function
            if signature.args not in jitted.overloads:
                jitted.compile(signature)
            if jitted.overloads[signature.args].signature == signature:
                return jitted
            function = jitted.py_func
        # Not cached: Numba would miss an edit to a global or a callee, and run the old code.
        return numba.njit(signature, boundscheck=True, error_model="numpy")(function)
    except (NumbaError, RuntimeError, TypeError) as error:
        raise InputError(
            f"Numba cannot compile {getattr(function, '__name__', function)} as {signature}. "
            f"Keep to what it supports, or use --vectorization workers.\n\n{error}"
        ) from error


@cache
def _compiled_builtin(function: _Function, signature: Signature) -> _Function:
    return compile_cached(function, signature, _nrt=True, no_cfunc_wrapper=False)


@cache
def _kernels(discrete: bool) -> tuple[Callable[..., list[_Env]], Callable[..., None]]:
    """`_pack` and `_run`, compiled. They take functions as pointers, and so serve every env."""
    with warnings.catch_warnings(action="ignore", category=NumbaExperimentalFeatureWarning):
        members = [*map(types.FunctionType, (_RESET, _STEP[discrete], _OBSERVE)), _RNG]
        packed = types.ListType(types.Tuple(members))
        arguments = map(numba_type, (Network, Doubles2D, RolloutSlice, EnvSlice, bool))
        return (
            unchecked(compile_cached(_pack, packed(*members), _nrt=True)),
            unchecked(compile_cached(_run, types.none(packed, *arguments), _nrt=True)),
        )


def _pack(
    reset: _Function, step: _Step, observe: _Function, rng: np.random.Generator
) -> list[_Env]:
    """Put these in a typed list, which is much faster to pass from Python than they are."""
    packed = List()
    packed.append((reset, step, observe, rng))
    return packed


def _run(
    packed: list[_Env],
    network: Network,
    units: Doubles2D,
    rollout: RolloutSlice,
    envs: EnvSlice,
    restart: bool,
) -> None:
    envs.status[NUM_FINALS] = 0
    envs.status[BAD_ACTION_STEP] = -1
    if restart:
        _restart(packed[0], rollout, envs)
    else:
        _fill(packed[0], network, units, rollout, envs)


@helper
def _restart(functions: _Env, rollout: RolloutSlice, envs: EnvSlice) -> None:
    reset, _, observe, rng = functions
    for env in range(len(envs.states)):
        envs.status[CURRENT_ENV] = env
        envs.elapsed[env] = 0
        reset(_row(envs.states, env), rng)
        row = (len(rollout.observations) - 1) * rollout.observations.shape[1] + rollout.start + env
        _observe(observe, envs, env, at(rollout.observations, row * rollout.observations.shape[2]))


@helper
def _fill(
    functions: _Env, network: Network, units: Doubles2D, rollout: RolloutSlice, envs: EnvSlice
) -> None:
    reset, step_env, observe, rng = functions
    _, num_columns, features = rollout.observations.shape
    playing = 0
    for elapsed in envs.elapsed:
        playing += elapsed >= 0
    for step in range(len(envs.rewards)):
        if not act(network, units, rollout, step):
            envs.status[BAD_ACTION_STEP] = step
            return
        for env in range(len(envs.states)):
            if envs.elapsed[env] < 0:
                continue
            envs.status[CURRENT_ENV] = env
            column = rollout.start + env
            row = step * num_columns + column
            state = _row(envs.states, env)
            if envs.rounds_actions:
                for i in range(units.shape[1]):
                    rollout.env_actions[env, i] = np.rint(rollout.env_actions[env, i])
            reward, terminated = _advance(step_env, state, rollout.env_actions, env, rng)
            envs.rewards[step, column] = reward
            envs.elapsed[env] += 1
            truncated = envs.elapsed[env] == envs.time_limit
            if envs.whole_episodes:
                envs.valid[step, column] = True
            if terminated or truncated:
                envs.terminated[step, column] = terminated
                envs.truncated[step, column] = truncated
                if not terminated:
                    final = envs.status[NUM_FINALS]
                    envs.final_rows[final] = row
                    envs.status[NUM_FINALS] = final + 1
                    _observe(observe, envs, env, at(envs.final_observations, final * features))
                if envs.whole_episodes:
                    envs.elapsed[env] = -1
                    playing -= 1
                    continue
                envs.elapsed[env] = 0
                reset(state, rng)
            _observe(observe, envs, env, at(rollout.observations, (row + num_columns) * features))
        if not playing:
            return


@inlined
def _observe(observe: _Function, envs: EnvSlice, env: int, features: Pointer) -> None:
    """Have the env observe into a row, and check and encode that in place as the codec would."""
    for i in range(envs.observation_size):
        features[i] = 0
    observe(_row(envs.states, env), view(features, envs.observation_size))
    for i in range(envs.observation_size if len(envs.limits) else 0):
        if not (envs.limits[0] <= features[i] <= envs.limits[1] and features[i] % 1 == 0):
            envs.status[HAS_BAD_OBSERVATION] = True
            for entry in range(envs.observation_size):
                envs.bad_observation[entry] = features[entry]
            raise ValueError
    if envs.one_hot_size:
        index = int(features[0] - envs.limits[0])
        for i in range(envs.one_hot_size):
            features[i] = i == index
    for i in range(len(envs.origin)):
        features[i] -= envs.origin[i]
    if envs.observes_time:
        left = envs.time_limit - envs.elapsed[env]
        features[envs.one_hot_size or envs.observation_size] = left / envs.time_limit


@numba.njit(inline="always")
def _row(matrix: Doubles2D, index: int) -> Doubles:
    return view(at(matrix, index * matrix.shape[1]), matrix.shape[1])


def _advance(
    step: _Step, state: Doubles, actions: Doubles2D, env: int, rng: np.random.Generator
) -> tuple[float, bool]:
    """Call `step` with the action as it takes it: an int or a row. Only in compiled code."""
    raise NotImplementedError


@overload(_advance, jit_options={"forceinline": True}, strict=False)
def _typed_advance(
    step: types.FunctionType, state: object, actions: object, env: object, rng: object
) -> _Function:
    if step.signature == _STEP[True]:
        return lambda step, state, actions, env, rng: step(state, int(actions[env, 0]), rng)
    return lambda step, state, actions, env, rng: step(state, _row(actions, env), rng)
