"""The command line: `vecpg train`, `eval`, `plot`, `export` and `sweep`."""

import argparse
import gc
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import vecpg
from vecpg.config.algorithms import ALGORITHMS, algorithms_taking
from vecpg.config.kinds import SWITCH, literal
from vecpg.config.options import OPTIONS, check_options, flag, suggestion
from vecpg.errors import InputError, Terminated, VecpgError, raise_terminated
from vecpg.runs.folder import stored_policy
from vecpg.system import forking
from vecpg.system.machine import GC_THRESHOLD
from vecpg.system.run_files import seed_folders
from vecpg.trainer.job import Job

# What `vecpg eval` can change, with its other spelling and its help.
_EVAL_OPTIONS = {
    "eval_episodes": ("--episodes", "episodes to play (default: as in the run; 1 to watch)"),
    "env_id": (None, "the env (default: the run's)"),
    "env_kwargs": (None, "constructor arguments, in place of the run's"),
    "eval_env_kwargs": (None, "constructor arguments, on top of the run's"),
    "wrappers": (None, "wrappers, in place of the run's"),
    "eval_max_episode_steps": ("--max-episode-steps", "the time limit (default: the run's)"),
    "seed": (None, "seeds the episodes (default: the run's)"),
}
_BEST = "take the best policy of the periodic evaluations, not the last"
_SWEEP_OPTIONS = {
    "trials": (
        "N",
        "trials in all, with those of an earlier start (default: 40 without --seconds)",
    ),
    "seconds": ("X", "time to search for (default: no limit)"),
    "seeds_per_trial": ("N", "runs that a trial's score is the mean of (default: 3)"),
    "final_seeds": ("N", "fresh seeds that the winner is trained on (default: 5)"),
    "storage": ("URL", "an Optuna database that machines share (default: a file in --run-dir)"),
}


