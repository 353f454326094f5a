"""Atari games with the standard preprocessing (Mnih et al., 2015), straight from the emulator.

An episode is a whole game and rewards are the game's own. Frames are single: the actor and replay stack them.
All randomness, sticky actions too, is drawn here: a seed needs no reload of the ROM, and a state restores exactly.
"""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from steadyrl.core.errors import SettingError, import_extra

_NOOP, _FIRE = 0, 1


def has_standard_preprocessing(spec: EnvSpec) -> bool:
    """An id that asks for other observations or actions, or has wrappers of its own, is made as it is registered."""
    given = spec.kwargs
    is_other = given.get("obs_type") == "ram" or given.get("continuous") or given.get("sound_obs")
    is_game = str(spec.entry_point) in ("ale_py.env:AtariEnv", "ale_py:AtariEnv") and "game" in given
    return is_game and not is_other and not spec.additional_wrappers


def make_atari(
    env: str | EnvSpec,
    /,
    *,
    frame_size: int = 84,
    frame_skip: int | None = None,
    noop_max: int = 30,
    fire_to_start: bool = True,
    repeat_action_probability: float | None = None,
    full_action_space: bool | None = None,
    mode: int | None = None,
    difficulty: int | None = None,
    render_mode: str | None = None,
) -> "Atari":
    """An argument that is None is as registered. But ale-py's own ids, and any that skips no frames, skip 4."""
    env_id = env if isinstance(env, str) else env.id
    ale_py = import_extra("ale_py", "atari", env_id)
    given = {"repeat_action_probability": repeat_action_probability, "full_action_space": full_action_space}
    given |= {"mode": mode, "difficulty": difficulty}
    registered = (gymnasium.spec(env) if isinstance(env, str) else env).kwargs
    settings = registered | {key: value for key, value in given.items() if value is not None}
    sticky, skip = settings.get("repeat_action_probability", 0.25), registered.get("frameskip", 1)
    _check("frame_size", frame_size, 8, 160)
    if frame_skip is not None:
        _check("frame_skip", frame_skip, 1, 60)
    is_stock = env_id.rpartition("-v")[0].lower() == registered["game"].replace("_", "")
    skip = frame_skip or (4 if skip == 1 or is_stock else skip)
    skips = range(skip, skip + 1) if isinstance(skip, int) else range(*skip)
    _check("noop_max", noop_max, 0, 1000)
    _check("repeat_action_probability", sticky, 0.0, 1.0)

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", 0)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("max_num_frames_per_episode", registered.get("max_num_frames_per_episode") or 0)
    ale.loadROM(ale_py.roms.get_rom_path(registered["game"]))
    variants = [("mode", ale.getAvailableModes(), ale.setMode)]
    variants.append(("difficulty", ale.getAvailableDifficulties(), ale.setDifficulty))
    for key, available, choose in variants:
        if (value := settings.get(key)) is not None:
            if not isinstance(value, int) or value not in available:
                raise SettingError(f"env_config.{key}", f"is {value!r}, but {env_id} has only {list(available)}.")
            choose(value)
    ale.reset_game()
    actions = list(ale.getLegalActionSet() if settings.get("full_action_space") else ale.getMinimalActionSet())
    fires = fire_to_start and ale_py.Action.FIRE in ale.getMinimalActionSet()
    return Atari(ale, actions, frame_size, skips, noop_max, fires, sticky, render_mode)


class Atari(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        ale: Any,
        actions: list[Any],
        size: int,
        skips: range,
        noop_max: int,
        fires: bool,
        sticky: float,
        render_mode: str | None,
    ) -> None:
        self._resize = _Resizer(ale.getScreenDims(), size)
        self._ale, self._start = ale, ale.cloneState(include_rng=True)
        self._buttons = {int(button.value): button for button in ale.getLegalActionSet()}
        self._actions = [int(button.value) for button in actions]
        self._skips, self._noop_max, self._fires, self._sticky = skips, noop_max, fires, sticky
        self._skip = skips[-1]
        self._screens = np.zeros((2, *ale.getScreenDims()), np.uint8)
        self._held = _NOOP
        ale.act(self._buttons[_NOOP])  # an emulator that has yet to run restores some games differently
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(actions))
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._ale.restoreState(self._start)
        self._held = _NOOP
        # A restored emulator still shows its old screen, so it always runs for two frames.
        self._play(_NOOP, 2 + int(self.np_random.integers(max(1, self._noop_max - 1))))
        if self._fires:
            self._play(_FIRE, self._skip)
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        ale = self._ale
        lives = ale.lives()
        skip = self._skip if len(self._skips) == 1 else int(self.np_random.choice(self._skips))
        reward = self._play(self._actions[action], skip)
        if self._fires and 0 < ale.lives() < lives:
            reward += self._play(_FIRE, self._skip)
        return self._observation(), float(reward), ale.game_over(with_truncation=False), ale.game_truncated(), {}

    def render(self) -> Any:
        return self._ale.getScreenRGB()

    def get_state(self) -> dict[str, Any]:
        emulator = self._ale.cloneState(include_rng=False).serialize()
        return {"emulator": emulator, "held": self._held, "generator": self.np_random.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self._ale.restoreState(type(self._start)(state["emulator"]))
        self._held, self.np_random.bit_generator.state = state["held"], state["generator"]

    def _play(self, action: int, frames: int) -> int:
        """Keeps the last two screens, since many games draw a sprite on only every other one."""
        ale, reward = self._ale, 0
        for left in reversed(range(frames)):
            if not self._sticky or self.np_random.random() >= self._sticky:
                self._held = action
            reward += ale.act(self._buttons[self._held])
            if left < 2:
                ale.getScreenGrayscale(self._screens[left])
        return reward

    def _observation(self) -> np.ndarray:
        last, earlier = self._screens[0], self._screens[1]
        return self._resize(np.maximum(last, earlier) if self._skip > 1 else last.copy())


class _Resizer:
    """Resizes screens by area, and only where they differ from the one before, since most of a screen stands still.

    A strip is a run of the screen's rows that becomes whole rows of the frame, so that it can be resized alone.
    """

    def __init__(self, screen_shape: tuple[int, int], size: int) -> None:
        self._cv2 = import_extra("cv2", "atari", "Atari")
        height, width = screen_shape
        strips = math.gcd(height, size)
        if size // strips > 2:  # OpenCV may then round a row's weights differently in another place
            strips = 1
        self._width, self._size = width, size
        self._screen = np.zeros((strips, height // strips * width), np.uint8)
        self._frame = np.zeros((strips, size // strips, size), np.uint8)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        """Keeps `screen`, which must not be written to again."""
        before, self._screen = self._screen, screen.reshape(self._screen.shape)
        (changed,) = (self._screen != before).any(axis=1).nonzero()
        if len(changed):
            rows = self._screen.take(changed, axis=0).reshape(-1, self._width)
            shape = self._size, len(changed) * self._frame.shape[1]
            resized = self._cv2.resize(rows, shape, interpolation=self._cv2.INTER_AREA)
            self._frame[changed] = resized.reshape(len(changed), -1, self._size)
        return self._frame.reshape(self._size, self._size).copy()


def _check(key: str, value: Any, least: float, most: float) -> None:
    whole = isinstance(least, int)
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise SettingError(f"env_config.{key}", f"is {value!r}. Make it {kind} from {least:g} to {most:g}.")
