"""The collector: one rollout after another, whatever steps the envs."""

from typing import Any, NamedTuple

import numpy as np

from vecpg.engines.interface import Actor
from vecpg.envs.adapters.autoreset import VectorAdapter, adapt
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import Envs, env_seed
from vecpg.errors import InputError, time_limit_exceeded
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.episodes import EpisodeStatistics, EpisodeSums, check_episode_sums
from vecpg.rollout.samplers.host import StepSampler
from vecpg.rollout.samplers.interface import Outcomes, Sampler, SelfSamplingEnvs
from vecpg.system.distributed import ProcessGroup


class Mark(NamedTuple):
    """A collector's state between two rollouts."""

    rng_state: Any
    episodes: EpisodeSums


class Collector:
    """Fills a buffer with one rollout after another. It resets the envs when it is made.

    Args:
        envs: A vector env in any autoreset mode, with the buffer's spaces and number of envs.
        actor: What samples the actions: `learner.actor`.
        buffer: The buffer that each rollout overwrites.
        seed: Seeds the envs and the action noise.
        whole_episodes: Reset the envs for each rollout, and keep one episode of each. By default
            episodes run on from one rollout into the next.
        autoreset: "same-step", "next-step" or "disabled", for envs that do not state their mode.
        rank: This process's rank in a distributed job. Each has other env seeds and noise.
        longest_episode: With `whole_episodes`, the envs' time limit if it exceeds the buffer's
            `num_steps`.

    Attributes:
        episodes: Counts steps and episodes. `episodes.take()` returns a summary.
    """

    def __init__(
        self,
        envs: object,
        actor: Actor,
        buffer: RolloutBuffer,
        *,
        seed: int = 0,
        whole_episodes: bool = False,
        autoreset: str | None = None,
        rank: int = 0,
        longest_episode: int | None = None,
    ) -> None:
        if not isinstance(envs, VectorAdapter | EnvGroup | SelfSamplingEnvs):
            if not is_batched(envs):
                raise InputError("a Collector needs a vector env, such as gymnasium.make_vec gives")
            envs = adapt(envs, autoreset)
        observation_space, action_space, _ = envs.description
        expected = buffer.num_envs, buffer.action_codec.space
        actual = envs.num_envs, action_space
        if expected != actual or not buffer.observation_codec.reads(observation_space):
            raise InputError(
                f"the buffer is for {*expected, buffer.observation_codec.space}, but the envs are "
                f"{*actual, observation_space}"
            )
        buffer.require_fit(actor)
        self.buffer, self._actor = buffer, actor
        self._whole_episodes, self._rank = whole_episodes, rank
        self._longest_episode = longest_episode or buffer.num_steps
        self.episodes = EpisodeStatistics(buffer.num_envs)
        self.rng = np.random.default_rng([seed, 1, rank] if rank > 0 else [seed, 1])
        self.use_envs(envs, seed)

    def use_envs(self, envs: Envs | SelfSamplingEnvs, seed: int) -> None:
        """Go on with fresh episodes of other envs that have the same spaces."""
        self._sampler = _choose_sampler(envs, self._actor, self.buffer, self._whole_episodes)
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Drop the running episodes and start new ones.

        Args:
            seed: Seeds the envs anew. By default their random streams go on.
        """
        first_seed = None if seed is None else env_seed(seed, self._rank * self.buffer.num_envs)
        self.buffer.move_origin(self._actor.origin)
        self._sampler.restart(first_seed)
        self.episodes.drop_running()
        self._was_just_reset = True

    def collect(self) -> RolloutBuffer:
        """Play one rollout with the policy's present weights.

        Returns:
            The collector's buffer, or a new and longer one if whole episodes did not fit.
        """
        if self._whole_episodes and not self._was_just_reset:
            self.reset()
        self._was_just_reset = False
        self._actor.refresh()
        self.buffer.move_origin(self._actor.origin)
        outcomes = self._fill()
        return self._finish_episodes(outcomes) if self._whole_episodes else self.buffer

    def mark(self) -> Mark:
        """The point to which `rewind` can return."""
        return Mark(self.rng.bit_generator.state, self.episodes.mark())

    def rewind(self, mark: Mark) -> None:
        """Forget the rollouts since `mark`. The envs stay where they are."""
        self.rng.bit_generator.state = mark.rng_state
        self.episodes.restore(mark.episodes)

    def state(self, process_group: ProcessGroup) -> dict[str, Any]:
        """For a checkpoint: all ranks' generators, and the episodes since the last report."""
        rng_states = process_group.all_gather(self.rng.bit_generator.state)
        return {"noise": rng_states, "episodes": self.episodes.state(process_group)}

    def restore(self, state: dict[str, Any], process_group: ProcessGroup) -> None:
        """Go on from a `state`, which another number of ranks may have made."""
        check_episode_sums(state["episodes"])
        if process_group.rank < len(state["noise"]):  # a new rank keeps its fresh stream
            self.rng.bit_generator.state = state["noise"][process_group.rank]
        if process_group.rank == 0:
            self.episodes.restore(state["episodes"])

    def _fill(self) -> RolloutBuffer | Outcomes:
        """Fill the buffer once. Return what holds its rewards and flags on the host."""
        buffer = self.buffer
        buffer.observations[0] = buffer.observations[-1]
        buffer.terminated[...] = buffer.truncated[...] = False
        buffer.valid[...] = not self._whole_episodes
        # Drawn here, so that the actions do not depend on how the envs are spread over processes.
        buffer.draw_noise(self.rng)
        output = self._sampler.fill()
        outcomes = output.outcomes or buffer
        self.episodes.record(outcomes, output.info_sums)
        if output.finals is not None:
            buffer.set_finals(output.finals)
        return outcomes

    def _finish_episodes(self, outcomes: RolloutBuffer | Outcomes) -> RolloutBuffer:
        """Fill the buffer again until every env has ended its episode, and join the pieces."""
        buffer = self.buffer
        earlier: list[RolloutBuffer] = []
        while True:
            ended = outcomes.terminated[-1] | outcomes.truncated[-1]
            running = outcomes.valid[-1] > ended  # valid and not ended
            if not running.any():
                return buffer.joined([*earlier, buffer]) if earlier else buffer
            if (len(earlier) + 1) * buffer.num_steps >= self._longest_episode:
                raise time_limit_exceeded(int(running.argmax()), self._longest_episode)
            earlier.append(buffer.joined([buffer]))  # a copy
            outcomes = self._fill()


def _choose_sampler(
    envs: Envs | SelfSamplingEnvs, actor: Actor, buffer: RolloutBuffer, whole_episodes: bool
) -> Sampler:
    if isinstance(envs, SelfSamplingEnvs):  # workers and compiled envs
        return envs.sampler(actor, buffer, whole_episodes)
    if isinstance(buffer.valid, np.ndarray):
        return StepSampler(envs, actor, buffer, 0, whole_episodes)

    from vecpg.engines.torch.actor import TorchActor
    from vecpg.rollout.device_buffer import DeviceBuffer
    from vecpg.rollout.samplers.device import DeviceSampler

    assert isinstance(buffer, DeviceBuffer)
    if not (isinstance(envs, VectorAdapter) and isinstance(actor, TorchActor)):
        raise InputError("a buffer of tensors needs a vector env, and the torch engine's actor")
    return DeviceSampler(envs, actor, buffer, whole_episodes)
