"""Envs spread over worker processes, as the parent sees them."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from vecpg.envs.group import one_per_env
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvFlags, EpisodeEnds, ResetResult, StepResult, common_description
from vecpg.envs.isolation.isolated_env import IsolatedEnv
from vecpg.envs.source import EnvSource
from vecpg.envs.spaces import unbatch
from vecpg.errors import EnvError
from vecpg.kernels import threads
from vecpg.rollout.samplers.interface import Sampler, SamplerOutput, SelfSamplingEnvs
from vecpg.rollout.workers.processes import Arguments, Processes, WorkerDied
from vecpg.rollout.workers.worker import POSITION_STRIDE
from vecpg.system.splitting import split_evenly

if TYPE_CHECKING:
    from vecpg.engines.interface import Actor
    from vecpg.rollout.buffer import RolloutBuffer


class WorkerPool(SelfSamplingEnvs):
    """A batch of envs, with a slice of them in each worker process.

    `call`, `get_attr` and `set_attr` reach the envs as those of a gymnasium vector env do.
    """

    def __init__(
        self,
        source: EnvSource,
        num_envs: int,
        workers: int,
        fork: bool,
        made: list[Any] | None = None,
    ) -> None:
        """Forks can take over envs that are `made`. This process's copies are never stepped."""
        self.num_envs = num_envs
        self._made = made or []
        self._slices = split_evenly(num_envs, workers)
        self.shared_change: str | None = None  # what the envs have written to since the snapshot
        self._processes = Processes(workers, (source, self._made), fork)
        self.allocate = self._processes.memory.allocate
        self._positions = self.allocate((workers, POSITION_STRIDE), np.int64)
        self._positions[...] = -1  # the env that each worker is stepping, if any
        tasks = [(range(envs.start, envs.stop), i, workers) for i, envs in enumerate(self._slices)]
        try:
            self.description = common_description(self._ask("open_envs", tasks))
        except BaseException:
            self.close()
            raise
        self.single_observation_space, self.single_action_space, _ = self.description

    def checksums_of_packages(self) -> dict[str, int | None]:
        """The checksums of the first worker's shared state, to compare with this process's."""
        return self._ask("checksums_of_packages", [()])[0]

    def snapshot_shared_state(self) -> None:
        self._ask_all("snapshot_shared_state")

    def check_shared_state(self) -> None:
        """Update `shared_change`, as a rollout also does."""
        for shared_change in self._ask_all("shared_change"):
            self.shared_change = self.shared_change or shared_change

    def take_back(self) -> list[Any]:
        """End the workers, and return the envs that were `made`, as they were before the fork."""
        made, self._made = self._made, []
        if made:
            self._processes.kill()  # an env is closed once, by whoever has it last
        self.close()
        return made

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        tasks = [(name, args, kwargs)] * len(self._slices)
        return tuple(chain(*self._ask("call_envs", tasks, fatal=False)))

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        per_env = one_per_env(values, self.num_envs)
        tasks = [("set_attr", name, per_env[envs]) for envs in self._slices]
        self._ask("call_group", tasks, fatal=False)

    def peek(self, seed: int) -> ResetResult:
        return self._reset_by("peek", seed)

    def reset(self, seed: int | None) -> ResetResult:
        return self._reset_by("reset", seed)

    def _reset_by(self, method: str, seed: int | None) -> ResetResult:
        observations, masks, sources = zip(*self._ask_all("call_group", method, seed), strict=True)
        return ResetResult(_joined(observations), _joined(masks), sources[0])

    def step(self, actions: object, playing: EnvFlags | None = None) -> StepResult:
        """Step the envs, for evaluation. Training hands over whole rollouts instead."""
        playing = np.ones(self.num_envs, bool) if playing is None else playing
        per_env = unbatch(actions)
        tasks = [("step", per_env[envs], playing[envs]) for envs in self._slices]
        steps: list[StepResult] = self._ask("call_group", tasks)
        all_ends = EpisodeEnds.none_of(self.num_envs)
        for envs, step in zip(self._slices, steps, strict=True):
            if ends := step.episode_ends:
                all_ends.terminated[envs] = ends.terminated
                all_ends.truncated[envs] = ends.truncated
                all_ends.info_sums.merge(ends.info_sums)
                for index, observation in ends.final_observations.items():
                    all_ends.final_observations[envs.start + index] = observation
        observations, masks, rewards, *_ = zip(*steps, strict=True)
        return StepResult(
            _joined(observations), _joined(masks), list(chain(*rewards)), playing, all_ends
        )

    def sampler(self, actor: Actor, buffer: RolloutBuffer, whole_episodes: bool) -> Sampler:
        """A sampler for a buffer that was made with this pool's `allocate`."""
        weights = [self.allocate(array.shape, np.float32) for array in actor.arrays()]
        self._ask_all("attach", actor, buffer.num_steps, buffer.num_envs, whole_episodes)
        return _WorkerSampler(self, actor, weights)

    def close(self) -> None:
        self._processes.close()
        while self._made:  # the workers have closed their copies
            if isinstance(env := self._made.pop(), IsolatedEnv):
                env.release()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return self._ask(method, [arguments] * len(self._slices))

    def _ask(self, method: str, tasks: Sequence[Arguments], fatal: bool = True) -> list[Any]:
        try:
            return self._processes.ask(method, tasks, fatal)
        except WorkerDied as death:
            envs, position = self._slices[death.worker], self._positions[death.worker, 0]
            first, last = envs.start, envs.stop - 1
            if position >= 0:
                first = last = envs.start + position
            who = f"env {first}" if first == last else f"envs {first} to {last}"
            raise EnvError(f"the process of {who} died with exit code {death.exit_code}") from None


class _WorkerSampler:
    """Has each worker fill its columns, after copying the actor's weights to shared memory."""

    def __init__(self, pool: WorkerPool, actor: Actor, weights: list[np.ndarray]) -> None:
        self._pool, self._actor, self._weights = pool, actor, weights

    def restart(self, seed: int | None) -> None:
        self._pool._ask_all("restart", seed)

    def fill(self) -> SamplerOutput:
        threads.sleep_helpers()
        for shared, array in zip(self._weights, self._actor.arrays(), strict=True):
            shared[...] = array
        finals, info_sums = [], InfoSums()
        for output, shared_change in self._pool._ask_all("fill"):
            finals += output.finals
            info_sums.merge(output.info_sums)
            self._pool.shared_change = self._pool.shared_change or shared_change
        return SamplerOutput(finals, info_sums)


def _joined(per_worker: Sequence[Iterable[object]]) -> list[object] | None:
    """One list from those of all workers, or None if they have none."""
    return None if per_worker[0] is None else list(chain(*per_worker))
