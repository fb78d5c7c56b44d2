"""`vecpg eval`: a stored run's policy on its env, as figures, in a window or as a video."""

import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym

from vecpg.config.options import Config
from vecpg.config.origins import Origin, Settings
from vecpg.config.toml_file import read_options, require_stored
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.policy.storage import load
from vecpg.runs.folder import stored_policy
from vecpg.runs.video import VideoRecorder
from vecpg.trainer.evaluation import evaluate

_KWARGS = {"env_kwargs", "eval_env_kwargs"}
_TIME_LIMITS = {"max_episode_steps", "eval_max_episode_steps"}


def play_back(
    folder: Path, given: Settings, *, best: bool, sample: bool, render: bool, video: str | None
) -> str:
    """Evaluate a run with `given` over its options, and return the line with the result."""
    is_watched = render or bool(video)
    if is_watched:
        given = Settings({"eval_episodes": 1}, Origin.DEFAULT).overridden_by(given)
    run = _config(folder, given)
    policy, source = load(stored_policy(folder, best)), EnvSource.for_evaluation(None, run)
    seed = run.seed if "seed" in given or run.eval_seed is None else run.eval_seed
    native = run.vectorization == "native" and not (run.eval_env_id or source.wrappers)
    with ExitStack() as stack:
        evaluation = evaluate(
            policy,
            stack.enter_context(closing(_watched(source, video))) if is_watched else source,
            run.eval_episodes or Config.eval_episodes,
            seed=seed,
            sample=sample,
            max_episode_steps=source.max_episode_steps,
            num_envs=1 if run.has_process_per_env else run.num_envs,
            native=native,
            autoreset=run.autoreset if native else None,
        )
    saved = f"\nSaved to {video}" if video else ""
    return f"{source.name}: {evaluation.describe()}{saved}"


def _config(folder: Path, given: Settings) -> Config:
    if given.get("eval_episodes") == 0:
        raise InputError("--episodes must be at least 1")
    stored = read_options(folder.parent if folder.suffix == ".npz" else folder)
    stored_id = stored.get("eval_env_id") or stored.get("env_id")
    if "env_kwargs" in given:
        stored = stored.without(_KWARGS)
    if "wrappers" in given:
        stored = stored.without({"eval_wrappers"})
    if given.get("env_id", stored_id) != stored_id:
        stored = stored.without({"eval_env_id", "vectorization"})
        if stored_id:  # another env does not take this one's arguments
            stored = stored.without(_KWARGS | _TIME_LIMITS)
    eval_kwargs = stored.get("eval_env_kwargs", {}) | given.get("eval_env_kwargs", {})
    if stored.get("eval_env_id"):
        eval_kwargs = given.get("env_kwargs", {}) | eval_kwargs
    settings = stored.overridden_by(given | {"eval_env_kwargs": eval_kwargs})
    if "eval_wrappers" in settings:  # those of training are not needed
        settings = settings.without({"wrappers"})
    require_stored(settings)
    if not (stored_id or "env_id" in given):
        raise InputError(
            f"{folder} was trained on an env from Python, which a run does not store. "
            "Pass --env-id, or call vecpg.evaluate."
        )
    return Config.from_settings(settings)


def _watched(source: EnvSource, video: str | None) -> gym.Env[object, object]:
    """An env that records to `video`, or without one shows a window."""
    screens = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
    has_screen = sys.platform != "linux" or any(map(os.environ.get, screens))
    if not (video or has_screen):
        raise InputError("--render needs a display, and there is none. Use --video FILE.")
    if not has_screen:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ["SDL_VIDEODRIVER"] = "dummy"
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    mode = "rgb_array" if video else "human"
    try:
        env = replace(source, kwargs=source.kwargs | {"render_mode": mode}).make()
    except InputError as error:
        if "render_mode" not in str(error):
            raise
        raise InputError(f"{source.name} cannot be watched: it takes no render_mode") from error
    return VideoRecorder(env, Path(video)) if video else env
