"""The envs of the learning benchmark, and the returns to reach on them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.learning import maze, scheduling, stock


class Task(NamedTuple):
    env_id: str
    steps: int
    mark: float | Callable[[], float] | None = None  # a return, or a function that computes it
    episodes: int = 100  # of the evaluation; more where chance would hide a gap of 1%
    options: Mapping[str, Any] = {}  # only what the env needs in order to run at all

    @property
    def name(self) -> str:
        return self.env_id.rpartition(":")[2]

    @property
    def mark_return(self) -> float | None:
        return self.mark() if callable(self.mark) else self.mark


FIRST_SEED = 100  # tuning used seeds below 40
_HERE = "benchmarks.learning"

SUITES = {
    # The defaults were tuned on the first two suites.
    "control": [
        Task("HalfCheetah-v4", 1_000_000, 6500),
        Task("Hopper-v4", 1_000_000, 3400),
        Task("Walker2d-v4", 1_000_000, 4500),
        Task("Ant-v4", 1_000_000, 5000),
        Task("Humanoid-v4", 1_000_000, 3600),
        Task("InvertedDoublePendulum-v4", 300_000, 9100),
        Task("InvertedDoublePendulum-v4", 1_000_000, 9100),
        Task("Reacher-v4", 300_000, -4.2),
        Task("LunarLander-v3", 1_000_000, 250),
        Task("LunarLanderContinuous-v3", 1_000_000, 250),
        Task("Pendulum-v1", 200_000, -165),
        Task(f"{_HERE}.stock:Stock-v0", 1_000_000, stock.best_rule_return, 500),
        Task(f"{_HERE}.stock:StockContinuous-v0", 1_000_000, stock.best_rule_return, 500),
    ],
    "classic": [
        Task("CartPole-v1", 100_000, 500),
        Task("Acrobot-v1", 1_000_000, -75),
        Task("MountainCar-v0", 1_000_000, -110),
        Task("MountainCarContinuous-v0", 100_000, 90),
        Task("FrozenLake8x8-v1", 1_000_000, 0.85, 1000),
        Task("Taxi-v4", 500_000, 7, 1000),
    ],
    # No default was chosen on these.
    "held-out": [
        Task(f"{_HERE}.scheduling:Scheduling-v0", 1_000_000, scheduling.optimal_return, 5000),
        Task(f"{_HERE}.maze:Maze-v0", 1_000_000, maze.optimal_return, 1000),
        Task(
            f"{_HERE}.minatar:MinAtar/Breakout-v1", 1_000_000, options={"max_episode_steps": 5000}
        ),
        Task("MiniGrid-DoorKey-6x6-v0", 300_000, options={"actor_keys": ["image", "direction"]}),
        Task("gymnasium_robotics:PointMaze_UMaze-v3", 500_000),
        Task("Pusher-v5", 500_000),
        Task("InvertedPendulum-v5", 100_000),
        Task("Swimmer-v5", 500_000),
        Task("BipedalWalker-v3", 1_000_000),
    ],
}

METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "reinforce": {"algo": "reinforce"},
    "ppo": {"algo": "ppo"},
    "ppo-0.1.0": {
        "algo": "ppo",
        "learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "num_steps": 128,
        "update_epochs": 10,
        "hidden_sizes": [64, 64],
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "initial_std": 0.5,
        "min_std": 0.0,
        "ent_coef": 0.0,
    },
}
