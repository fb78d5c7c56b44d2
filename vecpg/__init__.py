"""A vectorized policy-gradient trainer that is exact at timeouts."""

from importlib import import_module
from typing import TYPE_CHECKING

from vecpg.errors import DivergenceError, EnvError, InputError, RankError, StorageError, VecpgError

if TYPE_CHECKING:
    from vecpg import returns, wrappers
    from vecpg.algorithms.learner import Learner
    from vecpg.commands.sweep import sweep
    from vecpg.commands.train import train
    from vecpg.envs.compiled import CompiledEnv
    from vecpg.policy.policy import Policy
    from vecpg.policy.storage import load, save
    from vecpg.rollout.buffer import RolloutBuffer
    from vecpg.rollout.collector import Collector
    from vecpg.rollout.device_buffer import DeviceBuffer
    from vecpg.runs.export import export
    from vecpg.runs.plotting.comparison import plot
    from vecpg.trainer.evaluation import Evaluation, evaluate
    from vecpg.trainer.report import Report
    from vecpg.trainer.trainer import Trainer

__version__ = "0.2.0.dev0"
__all__ = [
    "Collector",
    "CompiledEnv",
    "DeviceBuffer",
    "DivergenceError",
    "EnvError",
    "Evaluation",
    "InputError",
    "Learner",
    "Policy",
    "RankError",
    "Report",
    "RolloutBuffer",
    "StorageError",
    "Trainer",
    "VecpgError",
    "evaluate",
    "export",
    "load",
    "plot",
    "returns",
    "save",
    "sweep",
    "train",
    "wrappers",
]

# Imported on first use: workers, --help and option errors should not wait for torch.
_MODULES = {
    "Collector": "rollout.collector",
    "CompiledEnv": "envs.compiled",
    "DeviceBuffer": "rollout.device_buffer",
    "Evaluation": "trainer.evaluation",
    "Learner": "algorithms.learner",
    "Policy": "policy.policy",
    "Report": "trainer.report",
    "RolloutBuffer": "rollout.buffer",
    "Trainer": "trainer.trainer",
    "evaluate": "trainer.evaluation",
    "export": "runs.export",
    "load": "policy.storage",
    "plot": "runs.plotting.comparison",
    "save": "policy.storage",
    "sweep": "commands.sweep",
    "train": "commands.train",
}


def _import(name: str) -> object:
    if name in ("returns", "wrappers"):
        return import_module(f"vecpg.{name}")
    if name in _MODULES:
        return getattr(import_module(f"vecpg.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vecpg' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any misspelled name
    __getattr__ = _import


def __dir__() -> list[str]:
    return __all__
