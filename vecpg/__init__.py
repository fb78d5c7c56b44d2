"""A vectorized policy-gradient trainer that is exact at timeouts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vecpg.errors import DivergenceError, EnvError, InputError, RankError, StorageError, VecpgError

if TYPE_CHECKING:
    from vecpg import returns
    from vecpg.envs.compiled import CompiledEnv
    from vecpg.evaluation import Evaluation, evaluate
    from vecpg.learning.learner import Learner
    from vecpg.policy.policy import Policy
    from vecpg.policy.storage import load, save
    from vecpg.rollout.buffer import RolloutBuffer
    from vecpg.rollout.collector import Collector
    from vecpg.runs.comparison import plot
    from vecpg.runs.exporting import export
    from vecpg.runs.report import Report
    from vecpg.sweeping import sweep
    from vecpg.trainer import Trainer
    from vecpg.training import train

__version__ = "0.2.0.dev0"
__all__ = [
    "Collector",
    "CompiledEnv",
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
]

# Imported on first use: workers, --help and option errors should not wait for torch.
_MODULES = {
    "Collector": "rollout.collector",
    "CompiledEnv": "envs.compiled",
    "Evaluation": "evaluation",
    "Learner": "learning.learner",
    "Policy": "policy.policy",
    "Report": "runs.report",
    "RolloutBuffer": "rollout.buffer",
    "Trainer": "trainer",
    "evaluate": "evaluation",
    "export": "runs.exporting",
    "load": "policy.storage",
    "plot": "runs.comparison",
    "save": "policy.storage",
    "sweep": "sweeping",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name == "returns":
        return import_module("vecpg.returns")
    if name in _MODULES:
        return getattr(import_module(f"vecpg.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vecpg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
