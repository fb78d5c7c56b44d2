"""Evaluation: fresh episodes of `policy.act` on the real env."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecpg.config.options import check_option, check_options
from vecpg.envs.adapters.autoreset import adapt
from vecpg.envs.adapters.other_libraries import GymApiAdapter, is_batched
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.adapters.vector import build_native
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.group import EnvGroup
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import SEED_OFFSET_BETWEEN, EnvDescription, Envs, env_seed
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.source import EnvSource, require_reachable
from vecpg.errors import InputError, no_action_allowed, not_finite
from vecpg.policy.networks import torch_threads
from vecpg.policy.policy import Policy

STEP_CAP = 10_000  # per episode, where the env has no time limit
MAX_ENVS_AT_ONCE = 32


class Evaluation(float):
    """The mean return. `returns` and `lengths` have an entry for each episode."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    capped: int  # episodes that were stopped at STEP_CAP
    infos: dict[str, float]  # the means of the numbers that the env reported as episodes ended

    def __new__(cls, returns: Any, lengths: Any, capped: int, infos: Any) -> "Evaluation":
        self = super().__new__(cls, np.mean(returns))
        self.returns, self.lengths, self.capped, self.infos = returns, lengths, capped, infos
        return self

    def __getnewargs__(self) -> Any:
        return self.returns, self.lengths, self.capped, self.infos

    def describe(self) -> str:
        success = f"; success {self.infos['is_success']:.0%}" if "is_success" in self.infos else ""
        return (
            f"return {self:,.2f} ± {self.returns.std():,.2f} over {len(self.returns)} episodes "
            f"(from {self.returns.min():,.2f} to {self.returns.max():,.2f}; "
            f"mean length {self.lengths.mean():,.1f}{success})"
        )


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 20,
    *,
    seed: int = 0,
    sample: bool = False,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    max_episode_steps: int | None = None,
    num_envs: int = MAX_ENVS_AT_ONCE,
    native: bool = False,
    autoreset: str | None = None,
    timeout_key: str | None = None,
) -> Evaluation:
    """Play `episodes` episodes on an id, one or several env functions, an env or a vector env.

    Actions are the most likely ones, or with `sample` drawn as in training. Episode i is seeded by
    `seed` and i, apart from every seed that training uses. Up to `num_envs` envs are made; with
    `native`, as the id's own vector env. An env that is passed in stays open. Where the env
    records its episodes under other wrappers, the returns are those that it records.
    """
    episodes, seed = check_option("eval_episodes", episodes), check_option("seed", seed)
    own = {"autoreset": autoreset, "wrappers": wrappers, "timeout_key": timeout_key}
    check_options(own | {"max_episode_steps": max_episode_steps})
    if not episodes:
        raise InputError("evaluation needs at least one episode")
    if is_made(env) and (env_kwargs or wrappers):
        raise InputError("env_kwargs and wrappers cannot change an env that is already made")
    if not (is_made(env) or isinstance(env, EnvSource)):
        kwargs = check_option("env_kwargs", env_kwargs or {})
        env = EnvSource.of(env, kwargs, max_episode_steps, wrappers, timeout_key)
    limit = max_episode_steps
    if isinstance(env, EnvSource):
        env = env.evaluating(seed, bool(policy.observation_codec.mask_size))
        limit = env.max_episode_steps
    count = envs_at_once(env, episodes, check_option("num_envs", num_envs))
    with opened(env, count, native, autoreset, timeout_key, policy) as envs:
        return play(policy, envs, episodes, seed, limit, sample)


def is_made(env: Any) -> bool:
    return hasattr(env, "step") and not callable(env)


@contextmanager
def opened(
    env: Any,
    count: int,
    native: bool,
    autoreset: str | None,
    timeout_key: str | None,
    policy: Policy,
) -> Iterator[Envs]:
    """From an `EnvSource`, `count` envs. An env that is already made is not closed afterwards."""
    reads_masks = bool(policy.observation_codec.mask_size)
    if is_batched(env):
        with (
            closing(adapt(env, autoreset, None, timeout_key, reads_masks)) as adapter,
            use_true_score(env),
        ):
            yield adapter
    elif not isinstance(env, EnvSource):
        with use_true_score(single := GymApiAdapter(env, timeout_key)):
            yield EnvGroup([single], reads_masks)
    elif native or env.prefers_native:
        with closing(build_native(env, count, autoreset)) as adapter:
            yield adapter
    else:
        with closing(EnvGroup.made(env, range(count))) as group:
            yield group


