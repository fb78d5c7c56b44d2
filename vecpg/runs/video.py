"""An env's frames, streamed into an MP4 or a GIF."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from vecpg.errors import InputError, require_extra
from vecpg.system.files import writing

# A palette per frame, so that ffmpeg need not hold the whole film to make one.
_GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", _GIF_FILTER]},
}
_MAX_GIF_FRAMES_PER_SECOND = 50  # viewers slow a faster one to a crawl


class Filming(gym.Wrapper[Any, Any, Any, Any]):
    """Films each episode that is played. The file is complete after `close`."""

    def __init__(self, env: gym.Env[Any, Any], path: Path) -> None:
        super().__init__(env)
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"--video must end in .mp4 or .gif; got {path}")
        require_extra("video", "--video", "imageio_ffmpeg")
        with writing(path):  # ffmpeg would only say that it cannot once its pipe breaks
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        self._path, self._is_new_episode = path.absolute(), True
        self._writer: Any = None

    def reset(self, **kwargs: Any) -> Any:
        self._is_new_episode = True
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self._is_new_episode:  # not at the reset, which also follows the last episode
            self._film()
        result, self._is_new_episode = self.env.step(action), False
        self._film()
        return result

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.env.close()

    def _film(self) -> None:
        frame: Any = self.env.render()
        if np.ndim(frame) != 3:
            raise InputError("--video needs an env whose render() gives an RGB array")
        with writing(self._path):
            self._writer = self._writer or self._start(frame.shape[1::-1])
            self._writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))

    def _start(self, size: tuple[int, int]) -> Any:
        import imageio_ffmpeg

        kind, rate = self._path.suffix.lower(), self.env.metadata.get("render_fps") or 30
        rate = min(rate, _MAX_GIF_FRAMES_PER_SECOND) if kind == ".gif" else rate
        own = {"fps": rate, "macro_block_size": 1, "ffmpeg_log_level": "error", **_FORMATS[kind]}
        writer = imageio_ffmpeg.write_frames(str(self._path), size, **own)
        writer.send(None)
        return writer
