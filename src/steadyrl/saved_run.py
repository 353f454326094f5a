"""`load_run`: a run as an object. It reads the run's files, and imports torch only to act."""

import base64
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from steadyrl.core.errors import SteadyError, import_extra
from steadyrl.core.tree import numbered
from steadyrl.core.urls import Place, is_url
from steadyrl.runs import listing, plots
from steadyrl.runs.columns import read_columns
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.locating import places_in
from steadyrl.runs.outputs import write_output
from steadyrl.runs.storage import local_path
from steadyrl.runs.tables import as_html, cells, html_table
from steadyrl.runs.videos import check_video_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from steadyrl.config.config import Config
    from steadyrl.policy import Policy

_COUNTS = ("steps", "episodes", "updates", "skipped_updates")
_MOST_LISTED = 50


class Findings(list[dict[str, Any]]):
    """A list of the doctor's findings, which prints as `steadyrl doctor` does and shows itself in a notebook."""

    def __str__(self) -> str:
        from steadyrl.doctor.findings import as_text

        return as_text(self) or "The doctor found nothing."

    def _repr_html_(self) -> str:
        return _preformatted(str(self))


@dataclass(frozen=True)
class Video:
    """An MP4 video in memory. As a cell's result it plays in the notebook."""

    mp4: bytes = field(repr=False)
    """The file's content."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes it to a file or a URL whose name ends in .mp4, and returns the path."""
        check_video_name(path)
        return write_output(path, self.mp4)

    def _repr_html_(self) -> str:
        source = f"data:video/mp4;base64,{base64.b64encode(self.mp4).decode()}"
        return f'<video controls autoplay loop muted style="max-width:100%" src="{source}"></video>'


