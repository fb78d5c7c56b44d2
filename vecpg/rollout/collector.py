"""The collector: one rollout after another, whatever steps the envs."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecpg.engines.interface import Actor
from vecpg.envs.adapters.autoreset import VectorAdapter, adapt
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.interface import env_seed
from vecpg.errors import InputError, time_limit_exceeded
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.episodes import EpisodeStatistics
from vecpg.rollout.samplers.host import Sampler, SamplerOutput, StepSampler
from vecpg.system.distributed import ProcessGroup
from vecpg.system.files import are_numbers, require


class Mark(NamedTuple):
    """A collector's state between two rollouts."""

    noise: Any
    episodes: Any


class Collector:
    """Fills `buffer` from a vector env, with a learner's `actor`.

    Episodes run on from one rollout into the next. With `whole_episodes`, each rollout instead
    resets the envs and keeps one episode of each; if the `longest_episode` does not fit the
    buffer, `collect` fills it as often as needed and returns a new one. Each `rank` has env seeds
    and noise of its own.
    """

    def __init__(
        self,
        envs: Any,
        actor: Actor,
        buffer: RolloutBuffer,
        *,
        seed: int = 0,
        whole_episodes: bool = False,
        autoreset: str | None = None,
        rank: int = 0,
        longest_episode: int | None = None,
    ) -> None:
        if is_batched(envs) and not hasattr(envs, "description"):
            envs = adapt(envs, autoreset)
        expected = buffer.num_envs, buffer.action_codec.space
        actual = envs.num_envs, envs.description.action_space
        if expected != actual or not buffer.observation_codec.reads(envs.description[0]):
            own, theirs = buffer.observation_codec.space, envs.description[0]
            raise InputError(
                f"the buffer is for {*expected, own}, but the envs are {*actual, theirs}"
            )
        buffer.require_fit(actor)
        self._actor, self.buffer, self._whole_episodes = actor, buffer, whole_episodes
        self.episodes = EpisodeStatistics(buffer.num_envs)
        self.rng, self._rank = np.random.default_rng([seed, 1, *[rank] * (rank > 0)]), rank
        self._draw_noise = partial(buffer.action_codec.draw_noise, noise=buffer.actions)
        self._longest_episode = longest_episode or buffer.num_steps
        self.use_envs(envs, seed)

    def use_envs(self, envs: Any, seed: int) -> None:
        """Go on with fresh episodes of other envs that have the same spaces."""
        self._sampler = self._new_sampler(envs)
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Drop the running episodes and start new ones."""
        first = None if seed is None else env_seed(seed, self._rank * self.buffer.num_envs)
        self.buffer.move_origin(self._actor.origin)
        self._sampler.restart(first)
        self.episodes.drop_running()
        self._is_fresh = True

    def collect(self) -> RolloutBuffer:
        if self._whole_episodes and not self._is_fresh:
            self.reset()
        self._is_fresh = False
        self._actor.refresh()
        self.buffer.move_origin(self._actor.origin)
        output = self._fill()
        return self._play_to_the_end(output) if self._whole_episodes else self.buffer

    def mark(self) -> Mark:
        return Mark(self.rng.bit_generator.state, self.episodes.mark())

    def rewind(self, mark: Mark) -> None:
        """Forget the rollouts since `mark`. The envs stay where they are."""
        self.rng.bit_generator.state = mark.noise
        self.episodes.restore(mark.episodes)

    def state(self, process_group: ProcessGroup) -> dict[str, Any]:
        """All ranks' noise, and the episodes that have ended since the last report."""
        noise = process_group.all_gather(self.rng.bit_generator.state)
        return {"noise": noise, "episodes": self.episodes.state(process_group)}

    def restore(self, state: dict[str, Any], process_group: ProcessGroup) -> None:
        totals, info_sums = state["episodes"]
        require(len(totals) == 5 and are_numbers(*totals), "the episode counts")
        require(are_numbers(*totals[:3], least=0), "the episode counts")
        for total, count in info_sums.values():
            require(are_numbers(total) and are_numbers(count, least=1), "the sums of infos")
        if process_group.rank < len(state["noise"]):  # a new rank keeps its fresh stream
            self.rng.bit_generator.state = state["noise"][process_group.rank]
        if not process_group.rank:
            self.episodes.restore(state["episodes"])

    def _fill(self) -> SamplerOutput:
        buffer = self.buffer
        buffer.observations[0] = buffer.observations[-1]
        buffer.terminated[...] = buffer.truncated[...] = False
        buffer.valid[...] = not self._whole_episodes
        # Drawn here, so that the actions do not depend on how the envs are spread over processes.
        self._draw_noise(self.rng)
        output = self._sampler.fill()
        self.episodes.record(buffer, output)
        if output.finals is not None:
            buffer.set_finals(output.finals)
        return output

    def _play_to_the_end(self, output: SamplerOutput) -> RolloutBuffer:
        buffer, earlier = self.buffer, list[RolloutBuffer]()
        while (env := self._unfinished(output)) is not None:
            if (len(earlier) + 1) * buffer.num_steps >= self._longest_episode:
                raise time_limit_exceeded(env, self._longest_episode)
            earlier.append(buffer.joined([buffer]))
            output = self._fill()
        return buffer.joined([*earlier, buffer]) if earlier else buffer

    def _unfinished(self, output: SamplerOutput) -> int | None:
        if output.finals is None:
            return output.unfinished
        buffer = self.buffer
        running = buffer.valid[-1] > (buffer.terminated[-1] | buffer.truncated[-1])
        return int(running.argmax()) if running.any() else None

    def _new_sampler(self, envs: Any) -> Sampler:
        actor: Any = self._actor
        buffer: Any = self.buffer
        if hasattr(envs, "sampler"):  # workers and compiled envs act for themselves
            return envs.sampler(actor, buffer, self._whole_episodes)
        if isinstance(buffer.valid, np.ndarray):
            return StepSampler(envs, actor, buffer, 0, self._whole_episodes)
        if not (isinstance(envs, VectorAdapter) and hasattr(actor, "drawing")):
            raise InputError("a buffer of tensors needs a vector env, and the torch engine's actor")
        from vecpg.rollout.samplers.device import DeviceSampler

        sampler = DeviceSampler(envs, actor, buffer, self._whole_episodes)
        self._draw_noise = partial(sampler.draw_noise)
        return sampler