def console(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run `main` as the whole of this process, and exit with its code."""
    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGTERM, raise_terminated)  # so that the policy is saved
    forking.is_command = True
    code = main(arguments)
    gc.freeze()  # nothing is gained by a last collection
    sys.exit(code)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 2 for bad input, 1 for a failed run, or the signal's."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            namespace, unknown = _parser().parse_known_args(arguments)
            if unknown:
                name = unknown[0].split("=")[0].lstrip("-").replace("-", "_")
                raise InputError(f"unknown argument {unknown[0]}{suggestion(name)}")
            options = vars(namespace)
            options.pop("command")(**options)
    except VecpgError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted", file=sys.stderr)
        return 143 if isinstance(interrupt, Terminated) else 130
    return 0


def _train(**options: object) -> None:
    job = Job.from_arguments(None, options)  # which checks the options before the slow imports
    if "num_seeds" in job.settings:
        from vecpg.commands.seeds import train_seeds

        train_seeds(job)
    else:
        from vecpg.trainer.loop import train_to_the_end

        train_to_the_end(job)


def _evaluate(
    folder: Path, best: bool, sample: bool, render: bool, video: str | None, **options: object
) -> None:
    from vecpg.commands.eval import play_back

    given, seeds = check_options(options), seed_folders(folder)
    if seeds and video:
        raise InputError(f"--video takes the folder of one seed, such as {seeds[0]}")
    for run in seeds or [folder]:
        line = play_back(run, given, best=best, sample=sample, render=render, video=video)
        print(f"{run.name}, {line}" if seeds else line, flush=True)


def _plot(folders: list[str], metric: str, x: str, output: str, csv: str | None) -> None:
    print(vecpg.plot(*folders, metric=metric, x=x, output=output, csv=csv))
    print("Saved to " + " and ".join(filter(None, [output, csv])))


def _export(folder: Path, output: str | None, best: bool) -> None:
    policy = vecpg.load(stored_policy(folder, best))
    default = folder if folder.is_dir() else folder.parent
    print(vecpg.export(policy, output or default))


def _sweep(**options: Any) -> None:
    vecpg.sweep(**options)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vecpg", description=vecpg.__doc__)
    parser.add_argument("--version", action="version", version=vecpg.__version__)
    commands = parser.add_subparsers(required=True, metavar="{train,eval,plot,export,sweep}")

    def command(
        name: str, function: Callable[..., None], text: str, usage: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, help=text, description=text, usage=f"vecpg {name} {usage}", allow_abbrev=False
        )
        subparser.set_defaults(command=function)
        return subparser

    _add_training_options(command("train", _train, "Train a policy.", "[options]"))

    evaluate = command("eval", _evaluate, "Evaluate a run's policy.", "RUN_DIR [options]")
    evaluate.add_argument("folder", type=Path, metavar="RUN_DIR", help="the run's folder")
    for name, (alias, text) in _EVAL_OPTIONS.items():
        _add_option(evaluate, name, alias, text)
    evaluate.add_argument("--best", action="store_true", help=_BEST)
    evaluate.add_argument("--sample", action="store_true", help="draw actions as training does")
    watch = evaluate.add_mutually_exclusive_group()
    watch.add_argument("--render", action="store_true", help="show the episodes in a window")
    watch.add_argument("--video", metavar="FILE", help="record them as MP4 or GIF")

    plot = command("plot", _plot, "Compare runs over their seeds.", "RUN_DIR... [options]")
    plot.add_argument("folders", nargs="+", metavar="RUN_DIR", help="a run, or a folder of runs")
    plot.add_argument(
        "--metric",
        default="episodic_return",
        help="a key of metrics.jsonl, or its last part (default: %(default)s)",
    )
    plot.add_argument(
        "--x", default="steps", choices=["steps", "seconds"], help="(default: %(default)s)"
    )
    plot.add_argument(
        "--output",
        default="plot.png",
        metavar="FILE",
        help="PNG, SVG or PDF (default: %(default)s)",
    )
    plot.add_argument("--csv", metavar="FILE", help="also write the curves' numbers")

    export = command("export", _export, "Write a run's policy as ONNX.", "RUN_DIR [options]")
    text = "the run's folder, or a policy file"
    export.add_argument("folder", type=Path, metavar="RUN_DIR", help=text)
    export.add_argument("--output", metavar="FILE", help="(default: policy.onnx in the run)")
    export.add_argument("--best", action="store_true", help=_BEST)

    text = "Search for the options that you do not give. With the same --run-dir, it goes on."
    sweep = command("sweep", _sweep, text, "[options]")
    for name, (metavar, text) in _SWEEP_OPTIONS.items():
        kind = str if metavar == "URL" else literal
        sweep.add_argument(
            flag(name), type=kind, metavar=metavar, default=argparse.SUPPRESS, help=text
        )
    _add_training_options(sweep, ("num_seeds", "resume", "tensorboard", "checkpoint_seconds"))
    return parser


def _add_training_options(parser: argparse.ArgumentParser, left_out: Sequence[str] = ()) -> None:
    groups = {}
    for name, option in OPTIONS.items():
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        if name not in left_out:
            _add_option(groups[option.group], name, None, _help(name))


def _add_option(
    parser: argparse._ActionsContainer, name: str, alias: str | None, text: str
) -> None:
    kind = OPTIONS[name].kind
    settings = {"action": argparse.BooleanOptionalAction} if kind is SWITCH else kind.argparse
    flags = [alias, flag(name)] if alias else [flag(name)]
    text = text.replace("%", "%%")
    parser.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=text, **settings)


def _help(name: str) -> str:
    """The option's help, with the algorithms that take it and its default under each."""
    option, algos = OPTIONS[name], algorithms_taking(name)
    text = option.help
    if len(algos) < len(ALGORITHMS):
        text = f"{' and '.join(algos)} only: {text}"
    if "(default" in text or option.default == {} or option.default is False:
        return text
    defaults = {}
    for algo in algos:
        recipes = ALGORITHMS[algo].recipes
        recipe = (
            recipes["adam"] if name == "learning_rate" else recipes.get("natural", recipes["adam"])
        )
        defaults[algo] = _shown(recipe.defaults.get(name, option.default))
    if len(set(defaults.values())) == 1:
        return f"{text} (default: {defaults[algos[0]]})"
    return f"{text} (default: {', '.join(f'{algo} {value}' for algo, value in defaults.items())})"


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "on" if value is True else str(value)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from tqdm import tqdm

    tqdm.write(f"warning: {message}", file=sys.stderr)
