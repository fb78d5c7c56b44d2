"""Sampling from compiled envs, with a slice of them on each core."""

import math
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from vecpg.engines.compiled.actor import CompiledActor
from vecpg.engines.compiled.network import Network, with_new_scratch
from vecpg.engines.interface import Actor, RolloutSlice
from vecpg.envs.checks import BadEnvOutput, LeafCheck
from vecpg.envs.compiled import CompiledEnv
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvDescription, env_failure
from vecpg.errors import InputError
from vecpg.kernels.jit import Doubles2D, unshared_zeros
from vecpg.kernels.threads import run_together
from vecpg.rollout.buffer import ARRAYS, FinalObservations, RolloutBuffer
from vecpg.rollout.samplers.checks import bad_action_error
from vecpg.rollout.samplers.compiled_loop import (
    BAD_ACTION_STEP,
    CURRENT_ENV,
    HAS_BAD_OBSERVATION,
    NUM_FINALS,
    EnvSlice,
    Loop,
    SeededLoop,
)
from vecpg.rollout.samplers.interface import Sampler, SamplerOutput, SelfSamplingEnvs
from vecpg.system.splitting import split_evenly, threads_for

_ENVS_PER_CACHE_LINE = 16  # in an array of float32
_MULTIPLY_ADDS_PER_ENV_STEP = 4000  # that take about as long


class CompiledEnvs(SelfSamplingEnvs):
    """A batch of a `CompiledEnv`. `states` has a row per env, and may change between rollouts."""

    def __init__(self, definition: CompiledEnv, num_envs: int, cores: int) -> None:
        self.definition, self.num_envs, self.cores = definition, num_envs, cores
        self.description = EnvDescription(
            definition.observation_space, definition.action_space, definition.max_episode_steps
        )
        self.single_observation_space, self.single_action_space, _ = self.description
        self.states = np.zeros((num_envs, definition.state_size))

    def sampler(self, actor: Actor, buffer: RolloutBuffer, whole_episodes: bool) -> Sampler:
        assert isinstance(actor, CompiledActor)
        self._loop = Loop(self.definition, buffer.action_codec.is_one_choice)
        return _CompiledSampler(self, self._loop, actor, buffer, whole_episodes)

    def require_unchanged(self) -> None:
        """Raise if a global that Numba compiled into the env has changed since."""
        if name := self._loop.constants.changed():
            raise InputError(
                f"{name} has changed, and the compiled env still has its first value. Keep what "
                "changes in trainer.envs.states, or use vectorization='sync'."
            )

    def close(self) -> None:
        pass

    def call(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "compiled envs have no attributes, only `states`. To reach gymnasium's envs, pass "
            "vectorization='workers' or 'sync'."
        )

    get_attr = set_attr = call


class _LoopArguments(NamedTuple):
    """One thread's arguments to the loop."""

    network: Network
    units: Doubles2D
    rollout: RolloutSlice
    envs: EnvSlice