def envs_at_once(env: Any, episodes: int, most: int) -> int:
    if isinstance(env, EnvSource) and env.size:  # they may all differ, so each one counts
        return min(env.size, episodes)
    rounds = -(-episodes // min(most, MAX_ENVS_AT_ONCE))
    return -(-episodes // rounds)


def require_fit(policy: Policy, description: EnvDescription, limit: int | None) -> None:
    require_reachable(limit, description.time_limit)
    observations, actions, _ = description
    codec = policy.observation_codec
    if not codec.reads(observations, codec.actor_parts) or actions != policy.action_space:
        raise InputError(
            f"the policy maps {policy.observation_space} to {policy.action_space}, but this env "
            f"has {observations} and {actions}. Evaluate on the env that it was trained on."
        )


def play(
    policy: Policy, envs: Envs, episodes: int, seed: int, limit: int | None, sample: bool = False
) -> Evaluation:
    """Play in rounds of one episode per env. Taking the first to finish would favour short ones."""
    require_fit(policy, envs.description, limit)
    limit = limit or envs.description.time_limit or policy.time_limit
    player, rounds = _Player(policy, envs, limit or STEP_CAP), []
    player.rng = np.random.default_rng([seed, 3]) if sample else None
    first_seed = env_seed(seed, evaluation=True)
    with torch_threads(1), RngStreams(first_seed + SEED_OFFSET_BETWEEN).in_effect():
        for done in range(0, episodes, envs.num_envs):
            rounds.append(player.round(episodes - done, first_seed + done))
    returns, lengths, stopped = (
        np.concatenate(part)[:episodes] for part in zip(*rounds, strict=True)
    )
    capped = 0 if limit else int(stopped.sum())
    if capped:
        warnings.warn(
            f"{capped} of {episodes} evaluation episodes were stopped at the cap of {STEP_CAP:,} "
            "steps, as the env has no time limit. Set one with --eval-max-episode-steps.",
            stacklevel=3,
        )
    return Evaluation(returns, lengths, capped, player.info_sums.means())


class _Player:
    def __init__(self, policy: Policy, envs: Envs, limit: int) -> None:
        self._policy, self._envs, self._limit = policy, envs, limit
        self.rng: np.random.Generator | None = None
        self.info_sums = InfoSums()

    def round(self, wanted: int, seed: int) -> tuple[Any, Any, Any]:
        envs, codec = self._envs, self._policy.observation_codec
        returns, lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, np.int64)
        running = playing = np.arange(envs.num_envs) < wanted
        rows = np.zeros((envs.num_envs, codec.size), np.float32)
        (observations, masks, _), origin = envs.reset(seed), self._policy.origin
        while playing.any():
            try:
                codec.write(observations, rows, origin, codec.actor_parts)
                allowed = self._allowed(masks, playing)
            except BadEnvOutput as misfit:
                raise misfit.in_batch_from(0) from None
            codec.write_time(self._limit - lengths, rows)
            if not (finite := codec.are_finite(rows)).all():
                raise not_finite(int(finite.argmin()), "an observation")
            actions = self._policy.act_on_rows(rows, allowed, self.rng)
            observations, masks, rewards, valid, episode_ends = envs.step(actions, playing)
            returns += rewards
            lengths += playing if valid is None else valid
            if episode_ends:
                running = running > (episode_ends.terminated | episode_ends.truncated)
                self.info_sums.merge(episode_ends.info_sums)
            playing = running & (lengths < self._limit)
        if not np.isfinite(returns).all():
            raise not_finite(int(np.isfinite(returns).argmin()), "a reward")
        return returns, lengths, running

    def _allowed(self, masks: Any, playing: NDArray[np.bool_]) -> Any:
        if not self._policy.observation_codec.mask_size:
            return None
        if masks is None:
            raise InputError("the policy was trained with action masks, and this env gives none")
        flags = self._policy.action_codec.flat_masks(masks, len(playing))
        if (stuck := playing > self._policy.action_codec.allows_something(flags)).any():
            raise no_action_allowed(int(stuck.argmax()))
        return flags
