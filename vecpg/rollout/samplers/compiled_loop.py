"""The rollout loop for compiled envs: the actor and the envs in one kernel."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError, NumbaExperimentalFeatureWarning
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
_STEP = {True: _OUTCOME(_STATE, types.int64, _RNG), False: _OUTCOME(_STATE, _STATE, _RNG)}

# The entries of `World.status`.
ENV, FINALS, BAD_STEP, HAS_MISFIT = range(4)

_helper_states: dict[Any, SharedState] = {}


class World(NamedTuple):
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
    misfit: Floats  # an observation outside those limits
    time_limit: int  # 0 for none
    observed: int  # numbers that `observe` writes
    one_hot: int  # the size of a Discrete observation space, or 0
    observes_time: bool
    rounds: bool
    whole_episodes: bool


class Loop:
    def __init__(self, definition: CompiledEnv, discrete: bool) -> None:
        functions = definition.reset, definition.step, definition.observe
        self.fixed_state = SharedState(functions=functions)  # Numba compiles it in as constants
        _require_fresh_helpers(set(self.fixed_state.functions) - set(functions))
        self._functions = (
            _compiled(definition.reset, _RESET),
            _compiled(definition.step, _STEP[discrete]),
            _compiled(definition.observe, _OBSERVE),
        )
        self._pack, self._run = _kernels(discrete)

    def seeded(self, seed: int) -> Callable[[Network, Doubles2D, RolloutSlice, World, bool], None]:
        """The loop with a random stream of its own. Its last argument says to reset, not play."""
        return partial(self._run, self._pack(*self._functions, np.random.default_rng(seed)))


def _require_fresh_helpers(helpers: set[Any]) -> None:
    """Numba compiles a `register_jitable` helper once per process."""
    for function in helpers:
        if function not in _helper_states:
            _helper_states[function] = SharedState(helper=function)
        if name := _helper_states[function].changed():
            raise InputError(
                f"{name} has changed since Numba compiled {function.__name__} with it. Define "
                f"{function.__name__} again, or pass the value to it as an argument."
            )


def _compiled(function: Callable[..., Any], signature: Any) -> Any:
    if function.__module__.startswith("vecpg."):
        return _compiled_own(function, signature)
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
def _compiled_own(function: Callable[..., Any], signature: Any) -> Any:
    return compile_cached(function, signature, _nrt=True, no_cfunc_wrapper=False)


@cache
def _kernels(discrete: bool) -> tuple[Any, Any]:
    """Kernels take the env's functions as pointers, so one compilation serves every env."""
    with warnings.catch_warnings(action="ignore", category=NumbaExperimentalFeatureWarning):
        members = [*map(types.FunctionType, (_RESET, _STEP[discrete], _OBSERVE)), _RNG]
        program = types.ListType(types.Tuple(members))
        arguments = map(numba_type, (Network, Doubles2D, RolloutSlice, World, bool))
        return (
            unchecked(compile_cached(_pack, program(*members), _nrt=True)),
            unchecked(compile_cached(_run, types.none(program, *arguments), _nrt=True)),
        )


def _pack(reset: Any, step: Any, observe: Any, rng: Any) -> Any:
    """Functions and generators are slow to pass from Python; a typed list of them is not."""
    program = List()
    program.append((reset, step, observe, rng))
    return program


def _run(
    program: Any,
    network: Network,
    units: Doubles2D,
    rollout: RolloutSlice,
    world: World,
    restart: bool,
) -> None:
    world.status[FINALS], world.status[BAD_STEP] = 0, -1
    if restart:
        _restart(program[0], rollout, world)
    else:
        _fill(program[0], network, units, rollout, world)


@helper
def _restart(functions: Any, rollout: RolloutSlice, world: World) -> None:
    reset, _, observe, rng = functions
    for env in range(len(world.states)):
        world.status[ENV], world.elapsed[env] = env, 0
        reset(_row(world.states, env), rng)
        row = (len(rollout.observations) - 1) * rollout.observations.shape[1] + rollout.start + env
        _observe(observe, world, env, at(rollout.observations, row * rollout.observations.shape[2]))


@helper
def _fill(
    functions: Any, network: Network, units: Doubles2D, rollout: RolloutSlice, world: World
) -> None:
    reset, advance, observe, rng = functions
    _, all_envs, features = rollout.observations.shape
    playing = 0
    for elapsed in world.elapsed:
        playing += elapsed >= 0
    for step in range(len(world.rewards)):
        if not act(network, units, rollout, step):
            world.status[BAD_STEP] = step
            return
        for env in range(len(world.states)):
            if world.elapsed[env] < 0:
                continue
            world.status[ENV], column, state = env, rollout.start + env, _row(world.states, env)
            if world.rounds:
                for i in range(units.shape[1]):
                    rollout.env_actions[env, i] = np.rint(rollout.env_actions[env, i])
            reward, terminated = _advance(advance, state, rollout.env_actions, env, rng)
            world.rewards[step, column], row = reward, step * all_envs + column
            world.elapsed[env] += 1
            truncated = world.elapsed[env] == world.time_limit
            if world.whole_episodes:
                world.valid[step, column] = True
            if terminated or truncated:
                world.terminated[step, column], world.truncated[step, column] = (
                    terminated,
                    truncated,
                )
                if not terminated:
                    final = world.status[FINALS]
                    world.final_rows[final], world.status[FINALS] = row, final + 1
                    _observe(observe, world, env, at(world.final_observations, final * features))
                if world.whole_episodes:
                    world.elapsed[env], playing = -1, playing - 1
                    continue
                world.elapsed[env] = 0
                reset(state, rng)
            _observe(observe, world, env, at(rollout.observations, (row + all_envs) * features))
        if not playing:
            return


@inlined
def _observe(observe: Any, world: World, env: int, features: Pointer) -> None:
    for i in range(world.observed):
        features[i] = 0
    observe(_row(world.states, env), view(features, world.observed))
    for i in range(world.observed if len(world.limits) else 0):
        if not (world.limits[0] <= features[i] <= world.limits[1] and features[i] % 1 == 0):
            world.status[HAS_MISFIT] = True
            for entry in range(world.observed):
                world.misfit[entry] = features[entry]
            raise ValueError
    if world.one_hot:
        index = int(features[0] - world.limits[0])
        for i in range(world.one_hot):
            features[i] = i == index
    for i in range(len(world.origin)):
        features[i] -= world.origin[i]
    if world.observes_time:
        left = world.time_limit - world.elapsed[env]
        features[world.one_hot or world.observed] = left / world.time_limit


@numba.njit(inline="always")
def _row(matrix: Doubles2D, index: int) -> Any:
    return view(at(matrix, index * matrix.shape[1]), matrix.shape[1])


def _advance(step: Any, state: Any, actions: Doubles2D, env: int, rng: Any) -> Any:
    """Call `step` with the action as it takes it: an int or a row. Only in compiled code."""


@overload(_advance, jit_options={"forceinline": True}, strict=False)
def _typed_advance(step: Any, state: Any, actions: Any, env: Any, rng: Any) -> Any:
    if step.signature == _STEP[True]:
        return lambda step, state, actions, env, rng: step(state, int(actions[env, 0]), rng)
    return lambda step, state, actions, env, rng: step(state, _row(actions, env), rng)