class SavedRun:
    """One run: its metrics, plots, policies, videos and findings. `load_run` gives one, and a `Trainer` is one.

    Each use reads the run's files again, so it follows a run that is still training. It also serves as a path, as in
    `make_report(run)`.
    """

    def __init__(self, place: Place, code: Mapping[str, Any], trust_code: bool) -> None:
        self._place, self._code, self._trust_code = place, code, trust_code

    @property
    def out(self) -> Path:
        """The run's folder. For a URL, the copy on this machine."""
        return self._folder().path

    @property
    def status(self) -> str:
        """`running`, `finished`, `stopped`, `interrupted`, `failed`, `killed` or `imported`.

        A run in an object store that has not ended is `running or killed`.
        """
        return listing.status_of(self._folder())

    @property
    def steps(self) -> int:
        """The env steps trained so far."""
        return self._entry().steps or 0

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json, as of the latest save, with the present `status`."""
        return (folder := self._folder()).read_summary() | {"status": listing.status_of(folder)}

    @property
    def config(self) -> "Config":
        """The resolved config, from which a `Trainer` reproduces the run. It loads the code that the config names."""
        from steadyrl.config.config import Config
        from steadyrl.config.resuming import with_code

        return Config(with_code(self._folder().read_config().trusting(self._trust_code), self._code))

    @property
    def settings(self) -> dict[str, Any]:
        """The same as plain values by dotted path, such as `algorithm.lr`. It runs no code, and hides secrets."""
        return self._entry().settings

    @property
    def metrics(self) -> "DataFrame":
        """A row for each report, and a column for each metric that has had a value, named by its dotted path.

        Examples are `steps`, `return_mean`, `evaluation.return_mean` and `policies.default.entropy`.
        """
        pandas = import_extra("pandas", "notebook", "A DataFrame of metrics")
        frame = pandas.DataFrame({"steps": [], **read_columns(self._folder().metrics.path)})
        counts = [key for key in frame if key.rpartition(".")[2] in _COUNTS and (frame[key] % 1 == 0).all()]
        return frame.astype(dict.fromkeys(counts, "int64")).copy()  # in one piece, or pandas warns of fragments

    @property
    def findings(self) -> Findings:
        """What `steadyrl doctor` finds, the likeliest cause first.

        Each is a dict with `code`, `severity`, `message` and the `overrides` that are its remedy.
        """
        from steadyrl.config.stored_code import check_doctors_code
        from steadyrl.doctor.diagnosis import diagnose

        if not (folder := self._folder()).config_path.exists():  # it was killed as it began
            return Findings()
        check_doctors_code(folder, self._trust_code)
        return Findings(map(folder.secrets().hidden_in_event, diagnose(folder)))

    def plot(self, *metrics: str, x: str = "steps", ax: "Axes | None" = None, label: str = "") -> Any:
        """Plots learning curves with Matplotlib, as pandas does.

        Args:
            metrics: A chart for each. A column of `metrics`, or the end of its name: `entropy` is that of every policy.
                The default is the return, in training and in evaluation, or the loss if there is none.
            x: What goes across: `steps`, `seconds`, `episodes` or any other metric.
            ax: The `Axes` to draw one metric into, such as those of another run's plot.
            label: The run's name in the legend.

        Returns:
            The `Axes`, or an array of them for several metrics.
        """
        return plots.plot({str(label): [self.out]}, metrics, x, ax)

    def policy(self, name: str | None = None, checkpoint: str | int = "last", *, seed: int | None = None) -> "Policy":
        """A trained `Policy`, which later training leaves as it is.

        Args:
            name: Which policy, if there are several.
            checkpoint: `"last"`, `"best"` or a step.
            seed: For sampled actions.
        """
        from steadyrl.policy import load_policy

        return load_policy(self._saved(), name, checkpoint, seed=seed, code=self._code, trust_code=self._trust_code)

    def evaluate(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        episodes: int | None = None,
        checkpoint: str | int = "last",
        against: str | int | os.PathLike[str] | None = None,
        policy: str | None = None,
    ) -> dict[str, Any]:
        """Plays episodes with fixed seeds, in envs of their own, and returns `return_mean` and the other scores.

        Args:
            overrides: Settings by dotted path, such as `{"env_config.gravity": 5}` or `{"evaluation.sample": True}`.
            episodes: How many. The default is `evaluation.episodes`.
            checkpoint: `"last"`, `"best"` or a step.
            against: Who plays the other agents: `"random"`, a player's name, a checkpoint or another run.
            policy: With `against`, the only policy that is scored.
        """
        from steadyrl.evaluating import score

        options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "against": against, "policy": policy}
        return score(self._saved(), overrides, code=self._code, trust_code=self._trust_code, **options)

    def video(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        episodes: int | None = None,
        checkpoint: str | int = "last",
        against: str | int | os.PathLike[str] | None = None,
        policy: str | None = None,
    ) -> Video:
        """Films the first episode that `evaluate` plays, or the first `episodes`. It takes the same arguments."""
        from steadyrl.evaluating import film

        options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "against": against, "policy": policy}
        return Video(film(self._saved(), overrides, code=self._code, trust_code=self._trust_code, **options))

    def __fspath__(self) -> str:
        return os.fspath(self._saved())

    def __repr__(self) -> str:
        entry = self._entry()
        return f"<{type(self).__name__} {self._place}: {entry.status} at step {entry.steps or 0:,}>"

    def _repr_html_(self) -> str:
        entry = self._entry()
        names = [it for key, it in entry.settings.items() if f".{key}".endswith(".algorithm.name")]
        facts = {
            "run": self._place,
            "env": listing.without_digest(entry.settings.get("env") or entry.settings.get("data.path")),
            "algorithm": ", ".join(map(listing.without_digest, dict.fromkeys(names))),
            **dict(zip(("status", "steps", "return"), _standing(entry))),
        }
        try:
            findings = str(self.findings)
        except SteadyError as error:
            findings = str(error)
        settings = html_table((key, listing.text(it)) for key, it in entry.settings.items())
        table = html_table((name, value) for name, value in facts.items() if value)
        return as_html(f"{table}{_preformatted(findings)}<details><summary>Settings</summary>{settings}</details>")

    def _folder(self) -> RunFolder:
        return RunFolder.open(local_path(self._place, checkpoints=False))

    def _entry(self) -> listing.Entry:
        return listing.find(self._folder().path)[0]

    def _saved(self) -> Place:
        """Where the latest weights are."""
        return self._place


class SavedRuns(Sequence[SavedRun]):
    """The runs in a folder, such as a config's seeds or a study's trials, as a sequence. It also serves as a path."""

    def __init__(self, place: Place, code: Mapping[str, Any], trust_code: bool) -> None:
        self._place, self._code, self._trust_code = place, code, trust_code

    @property
    def metrics(self) -> "DataFrame":
        """Every run's `metrics`, one below the other. The column `run` has the name of its folder."""
        pandas = import_extra("pandas", "notebook", "A DataFrame of metrics")
        frames = {name: self._run(it.path).metrics for name, it in self._entries().items() if it.status != "damaged"}
        return pandas.concat(frames, names=["run", None]).copy().reset_index("run").reset_index(drop=True)

    def plot(self, *metrics: str, x: str = "steps", ax: "Axes | None" = None, label: str = "") -> Any:
        """As `SavedRun.plot`, with one curve for the runs that differ only in their seeds.

        That curve is their interquartile mean. From three seeds, it has the 95% interval of `compare` as a band.
        """
        groups = listing.by_config([replace(it, name=name) for name, it in self._entries().items() if it.settings])
        differing = listing.differences([own[0] for own in groups])
        names = [_name(*it) for it in zip(groups, differing)] if len(groups) > 1 else [""]
        labels = numbered(", ".join(filter(None, (str(label), name))) for name in names)
        runs = {name: [it.path for it in own] for name, own in zip(labels, groups)}
        return plots.plot(runs, metrics, x, ax)

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[SavedRun]:
        return (self._run(self._place_of(name)) for name in self._entries())

    @overload
    def __getitem__(self, index: int) -> SavedRun: ...
    @overload
    def __getitem__(self, index: slice) -> list[SavedRun]: ...
    def __getitem__(self, index: int | slice) -> SavedRun | list[SavedRun]:
        return list(iter(self))[index]

    def __fspath__(self) -> str:
        return os.fspath(self._place)

    def __repr__(self) -> str:
        return f"<SavedRuns {self._place}: {len(self)} runs>"

    def _repr_html_(self) -> str:
        rows = [(name, *_standing(entry)) for name, entry in self._entries().items()]
        rest = [(f"and {len(rows) - _MOST_LISTED:,} more",)] if len(rows) > _MOST_LISTED else []
        head = (str(self._place), "status", "steps", "return")
        return as_html(html_table([*rows[:_MOST_LISTED], *rest], head, right=(2, 3)))

    def _entries(self) -> dict[str, listing.Entry]:
        """By their paths within the folder."""
        entries: dict[str, listing.Entry] = {}
        for place in places_in(self._place):
            root, inner = local_path(place, checkpoints=False), "" if place == self._place else Path(place).name
            runs = (run for entry in listing.find(root) for run in entry.runs)
            entries |= {Path(inner, run.path.relative_to(root)).as_posix(): run for run in runs}
        return entries

    def _place_of(self, name: str) -> Place:
        return f"{os.fspath(self._place).rstrip('/')}/{name}" if is_url(self._place) else Path(self._place, name)

    def _run(self, place: Place) -> SavedRun:
        return SavedRun(place, self._code, self._trust_code)


