"""An env's frames, streamed into an MP4 or a GIF."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.core import ActType, ObsType

from vecpg.errors import InputError, require_extra
from vecpg.system.files import reporting_write_errors

# A palette per frame, so that ffmpeg need not hold the whole video to make one.
_GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_FORMATS: dict[str, dict[str, object]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", _GIF_FILTER]},
}
_MAX_GIF_FPS = 50  # viewers slow a faster one to a crawl


class VideoRecorder(gym.Wrapper[ObsType, ActType, ObsType, ActType]):
    """Records each episode that is played. The file is complete after `close`."""

    def __init__(self, env: gym.Env[ObsType, ActType], path: Path) -> None:
        super().__init__(env)
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"--video must end in .mp4 or .gif; got {path}")
        require_extra("video", "--video", "imageio_ffmpeg")
        # ffmpeg would report an unwritable file only as a broken pipe.
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        self._path = path.absolute()
        self._is_new_episode = True
        self._writer: Generator[None, np.ndarray | None] | None = None

    def reset(self, **kwargs: Any) -> tuple[ObsType, dict[str, object]]:
        self._is_new_episode = True
        return self.env.reset(**kwargs)

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, dict[str, object]]:
        if self._is_new_episode:  # not in `reset`, which is also called after the last episode
            self._record_frame()
        result = self.env.step(action)
        self._is_new_episode = False
        self._record_frame()
        return result

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self.env.close()

    def _record_frame(self) -> None:
        frame = np.asarray(self.env.render())
        if frame.ndim != 3:
            raise InputError("--video needs an env whose render() gives an RGB array")
        with reporting_write_errors(self._path):
            if self._writer is None:
                height, width, _ = frame.shape
                self._writer = self._start_ffmpeg(width, height)
            self._writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))

    def _start_ffmpeg(self, width: int, height: int) -> Generator[None, np.ndarray | None]:
        import imageio_ffmpeg

        suffix = self._path.suffix.lower()
        fps = self.env.metadata.get("render_fps") or 30
        writer = imageio_ffmpeg.write_frames(
            str(self._path),
            (width, height),
            fps=min(fps, _MAX_GIF_FPS) if suffix == ".gif" else fps,
            macro_block_size=1,
            ffmpeg_log_level="error",
            **_FORMATS[suffix],
        )
        writer.send(None)  # starts the generator
        return writer
