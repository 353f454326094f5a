"""Where an env's frames go: a video file, or a window. The extra brings its own ffmpeg."""

import os
import subprocess
from collections.abc import Generator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from steadyrl.core.errors import InputError, import_extra

_SMALLEST_SIDE = 128  # a player blurs a tiny picture
_SMALLEST_WINDOW = 400
_GIF_FILTER = "fps=10,scale='min(320,iw)':-2,split[a][b];[a]palettegen[colours];[b][colours]paletteuse"


def ffmpeg() -> Any:
    return import_extra("imageio_ffmpeg", "video", "Video")


def check_video_name(path: str | os.PathLike[str] | None) -> None:
    if path is not None and Path(path).suffix.lower() != ".mp4":
        raise InputError(f"A video is an MP4 file, so {path} must end in .mp4.")


class Screen(Protocol):
    def add(self, frame: np.ndarray) -> None:
        """[height, width] or [height, width, 1, 3 or 4]; bytes, or floats up to 1."""

    def close(self) -> None: ...


class VideoWriter:
    """H.264, which every browser plays. The file appears once it is whole."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._partial, self._fps = path, path.with_name(f".{path.stem}.partial.mp4"), fps
        self._encoder: Generator[None, Any, None] | None = None

    def add(self, frame: np.ndarray) -> None:
        frame = _as_rgb(frame, _SMALLEST_SIDE)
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


class WindowClosed(InputError):
    """The user has seen enough. As an `InputError` it leaves the env's step, where any other would be a fault."""


class Window:
    """Shows frames at the env's own rate."""

    def __init__(self, title: str, fps: float) -> None:
        self._title, self._fps, self._pygame = title, fps, _pygame()
        self._clock, self._is_open = self._pygame.time.Clock(), False

    @staticmethod
    def has_display() -> bool:
        """Only SDL can tell: DISPLAY may name a server that is gone."""
        pygame = _pygame()
        try:
            pygame.display.init()
            return pygame.display.get_driver() not in ("dummy", "offscreen")
        except pygame.error:
            return False
        finally:
            pygame.display.quit()

    def add(self, frame: np.ndarray) -> None:
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(_as_rgb(frame, _SMALLEST_WINDOW).swapaxes(0, 1))
        if not self._is_open:
            pygame.display.set_mode(picture.get_size(), pygame.RESIZABLE)
            pygame.display.set_caption(self._title)
            self._is_open = True
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise WindowClosed
        screen = pygame.display.get_surface()
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.flip()
        self._clock.tick(self._fps)

    def close(self) -> None:
        self._pygame.display.quit()


def _pygame() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    return import_extra("pygame", "video", "Playing a policy")


def _as_rgb(frame: np.ndarray, smallest_side: int) -> np.ndarray:
    if frame.dtype.kind in "fb" and frame.max() <= 1:
        frame = frame * 255.0
    frame = np.atleast_3d(frame.clip(0, 255).astype(np.uint8))
    frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
    zoom = -(-smallest_side // max(frame.shape[:2]))
    return frame.repeat(zoom, 0).repeat(zoom, 1) if zoom > 1 else frame


def as_gif(path: Path) -> bytes:
    """The first minute, small."""
    command = [ffmpeg().get_ffmpeg_exe(), "-v", "error", "-t", "60", "-i", str(path)]
    command += ["-vf", _GIF_FILTER, "-f", "gif", "-"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
