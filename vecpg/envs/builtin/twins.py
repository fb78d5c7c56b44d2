"""Twins: gymnasium's classic control envs, rewritten from their equations as CompiledEnvs."""

import importlib
import importlib.util
from dataclasses import replace
from math import cos, inf, pi, sin
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TimeLimit
from numba.extending import register_jitable
from numpy.random import Generator

from vecpg.envs.compiled import CompiledEnv, Observation, State
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.source import EnvSource

CARTPOLE_START_LIMIT = 0.05  # each state variable starts within this of zero
_MAX_POLE_ANGLE = pi / 15  # 12 degrees
_MAX_CART_POSITION = 2.4
_ACROBOT_MAX_SPEEDS = (4 * pi, 9 * pi)

Rates = tuple[float, float, float, float]  # the time derivative of Acrobot's state


@register_jitable
def _clip(x: float, limit: float) -> float:
    return min(max(x, -limit), limit)


@register_jitable
def _wrap_angle(angle: float) -> float:
    return angle - 2 * pi * np.rint(angle / (2 * pi))


def _cartpole_reset(state: State, rng: Generator) -> None:
    for i in range(4):
        state[i] = rng.uniform(-CARTPOLE_START_LIMIT, CARTPOLE_START_LIMIT)


@register_jitable
def cartpole_motion(state: Any, action: Any, sine: Any, cosine: Any) -> tuple[Any, ...]:
    """The next state, and whether it is terminal. For numbers, and for tensors of many envs.

    Barto, Sutton and Anderson (1983): a 1 kg cart and a 0.1 kg pole, in Euler steps.
    """
    position, speed, angle, spin = state[0], state[1], state[2], state[3]
    mass, pole_mass, half_length, dt = 1.1, 0.1, 0.5, 0.02
    push = (20.0 * action - 10.0 + pole_mass * half_length * spin * spin * sine) / mass
    effective_length = half_length * (4 / 3 - pole_mass / mass * cosine * cosine)
    angular_acceleration = (9.8 * sine - cosine * push) / effective_length
    position, angle = position + dt * speed, angle + dt * spin
    speed = speed + dt * (push - pole_mass * half_length / mass * angular_acceleration * cosine)
    fell = (abs(position) > _MAX_CART_POSITION) | (abs(angle) > _MAX_POLE_ANGLE)
    return (position, speed, angle, spin + dt * angular_acceleration), fell


def _cartpole_step(state: State, action: int, rng: Generator) -> tuple[float, bool]:
    moved, fell = cartpole_motion(state, action, sin(state[2]), cos(state[2]))
    state[0], state[1], state[2], state[3] = moved
    return 1.0, fell


def _pendulum_reset(state: State, rng: Generator) -> None:
    state[0], state[1] = rng.uniform(-pi, pi), rng.uniform(-1.0, 1.0)


def _pendulum_step(state: State, action: State, rng: Generator) -> tuple[float, bool]:
    """A rod of unit mass and length under gravity 10, in semi-implicit Euler steps."""
    angle, spin = state[0], state[1]
    torque, dt = action[0], 0.05
    state[1] = _clip(spin + dt * (15.0 * sin(angle) + 3.0 * torque), 8.0)
    state[0] = angle + dt * state[1]
    return -(_wrap_angle(angle) ** 2 + 0.1 * spin * spin + 0.001 * torque * torque), False


def _pendulum_observe(state: State, observation: Observation) -> None:
    observation[0], observation[1], observation[2] = cos(state[0]), sin(state[0]), state[1]


def _car_reset(state: State, rng: Generator) -> None:
    state[0], state[1] = rng.uniform(-0.6, -0.4), 0.0


@register_jitable
def _drive(state: State, thrust: float, goal: float) -> bool:
    """Moore (1990): a car on the hill sin(3x), with an inelastic wall on the left."""
    speed = _clip(state[1] + thrust - 0.0025 * cos(3 * state[0]), 0.07)
    position = min(max(state[0] + speed, -1.2), 0.6)
    state[0] = position
    state[1] = max(speed, 0.0) if position == -1.2 else speed
    return bool(position >= goal and speed >= 0)


def _car_step(state: State, action: int, rng: Generator) -> tuple[float, bool]:
    return -1.0, _drive(state, 0.001 * (action - 1), 0.5)


def _continuous_car_step(state: State, action: State, rng: Generator) -> tuple[float, bool]:
    arrived = _drive(state, 0.0015 * action[0], 0.45)
    state[0], state[1] = np.float32(state[0]), np.float32(state[1])  # as gymnasium keeps it
    return 100.0 * arrived - 0.1 * action[0] ** 2, arrived


