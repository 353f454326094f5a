"""Runs the checks as rows arrive. A run in training and one read from its folder go through the same steps."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from steadyrl.core.documents import Document
from steadyrl.core.references import is_loadable, name_of, user_traceback
from steadyrl.core.validation import located, validate
from steadyrl.doctor.chart import Chart
from steadyrl.doctor.checks import CHECKS
from steadyrl.doctor.findings import Event, Finding, as_event, identity, ranked, recorded
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.runs.folder import RunFolder

Check = Callable[[Chart], Any]

_ROWS_KEPT, _EVENTS_KEPT = 200, 1000
_MOST_ROWS_UNSEEN = 25


class Examiner:
    """Older rows are thinned, and examinations grow rarer, so that the cost for each row stays level."""

    def __init__(self, config: Mapping[str, Any], settings: DoctorSettings) -> None:
        self._config, self._ignored = config, settings.ignore
        self._checks: list[Check] = [*CHECKS, *(check.load() for check in settings.checks)]
        self._policies = list(config.get("policies", ["default"]))
        self._rows: list[dict[str, Any]] = []
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._told: set[tuple[Any, ...]] = set()
        self._count = self._unseen = 0

    def add_row(self, row: dict[str, Any]) -> bool:
        """Returns whether an examination is due."""
        if len(self._rows) >= _ROWS_KEPT:
            del self._rows[1 : _ROWS_KEPT // 2 : 2]
        self._rows.append(row)
        self._count, self._unseen = self._count + 1, self._unseen + 1
        if self._unseen < min(self._count // 4, _MOST_ROWS_UNSEEN):
            return False
        self._unseen = 0
        return True

    def add_event(self, event: Event) -> None:
        self._events.append(event)
        if event["kind"] == "finding":
            self._told.add((*identity(event), event["severity"]))

    def chart(self, policy: str, *further_rows: dict[str, Any]) -> Chart:
        return Chart(self._config, policy, [*self._rows, *further_rows], self._events)

    def examine(self) -> list[Event]:
        """What has not been told yet, the likeliest cause first."""
        charts = [self.chart(policy) for policy in self._policies] if self._rows else []
        found = [self.tell(it, chart.policy) for chart in charts for check in self._checks for it in _run(check, chart)]
        return ranked(filter(None, found))

    def tell(self, finding: Finding, policy: str | None) -> Event | None:
        """Nothing, if it is ignored or has been told. A note may come back as a warning."""
        is_own = len(self._policies) > 1 and finding.code not in ("nondeterministic_env", "endless_episodes")
        key = finding.code, policy if is_own else None, finding.subject
        if finding.code in self._ignored or {(*key, finding.severity), (*key, "warning")} & self._told:
            return None
        self._told.add((*key, finding.severity))
        return as_event(finding, key[1])


def diagnose(folder: RunFolder, further_checks: Sequence[str] = ()) -> list[Event]:
    """What was found in training, and whatever else the checks find in the run's rows and events."""
    document = Document.read(folder.config_path)
    with located(document):
        settings = validate(DoctorSettings, document.data.get("doctor", {}), "doctor")
    # A check that was a Python object cannot be loaded. What it found is in the events.
    named = [check for check in settings.checks if is_loadable(check)]
    settings = settings.model_copy(update={"checks": (*named, *further_checks)}).located(folder.path)
    examiner, events = Examiner(document.data, settings), folder.events.read()
    found = recorded(events)
    for event in events:
        examiner.add_event(event)
    for row in folder.metrics.read():
        found += [it | {"steps": row["steps"]} for it in examiner.examine()] if examiner.add_row(row) else []
        steps = row["steps"]
    return ranked([*found, *(it | {"steps": steps} for it in examiner.examine())])


def _run(check: Check, chart: Chart) -> Iterator[Finding]:
    """A check must never end a run."""
    try:
        result = check(chart)
        for finding in [result] if isinstance(result, Finding) else result or ():
            if not isinstance(finding, Finding):
                raise TypeError(f"It must give steadyrl.extend.Finding, not {type(finding).__name__}.")
            yield finding
    except Exception as error:
        name = name_of(check).rpartition(":")[2]
        yield Finding("check_failed", f"The check {name} failed:\n{user_traceback(error)}", subject=name)
