"""Sampling from compiled envs, with a share of them on each core."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vecpg.engines.compiled.actor import CompiledActor
from vecpg.engines.compiled.network import Network, with_own_scratch
from vecpg.engines.interface import RolloutSlice
from vecpg.envs.checks import BadEnvOutput, LeafCheck
from vecpg.envs.compiled import CompiledEnv
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvDescription, env_failure
from vecpg.errors import InputError
from vecpg.kernels.jit import Doubles2D, unshared_zeros
from vecpg.kernels.threads import run_together
from vecpg.rollout.buffer import ARRAYS, FinalObservations, RolloutBuffer
from vecpg.rollout.samplers.compiled_loop import BAD_STEP, ENV, FINALS, HAS_MISFIT, Loop, World
from vecpg.rollout.samplers.host import SamplerOutput, explain_bad_action
from vecpg.system.splitting import split_evenly, threads_for

_ENVS_PER_LINE = 16  # of the cache, in float32


class _Part(NamedTuple):
    """One thread's arguments to the loop."""

    network: Network
    units: Doubles2D
    rollout: RolloutSlice
    world: World


class _Copy:
    """A buffer for a thread with so few envs that its columns would share cache lines."""

    def __init__(self, shared: RolloutBuffer, envs: slice) -> None:
        observation_codec, count = shared.observation_codec, envs.stop - envs.start
        spaces = observation_codec.space, shared.action_codec.space
        self.buffer = RolloutBuffer(
            shared.num_steps, count, *spaces, observation_codec=observation_codec
        )

        def whole_rows(array: Any) -> Any:  # NumPy is slow to copy many short rows by the number
            rows = array.reshape(len(array), -1)
            return rows.view(f"V{rows[0].nbytes}")

        self._pairs = [
            (whole_rows(getattr(self.buffer, name)), whole_rows(getattr(shared, name)[:, envs]))
            for name in ARRAYS
        ]
        self._inputs = [(self._pairs[0][0][:1], self._pairs[0][1][:1]), *self._pairs[1:]]

    def fetch(self) -> None:
        for own, shared in self._inputs:
            own[...] = shared

    def deliver(self) -> None:
        for own, shared in self._pairs:
            shared[...] = own


class CompiledEnvs:
    """`states` has a row for each env, and can be changed between rollouts."""

    def __init__(self, definition: CompiledEnv, num_envs: int, cores: int) -> None:
        self.num_envs, self._cores, self._definition = num_envs, cores, definition
        self.single_observation_space = definition.observation_space
        self.single_action_space = definition.action_space
        spaces = definition.observation_space, definition.action_space
        self.description = EnvDescription(*spaces, definition.max_episode_steps)
        self.states = np.zeros((num_envs, definition.state_size))

    def sampler(
        self, actor: CompiledActor, buffer: RolloutBuffer, whole_episodes: bool
    ) -> "CompiledEnvs":
        self._buffer, self._loop = buffer, Loop(self._definition, buffer.action_codec.is_one_choice)
        work = buffer.valid.size * (len(actor.network.weights) + 4000)  # an env step is some work
        self._shares = split_evenly(
            self.num_envs, threads_for(work, min(self._cores, self.num_envs))
        )
        self._parts, self._copies = [], []
        for envs in self._shares:
            own, count = buffer, envs.stop - envs.start
            if envs.start and count < _ENVS_PER_LINE:
                self._copies.append(_Copy(buffer, envs))
                own, envs = self._copies[-1].buffer, slice(0, count)
            world = self._world(own, count, whole_episodes)
            network = with_own_scratch(actor.network)
            self._parts.append(_Part(network, actor.units, own.slice_for(envs), world))
        return self

    def restart(self, seed: int | None) -> None:
        if seed is not None:
            self._programs = [self._loop.seeded(seed + envs.start) for envs in self._shares]
        self._run(restart=True)

    def fill(self) -> SamplerOutput:
        self._run(restart=False)
        finals = []
        for envs, (*_, rollout, world) in zip(self._shares, self._parts, strict=True):
            if count := world.status[FINALS]:
                steps, columns = np.divmod(world.final_rows[:count], world.valid.shape[1])
                rows = steps * self.num_envs + columns + (envs.start - rollout.start)
                finals.append(FinalObservations(rows, world.final_observations[:count]))
        return SamplerOutput(finals, InfoSums())

    def require_unchanged(self) -> None:
        if name := self._loop.fixed_state.changed():
            raise InputError(
                f"{name} has changed, and the compiled env still has its first value. Keep what "
                "changes in trainer.envs.states, or use vectorization='sync'."
            )

    def close(self) -> None:
        pass

    def call(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "compiled envs have no attributes, only `states`. To reach gymnasium's envs, pass "
            "vectorization='workers' or 'sync'."
        )

    get_attr = set_attr = call

    def _run(self, restart: bool) -> None:
        # Each thread steps a copy: neighbouring states would share cache lines.
        for envs, part in zip(self._shares, self._parts, strict=True):
            part.world.states[...] = self.states[envs]
        for copy in self._copies:
            copy.fetch()
        tasks = zip(self._programs, self._parts, self._shares, strict=True)
        check = self._buffer.observation_codec.parts[0].check
        run_together([partial(_play, *task, check, restart) for task in tasks])
        for copy in self._copies:
            copy.deliver()
        for envs, part in zip(self._shares, self._parts, strict=True):
            self.states[envs] = part.world.states
            if (step := part.world.status[BAD_STEP]) >= 0:
                explain_bad_action(self._buffer, step, envs)

    def _world(self, buffer: RolloutBuffer, count: int, whole_episodes: bool) -> World:
        codec, limit = buffer.observation_codec, self._definition.max_episode_steps or 0
        (part,) = codec.parts
        most_finals = count * -(-buffer.num_steps // limit) if limit else 0
        return World(
            unshared_zeros(count * self.states.shape[1], np.float64).reshape(count, -1),
            unshared_zeros(count, np.int64),
            buffer.rewards,
            buffer.terminated,
            buffer.truncated,
            buffer.valid,
            np.zeros(most_finals, np.int64),
            np.zeros((most_finals, codec.size), np.float32),
            unshared_zeros(4, np.int64),
            self._buffer.origin[part.columns if part.is_high_precision else slice(0)],
            np.array(part.check.limits or (), np.float64).ravel(),
            np.zeros(self._definition.observation_size, np.float32),
            int(limit),
            self._definition.observation_size,
            part.width if part.one_hot else 0,
            codec.time_limit is not None,
            buffer.action_codec.rounds,
            whole_episodes,
        )


def _play(program: Any, part: _Part, envs: slice, check: LeafCheck, restart: bool) -> None:
    try:
        program(*part, restart)
    except Exception as error:
        env = envs.start + int(part.world.status[ENV])
        try:
            if part.world.status[HAS_MISFIT]:
                check.one(part.world.misfit.reshape(check.leaf.space.shape))
        except BadEnvOutput as misfit:
            raise misfit.in_env(env) from None
        error.add_note("For the line, train with vectorization='sync', which runs plain Python.")
        raise env_failure(env, error) from error
