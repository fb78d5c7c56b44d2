"""ale-py's games with the standard preprocessing, and with their raw scores as rewards."""

from typing import Any

import gymnasium as gym

_FRAMES_PER_STEP = 4


def is_atari(spec: Any) -> bool:
    return getattr(spec, "namespace", None) == "ALE"


def vector_kwargs(kwargs: dict[str, Any], limit: int | None, cores: int) -> dict[str, Any]:
    """The learner clips the rewards, so that the scores can be reported."""
    own = {"reward_clipping": False, "num_threads": cores, "autoreset_mode": "SameStep"}
    if limit:
        own["max_num_frames_per_episode"] = limit * kwargs.get("frameskip", _FRAMES_PER_STEP)
    return own | kwargs


def time_limit(spec: Any) -> int:
    return int(spec.kwargs["max_num_frames_per_episode"] // spec.kwargs["frameskip"])


def make_single(spec: Any, kwargs: dict[str, Any], limit: int | None) -> gym.Env[Any, Any]:
    """One env that observes what those of ale-py's vector env do."""
    own = spec.kwargs | kwargs
    every_frame: dict[str, Any] = kwargs | {"frameskip": 1}
    env = gym.make(spec, **every_frame)
    env = gym.wrappers.AtariPreprocessing(env, frame_skip=own["frameskip"])
    env = gym.wrappers.FrameStackObservation(_FireAtStart(env), 4, padding_type="zero")
    steps = own["max_num_frames_per_episode"] // own["frameskip"]
    return gym.wrappers.TimeLimit(env, limit or steps)


class _FireAtStart(gym.Wrapper[Any, Any, Any, Any]):
    """Some games wait for the button."""

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        meanings = self.env.get_wrapper_attr("get_action_meanings")()
        if "FIRE" in meanings:
            observation, *_, info = self.env.step(meanings.index("FIRE"))
        return observation, info
