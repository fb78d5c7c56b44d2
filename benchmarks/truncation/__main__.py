"""Compare the four treatments of timeouts, and the bug of bootstrapping from the reset observation.

Without --env-id it runs the built-in studies. Each leaves its trials as JSON, and a plot.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import vecpg
from benchmarks.harness import in_parallel
from benchmarks.truncation import figures
from benchmarks.truncation.studies import STUDIES, Study, on_env
from benchmarks.truncation.trials import TREATMENTS, run_trial
from vecpg.config.algorithms import ALGORITHMS
from vecpg.config.options import check_option


def run_study(study: Study, seeds: int, episodes: int) -> figures.Rows:
    trials = [
        (setting, algo, treatment, seed, episodes)
        for setting in study.settings
        for algo, treatment, seed in itertools.product(study.algos, TREATMENTS, range(seeds))
    ]
    return [
        {"label": setting.label, "algo": algo, "treatment": treatment, "seed": seed, **result}
        for (setting, algo, treatment, seed, _), result in zip(
            trials, in_parallel(run_trial, trials), strict=True
        )
    ]


def shortened(study: Study) -> Study:
    settings = [setting._replace(steps=setting.steps // 10) for setting in study.settings[:2]]
    return study._replace(settings=settings)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.truncation", description=__doc__)
    add = parser.add_argument
    add("--studies", nargs="+", choices=STUDIES, help="only these")
    add("--algos", nargs="+", choices=ALGORITHMS, help="(default: a2c and ppo; a2c on Hopper)")
    add("--seeds", type=int, help="(default: 10, or 2 with --quick)")
    add("--quick", action="store_true", help="a tenth of the steps, two settings each, no Hopper")
    add("--output", type=Path, default=Path("runs/truncation"), help="(default: %(default)s)")
    add("--redraw", action="store_true", help="train nothing; use the trials in --output")
    add = parser.add_argument_group("your own env").add_argument
    add("--env-id", help="as in vecpg train")
    add("--env-kwargs", nargs="+", default=[], metavar="KEY=VALUE")
    add("--limits", type=int, nargs="+", help="the time limits to train at")
    add("--eval-limit", type=int, help="(default: the largest of --limits)")
    add("--total-timesteps", type=int, help="for each run (default: 200,000)")
    options = parser.parse_args()
    needs_env_id = "env_kwargs", "limits", "eval_limit", "total_timesteps"
    if not options.env_id and any(getattr(options, name) for name in needs_env_id):
        parser.error("the options for your own env need --env-id")
    if options.env_id and (options.studies or not options.limits):
        parser.error("--env-id needs --limits, and takes the place of --studies")
    return options


def chosen_studies(options: argparse.Namespace) -> dict[str, Study]:
    """The studies to run, by the names of their files."""
    if options.studies:
        return {name: STUDIES[name] for name in options.studies}
    if not options.env_id:
        return {name: STUDIES[name] for name in STUDIES if not (options.quick and name == "hopper")}
    limits = sorted(set(options.limits))
    eval_limit = options.eval_limit or limits[-1]
    steps = options.total_timesteps or 200_000
    env_kwargs = check_option("env_kwargs", options.env_kwargs)
    name = options.env_id.replace("/", "_").replace(":", "_")
    return {name: on_env(options.env_id, limits, eval_limit, steps, env_kwargs=env_kwargs)}


def main(options: argparse.Namespace) -> None:
    studies = chosen_studies(options)
    seeds, episodes = (2, 2) if options.quick else (10, 20)
    seeds = check_option("num_seeds", seeds if options.seeds is None else options.seeds)

    options.output.mkdir(parents=True, exist_ok=True)
    for name, study in studies.items():
        if options.algos:
            study = study._replace(algos=list(dict.fromkeys(options.algos)))
        if options.quick:
            study = shortened(study)
        file = options.output / f"{name}.json"
        if not options.redraw:
            print(f"Running {name} ...", file=sys.stderr, flush=True)
            file.write_text(json.dumps(run_study(study, seeds, episodes)))
        rows = json.loads(file.read_text())
        figures.print_tables(study, rows)
        figures.draw(study, rows, options.output / f"{name}.png")
        if name == "two-goals":
            figures.draw_grid_policies(rows, options.output / "two-goals-policies.png")
    print(f"\nSaved to {options.output}")


if __name__ == "__main__":
    try:
        main(parse())
    except (vecpg.VecpgError, OSError) as error:
        sys.exit(f"error: {error}")
