"""The errors that vecpg raises on purpose. Each message names the cause and the remedy."""

from importlib.util import find_spec
from typing import NoReturn


class VecpgError(Exception):
    """The base of the errors below."""


class InputError(VecpgError, ValueError):
    """An option, env, argument or file that cannot be used."""


class EnvError(VecpgError, RuntimeError):
    """An env raised, died or returned something that cannot be learned from."""


class StorageError(VecpgError, OSError):
    """A file could not be written."""


class RankError(VecpgError, RuntimeError):
    """Another process of a torchrun job was lost."""


class DivergenceError(VecpgError, ArithmeticError):
    """A loss, the weights or the networks' outputs stopped being finite."""


def diverged(what: str) -> DivergenceError:
    return DivergenceError(
        f"training diverged: {what} became NaN or infinite. "
        "Lower --learning-rate and --critic-learning-rate."
    )


def no_action_allowed(index: int) -> EnvError:
    return EnvError(
        f"env {index} gave a mask that allows no action, in an episode that has not ended. "
        "Allow at least one option of each choice, or end the episode."
    )


def missing_final_observation(index: int) -> EnvError:
    return EnvError(
        f"env {index} was truncated, but its final observation is not in infos['final_obs']. "
        "Ask the env for it (in Isaac Lab, with cfg.compute_final_obs), or if it cannot give "
        "one, use --truncation last-value."
    )


def not_finite(index: int, what: str) -> EnvError:
    return EnvError(
        f"env {index} returned {what} that is NaN or infinite. "
        "Fix the env, or wrap it so that it returns finite numbers."
    )


def time_limit_exceeded(index: int, limit: int) -> EnvError:
    return EnvError(
        f"an episode of env {index} went on past the time limit of {limit} steps. "
        "Set --max-episode-steps to the limit that the env really has."
    )


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Check that the modules of an optional extra are installed, without importing them."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"{feature} needs the package {missing[0]}. Install vecpg with its `{extra}` extra; in "
            f'a clone, that is: pip install ".[{extra}]"'
        )


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that vecpg's processes handle it as they do Ctrl-C."""


def raise_terminated(*_: object) -> NoReturn:
    raise Terminated
