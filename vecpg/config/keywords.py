"""The options as keyword arguments, so that editors complete them and type checkers check them.

`options.py` declares them, and a test holds this list to it. Counts of steps may be written as 1e6.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypedDict

from vecpg.config.kinds import Wrapper


class Keywords(TypedDict, total=False):
    """All options but `num_seeds`, which changes what `train` returns."""

    env_id: str | None
    env_kwargs: Mapping[str, object]
    max_episode_steps: int | None
    wrappers: Sequence[Wrapper]
    timeout_key: str | None
    action_masks: bool
    num_envs: int
    vectorization: str
    autoreset: str | None
    num_workers: int | None

    algo: str
    optimizer: str
    truncation: str
    total_timesteps: float
    num_steps: int
    whole_episodes: bool
    gamma: float
    gae_lambda: float
    baseline: str
    target_kl: float
    learning_rate: float
    critic_learning_rate: float
    anneal_lr: bool
    update_epochs: int
    num_minibatches: int
    critic_epochs: int
    critic_minibatches: int
    clip_coef: float
    ent_coef: float
    final_ent_coef: float | None
    ent_fraction: float
    min_std: float
    max_grad_norm: float
    clip_rewards: bool
    memory_steps: int
    norm_obs: bool
    norm_reward: bool
    norm_adv: bool

    hidden_sizes: Sequence[int]
    critic_hidden_sizes: Sequence[int] | None
    activation: str
    initial_std: float
    memory: str
    memory_size: int
    actor_keys: Sequence[str | int] | None
    critic_keys: Sequence[str | int] | None
    engine: str
    device: str
    cuda_graphs: bool

    seed: int
    cores: int
    run_dir: str | PathLike[str] | None
    resume: str | PathLike[str] | bool
    init_from: str | PathLike[str] | None
    config: str | PathLike[str] | None
    checkpoint_seconds: float
    rank_timeout: float
    preset: bool
    no_preset: bool
    report_steps: float
    tensorboard: bool
    curves: bool
    quiet: bool

    eval_episodes: int
    eval_every: float | None
    target_return: float | None
    eval_seed: int | None
    eval_env_id: str | None
    eval_env_kwargs: Mapping[str, object]
    eval_wrappers: Sequence[Wrapper] | None
    eval_max_episode_steps: int | None
