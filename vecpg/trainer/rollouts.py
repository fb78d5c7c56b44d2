"""A run's rollouts, from whichever envs it has at the moment."""

import time

import numpy as np

from vecpg.engines.interface import Actor
from vecpg.envs.interface import SEED_OFFSET_BETWEEN, env_seed
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.collector import Collector, Mark
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.system.gpus import checked_device
from vecpg.trainer.console import Console
from vecpg.trainer.schedule import Schedule
from vecpg.trainer.setup import Setup


class Rollouts:
    """After `collect`, a rollout is pending until it is either committed or discarded."""

    collector: Collector  # from the first `start` on

    def __init__(self, setup: Setup, actor: Actor, schedule: Schedule, console: Console) -> None:
        self._setup, self._envs, self._actor = setup, setup.envs, actor
        self._schedule, self._console = schedule, console
        self._before_pending: Mark | None = None
        self._steps_before_pending = 0  # that the collector has counted since the last report
        self.awaits_update = False  # whether the pending rollout is complete

    def start(self) -> list[str]:
        """Start episodes in newly opened envs. Returns the caller's changes that these lack."""
        setup, config, seed = self._setup, self._setup.config, self._episode_seed()
        lost_changes = self._envs.changes.replay(self._envs.current)
        rank, buffer = setup.process_group.rank, self._new_buffer()
        setup.rngs.seed(SEED_OFFSET_BETWEEN + env_seed(seed, rank * config.num_envs))
        with setup.rngs.in_effect():
            self.collector = Collector(
                self._envs.current,
                self._actor,
                buffer,
                seed=seed,
                whole_episodes=config.whole_episodes,
                rank=rank,
                longest_episode=setup.time_limit,
            )
        return lost_changes

    def collect(self) -> RolloutBuffer:
        started = time.perf_counter()
        self._before_pending = mark = self.collector.mark()
        self._steps_before_pending = self.collector.episodes.steps
        rollout = self.collector.collect()
        if reason := self._envs.change_by_envs():
            self.collector.rewind(mark)  # each worker changed only its own copy
            self.move_envs_here(reason)
            rollout = self.collector.collect()
        self._schedule.collect_seconds += time.perf_counter() - started
        self.awaits_update = True
        return rollout

    def commit(self) -> int:
        """Count the pending rollout as learned from, and return its number of steps."""
        self._before_pending, self.awaits_update = None, False
        return self.collector.episodes.steps - self._steps_before_pending

    def discard(self) -> None:
        """Forget the pending rollout, if there is one."""
        if self._before_pending:
            self.collector.rewind(self._before_pending)
        self._before_pending, self.awaits_update = None, False

    def move_envs_here(self, reason: str) -> None:
        self._envs.move_here(reason)
        lost_changes = self._envs.changes.replay(self._envs.current)
        self._console.note_new_envs(self._schedule.steps, lost_changes, reason)
        self.collector.use_envs(self._envs.current, self._episode_seed())

    def _episode_seed(self) -> int:
        """It depends on the step, so that new episodes are no replay of the run's first ones."""
        return self._setup.config.seed + (self._schedule.steps << 32)

    def _new_buffer(self) -> RolloutBuffer:
        policy, config, envs = self._setup.policy, self._setup.config, self._envs.current
        if self._setup.env_device == (device := checked_device(config.device)):
            return DeviceBuffer(policy, config.num_steps, config.num_envs, device)
        allocate = envs.allocate if isinstance(envs, WorkerPool) else np.zeros
        return RolloutBuffer.for_policy(
            policy, config.num_steps, config.num_envs, allocate=allocate
        )
