"""Every option, once: its default, its check and its help."""

import difflib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from vecpg.config.algorithms import ALGORITHMS, Algorithm
from vecpg.config.kinds import (
    FILE,
    KEY,
    KEYWORDS,
    PATH,
    RUN_OR_SWITCH,
    SWITCH,
    WRAPPER,
    Kind,
    matching,
    number,
    one_of,
    several,
    whole,
)
from vecpg.errors import InputError

TRUNCATIONS = ("bootstrap", "finite-horizon", "terminal", "last-value")
AUTORESETS = ("same-step", "next-step", "disabled")
MAX_ENVS = 1 << 20
NOT_STORED = {"run_dir", "resume", "config", "quiet", "curves"}  # they concern one command
NOT_FLAGS = {"auto_sampling"}  # vecpg records them in a run's config.toml

_STEPS = whole(1, 10**9)
_RATE = number(0, 10, above=True)
_ID = matching(r"(\w[\w.]*:)?[\w./-]+", "an id such as CartPole-v1", "ID")
_SIZES = several(whole(1, 16384), 64)


def _option(group: str, default: Any, kind: Kind, text: str, algos: tuple[str, ...] = ()) -> Any:
    """An option; with `algos`, one that the other algorithms have no use for."""
    metadata = {"group": group, "kind": kind, "help": text, "algos": algos or tuple(ALGORITHMS)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Config:
    """The options of a run. `defaults.resolve` makes one, and fills in those that are 0 here."""

    env_id: str | None = _option(
        "env", None, _ID,
        "a gymnasium id, or module:Name-v0 to import the module first (default: CartPole-v1)")
    env_kwargs: dict[str, Any] = _option(
        "env", {}, KEYWORDS, "arguments for the env's constructor")
    max_episode_steps: int | None = _option(
        "env", None, _STEPS, "the time limit (default: the env's own)")
    wrappers: tuple[Any, ...] = _option(
        "env", (), several(WRAPPER, 64),
        "wrappers around each env, innermost first, as module:Class or 'module:Class(size=4)' "
        "(default: none)")
    timeout_key: str | None = _option(
        "env", None, KEY,
        "the key of infos that marks a timeout in an env with one flag (default: is_timeout, "
        "time_outs or TimeLimit.truncated)")
    action_masks: bool = _option(
        "env", True, SWITCH, "apply the env's action masks, if it gives any")
    num_envs: int = _option(
        "env", 16, whole(1, MAX_ENVS), "envs that are stepped together; under torchrun, per rank")
    vectorization: str = _option(
        "env", "auto", one_of("auto", "sync", "async", "native", "workers", "compiled"),
        "how the envs are stepped; auto takes the fastest way that is valid")
    autoreset: str | None = _option(
        "env", None, one_of(*AUTORESETS),
        "the mode that sync and async envs are built in (default: same-step), or the mode of a "
        "vector env that states none")
    num_workers: int | None = _option(
        "env", None, whole(0, 256),
        "worker processes (default: one per core); more help when an env's steps mostly wait, "
        "and 0 runs a worker's loop in this process")
    auto_sampling: bool = _option(
        "env", False, SWITCH,
        "whether auto chose the three options above, so that it may overrule them")

    algo: str = _option(
        "algorithm", "reinforce", one_of(*ALGORITHMS), "the algorithm")
    truncation: str = _option(
        "algorithm", "bootstrap", one_of(*TRUNCATIONS),
        "what follows a timeout: the final observation's value; nothing, with the time left "
        "observed; nothing; or the previous observation's value")
    total_timesteps: int = _option(
        "algorithm", 0, whole(1, 10**15),
        "env steps to train for (default: 1,000,000, and more for very large rollouts)")
    num_steps: int = _option(
        "algorithm", 0, _STEPS, "steps per env in a rollout (default: fewer with more envs)")
    whole_episodes: bool = _option(
        "algorithm", False, SWITCH,
        "play one full episode per env for each update; needs a time limit", ("reinforce",))
    gamma: float = _option(
        "algorithm", 0.99, number(0, 1), "the discount")
    gae_lambda: float = _option(
        "algorithm", 1.0, number(0, 1), "how far advantages look past the next value",
        ("a2c", "ppo"))
    baseline: str = _option(
        "algorithm", "value", one_of("value", "none"),
        "what is subtracted from returns; with none the critic only bootstraps", ("reinforce",))
    learning_rate: float = _option(
        "algorithm", 3e-3, _RATE, "the actor's Adam step size")
    critic_learning_rate: float = _option(
        "algorithm", 3e-3, _RATE, "the critic's Adam step size")
    anneal_lr: bool = _option(
        "algorithm", True, SWITCH, "lower both step sizes linearly to 0 over the run")
    update_epochs: int = _option(
        "algorithm", 1, whole(1, 1000), "passes over each rollout", ("ppo",))
    num_minibatches: int = _option(
        "algorithm", 1, _STEPS, "gradient steps per pass (default: by the rollout's size)",
        ("ppo",))
    critic_minibatches: int = _option(
        "algorithm", 0, _STEPS,
        "the critic's gradient steps in its one pass over a rollout (default: by its size)",
        ("reinforce", "a2c"))
    clip_coef: float = _option(
        "algorithm", 0.2, number(0, above=True), "how far a probability ratio may leave 1",
        ("ppo",))
    ent_coef: float = _option(
        "algorithm", 0.0, number(0), "the weight of the entropy bonus")
    max_grad_norm: float = _option(
        "algorithm", 0.5, number(0, above=True), "the limit on each network's gradient norm")
    clip_rewards: bool = _option(
        "algorithm", False, SWITCH,
        "learn from rewards clipped to [-1, 1], and report the raw ones (default: for ALE games)")
    memory_steps: int = _option(
        "algorithm", 32, _STEPS, "steps that gradients flow back through the memory")
    norm_obs: bool = _option(
        "algorithm", True, SWITCH, "standardise Box observations by running statistics")
    norm_reward: bool = _option(
        "algorithm", True, SWITCH,
        "fit the critic to standardised returns; its values stay in the env's units")
    norm_adv: bool = _option(
        "algorithm", True, SWITCH, "standardise each rollout's advantages")

    hidden_sizes: tuple[int, ...] = _option(
        "network", (64, 64), _SIZES, "units in each hidden layer")
    critic_hidden_sizes: tuple[int, ...] | None = _option(
        "network", None, _SIZES, "the same for the critic (default: as --hidden-sizes)")
    activation: str = _option(
        "network", "tanh", one_of("tanh", "relu"), "the hidden layers' activation")
    initial_std: float = _option(
        "network", 1.0, number(0, 100, above=True),
        "the first standard deviation of continuous actions, where the bounds are -1 and 1 "
        "(default: 1, and 0.5 for ppo)")
    memory: str = _option(
        "network", "none", one_of("none", "gru", "lstm"), "a recurrent layer before both networks")
    memory_size: int = _option(
        "network", 64, whole(1, 8192), "its units")
    actor_keys: tuple[str, ...] | None = _option(
        "network", None, several(KEY, 10_000),
        "the parts of a Dict or Tuple observation that the actor sees, such as image or arm.angle "
        "(default: all)")
    critic_keys: tuple[str, ...] | None = _option(
        "network", None, several(KEY, 10_000), "those that the critic sees (default: all)")
    engine: str = _option(
        "network", "auto", one_of("auto", "torch", "compiled"),
        "what does the networks' arithmetic; auto is compiled for plain MLPs on the CPU")
    device: str = _option(
        "network", "auto",
        matching(r"auto|cpu|cuda(:\d{1,2})?", "auto, cpu, cuda or cuda:N", "{auto,cpu,cuda}"),
        "where the networks run; auto takes what is faster for the job, and says why")
    cuda_graphs: bool = _option(
        "network", False, SWITCH, "record acting and updating as CUDA graphs")

    seed: int = _option(
        "run", 0, whole(0, 2**32 - 1), "seeds the weights, the actions and the envs")
    num_seeds: int | None = _option(
        "run", None, whole(1, 10_000),
        "train this many seeds, from --seed up, each on one core (default: a single run)")
    cores: int = _option(
        "run", 0, whole(1, 4096), "CPU cores to use (default: all that this process may use)")
    run_dir: str | None = _option(
        "run", None, PATH, "a new or empty folder for the run (default: a new one in runs/)")
    resume: str | bool = _option(
        "run", False, RUN_OR_SWITCH,
        "go on from a run's last checkpoint; without RUN_DIR, start --run-dir or go on with it")
    init_from: str | None = _option(
        "run", None, PATH, "start a new run from the policy of this one (default: new weights)")
    config: str | None = _option(
        "run", None, FILE, "a TOML file of options, which flags override (default: none)")
    checkpoint_seconds: float = _option(
        "run", 60.0, number(0), "the time between checkpoints; 0 makes one after every update")
    rank_timeout: float = _option(
        "run", 600.0, number(1, 10**6), "seconds to wait for a silent rank under torchrun")
    preset: bool = _option(
        "run", True, SWITCH, "use the options that vecpg keeps for this env, if it has any")
    report_steps: int = _option(
        "run", 0, whole(1, 10**15),
        "env steps between reports (default: 1% of the run, and at most 20,000)")
    tensorboard: bool = _option(
        "run", False, SWITCH, "also log to TensorBoard, in the run's folder")
    curves: bool = _option(
        "run", True, SWITCH, "draw curves.png at the end")
    quiet: bool = _option(
        "run", False, SWITCH, "print no progress")

    eval_episodes: int = _option(
        "evaluation", 20, whole(0, 10**6), "episodes in an evaluation")
    eval_every: int | None = _option(
        "evaluation", None, whole(1, 10**15),
        "also evaluate every so many env steps, and keep the best policy (default: never, or 50 "
        "times a run with --target-return)")
    target_return: float | None = _option(
        "evaluation", None, number(-1e30),
        "stop once such an evaluation reaches this (default: never)")
    eval_seed: int | None = _option(
        "evaluation", None, whole(0, 2**32 - 1), "seeds the episodes (default: as --seed)")
    eval_env_id: str | None = _option(
        "evaluation", None, _ID, "a separate env to evaluate on (default: the one in training)")
    eval_env_kwargs: dict[str, Any] = _option(
        "evaluation", {}, KEYWORDS, "constructor arguments that differ in evaluation")
    eval_wrappers: tuple[Any, ...] | None = _option(
        "evaluation", None, several(WRAPPER, 64),
        "wrappers in evaluation, in place of --wrappers; give the flag alone for none (default: as "
        "in training)")
    eval_max_episode_steps: int | None = _option(
        "evaluation", None, _STEPS, "the time limit in evaluation (default: as in training)")

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.algo]

    @property
    def has_process_per_env(self) -> bool:
        """By the user's choice, as some simulators need."""
        has_own_worker = self.num_workers == self.num_envs and not self.auto_sampling
        return has_own_worker or self.vectorization == "async"

    def in_effect(self) -> dict[str, Any]:
        """The options that reproduce this run."""
        unused = NOT_STORED | ({"num_steps"} if self.whole_episodes else set())
        unused |= {"memory_size", "memory_steps"} if self.memory == "none" else set()
        return {
            name: getattr(self, name)
            for name, option in OPTIONS.items()
            if self.algo in option.metadata["algos"]
            and name not in unused
            and getattr(self, name) is not None
        }
