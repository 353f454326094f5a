"""Trains one config with several seeds, side by side. Each is an ordinary run, in a process of its own."""

import functools
import numbers
import os
import shlex
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium
from rich.console import Console

from steadyrl.config.config import Config, ConfigSource, document_of, resource_overrides
from steadyrl.config.edits import Edits
from steadyrl.config.resuming import objects_in, read_stored, with_absolute_paths, with_code
from steadyrl.config.storing import holds_objects, plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, RunError, SteadyError
from steadyrl.core.secrets import Secrets
from steadyrl.core.signals import INTERRUPTED, JOB_SIGNALS, handled_by
from steadyrl.core.urls import refuse_url
from steadyrl.core.values import to_stored
from steadyrl.runs import listing, lock, tables
from steadyrl.runs.folder import RunFolder, fresh_path
from steadyrl.runs.seeds import MOST_SEEDS, SeedsFolder
from steadyrl.saved_run import SavedRuns
from steadyrl.workers import Pool, Worker, open_pool, usable_cpus

_TICK_SECONDS = 0.1
_STOP = ".stop"  # a file and not a signal, which a batch system may have sent to every process already


def train_seeds(
    config: ConfigSource,
    seeds: int | Iterable[int] = 5,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    parallel: int | None = None,
    workers: int | None = None,
    backend: str | None = None,
    trust_code: bool = False,
    verbose: bool | None = None,
) -> SavedRuns:
    """Trains `config` once for each seed, into `out/seed-N`, and returns the runs. Each has the bits it would alone.

    An interrupt saves every seed. One that fails does not stop the others: a `RunError` names it once they have ended.

    Args:
        config: A file, a recipe's or an env's name, a dict or a `Config`.
        seeds: A list, or a count that starts from the config's own seed.
        out: A folder on this machine. The default is a new one in `runs/`.
        resume: Goes on with the seeds that `out` holds, and adds those that it lacks.
        parallel: How many train at once. The default is as many as the cores allow.
        workers: For each seed, as for `Trainer`.
        backend: What those workers run on.
        trust_code: Lets the code run that someone else's run or opponent holds.
        verbose: Prints the progress, as it does by default in a notebook.
    """
    document = document_of(config).trusting(trust_code)
    checked = Config(document.overridden(resource_overrides(workers, backend), "the arguments"))
    if resume and out is None:
        raise InputError("To resume seeds or else start them, their folder must be known. Give --out.")
    if checked.listen is not None:
        raise InputError("Seeds cannot share the simulators that call in. Train each on its own, with seed=N.")
    folder = _folder(out or _fresh_path(checked), resume)
    folder.seeds = _with_added(folder.seeds, seeds, checked.seed)
    begun = [it for it in listing.find(folder.path)[0].runs if it.settings] if folder.holds_seeds(folder.path) else []
    edits, deleted = _edits(checked, begun)
    _refuse_uneven_change(begun, edits | deleted, folder.path)
    start = _Start(checked._document, edits, objects_in(checked), trust_code, _registered(checked.env))
    return _SideBySide(folder, start, parallel).train(verbose)


def resume_seeds(
    folder: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    seeds: int | Iterable[int] | None = None,
    parallel: int | None = None,
    workers: int | None = None,
    backend: str | None = None,
    trust_code: bool = False,
    verbose: bool | None = None,
) -> SavedRuns:
    """Goes on with every seed in `folder`, as `Trainer.resume` does with one, and starts those that had not begun.

    `overrides` are by dotted path, and reach every seed. `seeds` adds some: a list, or the number to have in all.
    The other arguments are those of `train_seeds`.
    """
    refuse_url(folder, "A folder of seeds")
    if not SeedsFolder.holds_seeds(path := Path(folder).expanduser()):
        RunFolder.open(folder)  # says what it is instead
        remedy = f"steadyrl train {shlex.quote(str(path / 'config.yaml'))} --seeds 5"
        raise InputError(f"{folder} is a single run. For several seeds of its config, use: {remedy}")
    own, asked = SeedsFolder.read(path), {**(overrides or {}), **resource_overrides(workers, backend)}
    if not (begun := [it for it in listing.find(path)[0].runs if (it.path / "config.yaml").exists()]):
        raise InputError(f"No seed in {folder} had begun. Repeat the command that started them, with --resume.")
    _refuse_uneven_change(begun, asked, folder)
    own.seeds = own.seeds if seeds is None else _with_added(own.seeds, seeds, 0)
    code = {key: it for key, it in asked.items() if holds_objects(it)}
    start = _Start(None, asked, code, trust_code, _registered(begun[0].settings.get("env")))
    return _SideBySide(own, start, parallel).train(verbose)