def load_run(
    path: str | os.PathLike[str], *, code: Mapping[str, Any] | None = None, trust_code: bool = False
) -> SavedRun | SavedRuns:
    """Opens a run to look at its results. The run may have ended, been killed, or still be training.

    ```python
    run = rl.load_run("runs/first")
    run.plot()
    run.evaluate(episodes=20)["return_mean"]
    ```

    Args:
        path: A run's folder or URL, or a folder that holds runs, such as a config's seeds or a study.
        code: The Python objects that the run was given and that cannot be imported, by their keys in the config, such
            as `{"env": MyEnv, "model.custom": MyNet}`. Only `config`, `policy`, `evaluate` and `video` need them.
        trust_code: Lets the code run that someone else's run holds.

    Returns:
        A `SavedRun`, or `SavedRuns` for a folder that holds runs.
    """
    place: Place = os.fspath(path) if is_url(path) else Path(path).expanduser().absolute()
    runs = SavedRuns(place, code or {}, trust_code)
    if not RunFolder.holds_run(place) and runs._entries().keys() - {"."}:  # "." is a trial within a stored study
        return runs
    run = SavedRun(place, code or {}, trust_code)
    run._folder()  # says why, if it is no run
    return run


def _name(group: Sequence[listing.Entry], differing: Mapping[str, Any]) -> str:
    folder, _, last = group[0].name.rpartition("/")
    label = listing.label(differing)
    return label if 0 < len(label) <= 60 else folder if folder and last.startswith("seed-") else group[0].name


def _standing(entry: listing.Entry) -> list[str]:
    status, *figures = cells(entry)
    return [": ".join(filter(None, (status, entry.note))), *figures]


def _preformatted(text: str) -> str:
    return f'<pre style="white-space:pre-wrap">{escape(text)}</pre>'
