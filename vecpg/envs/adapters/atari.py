"""ale-py's games with the standard preprocessing, and with their raw scores as rewards."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecpg.envs.interface import GymEnv, GymReset

_FRAME_SKIP = 4
_STACKED_FRAMES = 4


def is_atari(spec: object) -> bool:
    return getattr(spec, "namespace", None) == "ALE"


def vector_kwargs(kwargs: dict[str, Any], limit: int | None, cores: int) -> dict[str, object]:
    """Arguments for ale-py's vector env. The learner clips rewards, so the env reports scores."""
    defaults = {"reward_clipping": False, "num_threads": cores, "autoreset_mode": "SameStep"}
    if limit:
        defaults["max_num_frames_per_episode"] = limit * kwargs.get("frameskip", _FRAME_SKIP)
    return defaults | kwargs


def time_limit(spec: EnvSpec) -> int:
    return int(spec.kwargs["max_num_frames_per_episode"] // spec.kwargs["frameskip"])


def make_single(spec: EnvSpec, kwargs: dict[str, object], limit: int | None) -> GymEnv:
    """One env with the same observations as those of ale-py's vector env."""
    every_frame: dict[str, Any] = kwargs | {"frameskip": 1}  # the preprocessing skips frames
    env = gym.make(spec, **every_frame)
    spec = replace(spec, kwargs=spec.kwargs | kwargs)
    env = gym.wrappers.AtariPreprocessing(env, frame_skip=spec.kwargs["frameskip"])
    env = _FireAtStart(env)
    env = gym.wrappers.FrameStackObservation(env, _STACKED_FRAMES, padding_type="zero")
    return gym.wrappers.TimeLimit(env, limit or time_limit(spec))


class _FireAtStart(gym.Wrapper[object, object, object, object]):
    """Presses FIRE after each reset, as some games do not start without it."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> GymReset:
        observation, info = self.env.reset(seed=seed, options=options)
        meanings = self.env.get_wrapper_attr("get_action_meanings")()
        if "FIRE" in meanings:
            observation, *_, info = self.env.step(meanings.index("FIRE"))
        return observation, info
