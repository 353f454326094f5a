"""What `env: sim.jl`, `env: {julia: ...}` and `env: {command: [...]}` mean: how to start the process that serves."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference
from steadyrl.core.settings import Settings
from steadyrl.core.validation import validate

_HERE = Path(__file__).parent
_PYTHON_SIDE = "steadyrl:serve.py"
_INCLUDE = re.compile(rb'include\(\s*"([^"$]+)"\s*\)')
_GET_JULIA = "Install it from https://julialang.org/install, or name it: env: {julia: sim.jl, executable: PATH}."


class _ProcessSettings(Settings):
    startup_timeout: float = Field(600.0, gt=0, description="Seconds to start the program and make its envs.")
    folder: str = Field(".", description="Where the program runs, and where its relative paths start.")


class JuliaSettings(_ProcessSettings):
    julia: str = Field(description="The file that defines the env.")
    project: str | None = Field(None, description="Julia's --project. Default: the file's folder, if it has one.")
    executable: str = Field("julia", description="The Julia program.")


class CommandSettings(_ProcessSettings):
    command: tuple[str | int | float, ...] = Field(description="The program and its arguments; no shell is used.")


@dataclass(frozen=True)
class Launch:
    """Stands where a factory does. Calling it starts nothing, since one process serves all of a worker's envs."""

    settings: JuliaSettings | CommandSettings
    file: Reference | None = None
    config: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, **env_settings: Any) -> Self:
        return replace(self, config=env_settings)

    @property
    def folder(self) -> Path:
        """Another machine may not have it."""
        return folder if (folder := Path(self.settings.folder)).is_dir() else Path.cwd()

    def command(self) -> list[str]:
        """For the machine that this runs on."""
        settings = self.settings
        if isinstance(settings, CommandSettings):
            program, *arguments = (str(_HERE / "serve.py" if it == _PYTHON_SIDE else it) for it in settings.command)
            remedy = "Write the program and each argument as an item of its own; no shell is used."
            return [self._program("env.command", program, remedy), *arguments]
        assert self.file is not None
        path = self.file.on_disk()
        project = path.parent if path.with_name("Project.toml").is_file() else None
        if settings.project is not None:
            is_named = settings.project.startswith("@")
            project = Path(settings.project) if is_named else self.folder / Path(settings.project).expanduser()
            if not is_named and not project.exists():
                raise SettingError("env.project", f"is {settings.project}, but there is no {project}.")
        julia = self._program("env", settings.executable, _GET_JULIA)
        options = ["--startup-file=no", "--color=no", *([f"--project={project}"] if project else [])]
        return [julia, *options, str(_HERE / "serve.jl"), str(path)]

    def _program(self, key: str, name: str, remedy: str) -> str:
        path = Path(name).expanduser()
        if found := shutil.which(name if path.name == name else self.folder / path):
            return str(found)
        raise SettingError(key, f"needs the program {name!r}, which is not on the path. {remedy}")


def is_foreign(env: Any) -> bool:
    return isinstance(env, Mapping) or (isinstance(env, str) and env.endswith(".jl"))


def find_launch(env: str | Mapping[str, Any], folder: Path) -> tuple[Launch, Reference | dict[str, Any]]:
    """Also returns how a run's config names it."""
    if isinstance(env, str):
        file = _julia_file("env", env, folder)
        return Launch(JuliaSettings(julia=env, folder=str(Path(str(file.path)).parent)), file), file
    if ("julia" in env) == ("command" in env):
        raise SettingError("env", "must have either julia: FILE.jl or command: [PROGRAM, ARGUMENT, ...].")
    settings: Any = validate(JuliaSettings if "julia" in env else CommandSettings, env, "env")
    settings = settings.model_copy(update={"folder": str((folder / Path(settings.folder).expanduser()).resolve())})
    if isinstance(settings, JuliaSettings):
        file = _julia_file("env.julia", settings.julia, folder)
        return Launch(settings, file), dict(settings) | {"julia": file}
    if not settings.command:
        raise SettingError("env.command", "is empty. Give the program and its arguments.")
    return Launch(settings), dict(settings)


def _julia_file(key: str, name: str, folder: Path) -> Reference:
    """With what it includes from its own folder, and the project beside it."""
    path = (folder / Path(name).expanduser()).resolve()
    if not path.is_file():
        raise SettingError(key, f"names the file {name}, but there is no {path}. Paths start from {folder}.")
    files: dict[str, bytes] = {}
    waiting = [path, path.with_name("Project.toml"), path.with_name("Manifest.toml")]
    while waiting:
        file = waiting.pop().resolve()
        own = file.is_file() and file.is_relative_to(path.parent) and file.relative_to(path.parent).as_posix()
        if own and own not in files:
            files[own] = file.read_bytes()
            waiting += [file.parent / included.decode(errors="replace") for included in _INCLUDE.findall(files[own])]
    return Reference.of_files(key, path, "", files)
