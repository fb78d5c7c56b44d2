"""Envs spread over worker processes, as the parent sees them."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from vecpg.envs.group import common_description, one_each
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvFlags, EpisodeEnds, ResetResult, StepResult
from vecpg.envs.isolation.isolated_env import IsolatedEnv
from vecpg.envs.source import EnvSource
from vecpg.envs.spaces import unbatch
from vecpg.errors import EnvError
from vecpg.kernels import threads
from vecpg.rollout.workers.processes import POSITION_STRIDE, Processes, WorkerDied
from vecpg.system.splitting import split_evenly

if TYPE_CHECKING:
    from vecpg.engines.interface import Actor
    from vecpg.rollout.buffer import RolloutBuffer
    from vecpg.rollout.samplers.host import SamplerOutput


class WorkerPool:
    """`call`, `get_attr` and `set_attr` reach the envs as those of a gymnasium vector env do."""

    def __init__(
        self,
        source: EnvSource,
        num_envs: int,
        workers: int,
        fork: bool,
        made: list[Any] | None = None,
    ) -> None:
        """Forks can take over envs that are `made`. This process's copies are never stepped."""
        self.num_envs, self._made = num_envs, made or []
        self._shares = split_evenly(num_envs, workers)
        self.shared_change: str | None = None  # what the envs have written to since the snapshot
        self._processes = Processes(workers, (source, self._made), fork)
        self.allocate = self._processes.memory.allocate
        self._positions = self.allocate((workers, POSITION_STRIDE), np.int64)
        self._positions[...] = -1
        self._ask("share_position", [(workers, index) for index in range(workers)])
        tasks = [(range(share.start, share.stop),) for share in self._shares]
        try:
            self.description = common_description(self._ask("host", tasks))
        except BaseException:
            self.close()
            raise
        self.single_observation_space, self.single_action_space, _ = self.description

    def checksums_of_packages(self) -> dict[str, int | None]:
        """Of the first worker's shared state, to compare with this process's."""
        return self._ask("checksums_of_packages", [()])[0]

    def snapshot_shared_state(self) -> None:
        self._ask_all("snapshot_shared_state")

    def check_shared_state(self) -> None:
        """A rollout does this too."""
        self._note_changes(self._ask_all("shared_change"))

    def _note_changes(self, names: Sequence[str | None]) -> None:
        self.shared_change = next(filter(None, [self.shared_change, *names]), None)

    def take_back(self) -> list[Any]:
        """End the workers, and return the envs that were `made`, as they were then."""
        made, self._made = self._made, []
        if made:
            self._processes.kill()  # an env is closed once, by whoever has it last
        self.close()
        return made

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tasks = [(name, args, kwargs)] * len(self._shares)
        return tuple(chain(*self._ask("call", tasks, fatal=False)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        values = one_each(values, self.num_envs)
        tasks = [("set_attr", name, values[share]) for share in self._shares]
        self._ask("on_envs", tasks, fatal=False)

    def peek(self, seed: int) -> ResetResult:
        return self._start("peek", seed)

    def reset(self, seed: int | None) -> ResetResult:
        return self._start("reset", seed)

    def _start(self, method: str, seed: int | None) -> ResetResult:
        observations, masks, sources = zip(*self._ask_all("on_envs", method, seed), strict=True)
        return ResetResult(_joined(observations), _joined(masks), sources[0])

    def step(self, actions: Any, playing: EnvFlags | None = None) -> StepResult:
        """One message per step, for evaluation. Training hands over whole rollouts instead."""
        playing = np.ones(self.num_envs, bool) if playing is None else playing
        actions = unbatch(actions)
        tasks = [("step", actions[share], playing[share]) for share in self._shares]
        steps = self._ask("on_envs", tasks)
        episode_ends = EpisodeEnds.none_of(self.num_envs)
        for share, (*_, own) in zip(self._shares, steps, strict=True):
            if own:
                episode_ends.terminated[share], episode_ends.truncated[share], finals, info_sums = (
                    own
                )
                episode_ends.info_sums.merge(info_sums)
                episode_ends.final_observations.update({share.start + i: finals[i] for i in finals})
        observations, masks, rewards, *_ = zip(*steps, strict=True)
        return StepResult(
            _joined(observations), _joined(masks), _joined(rewards), playing, episode_ends
        )

    def sampler(
        self, actor: "Actor", buffer: "RolloutBuffer", whole_episodes: bool
    ) -> "WorkerPool":
        """Prepare to fill a buffer that was made with `allocate`."""
        self._actor = actor
        self._weights = [self.allocate(own.shape, np.float32) for own in actor.arrays()]
        buffer_arguments = {
            "num_steps": buffer.num_steps,
            "num_envs": buffer.num_envs,
            "observation_space": self.single_observation_space,
            "action_space": self.single_action_space,
            "observation_codec": buffer.observation_codec,
        }
        self._ask_all("attach", actor, buffer_arguments, whole_episodes)
        return self

    def restart(self, seed: int | None) -> None:
        self._ask_all("restart", seed)

    def fill(self) -> "SamplerOutput":
        threads.rest()
        for shared, own in zip(self._weights, self._actor.arrays(), strict=True):
            shared[...] = own
        (outputs, changes), info_sums = zip(*self._ask_all("fill"), strict=True), InfoSums()
        if any(changes):
            self._note_changes(changes)
        for output in outputs:
            info_sums.merge(output.info_sums)
        return outputs[0]._replace(
            finals=_joined([own.finals for own in outputs]), info_sums=info_sums
        )

    def close(self) -> None:
        self._processes.close()
        while self._made:  # the workers have closed their copies
            if isinstance(env := self._made.pop(), IsolatedEnv):
                env.release()

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask(method, [arguments] * len(self._shares))

    def _ask(self, method: str, tasks: Sequence[tuple[Any, ...]], fatal: bool = True) -> list[Any]:
        try:
            return self._processes.ask(method, tasks, fatal)
        except WorkerDied as death:
            share = self._shares[death.worker]
            at = self._positions[death.worker, 0]
            first, last = (share.start, share.stop - 1) if at < 0 else [share.start + at] * 2
            envs = f"env {first}" if first == last else f"envs {first} to {last}"
            raise EnvError(f"the process of {envs} died with exit code {death.exit_code}") from None


def _joined(shares: Sequence[Any]) -> Any:
    return None if shares[0] is None else list(chain(*shares))
