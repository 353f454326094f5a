"""What a stretch of a run starts from: a new config, a resume's overrides, or a repeated command."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.edits import Edits, given_keys
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.resuming import read_stored, resumed
from steadyrl.config.stored_code import code_in
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.trust import StoredCode, remember


@dataclass(frozen=True)
class Start:
    config: Config
    out: RunFolder | Path | None  # an open run to go on with, or the place for a new one
    given_keys: list[str] | None = None  # of the user's config, unless the run's own is all there is
    live_overrides: Mapping[str, Any] = field(default_factory=dict)
    edits: Edits | None = None
    asked: frozenset[str] = frozenset()  # the keys of the overrides

    @classmethod
    def new(cls, config: Config, out: str | os.PathLike[str] | None) -> "Start":
        if out is not None:
            RunFolder.check_free(out)
        return cls(config, None if out is None else Path(out), given_keys(config))

    @classmethod
    def resumed(cls, run: str | os.PathLike[str], overrides: Mapping[str, Any], trust_code: bool) -> "Start":
        with _opened(run) as folder:
            config, live = resumed(read_stored(folder, trust_code), asked := by_path(overrides))
            return cls(config, folder, None, live, asked=frozenset(asked))

    @classmethod
    def repeated(cls, given: Config, out: str | os.PathLike[str]) -> "Start":
        if not RunFolder.holds_run(out):
            return cls.new(given, out)
        with _opened(out) as folder:
            if not folder.config_path.exists():  # it was killed as it began
                return cls(given, folder, given_keys(given))
            remember(_code_of(given), folder.path)
            edits = Edits(given, read_stored(folder, given._document.trusted), folder.read_given_keys())
            config, live = resumed(edits.stored, asked := edits.overrides())
            return cls(config, folder, given_keys(given), live, edits, frozenset(asked))

    def live_changes(self, resolved: ResolvedConfig) -> Mapping[str, Any]:
        """What is to be set at the checkpoint's step."""
        return self.edits.live_changes(resolved, self.live_overrides) if self.edits else self.live_overrides


def _code_of(config: Config) -> Iterator[StoredCode]:
    """A command is named as the run has it, with its folder's whole path."""
    data, env = config._document.data, config._source.named
    return code_in(data | ({"env": env} if isinstance(env, Mapping) else {}), config._document.folder)


@contextmanager
def _opened(run: str | os.PathLike[str]) -> Iterator[RunFolder]:
    """It stays locked, unless something fails."""
    folder = RunFolder.open(run, write=True)
    try:
        yield folder
    except BaseException:
        folder.close()
        raise
