"""Evaluation: fresh episodes of `policy.act` on the real env."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Self

import numpy as np

from vecpg.config.kinds import Wrapper
from vecpg.config.options import check_option, check_options
from vecpg.envs.adapters.autoreset import adapt
from vecpg.envs.adapters.other_libraries import GymApiAdapter, is_batched
from vecpg.envs.adapters.true_score import use_true_score
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.group import EnvGroup
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import SEED_OFFSET_BETWEEN, EnvDescription, Envs, env_seed
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.source import EnvSource, require_reachable
from vecpg.envs.vector import build_native
from vecpg.errors import InputError, no_action_allowed, not_finite
from vecpg.policy.networks import torch_threads
from vecpg.policy.policy import Policy

STEP_CAP = 10_000  # per episode, where the env has no time limit
MAX_ENVS_AT_ONCE = 32


class Evaluation(float):
    """The mean return of some episodes, as a float with their details.

    Attributes:
        returns: Each episode's return.
        lengths: Each episode's number of steps.
        capped: How many were stopped after 10,000 steps, because the env has no time limit.
        infos: The means of the numbers that the env reported as episodes ended.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: int
    infos: dict[str, float]

    def __new__(
        cls, returns: np.ndarray, lengths: np.ndarray, capped: int, infos: dict[str, float]
    ) -> Self:
        self = super().__new__(cls, np.mean(returns))
        self.returns, self.lengths, self.capped, self.infos = returns, lengths, capped, infos
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Evaluation, (self.returns, self.lengths, self.capped, self.infos)

    def describe(self) -> str:
        success = f"; success {self.infos['is_success']:.0%}" if "is_success" in self.infos else ""
        return (
            f"return {self:,.2f} ± {self.returns.std():,.2f} over {len(self.returns)} episodes "
            f"(from {self.returns.min():,.2f} to {self.returns.max():,.2f}; "
            f"mean length {self.lengths.mean():,.1f}{success})"
        )


def evaluate(
    policy: Policy,
    env: object,
    episodes: int = 20,
    *,
    seed: int = 0,
    sample: bool = False,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[Wrapper] = (),
    max_episode_steps: int | None = None,
    num_envs: int = MAX_ENVS_AT_ONCE,
    native: bool = False,
    autoreset: str | None = None,
    timeout_key: str | None = None,
) -> Evaluation:
    """Play fresh episodes with a policy, and return their mean return.

    Where the env records its episodes under other wrappers, the returns are those that it records.

    Args:
        policy: The policy. It is not changed.
        env: An id, a function that makes an env, a list of such functions, an env or a vector env.
            One that is already made stays open.
        episodes: How many episodes to play.
        seed: Seeds episode i together with i, apart from every seed that training uses.
        sample: Whether to draw actions as training does, instead of taking the most likely ones.
        env_kwargs: Arguments for the env's constructor.
        wrappers: Wrappers around each env, innermost first, as import paths or functions.
        max_episode_steps: The time limit, if not the env's own.
        num_envs: At most this many envs are made.
        native: Whether to make them as the id's own vector env.
        autoreset: The autoreset mode of a vector env that states none.
        timeout_key: The key of infos that marks a timeout in an env with one `done` flag.
    """
    episodes, seed = check_option("eval_episodes", episodes), check_option("seed", seed)
    check_options({"autoreset": autoreset, "wrappers": wrappers, "timeout_key": timeout_key})
    check_options({"max_episode_steps": max_episode_steps})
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


def is_made(env: object) -> bool:
    """Whether this is an env or a vector env, and not a way to make one."""
    return hasattr(env, "step") and not callable(env)


@contextmanager
def opened(
    env: object,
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
        with closing(EnvGroup.from_source(env, range(count))) as group:
            yield group


def envs_at_once(env: object, episodes: int, max_envs: int) -> int:
    """The fewest envs that play the episodes in as few rounds as `max_envs` would."""
    if isinstance(env, EnvSource) and env.size:  # they may all differ, so each one counts
        return min(env.size, episodes)
    rounds = -(-episodes // min(max_envs, MAX_ENVS_AT_ONCE))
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
    max_steps = limit or STEP_CAP
    rng = np.random.default_rng([seed, 3]) if sample else None
    first_seed, info_sums = env_seed(seed, evaluation=True), InfoSums()
    with torch_threads(1), RngStreams(first_seed + SEED_OFFSET_BETWEEN).in_effect():
        rounds = [
            _play_round(policy, envs, episodes - done, first_seed + done, max_steps, rng, info_sums)
            for done in range(0, episodes, envs.num_envs)
        ]
    returns, lengths, unfinished = (
        np.concatenate(column)[:episodes] for column in zip(*rounds, strict=True)
    )
    capped = 0 if limit else int(unfinished.sum())
    if capped:
        warnings.warn(
            f"{capped} of {episodes} evaluation episodes were stopped at the cap of {STEP_CAP:,} "
            "steps, as the env has no time limit. Set one with --eval-max-episode-steps.",
            stacklevel=3,
        )
    return Evaluation(returns, lengths, capped, info_sums.means())


def _play_round(
    policy: Policy,
    envs: Envs,
    wanted: int,
    seed: int,
    max_steps: int,
    rng: np.random.Generator | None,
    info_sums: InfoSums,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Play one episode in each of the first `wanted` envs, and add its infos to `info_sums`.

    Returns each env's return, its length, and whether `max_steps` cut its episode short.
    """
    codec = policy.observation_codec
    returns, lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, np.int64)
    running = playing = np.arange(envs.num_envs) < wanted
    rows = np.zeros((envs.num_envs, codec.size), np.float32)
    (observations, masks, _), origin = envs.reset(seed), policy.origin
    while playing.any():
        try:
            codec.write(observations, rows, origin, codec.actor_parts)
            allowed = _allowed_actions(policy, masks, playing) if codec.mask_size else None
        except BadEnvOutput as error:
            raise error.in_batch_from(0) from None
        codec.write_time(max_steps - lengths, rows)
        if not (finite := codec.are_finite(rows)).all():
            raise not_finite(int(finite.argmin()), "an observation")
        actions = policy.act_on_rows(rows, allowed, rng)
        observations, masks, rewards, valid, episode_ends = envs.step(actions, playing)
        returns += rewards
        lengths += playing if valid is None else valid
        if episode_ends:
            running = running & ~(episode_ends.terminated | episode_ends.truncated)
            info_sums.merge(episode_ends.info_sums)
        playing = running & (lengths < max_steps)
    if not np.isfinite(returns).all():
        raise not_finite(int(np.isfinite(returns).argmin()), "a reward")
    return returns, lengths, running


def _allowed_actions(policy: Policy, masks: object, playing: np.ndarray) -> np.ndarray:
    if masks is None:
        raise InputError("the policy was trained with action masks, and this env gives none")
    flags = policy.action_codec.flat_masks(masks, len(playing))
    if (stuck := playing & ~policy.action_codec.allows_something(flags)).any():
        raise no_action_allowed(int(stuck.argmax()))
    return flags