@dataclass(frozen=True)
class _Start:
    """What a seed's process is told."""

    document: Document | None  # None: its own config, with the overrides
    overrides: Mapping[str, Any]
    code: Mapping[str, Any]  # the Python objects, which no stored config has
    trust_code: bool
    registered: Mapping[str, Any]
    like: Path | None = None  # the seed whose config it takes, if it begins later than others
    changes: list[Any] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)


class _Seed:
    """Lives in a worker."""

    def __init__(self, seed: int, path: Path, start: _Start) -> None:
        self._seed, self._folder, self._start = seed, RunFolder(path), start

    def open(self) -> tuple[int, list[Any]]:
        """Returns the cores that it uses, and the mid-run changes that its config or its overrides have added."""
        from steadyrl.trainer import Trainer

        start, folder = self._start, self._folder
        warnings.formatwarning = lambda message, *_, **__: f"Warning: seed {self._seed}: {message}\n"
        warnings.filterwarnings("ignore", "There is nothing left to do")
        gymnasium.registry.update(start.registered)
        before = self._changes()
        if start.like:
            # Not that seed's own changes, which its callbacks may have made from its own results.
            like = RunFolder.open(start.like)
            own = like.read_config().overridden({"seed": self._seed, "changes": start.changes})
            document = with_code(own, start.code)
            self._trainer = Trainer(document, out=folder.path, resume=True, trust_code=start.trust_code)
            folder.write_given_keys(like.read_given_keys())
        elif start.document:
            self._trainer = Trainer(start.document.overridden({"seed": self._seed}), out=folder.path, resume=True)
        else:
            self._trainer = Trainer.resume(folder.path, start.overrides, trust_code=start.trust_code)
        session = self._trainer._session
        if session._time_limit:
            session._time_limit.count_from(start.began)
        resources, threads = session.resolved.settings.resources, int(session.resolved.settings.numerics.threads)
        cores = threads * resources.learners + resources.workers if resources.backend == "process" else threads
        return cores, [change for change in self._changes() if change not in before]

    def train(self) -> bool:
        """Whether it has reached a limit under `stop`."""
        threading.Thread(target=self._await_stop, daemon=True).start()
        try:
            with self._trainer:
                self._trainer.run()
        except SystemExit as error:
            if error.code != INTERRUPTED:
                raise
        return self._trainer.done

    def _await_stop(self) -> None:
        while True:
            if self._folder.path.with_name(_STOP).exists():
                self._trainer._session.interrupts.request()
            time.sleep(_TICK_SECONDS)

    def _changes(self) -> list[Any]:
        return self._folder.read_config().data.get("changes", []) if self._folder.config_path.exists() else []


