"""How long each command and public function takes, on small and on large inputs.

vecpg and Stable-Baselines3 get the same env, network and work, and the same warm-up and timing.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import vecpg
from benchmarks.harness import (
    at_each_thread_count,
    print_header,
    print_machine,
    print_row,
    run_python,
    scratch_trainer,
    seconds_per_call,
)
from benchmarks.sides.with_vecpg import options_for
from benchmarks.workloads import Workload
from vecpg.runs.folder import read_metrics
from vecpg.system.run_files import METRICS_FILE

QUIET = {"quiet": True, "curves": False, "eval_episodes": 0}
EPISODES, EVALUATION_ENVS = 100, 25
MANY_REPORTS = 200_000

Job = Callable[[], object]
Jobs = Iterator[tuple[str, Job]]  # with their rows' names; each is valid until the next is taken


class WideEnv(gym.Env):
    """An env that costs almost nothing, and has 10,000 features."""

    observation_space = gym.spaces.Box(-9, 9, (10_000,))
    action_space = gym.spaces.Discrete(2)
    table = np.random.default_rng(0).normal(size=(64, 10_000)).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.table[0], {}

    def step(self, action: Any) -> Any:
        row = self.np_random.integers(64)
        return self.table[row], float(action == row % 2), row == 0, False, {}


gym.register("Wide-v0", WideEnv, disable_env_checker=True)  # it would object to the shared table

# Under "sync" vecpg steps gymnasium's own envs one by one, as SB3's DummyVecEnv does.
_CARTPOLE = Workload("CartPole-v1", (16, 128, 4, 8), "sync", 2, target=0, steps_to_learn=0)
# By row: the workload, and the hidden layers.
TRAINING = {
    "4,096 PPO steps on gymnasium's CartPole, 8 layers of 48": (_CARTPOLE, [48] * 8),
    "4,096 PPO steps on gymnasium's CartPole, 1000x1000": (_CARTPOLE, [1000, 1000]),
    "4,096 PPO steps on 10,000 features": (_CARTPOLE._replace(env_id="Wide-v0"), [64, 64]),
}
_rng = np.random.default_rng(0)
OBSERVATIONS = {
    "`policy.act` on one observation": _rng.standard_normal(4, np.float32),
    "`policy.act` on 100,000": _rng.standard_normal((100_000, 4), np.float32),
}
LOADING = "`vecpg.load`"
EVALUATION = f"`vecpg.evaluate`, {EPISODES} episodes of gymnasium's Pendulum"


def vecpg_jobs(run_dir: Path) -> Jobs:
    """`run_dir` holds a run on CartPole."""
    policy = vecpg.load(run_dir)
    for name, observations in OBSERVATIONS.items():
        yield name, partial(policy.act, observations)
    yield LOADING, partial(vecpg.load, run_dir)

    policy = vecpg.train("Pendulum-v1", total_timesteps=1, **QUIET)
    evaluate = partial(vecpg.evaluate, policy, "Pendulum-v1", EPISODES, num_envs=EVALUATION_ENVS)
    yield EVALUATION, evaluate

    for name, (workload, sizes) in TRAINING.items():
        options = options_for(workload)
        options |= {"hidden_sizes": sizes, "report_steps": workload.steps, "total_timesteps": 10**9}
        with scratch_trainer(workload.env_id, **options) as trainer:
            yield name, partial(next, iter(trainer))


def sb3_jobs() -> Jobs:
    """The same jobs under the same names."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    from benchmarks.sides.with_sb3 import make_envs, make_model

    model = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    for name, observations in OBSERVATIONS.items():
        yield name, partial(model.predict, observations, deterministic=True)
    model.save("model")
    yield LOADING, partial(PPO.load, "model", device="cpu")

    pendulum_model = PPO("MlpPolicy", "Pendulum-v1", device="cpu")

    def evaluate() -> None:
        with closing(make_vec_env("Pendulum-v1", EVALUATION_ENVS)) as envs:
            evaluate_policy(pendulum_model, envs, EPISODES)

    yield EVALUATION, evaluate

    for name, (workload, sizes) in TRAINING.items():
        learn = make_model(workload, make_envs(workload), net_arch=sizes).learn
        yield name, partial(learn, workload.steps, reset_num_timesteps=False)


def command_jobs(run_dir: Path) -> Jobs:
    """Whole processes. The last job replaces the run's log by a long one."""

    def command(*arguments: object) -> Job:
        return partial(run_python, ["-m", "vecpg", *map(str, arguments)])

    yield "`vecpg train --help`", command("train", "--help")
    yield "`vecpg eval`", command("eval", run_dir)
    yield "`vecpg export`", command("export", run_dir)
    reports = read_metrics(run_dir)
    yield f"`vecpg plot` of {len(reports)} reports", command("plot", run_dir)
    lines = (json.dumps(reports[-1] | {"steps": step}) + "\n" for step in range(MANY_REPORTS))
    (run_dir / METRICS_FILE).write_text("".join(lines))
    yield f"`vecpg plot` of {MANY_REPORTS:,} reports", command("plot", run_dir)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def main() -> None:
    print_machine()
    print_header("what", "vecpg", "Stable-Baselines3")
    measure = partial(seconds_per_call, repeats=3)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run_dir = Path(folder, "run")
        vecpg.train("CartPole-v1", run_dir=run_dir, **QUIET)
        for (name, vecpg_job), (_, sb3_job) in zip(vecpg_jobs(run_dir), sb3_jobs(), strict=True):
            sb3_seconds = min(at_each_thread_count(partial(measure, sb3_job)))
            print_row(name, duration(measure(vecpg_job)), duration(sb3_seconds))
        for name, job in command_jobs(run_dir):
            print_row(name, duration(measure(job)), "")


if __name__ == "__main__":
    main()
