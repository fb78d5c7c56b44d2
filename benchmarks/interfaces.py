"""How long each command and public function takes, on small and on large inputs."""

import json
import statistics
import tempfile
import timeit
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import vecpg
from benchmarks.harness import print_header, print_machine, print_row, run_python
from vecpg.runs.folder import read_metrics
from vecpg.system.run_files import METRICS_FILE

QUIET = {"quiet": True, "curves": False, "eval_episodes": 0}


class Wide(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (10_000,)), gym.spaces.Discrete(2)
    table = np.random.default_rng(0).normal(size=(64, 10_000)).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.table[0], {}

    def step(self, action: Any) -> Any:
        row = self.np_random.integers(64)
        return self.table[row], float(action == row % 2), row == 0, False, {}


def seconds(function: Callable[[], Any], calls: int = 1) -> float:
    return statistics.median(timeit.repeat(function, number=calls, repeat=3)) / calls


def show(what: str, ours: float, theirs: float | None = None) -> None:
    def shown(value: float) -> str:
        scale, unit = next(
            own for own in [(1, "s"), (1e3, "ms"), (1e6, "µs")] if value * own[0] >= 1
        )
        return f"{value * scale:.3g} {unit}"

    print_row(what, shown(ours), *((shown(theirs), f"{theirs / ours:.1f}") if theirs else "--"))


def functions() -> None:
    policy = vecpg.load(vecpg.train(run_dir="run", **QUIET).run_dir)
    model, rng = PPO("MlpPolicy", "CartPole-v1", device="cpu"), np.random.default_rng(0)
    for what, shape, calls in [("one observation", 4, 2000), ("100,000", (100_000, 4), 2)]:
        seen = rng.normal(size=shape).astype(np.float32)
        ours, theirs = partial(policy.act, seen), partial(model.predict, seen, deterministic=True)
        show(f"`policy.act` on {what}", seconds(ours, calls), seconds(theirs, calls))
    show("`policy.value` on one", seconds(partial(policy.value, seen[0]), 2000))
    model.save("model")
    show("`vecpg.load`", seconds(partial(vecpg.load, "run")), seconds(partial(PPO.load, "model")))
    swinging = vecpg.train("Pendulum-v1", total_timesteps=1, **QUIET)
    model = PPO("MlpPolicy", envs := make_vec_env("Pendulum-v1", 25), device="cpu")
    ours = seconds(partial(vecpg.evaluate, swinging, "Pendulum-v1", 100))
    show(
        "`vecpg.evaluate`, 100 Pendulum episodes",
        ours,
        seconds(partial(evaluate_policy, model, envs, 100)),
    )


def networks() -> None:
    cases = [("8 layers of 48", "CartPole-v1", [48] * 8), ("1000x1000", "CartPole-v1", [1000] * 2)]
    for what, env, sizes in [*cases, ("10,000 features", Wide, [64, 64])]:
        options = {
            "algo": "ppo",
            "hidden_sizes": sizes,
            "total_timesteps": 4096,
            "update_epochs": 4,
        }
        trainer = vecpg.Trainer(env, **options, **QUIET)
        own = {
            "n_steps": 128,
            "batch_size": 256,
            "n_epochs": 4,
            "policy_kwargs": {"net_arch": sizes},
        }
        model = PPO("MlpPolicy", make_vec_env(env, 16), device="cpu", **own)
        theirs = timeit.timeit(partial(model.learn, 4096), number=1)
        show(f"4,096 PPO steps, {what}", list(trainer)[-1].seconds, theirs)


def commands() -> None:
    run = Path("run").absolute()
    for command in ("train --help", "eval RUN", "export RUN", "plot RUN", "plot RUN "):
        if command.endswith(" "):
            line = read_metrics(run)[-1]
            lines = (json.dumps(line | {"steps": step}) + "\n" for step in range(200_000))
            (run / METRICS_FILE).write_text("".join(lines))
        arguments = [str(run) if own == "RUN" else own for own in command.split()]
        label = f"`vecpg {command.split(' RUN')[0]}`{', 200,000 reports' * command.endswith(' ')}"
        show(label, seconds(partial(run_python, ["-m", "vecpg", *arguments])))


def main() -> None:
    print_machine()
    print_header("what", "vecpg", "Stable-Baselines3", "ratio")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        functions()
        networks()
        commands()


if __name__ == "__main__":
    main()