# fmt: on


OPTIONS: dict[str, Field[Any]] = {option.name: option for option in fields(Config)}
# A rollout's shape is among these because the default minibatches follow from it.
LEARNER_OPTIONS = {"num_envs", "engine", "device", "cuda_graphs", "seed", "cores"} | {
    name for name, option in OPTIONS.items() if option.metadata["group"] == "algorithm"
} - {"whole_episodes"}

POLICY_OPTIONS = {"seed"} | {
    name for name, option in OPTIONS.items() if option.metadata["group"] == "network"
} - {"engine", "device", "cuda_graphs"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(options: Mapping[str, Any]) -> str:
    """As they would be typed."""

    def typed(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return flag(name if value else f"no_{name}")
        values = value if isinstance(value, tuple | list) else [value]
        return " ".join([flag(name), *map(str, values)])

    return " ".join(typed(*option) for option in options.items())


def check_option(name: str, value: Any) -> Any:
    """`value` as option `name` holds it, or an error that says what the option takes."""
    if name not in OPTIONS:
        raise InputError(f"there is no option {name!r}{suggestion(name)}")
    kind = OPTIONS[name].metadata["kind"]
    if not kind.accepts(value):
        raise InputError(f"{flag(name)} must be {kind.expected}; got {value!r}")
    return kind.convert(value)


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check each option by itself. None stands for the default."""
    options = dict(options)
    if "no_preset" in options:  # the flag's own spelling
        options["preset"] = not check_option("preset", options.pop("no_preset"))
    return {
        name: check_option(name, value)
        for name, value in options.items()
        if value is not None or name not in OPTIONS
    }


def suggestion(name: str) -> str:
    nearest = difflib.get_close_matches(name, sorted(OPTIONS.keys() - NOT_FLAGS), n=1)
    return f"; did you mean {flag(nearest[0])} ({nearest[0]} in Python)?" if nearest else ""