class _CompiledSampler:
    """Runs the compiled loop in a few threads, each on its own columns of the buffer."""

    def __init__(
        self,
        envs: CompiledEnvs,
        loop: Loop,
        actor: CompiledActor,
        buffer: RolloutBuffer,
        whole_episodes: bool,
    ) -> None:
        self._envs, self._loop, self._buffer = envs, loop, buffer
        work = buffer.valid.size * (len(actor.network.weights) + _MULTIPLY_ADDS_PER_ENV_STEP)
        num_threads = threads_for(work, min(envs.cores, envs.num_envs))
        self._columns = split_evenly(envs.num_envs, num_threads)
        self._arguments: list[_LoopArguments] = []
        self._private_buffers: list[_PrivateBuffer] = []
        for columns in self._columns:
            target, count = buffer, columns.stop - columns.start
            if columns.start and count < _ENVS_PER_CACHE_LINE:
                self._private_buffers.append(_PrivateBuffer(actor, buffer, columns))
                target, columns = self._private_buffers[-1].buffer, slice(0, count)
            env_slice = self._env_slice(target, count, whole_episodes)
            network, rollout = with_new_scratch(actor.network), target.slice_for(columns)
            self._arguments.append(_LoopArguments(network, actor.units, rollout, env_slice))

    def restart(self, seed: int | None) -> None:
        if seed is not None:
            self._loops = [self._loop.seeded(seed + columns.start) for columns in self._columns]
        self._run(restart=True)

    def fill(self) -> SamplerOutput:
        self._run(restart=False)
        finals = []
        for columns, (_, _, rollout, envs) in zip(self._columns, self._arguments, strict=True):
            if count := envs.status[NUM_FINALS]:
                # From rows of the thread's buffer, which may be private, to the shared one's.
                steps, indices = np.divmod(envs.final_rows[:count], envs.valid.shape[1])
                rows = steps * self._buffer.num_envs + indices + (columns.start - rollout.start)
                finals.append(FinalObservations(rows, envs.final_observations[:count]))
        return SamplerOutput(finals, InfoSums())

    def _run(self, restart: bool) -> None:
        buffer, states = self._buffer, self._envs.states
        # Each thread steps a copy: neighbouring states would share cache lines.
        for columns, arguments in zip(self._columns, self._arguments, strict=True):
            arguments.envs.states[...] = states[columns]
        for private in self._private_buffers:
            private.copy_in()
        tasks = zip(self._loops, self._arguments, self._columns, strict=True)
        check = buffer.observation_codec.parts[0].check
        run_together([partial(_run_thread, *task, check, restart) for task in tasks])
        for private in self._private_buffers:
            private.copy_out()
        for columns, arguments in zip(self._columns, self._arguments, strict=True):
            states[columns] = arguments.envs.states
            if (step := arguments.envs.status[BAD_ACTION_STEP]) >= 0:
                raise bad_action_error(buffer, buffer.observations[step, columns], columns.start)

    def _env_slice(self, buffer: RolloutBuffer, count: int, whole_episodes: bool) -> EnvSlice:
        codec, definition = buffer.observation_codec, self._envs.definition
        (part,) = codec.parts
        limit = int(definition.max_episode_steps or 0)
        max_finals = count * math.ceil(buffer.num_steps / limit) if limit else 0
        return EnvSlice(
            states=unshared_zeros(count * definition.state_size, np.float64).reshape(count, -1),
            elapsed=unshared_zeros(count, np.int64),
            rewards=buffer.rewards,
            terminated=buffer.terminated,
            truncated=buffer.truncated,
            valid=buffer.valid,
            final_rows=np.zeros(max_finals, np.int64),
            final_observations=np.zeros((max_finals, codec.size), np.float32),
            status=unshared_zeros(4, np.int64),
            origin=self._buffer.origin[part.columns if part.is_high_precision else slice(0)],
            limits=np.array(part.check.limits or (), np.float64).ravel(),
            bad_observation=np.zeros(definition.observation_size, np.float32),
            time_limit=limit,
            observation_size=definition.observation_size,
            one_hot_size=part.width if part.one_hot else 0,
            observes_time=codec.time_limit is not None,
            rounds_actions=buffer.action_codec.rounds,
            whole_episodes=whole_episodes,
        )


class _PrivateBuffer:
    """A buffer for a thread with so few envs that its columns would share cache lines."""

    def __init__(self, actor: Actor, shared: RolloutBuffer, columns: slice) -> None:
        count = columns.stop - columns.start
        self.buffer = RolloutBuffer.for_policy(actor, shared.num_steps, count)
        pairs = {
            name: (
                _by_step(getattr(self.buffer, name)),
                _by_step(getattr(shared, name)[:, columns]),
            )
            for name in ARRAYS
        }
        self._outputs = list(pairs.values())
        private_observations, shared_observations = pairs.pop("observations")
        self._inputs = [(private_observations[:1], shared_observations[:1]), *pairs.values()]

    def copy_in(self) -> None:
        for private, shared in self._inputs:
            private[...] = shared

    def copy_out(self) -> None:
        for private, shared in self._outputs:
            shared[...] = private


def _by_step(array: np.ndarray) -> np.ndarray:
    """A view with one item per step, as NumPy is slow to copy many short rows."""
    rows = array.reshape(len(array), -1)
    return rows.view(f"V{rows[0].nbytes}")


def _run_thread(
    loop: SeededLoop, arguments: _LoopArguments, columns: slice, check: LeafCheck, restart: bool
) -> None:
    try:
        loop(*arguments, restart)
    except Exception as error:
        envs = arguments.envs
        env = columns.start + int(envs.status[CURRENT_ENV])
        try:
            if envs.status[HAS_BAD_OBSERVATION]:
                check.one(envs.bad_observation.reshape(check.leaf.space.shape))
        except BadEnvOutput as bad_output:
            raise bad_output.in_env(env) from None
        error.add_note("For the line, train with vectorization='sync', which runs plain Python.")
        raise env_failure(env, error) from error