def _acrobot_reset(state: State, rng: Generator) -> None:
    for i in range(4):
        state[i] = np.float32(rng.uniform(-0.1, 0.1))


@register_jitable
def _acrobot_rates(state: State, rates: Rates, time: float, torque: float) -> Rates:
    """The rates of change at `state + time * rates`.

    Sutton and Barto's equations, for links of unit mass, length and inertia.
    """
    shoulder, elbow = state[0] + time * rates[0], state[1] + time * rates[1]
    swing, bend = state[2] + time * rates[2], state[3] + time * rates[3]
    sine, cosine = sin(elbow), cos(elbow)
    inertia, coupling = 3.5 + cosine, 1.25 + 0.5 * cosine
    outer = 4.9 * sin(shoulder + elbow)
    inner = 14.7 * sin(shoulder) + outer - sine * bend * (0.5 * bend + swing)
    net_torque = torque + coupling / inertia * inner - 0.5 * swing * swing * sine - outer
    bending = net_torque / (1.25 - coupling * coupling / inertia)
    return swing, bend, -(coupling * bending + inner) / inertia, bending


def _acrobot_step(state: State, action: int, rng: Generator) -> tuple[float, bool]:
    """One classical Runge-Kutta step."""
    dt, torque = 0.2, action - 1.0
    first = _acrobot_rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
    second = _acrobot_rates(state, first, dt / 2, torque)
    third = _acrobot_rates(state, second, dt / 2, torque)
    fourth = _acrobot_rates(state, third, dt, torque)
    for i in range(4):
        moved = state[i] + dt / 6 * (first[i] + 2 * second[i] + 2 * third[i] + fourth[i])
        state[i] = _wrap_angle(moved) if i < 2 else _clip(moved, _ACROBOT_MAX_SPEEDS[i - 2])
    raised = -cos(state[0]) - cos(state[0] + state[1]) > 1.0
    return raised - 1.0, raised


def _acrobot_observe(state: State, observation: Observation) -> None:
    for i in range(2):
        observation[2 * i], observation[2 * i + 1] = cos(state[i]), sin(state[i])
        observation[4 + i] = state[2 + i]


def _symmetric_box(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


CARTPOLE = CompiledEnv(
    _cartpole_reset,
    _cartpole_step,
    state_size=4,
    observation_space=_symmetric_box(2 * _MAX_CART_POSITION, inf, 2 * _MAX_POLE_ANGLE, inf),
    action_space=Discrete(2),
)
_CAR = CompiledEnv(
    _car_reset,
    _car_step,
    state_size=2,
    observation_space=Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32)),
    action_space=Discrete(3),
)

# By the entry point of the env that each one stands in for.
TWINS = {
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CARTPOLE,
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": CompiledEnv(
        _pendulum_reset,
        _pendulum_step,
        _pendulum_observe,
        state_size=2,
        observation_space=_symmetric_box(1, 1, 8),
        action_space=_symmetric_box(2),
    ),
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": CompiledEnv(
        _acrobot_reset,
        _acrobot_step,
        _acrobot_observe,
        state_size=4,
        observation_space=_symmetric_box(1, 1, 1, 1, *_ACROBOT_MAX_SPEEDS),
        action_space=Discrete(3),
    ),
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": _CAR,
    "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv": replace(
        _CAR, step=_continuous_car_step, action_space=_symmetric_box(1)
    ),
}


def twin_of(source: EnvSource) -> CompiledEnv | None:
    """The twin, if `source` makes gymnasium's own env with nothing changed but the time limit."""
    spec = source.maker
    if not isinstance(spec, EnvSpec) or not has_twin(source):
        return None
    if source.is_changed or source.has_wrappers or spec.kwargs or is_patched(source):
        return None
    limit = source.max_episode_steps or spec.max_episode_steps
    return replace(TWINS[source.entry_point], max_episode_steps=limit)


def has_twin(source: EnvSource) -> bool:
    return source.entry_point in TWINS


def shared_state_of_twin(source: EnvSource) -> SharedState:
    """A snapshot of the code that the twin stands in for."""
    return source.shared_state(whole_packages=True, time_limit=TimeLimit)


def is_patched(source: EnvSource) -> bool:
    """Whether this process changed a classic control env, as in `AcrobotEnv.LINK_MASS_1 = 2`."""
    if not has_twin(source):
        return False
    module_name, class_name = source.entry_point.split(":")
    module = importlib.import_module(module_name)
    assert module.__spec__ and module.__spec__.loader
    fresh_module = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(fresh_module)
    current = SharedState(env=getattr(module, class_name))
    original = SharedState(env=getattr(fresh_module, class_name))
    return current.checksums != original.checksums or shared_state_of_twin(source).has_user_code
