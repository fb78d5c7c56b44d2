"""Every option, once: its default, its check, its help and the roles that it plays."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Any, NamedTuple

from vecpg.config import kinds
from vecpg.config.algorithms import ALGORITHMS, Algorithm, algorithms_taking
from vecpg.config.kinds import SWITCH, Kind, matching, number, one_of, several, whole
from vecpg.config.origins import Origin, Settings
from vecpg.errors import InputError

TRUNCATIONS = ("bootstrap", "finite-horizon", "terminal", "last-value")
AUTORESETS = ("same-step", "next-step", "disabled")
MAX_ENVS = 1 << 20

_STEPS = whole(1, 10**9)
_RATE = number(0, 10, above=True)
_ID = matching(r"(\w[\w.]*:)?[\w./-]+", "an id such as CartPole-v1", "ID")
_SIZES = several(whole(1, 16384), 64)


class Role(Flag):
    NONE = 0
    ENV = auto()  # defines the env in training
    SAMPLING = auto()  # says how the envs are stepped
    POLICY = auto()  # an argument of `Policy`
    LEARNER = auto()  # an argument of `Learner`
    CHOSEN = auto()  # vecpg chooses it for the job, unless it is given
    STEERS_AUTO = auto()  # when it changes, those choices are made afresh
    INHERITED = auto()  # --init-from takes it from the earlier run, unless it is given
    RESUMABLE = auto()  # may change when a run is resumed
    UNSTORED = auto()  # concerns one command, and so is not in a run's config.toml


class Option(NamedTuple):
    group: str  # its heading in --help
    roles: Role
    default: object
    kind: Kind
    help: str


def _option(group: str, roles: Role, default: object, kind: Kind, text: str) -> Any:
    metadata = {"option": Option(group, roles, default, kind, text)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Config:
    """The options of a run. `defaults.resolve` makes one, and fills in those that are 0 here."""

    # fmt: off
    env_id: str | None = _option(
        "env", Role.ENV | Role.STEERS_AUTO | Role.INHERITED,
        None, _ID,
        "a gymnasium id, or module:Name-v0 to import the module first (default: CartPole-v1)")
    env_kwargs: dict[str, object] = _option(
        "env", Role.ENV | Role.STEERS_AUTO | Role.INHERITED,
        {}, kinds.KEYWORDS, "arguments for the env's constructor")
    max_episode_steps: int | None = _option(
        "env", Role.ENV | Role.INHERITED,
        None, _STEPS, "the time limit (default: the env's own)")
    wrappers: tuple[kinds.Wrapper, ...] = _option(
        "env", Role.ENV | Role.STEERS_AUTO | Role.INHERITED,
        (), several(kinds.WRAPPER, 64),
        "wrappers around each env, innermost first, as module:Class or 'module:Class(size=4)' "
        "(default: none)")
    timeout_key: str | None = _option(
        "env", Role.ENV | Role.STEERS_AUTO | Role.INHERITED,
        None, kinds.KEY,
        "the key of infos that marks a timeout in an env with one flag (default: is_timeout, "
        "time_outs or TimeLimit.truncated)")
    action_masks: bool = _option(
        "env", Role.INHERITED | Role.RESUMABLE,
        True, SWITCH, "apply the env's action masks, if it gives any")
    num_envs: int = _option(
        "env", Role.LEARNER | Role.RESUMABLE,
        16, whole(1, MAX_ENVS), "envs that are stepped together; under torchrun, per rank")
    vectorization: str = _option(
        "env", Role.SAMPLING | Role.CHOSEN | Role.RESUMABLE,
        "auto", one_of("auto", "sync", "async", "native", "workers", "compiled"),
        "how the envs are stepped; auto takes the fastest way that is valid")
    autoreset: str | None = _option(
        "env", Role.SAMPLING | Role.CHOSEN | Role.STEERS_AUTO | Role.RESUMABLE,
        None, one_of(*AUTORESETS),
        "the mode that sync and async envs are built in (default: same-step), or the mode of a "
        "vector env that states none")
    num_workers: int | None = _option(
        "env", Role.SAMPLING | Role.CHOSEN | Role.RESUMABLE,
        None, whole(0, 256),
        "worker processes (default: one per core); more help when an env's steps mostly wait, "
        "and 0 runs a worker's loop in this process")

    algo: str = _option(
        "algorithm", Role.LEARNER | Role.INHERITED,
        "auto", one_of("auto", *ALGORITHMS),
        "the algorithm; auto is a2c where the natural step is available, and otherwise ppo")
    optimizer: str = _option(
        "algorithm", Role.LEARNER | Role.CHOSEN | Role.RESUMABLE,
        "auto", one_of("auto", "natural", "adam"),
        "how the actor steps; auto is natural for reinforce and a2c on a plain MLP, unless a "
        "--learning-rate is given")
    truncation: str = _option(
        "algorithm", Role.LEARNER | Role.INHERITED,
        "bootstrap", one_of(*TRUNCATIONS),
        "what follows a timeout: the final observation's value; nothing, with the time left "
        "observed; nothing; or the previous observation's value")
    total_timesteps: int = _option(
        "algorithm", Role.LEARNER | Role.RESUMABLE,
        0, whole(1, 10**15),
        "env steps to train for (default: 1,000,000, and more for very large rollouts)")
    num_steps: int = _option(
        "algorithm", Role.LEARNER,
        0, _STEPS, "steps per env in a rollout (default: fewer with more envs)")
    whole_episodes: bool = _option(
        "algorithm", Role.NONE,
        False, SWITCH,
        "play one full episode per env for each update; needs a time limit")
    gamma: float = _option(
        "algorithm", Role.LEARNER | Role.INHERITED,
        0.99, number(0, 1), "the discount")
    gae_lambda: float = _option(
        "algorithm", Role.LEARNER,
        1.0, number(0, 1), "how far advantages look past the next value")
    baseline: str = _option(
        "algorithm", Role.LEARNER,
        "value", one_of("value", "none"),
        "what is subtracted from returns; with none the critic only bootstraps")
    target_kl: float = _option(
        "algorithm", Role.LEARNER | Role.RESUMABLE,
        0.0, number(0, 10),
        "the KL divergence that each update moves the policy by; under Adam it steers the actor's "
        "rate, and 0 turns that off (default: by the number of actions)")
    learning_rate: float = _option(
        "algorithm", Role.LEARNER | Role.RESUMABLE,
        3e-3, _RATE, "the actor's Adam step size; with --target-kl, its first")
    critic_learning_rate: float = _option(
        "algorithm", Role.LEARNER | Role.RESUMABLE,
        3e-3, _RATE,
        "the critic's Adam step size (default: 0.001 to 0.003, by the method and the actions; less "
        "with images)")
    anneal_lr: bool = _option(
        "algorithm", Role.LEARNER,
        True, SWITCH, "lower the step sizes, --target-kl and --min-std linearly to 0 over the run")
    update_epochs: int = _option(
        "algorithm", Role.LEARNER,
        1, whole(1, 1000), "passes over each rollout")
    num_minibatches: int = _option(
        "algorithm", Role.LEARNER,
        1, _STEPS, "gradient steps per pass (default: by the rollout's size)")
    critic_epochs: int = _option(
        "algorithm", Role.LEARNER,
        1, whole(1, 1000), "the critic's passes over each rollout")
    critic_minibatches: int = _option(
        "algorithm", Role.LEARNER,
        0, _STEPS,
        "the critic's gradient steps per pass (default: by the rollout's size)")
    clip_coef: float = _option(
        "algorithm", Role.LEARNER,
        0.2, number(0, above=True), "how far a probability ratio may leave 1")
    ent_coef: float = _option(
        "algorithm", Role.LEARNER,
        0.0, number(0),
        "the weight of the entropy bonus (default: 0.01 with images or for natural steps on "
        "discrete actions, and otherwise 0)")
    final_ent_coef: float | None = _option(
        "algorithm", Role.LEARNER,
        None, number(0),
        "move that weight linearly to this (default: a weight that you give stays, and the natural "
        "step's goes to 0)")
    ent_fraction: float = _option(
        "algorithm", Role.LEARNER,
        1.0, number(0, 1, above=True),
        "the part of the run that this move takes (default: all of it if you give either weight, "
        "and otherwise 0.4)")
    min_std: float = _option(
        "algorithm", Role.LEARNER,
        0.0, number(0, 100),
        "the floor on the standard deviation of continuous actions (default: 0.2, and 0 for "
        "reinforce and a2c with Adam)")
    max_grad_norm: float = _option(
        "algorithm", Role.LEARNER,
        0.5, number(0, above=True), "the limit on each network's gradient norm, under Adam")
    clip_rewards: bool = _option(
        "algorithm", Role.LEARNER,
        False, SWITCH,
        "learn from rewards clipped to [-1, 1], and report the raw ones (default: for ALE games)")
    memory_steps: int = _option(
        "algorithm", Role.LEARNER,
        32, _STEPS, "steps that gradients flow back through the memory")
    norm_obs: bool = _option(
        "algorithm", Role.LEARNER,
        True, SWITCH, "standardise Box observations by running statistics")
    norm_reward: bool = _option(
        "algorithm", Role.LEARNER,
        True, SWITCH,
        "fit the critic to standardised returns; its values stay in the env's units")
    norm_adv: bool = _option(
        "algorithm", Role.LEARNER,
        True, SWITCH, "standardise each rollout's advantages")

    hidden_sizes: tuple[int, ...] = _option(
        "network", Role.POLICY,
        (64, 64), _SIZES,
        "units in each hidden layer (default: 64 64, or 128 128 for large spaces)")
    critic_hidden_sizes: tuple[int, ...] | None = _option(
        "network", Role.POLICY,
        None, _SIZES, "the same for the critic (default: as --hidden-sizes)")
    activation: str = _option(
        "network", Role.POLICY,
        "tanh", one_of("tanh", "relu"), "the hidden layers' activation")
    initial_std: float = _option(
        "network", Role.POLICY,
        1.0, number(0, 100, above=True),
        "the first standard deviation of continuous actions, where the bounds are -1 and 1 "
        "(default: 0.5 or 0.4, and 1 for reinforce and a2c with Adam)")
    memory: str = _option(
        "network", Role.POLICY | Role.STEERS_AUTO,
        "none", one_of("none", "gru", "lstm"), "a recurrent layer before both networks")
    memory_size: int = _option(
        "network", Role.POLICY,
        64, whole(1, 8192), "its units")
    actor_keys: tuple[str, ...] | None = _option(
        "network", Role.POLICY,
        None, several(kinds.KEY, 10_000),
        "the parts of a Dict or Tuple observation that the actor sees, such as image or arm.angle "
        "(default: all)")
    critic_keys: tuple[str, ...] | None = _option(
        "network", Role.POLICY,
        None, several(kinds.KEY, 10_000), "those that the critic sees (default: all)")
    engine: str = _option(
        "network", Role.LEARNER | Role.CHOSEN | Role.STEERS_AUTO | Role.RESUMABLE,
        "auto", one_of("auto", "torch", "compiled"),
        "what does the networks' arithmetic; auto is compiled for plain MLPs on the CPU")
    device: str = _option(
        "network", Role.LEARNER | Role.CHOSEN | Role.STEERS_AUTO | Role.RESUMABLE,
        "auto",
        matching(r"auto|cpu|cuda(:\d{1,2})?", "auto, cpu, cuda or cuda:N", "{auto,cpu,cuda}"),
        "where the networks run; auto takes what is faster for the job, and says why")
    cuda_graphs: bool = _option(
        "network", Role.LEARNER | Role.RESUMABLE,
        False, SWITCH, "record acting and updating as CUDA graphs")

    seed: int = _option(
        "run", Role.POLICY | Role.LEARNER,
        0, whole(0, 2**32 - 1), "seeds the weights, the actions and the envs")
    num_seeds: int | None = _option(
        "run", Role.NONE,
        None, whole(1, 10_000),
        "train this many seeds, from --seed up, each on one core (default: a single run)")
    cores: int = _option(
        "run", Role.LEARNER | Role.RESUMABLE,
        0, whole(1, 4096), "CPU cores to use (default: all that this process may use)")
    run_dir: str | None = _option(
        "run", Role.RESUMABLE | Role.UNSTORED,
        None, kinds.PATH, "a new or empty folder for the run (default: a new one in runs/)")
    resume: str | bool = _option(
        "run", Role.RESUMABLE | Role.UNSTORED,
        False, kinds.RUN_OR_SWITCH,
        "go on from a run's last checkpoint; without RUN_DIR, start --run-dir or go on with it")
    init_from: str | None = _option(
        "run", Role.NONE,
        None, kinds.PATH, "start a new run from the policy of this one (default: new weights)")
    config: str | None = _option(
        "run", Role.RESUMABLE | Role.UNSTORED,
        None, kinds.FILE, "a TOML file of options, which flags override (default: none)")
    checkpoint_seconds: float = _option(
        "run", Role.RESUMABLE,
        60.0, number(0), "the time between checkpoints; 0 makes one after every update")
    rank_timeout: float = _option(
        "run", Role.RESUMABLE,
        600.0, number(1, 10**6), "seconds to wait for a silent rank under torchrun")
    preset: bool = _option(
        "run", Role.RESUMABLE,
        True, SWITCH, "use the options that vecpg keeps for this env, if it has any")
    report_steps: int = _option(
        "run", Role.RESUMABLE,
        0, whole(1, 10**15),
        "env steps between reports (default: 1% of the run, and at most 20,000)")
    tensorboard: bool = _option(
        "run", Role.RESUMABLE,
        False, SWITCH, "also log to TensorBoard, in the run's folder")
    curves: bool = _option(
        "run", Role.RESUMABLE | Role.UNSTORED,
        True, SWITCH, "draw curves.png at the end")
    quiet: bool = _option(
        "run", Role.RESUMABLE | Role.UNSTORED,
        False, SWITCH, "print no progress")

    eval_episodes: int = _option(
        "evaluation", Role.RESUMABLE,
        20, whole(0, 10**6), "episodes in an evaluation")
    eval_every: int | None = _option(
        "evaluation", Role.RESUMABLE,
        None, whole(1, 10**15),
        "also evaluate every so many env steps, and keep the best policy (default: never, or 50 "
        "times a run with --target-return)")
    target_return: float | None = _option(
        "evaluation", Role.RESUMABLE,
        None, number(-1e30),
        "stop once such an evaluation reaches this (default: never)")
    eval_seed: int | None = _option(
        "evaluation", Role.RESUMABLE,
        None, whole(0, 2**32 - 1), "seeds the episodes (default: as --seed)")
    eval_env_id: str | None = _option(
        "evaluation", Role.RESUMABLE,
        None, _ID, "a separate env to evaluate on (default: the one in training)")
    eval_env_kwargs: dict[str, object] = _option(
        "evaluation", Role.RESUMABLE,
        {}, kinds.KEYWORDS, "constructor arguments that differ in evaluation")
    eval_wrappers: tuple[kinds.Wrapper, ...] | None = _option(
        "evaluation", Role.RESUMABLE,
        None, several(kinds.WRAPPER, 64),
        "wrappers in evaluation, in place of --wrappers; give the flag alone for none (default: as "
        "in training)")
    eval_max_episode_steps: int | None = _option(
        "evaluation", Role.RESUMABLE,
        None, _STEPS, "the time limit in evaluation (default: as in training)")
    # fmt: on

    # These are no options, but say how the options came about.
    origins: Mapping[str, Origin] = field(default_factory=dict)
    device_reason: str | None = None  # why `auto` took the device

    @classmethod
    def from_settings(cls, settings: Settings) -> Config:
        """Takes the values as they are, and fills in none."""
        chosen = options_with(Role.CHOSEN)
        by_auto = {name: Origin.AUTO for name in chosen if settings.get(name, "auto") == "auto"}
        return cls(**settings, origins=settings.origins | by_auto)

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.algo]

    @property
    def auto_sampling(self) -> bool:
        """Whether vecpg chose the sampling path, and so may overrule it."""
        names = "vectorization", "num_workers"
        return all(self.origins.get(name) is Origin.AUTO for name in names)

    @property
    def has_process_per_env(self) -> bool:
        """Whether the user asked for that, as some simulators need."""
        has_worker_per_env = self.num_workers == self.num_envs and not self.auto_sampling
        return has_worker_per_env or self.vectorization == "async"

    def in_effect(self) -> Settings:
        """The options that reproduce this run."""
        unused = options_with(Role.UNSTORED)
        unused |= {name for name in OPTIONS if self.algo not in algorithms_taking(name)}
        if self.optimizer == "natural":
            unused.add("learning_rate")
        if self.whole_episodes:
            unused.add("num_steps")
        if self.memory == "none":
            unused |= {"memory_size", "memory_steps"}
        unused |= {name for name in OPTIONS if getattr(self, name) is None}
        values = {name: getattr(self, name) for name in OPTIONS if name not in unused}
        return Settings(values, self.origins)


OPTIONS: dict[str, Option] = {
    entry.name: entry.metadata["option"] for entry in fields(Config) if entry.metadata
}


def options_with(role: Role) -> set[str]:
    return {name for name, option in OPTIONS.items() if role in option.roles}


LEARNER_OPTIONS, POLICY_OPTIONS = options_with(Role.LEARNER), options_with(Role.POLICY)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(options: Mapping[str, object]) -> str:
    """The options as they would be typed on a command line."""

    def typed(name: str, value: object) -> str:
        if isinstance(value, bool):
            return flag(name if value else f"no_{name}")
        values = value if isinstance(value, tuple | list) else [value]
        return " ".join([flag(name), *map(str, values)])

    return " ".join(typed(name, value) for name, value in options.items())


def check_option(name: str, value: object) -> Any:
    """Return `value` as the option holds it, or raise an error that says what the option takes."""
    if name not in OPTIONS:
        raise InputError(f"there is no option {name!r}{suggestion(name)}")
    return OPTIONS[name].kind.check(flag(name), value)


def check_options(options: Mapping[str, object]) -> Settings:
    """Check each option by itself. None stands for the default, and is left out."""
    if isinstance(options, Settings):
        return options
    options = dict(options)
    if "no_preset" in options:  # the flag's own spelling
        options["preset"] = not check_option("preset", options.pop("no_preset"))
    given = [name for name in options if options[name] is not None or name not in OPTIONS]
    return Settings({name: check_option(name, options[name]) for name in given})


def suggestion(name: str) -> str:
    """The end of a message about an unknown option: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name, sorted(OPTIONS), n=1)
    return f"; did you mean {flag(nearest[0])} ({nearest[0]} in Python)?" if nearest else ""