class _SideBySide:
    """One seed opens before the others, so that a mistake is reported once, and before anything is written."""

    def __init__(self, folder: SeedsFolder, start: _Start, parallel: int | None) -> None:
        if parallel is not None and not (isinstance(parallel, numbers.Integral) and parallel > 0):
            raise InputError(f"parallel is {parallel!r}. Give a whole number from 1, or leave it out.")
        self._shown_path, folder = folder.path, replace(folder, path=folder.path.absolute())
        self._folder, self._start, self._parallel = folder, start, parallel
        self._begun = [seed for seed in folder.seeds if RunFolder(folder.path_of(seed)).config_path.exists()]
        self._is_resumed = bool(self._begun)
        self._waiting = deque([*filter(self._may_have_work, self._begun), *sorted({*folder.seeds} - {*self._begun})])
        if self._begun and not folder.is_written:  # made by hand, or by a verification
            folder.changes = RunFolder(folder.path_of(self._begun[0])).read_config().data.get("changes", [])
        self._opening: dict[Worker, int] = {}
        self._training: dict[Worker, int] = {}
        self._at_once = 0  # until a seed has opened
        self._errors: dict[int, SteadyError] = {}
        self._is_stopping = self._is_signalled = self._is_locked = False
        self._cleanup = ExitStack()

    def train(self, verbose: bool | None) -> SavedRuns:
        verbose = Console().is_jupyter if verbose is None else verbose
        with handled_by(self._note_signal, JOB_SIGNALS), self._cleanup as cleanup:
            if self._begun:
                self._lock()
            if self._waiting:
                pool = open_pool("process", preload=["steadyrl.trainer", __name__])
                show = cleanup.enter_context(tables.following(self._shown_path)) if verbose else lambda: None
                try:
                    while self._opening or self._training or (self._waiting and not self._is_stopping):
                        self._fill(pool)
                        for worker in pool.wait([*self._opening, *self._training], _TICK_SECONDS):
                            self._receive(worker)
                        if self._is_stopping and self._is_locked:
                            (self._folder.path / _STOP).touch()
                        show()
                finally:
                    for worker in (*self._opening, *self._training):
                        worker.kill()
        go_on = f"steadyrl resume {shlex.quote(str(self._shown_path))}"
        if self._is_stopping:
            where = f"The seeds are saved. Go on with: {go_on}" if self._begun else "No seed had begun."
            print(f"\nInterrupted. {where}", file=sys.stderr)
            raise KeyboardInterrupt if self._is_signalled else SystemExit(INTERRUPTED)
        if self._errors:
            seed, error = next(iter(self._errors.items()))
            failed = f"{len(self._errors)} of {len(self._folder.seeds)} seeds failed: {_listed(self._errors)}."
            again = go_on if self._begun else "repeat the command, with --resume"
            raise RunError(f"{failed} All that was trained is kept. To try again: {again}\nSeed {seed}: {error}")
        return SavedRuns(self._folder.path, self._start.code, self._start.trust_code)

    def _may_have_work(self, seed: int) -> bool:
        if self._start.document or self._start.overrides or seed in self._folder.pending:
            return True
        return listing.find(self._folder.path_of(seed))[0].status != "finished"

    def _fill(self, pool: Pool) -> None:
        while self._waiting and not self._is_stopping and len(self._opening | self._training) < max(1, self._at_once):
            seed, folder = self._waiting.popleft(), self._folder
            start = replace(self._start, overrides=folder.pending.get(seed, {}) | dict(self._start.overrides))
            if self._is_resumed and seed not in self._begun:
                like = min(self._begun, key=lambda it: (it in folder.pending, it in self._errors))
                start = replace(start, like=folder.path_of(like), changes=folder.changes)
            worker = pool.start(functools.partial(_Seed, seed, folder.path_of(seed), start), name="Its process")
            worker.submit("open")
            self._opening[worker] = seed

    def _receive(self, worker: Worker) -> None:
        is_opening = worker in self._opening
        seed = (self._opening if is_opening else self._training).pop(worker)
        try:
            answer = worker.result()
        except SteadyError as error:
            worker.kill()
            self._note_failure(seed, error)
            return
        if is_opening:
            self._note_open(seed, *answer)
            worker.submit("train")
            self._training[worker] = seed
        else:
            worker.kill()
            self._is_stopping |= not answer  # at its time limit, which is that of all

    def _note_open(self, seed: int, cores: int, changes: list[Any]) -> None:
        folder = self._folder
        if not self._at_once:
            self._at_once = self._parallel or max(1, usable_cpus() // cores)
            if seed in self._begun or not self._begun:
                folder.changes += [change for change in changes if change not in folder.changes]
            for other in self._begun if self._start.overrides else ():
                folder.pending[other] = folder.pending.get(other, {}) | _storable(self._start.overrides)
        self._begun += [seed] * (seed not in self._begun)
        folder.pending.pop(seed, None)
        folder.failures.pop(seed, None)
        self._record()

    def _note_failure(self, seed: int, error: SteadyError) -> None:
        self._errors[seed] = error
        if not self._at_once and all(isinstance(it, InputError) for it in self._errors.values()):
            if not any(other in self._begun for other in self._waiting):  # no seed takes this input
                raise next(iter(self._errors.values()))
        elif not self._is_signalled:  # the signal may have reached its simulator too
            secrets = Secrets(self._start.document.data if self._start.document else {}, self._start.overrides)
            reason = getattr(error, "summary", None) or str(error).partition("\n")[0]
            self._folder.note_failure(
                seed, RunFolder(self._folder.path_of(seed)).secrets().scrubbed(secrets.scrubbed(reason))
            )
            self._record()

    def _record(self) -> None:
        if not self._is_locked:
            self._lock()
        self._folder.write()

    def _lock(self) -> None:
        try:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._cleanup.callback(lock.WriterLock(self._folder.path).release)
        except OSError as error:
            raise InputError(f"{self._shown_path} cannot be written: {error.strerror}. Use another --out.") from None
        (self._folder.path / _STOP).unlink(missing_ok=True)
        self._cleanup.callback((self._folder.path / _STOP).unlink, missing_ok=True)
        self._is_locked = True

    def _note_signal(self, number: int, _frame: Any) -> None:
        """A second Ctrl-C does not wait for the seeds to save."""
        if self._is_signalled and number == JOB_SIGNALS[0]:
            raise KeyboardInterrupt
        self._is_stopping = self._is_signalled = True


def _folder(out: str | os.PathLike[str], resume: bool) -> SeedsFolder:
    refuse_url(out, "A folder of seeds")
    if not SeedsFolder.holds_seeds(path := Path(out).expanduser()):
        if RunFolder.holds_run(path):
            raise InputError(f"{out} holds a single run, and seeds need a folder of their own. Use another --out.")
        RunFolder.check_free(path)
    elif not resume:
        raise InputError(f"{out} already holds seeds. Continue them with --resume, or use another --out.")
    return SeedsFolder.read(path)


def _fresh_path(config: Config) -> Path:
    """Named after the config's file, since the configs that are compared have their env in common."""
    source = config._document.origins[""]
    env = getattr(config.env, "__name__", config.env if isinstance(config.env, str) else "seeds")
    return fresh_path(Path(source).stem if Path(source).is_file() else Secrets().scrubbed(env))


def _with_added(present: list[int], asked: int | Iterable[int], first: int) -> list[int]:
    """A count is the number to have in all."""

    def is_whole(value: Any, least: int, most: float) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most

    if isinstance(asked, Iterable):
        added = [seed for seed, _ in zip(asked, range(MOST_SEEDS + 1))]
        if 0 < len(added) <= MOST_SEEDS and all(is_whole(seed, 0, 10**18) for seed in added):
            return sorted({*present, *map(int, added)})
    elif is_whole(asked, 1, MOST_SEEDS):
        first = max(present) + 1 if present else first
        return [*present, *range(first, first + asked - len(present))]
    remedy = f"Give a count from 1 to {MOST_SEEDS:,}, or a list of so many whole numbers, as in 1,2,3."
    raise InputError(f"seeds is {asked!r:.60}. {remedy}")


def _edits(config: Config, begun: list[listing.Entry]) -> tuple[dict[str, Any], dict[str, None]]:
    """What a repeated command changes in every seed, and what it no longer says to any."""
    runs = [RunFolder.open(it.path) for it in begun if it.status != "damaged"]
    edits = [Edits(config, read_stored(run, config._document.trusted), run.read_given_keys()) for run in runs]

    def in_all(each: list[dict[str, Any]]) -> dict[str, Any]:
        first, *others = each or [{}]
        return {key: it for key, it in first.items() if key != "seed" and all(key in own for own in others)}

    return in_all([it.overrides() for it in edits]), in_all([dict.fromkeys(it.deleted) for it in edits])


def _refuse_uneven_change(begun: list[listing.Entry], overrides: Mapping[str, Any], folder: Any) -> None:
    """A change applies at a seed's own step, and seeds that took it at different steps are no samples of one config."""
    steps = {max(RunFolder(it.path).checkpoints.steps(), default=0) for it in begun}
    for key, value in overrides.items():
        if key == "seed":
            raise InputError(f"{folder} has a run for each seed. Add some with --seeds, not with seed={value}.")
        is_free = not listing.is_of_setup(key) or key == "episode_window" or holds_objects(value)
        if len(steps) > 1 and not is_free:
            remedy = shlex.join(["steadyrl", "resume", str(folder), f"stop.steps={max(steps)}"])
            raise InputError(
                f"The seeds stand at steps from {min(steps):,} to {max(steps):,}, so each would take {key} at another "
                f"point. Resume one seed's own folder with it, or first bring all to the same step: {remedy}"
            )


def _storable(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without code that was given as an object, which every resume asks for anew."""
    data = {key: with_absolute_paths(Path.cwd(), key, it) for key, it in overrides.items() if not holds_objects(it)}
    return {key: to_stored(it) if "env_config" in key else plain(it, stored_name) for key, it in data.items()}


def _registered(env: Any) -> dict[str, Any]:
    """A script or a notebook may have registered the env, which a new process would not know."""
    return {env: gymnasium.registry[env]} if isinstance(env, str) and env in gymnasium.registry else {}


def _listed(seeds: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(seeds)))
