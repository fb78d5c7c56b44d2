"""The throughput benchmark's workloads. Both sides of a comparison read the same one."""

from typing import Any, NamedTuple

# What each feature adds to vecpg's options. The peer's side does the same in its own way.
FEATURES: dict[str, dict[str, Any]] = {
    "": {},
    "masks": {},
    "tuple": {},
    "dict": {"actor_keys": ["image", "direction"]},
    "lstm": {"memory": "lstm", "wrappers": ["vecpg.wrappers:KeepFeatures(indices=[0, 2])"]},
    "images": {"hidden_sizes": []},
}


class Workload(NamedTuple):
    env_id: str
    shape: tuple[int, int, int, int]  # envs, steps, epochs, minibatches
    vectorization: str
    rollouts: int  # in a timed run
    target: float  # the aim for vecpg's rate over the peer's
    steps_to_learn: int  # in an untimed run which shows that this shape learns; 0 for none
    algo: str = "ppo"
    engine: str = "compiled"
    width: int = 64
    activation: str = "tanh"
    learning_rate: float = 1e-3
    gamma: float = 0.99
    feature: str = ""  # what is special about the env or the network: a key of FEATURES
    device: str = "cpu"

    @property
    def steps(self) -> int:
        return self.rollouts * self.shape[0] * self.shape[1]

    @property
    def label(self) -> str:
        envs, steps, epochs, minibatches = self.shape
        parts = [f"{self.env_id} {envs}x{steps}"]
        parts.append(f"{epochs}x{minibatches}" if self.algo == "ppo" else self.algo.upper())
        if self.width != 64:
            parts.append(f"{self.width}x{self.width}")
        if self.activation == "relu":
            parts.append("ReLU")
        if self.feature:
            parts.append(self.feature)
        elif self.engine == "torch":
            parts.append("torch engine")
        return ", ".join([*parts, self.vectorization])


_CART, _CHEETAH, _PENDULUM = "CartPole-v1", "HalfCheetah-v5", "Pendulum-v1"
_SHAPE = 16, 128, 10, 8  # PPO's default

# By suite: the peer, and the workloads.
SUITES = {
    "gymnasium": (
        "sb3",
        [
            Workload(_CART, (4, 128, 4, 4), "sync", 100, 6, 200_000),
            Workload(_CART, (64, 128, 4, 4), "sync", 32, 2.5, 500_000),
            Workload(_CART, (64, 128, 4, 4), "native", 32, 8, 500_000),
            Workload(_CART, (8, 5, 1, 1), "sync", 2000, 5, 300_000, algo="a2c"),
            Workload(_CHEETAH, (1, 2048, 10, 32), "sync", 8, 5, 300_000, learning_rate=3e-4),
            Workload(_CART, (4, 128, 4, 4), "sync", 100, 1.5, 100_000, engine="torch"),
        ],
    ),
    "workers": (
        "sb3",
        [
            Workload(_CART, (64, 128, 4, 4), "workers", 32, 4, 500_000),
            Workload("LunarLander-v3", (16, 128, 4, 4), "workers", 24, 6, 1_000_000),
            Workload(_CHEETAH, (16, 128, 10, 8), "workers", 24, 5, 500_000, learning_rate=3e-4),
            Workload(
                _CHEETAH, (16, 128, 10, 8), "workers", 12, 4, 500_000, width=256, learning_rate=3e-4
            ),
            Workload(
                "Hopper-v5", (16, 128, 10, 8), "workers", 16, 3.5, 300_000, learning_rate=3e-4
            ),
        ],
    ),
    "features": (
        "sb3",
        [
            Workload("Taxi-v4", _SHAPE, "auto", 32, 4, 300_000, feature="masks"),
            Workload("Blackjack-v1", _SHAPE, "auto", 32, 4, 100_000, feature="tuple"),
            Workload("FrozenLake-v1", _SHAPE, "auto", 32, 4, 300_000),
            Workload("MiniGrid-DoorKey-5x5-v0", _SHAPE, "auto", 32, 4, 150_000, feature="dict"),
            Workload(_CART, _SHAPE, "auto", 12, 3, 200_000, engine="torch", feature="lstm"),
            Workload(
                "ALE/Pong-v5", (8, 128, 4, 4), "auto", 4, 1.5, 0, engine="torch", feature="images"
            ),
        ],
    ),
    "compiled": (
        "rejax",
        [
            Workload(_CART, (4, 128, 4, 4), "compiled", 2048, 4, 1_000_000),
            Workload(_CART, (64, 128, 4, 4), "compiled", 128, 4, 1_000_000),
            Workload(_CART, (1024, 32, 4, 4), "compiled", 32, 4, 3_000_000),
            Workload(
                _PENDULUM, (256, 32, 4, 8), "compiled", 32, 1.4, 600_000, width=256, gamma=0.9
            ),
            Workload(
                _PENDULUM,
                (4, 1024, 2, 16),
                "compiled",
                400,
                7,
                1_000_000,
                activation="relu",
                gamma=0.9,
            ),
        ],
    ),
}
