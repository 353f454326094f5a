"""Video files. The extra brings its own ffmpeg."""

import subprocess
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import import_extra

_SMALLEST_SIDE = 128  # a player blurs a tiny picture
_GIF_FILTER = "fps=10,scale='min(320,iw)':-2,split[a][b];[a]palettegen[colours];[b][colours]paletteuse"


def ffmpeg() -> Any:
    return import_extra("imageio_ffmpeg", "video", "Video")


class VideoWriter:
    """H.264, which every browser plays. The file appears once it is whole."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._partial, self._fps = path, path.with_name(f".{path.stem}.partial.mp4"), fps
        self._encoder: Generator[None, Any, None] | None = None

    def add(self, frame: np.ndarray) -> None:
        """[height, width] or [height, width, 1, 3 or 4]; bytes, or floats up to 1."""
        if frame.dtype.kind in "fb" and frame.max() <= 1:
            frame = frame * 255.0
        frame = np.atleast_3d(frame.clip(0, 255).astype(np.uint8))
        frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
        if (zoom := -(-_SMALLEST_SIDE // max(frame.shape[:2]))) > 1:
            frame = frame.repeat(zoom, 0).repeat(zoom, 1)
        if self._encoder is None:
            self._start(*(side + side % 2 for side in frame.shape[:2]))  # the format needs even sides
        frame = frame[: self._height, : self._width]
        missing = (0, self._height - frame.shape[0]), (0, self._width - frame.shape[1]), (0, 0)
        assert self._encoder is not None
        self._encoder.send(np.ascontiguousarray(np.pad(frame, missing, "edge")))

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()
            self._encoder = None
            self._partial.replace(self._path)

    def _start(self, height: int, width: int) -> None:
        self._height, self._width = height, width
        self._path.parent.mkdir(parents=True, exist_ok=True)
        options = ["-preset", "veryfast", "-threads", "1", "-movflags", "+faststart"]
        self._encoder = encoder = ffmpeg().write_frames(
            str(self._partial), (width, height), fps=self._fps, macro_block_size=2, output_params=options
        )
        encoder.send(None)


def as_gif(path: Path) -> bytes:
    """The first minute, small."""
    command = [ffmpeg().get_ffmpeg_exe(), "-v", "error", "-t", "60", "-i", str(path)]
    command += ["-vf", _GIF_FILTER, "-f", "gif", "-"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
