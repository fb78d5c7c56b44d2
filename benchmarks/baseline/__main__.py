"""The baseline's effect on the gradient estimate and on learning, and a race with the tutorial."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.baseline import figures, variance
from benchmarks.harness import in_parallel, print_machine, run_side, scratch_trainer
from benchmarks.sides.race import MAX_STEPS

STAGES = [2_000, 8_000, 16_000, 32_000, 100_000, 500_000]
ENVS = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1"]
STEPS = 1_000_000
# By name: vecpg's options, or None for the tutorial in plain torch on gymnasium's env.
RACERS = {
    figures.TUTORIAL: None,
    "vecpg, defaults, on the compiled twin": {},
    "vecpg, gymnasium's env in workers": {"vectorization": "workers"},
    "vecpg, gymnasium's env, sync": {"vectorization": "sync"},
    "vecpg, the tutorial's flags, on the compiled twin": {
        "num_envs": 1,
        "whole_episodes": True,
        "hidden_sizes": [128, 128],
        "activation": "relu",
        "learning_rate": 3e-4,
        "critic_learning_rate": 1e-4,
    },
}


def gradient_variance(quick: bool) -> Any:
    stages, seeds, rounds = (STAGES[:2], 2, 2) if quick else (STAGES, 10, 6)
    tasks = [(seed, stages, rounds) for seed in range(seeds)]
    return {"stages": stages, "seeds": in_parallel(variance.through_training, tasks)}


def learning_curve(env_id: str, options: dict[str, Any], steps: int) -> dict[str, Any]:
    with scratch_trainer(
        env_id, total_timesteps=steps, cores=1, report_steps=1, preset=False, **options
    ) as trainer:
        reports = [report for report in trainer if report.episodic_return is not None]
    points = [(report.steps, report.episodic_return) for report in reports]
    return {"env": env_id, **options, "points": points, "return": trainer.evaluation}


def learning_curves(quick: bool) -> Any:
    tasks = [
        (env_id, {**method, "seed": seed}, STEPS // (30 if quick else 1))
        for env_id in ENVS
        for method in figures.METHODS
        for seed in range(2 if quick else 10)
    ]
    return in_parallel(learning_curve, tasks)


def race(quick: bool) -> Any:
    """Run the racers in turn, one process at a time."""
    seeds, max_steps = (1, 3000) if quick else (3, MAX_STEPS)
    racers = dict(list(RACERS.items())[:2]) if quick else RACERS
    results: dict[str, list[Any]] = {name: [] for name in racers}
    for seed in range(seeds):
        for name, options in racers.items():
            results[name].append(run_side("race", seed, max_steps, options)["points"])
    return results


PARTS = {
    "variance": (gradient_variance, figures.show_variance),
    "learning": (learning_curves, figures.show_learning),
    "race": (race, figures.show_race),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baseline", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="only these")
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/baseline"), help="(default: %(default)s)"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="train nothing; use the results in --output"
    )
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    print_machine()
    for name in options.parts:
        measure, show = PARTS[name]
        file = options.output / f"{name}.json"
        if not options.redraw:
            file.write_text(json.dumps(measure(options.quick)))
        show(json.loads(file.read_text())).savefig(file.with_suffix(".png"), dpi=100)
    print(f"Saved to {options.output}")


if __name__ == "__main__":
    main()
