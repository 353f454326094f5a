"""An env of any kind that draws itself into a video or a window as it is played."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from steadyrl.core.errors import SettingError
from steadyrl.core.tensor_env import TensorEnv
from steadyrl.envs.source import EnvSource
from steadyrl.runs.videos import Screen

_DEFAULT_FPS = 30


@dataclass(frozen=True, kw_only=True)
class FilmedSource(EnvSource):
    """For a process of its own, since renderers take over signals and can crash."""

    original: EnvSource
    number: int  # its `env_index`
    screen: Callable[[float], Screen] | None  # made with the frame rate. With none, frames are only checked
    needs_display: bool

    def make(self, index: int) -> Any:
        _set_up_renderers(self.needs_display)
        try:
            env = replace(self.original, config={**self.config, "render_mode": "rgb_array"}).make(self.number)
        except TypeError as error:
            if "render_mode" not in str(error) and "takes no arguments" not in str(error):
                raise
            env = replace(self.original, config=self.config).make(self.number)
        if not hasattr(env, "step"):
            raise SettingError(
                "evaluation.video", "needs an env in Python, since one in another program sends no frames."
            )
        if not isinstance(env, TensorEnv):  # which has no state to draw, so its adapter asks to be watched
            self.watch(env, "reset", "step")
        return env

    def watch(self, env: Any, *methods: str) -> None:
        fps = (getattr(env, "metadata", None) or {}).get("render_fps") or _DEFAULT_FPS
        writer = self.screen(fps) if self.screen else None

        def film() -> None:
            frame = _frame(env)
            if writer:
                writer.add(frame)

        # Its methods are replaced, since a wrapper would have to know what kind of env it is.
        for name in methods:
            setattr(env, name, _followed_by(getattr(env, name), film))
        if writer:
            env.close = _followed_by(writer.close, getattr(env, "close", lambda: None))


def _followed_by(method: Callable[..., Any], after: Callable[[], Any]) -> Callable[..., Any]:
    def both(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        after()
        return result

    return both


def _frame(env: Any) -> np.ndarray:
    frame = None
    with contextlib.suppress(NotImplementedError):
        frame = env.render() if hasattr(env, "render") else None
    if isinstance(env, VectorEnv) and frame is not None:
        frame = frame[0]
    shape = np.shape(frame)  # type: ignore[arg-type]
    if len(shape) != 2 and not (len(shape) == 3 and shape[2] in (1, 3, 4)):
        got = f"an array of shape {shape}" if shape else "no picture"
        remedy = "Have it return [height, width, 3] bytes when the env is made with render_mode='rgb_array'."
        raise SettingError("evaluation.video", f"needs frames, but the env's render() gives {got}. {remedy}")
    return np.asarray(frame)


def _set_up_renderers(needs_display: bool) -> None:
    if not needs_display:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
