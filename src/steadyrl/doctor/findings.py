"""What a check reads and finds, and how checks are run: alike for a run in training and one read from its folder."""

import json
import math
import shlex
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from steadyrl.core.references import name_of, user_traceback

Event = dict[str, Any]
Severity = Literal["error", "warning", "note"]
SEVERITIES = get_args(Severity)

# Faults of the env or the config. Training cannot cause them, so they come first, however late they are seen.
_CAUSES = (
    "env_error",
    "non_finite",
    "nondeterministic_env",
    "reused_observation",
    "observation_out_of_space",
    "observation_outliers",
    "observation_scale",
    "endless_episodes",
    "goal_not_reached",
    "no_reward_signal",
    "reward_scale",
    "entropy_target",
    "low_update_ratio",
    "deceptive_reward",
    "sparse_reward",
    "partial_observability",
)
# These cause one another, so the one that began first leads. Of two that began together, the earlier here does.
_SYMPTOMS = (
    "std_collapse",
    "kl_spike",
    "value_divergence",
    "gradient_explosion",
    "dead_parameters",
    "action_saturation",
    "non_finite",
    "entropy_frozen",
    "performance_collapse",
)
CODES = tuple(dict.fromkeys((*_CAUSES, *_SYMPTOMS, "env_speed", "left_out", "check_failed")))
UPDATE = "update"  # the subject of a `non_finite` that is a symptom
Series = list[tuple[int, Any]]  # (steps, value)
Check = Callable[["Chart"], Any]

_ROWS_KEPT, _EVENTS_KEPT = 200, 1000
_MOST_ROWS_UNSEEN = 25


@dataclass(frozen=True)
class Finding:
    """What a check yields. It is reported once for each policy, code and subject.

    Attributes:
        code: A short name, which `doctor.ignore` can silence.
        problem: The evidence in numbers, and the cause in words.
        remedy: What to do, in words.
        overrides: The remedy as settings, by dotted path.
        began: The step by which it began.
        severity: `"error"`, `"warning"`, or `"note"` where nothing need be wrong.
        subject: What it is about, such as an observation's key.
    """

    code: str
    problem: str
    remedy: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    began: int = 0
    severity: Severity = "warning"
    subject: str = ""

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"A finding's severity is one of {', '.join(SEVERITIES)}, not {self.severity!r}.")


def as_event(finding: Finding, policy: str | None = None) -> Event:
    """As events.jsonl and `--json` have it. `policy` is named only where there are several."""
    sections = ("algorithm.", "model.", "observations.", "actions.") if policy else ()
    owner = f"policies.{policy}."
    overrides = {owner + key if key.startswith(sections) else key: it for key, it in finding.overrides.items()}
    since = f"It began by step {finding.began:,}." if finding.began else ""
    parts = [policy and f"In policy {policy}:", finding.problem, since, finding.remedy]
    event = {"code": finding.code, "severity": finding.severity, "began": finding.began, "policy": policy}
    return explained(event | {"subject": finding.subject, "overrides": overrides}, *parts)


def explained(finding: Event, *sentences: str | None) -> Event:
    """With these sentences added to its `explanation`. Its `message` is that, and then the overrides."""
    explanation = " ".join(filter(None, (finding.get("explanation"), *sentences)))
    return finding | {"explanation": explanation, "message": " ".join([explanation, *_to_paste(finding)])}


def identity(finding: Event) -> tuple[Any, ...]:
    return finding["code"], finding.get("policy"), finding.get("subject", "")


def ranked(findings: Iterable[Event]) -> list[Event]:
    """Each once, at its gravest, with the likeliest cause first."""
    gravest: dict[tuple[Any, ...], Event] = {}
    for finding in sorted(findings, key=lambda it: SEVERITIES.index(it["severity"])):
        gravest.setdefault(identity(finding), finding)
    return sorted(gravest.values(), key=_rank)


def recorded(events: Iterable[Event]) -> list[Event]:
    hidden = ("kind", "warning")
    found = (event for event in events if event["kind"] == "finding")
    return ranked({key: value for key, value in event.items() if key not in hidden} for event in found)


def as_text(findings: Iterable[Event], width: int = 110) -> str:
    """The remedy's overrides stay on one line, so that they can be pasted."""
    blocks = []
    for finding in findings:
        paragraphs = (finding.get("explanation") or finding["message"]).splitlines()
        lines = [line for it in paragraphs for line in textwrap.wrap(it, width, break_on_hyphens=False)]
        lines += _to_paste(finding) if "explanation" in finding else []
        blocks.append("\n  ".join([f"{finding['severity']}: {finding['code']}", *lines]))
    return "\n\n".join(blocks)


def remedy(finding: Event) -> str:
    """Its overrides, as a shell takes them."""
    return shlex.join(f"{key}={json.dumps(value)}" for key, value in finding["overrides"].items())


def _to_paste(finding: Event) -> list[str]:
    return [f"Try: {remedy(finding)}"] if finding["overrides"] else []


def _rank(finding: Event) -> tuple[Any, ...]:
    code, is_note = finding["code"], finding["severity"] == "note"
    if code in _CAUSES and finding.get("subject") != UPDATE:
        return is_note, 0, _CAUSES.index(code)
    return is_note, 1, finding.get("began", 0), _SYMPTOMS.index(code) if code in _SYMPTOMS else len(_SYMPTOMS)


class Chart:
    """What a check reads: one policy's view of a run's config, rows and events.

    A path such as `entropy` or `health.reward_max` is looked up in the policy's part of a row, then in the row.
    """

    def __init__(
        self, config: Mapping[str, Any], policy: str, rows: Sequence[dict[str, Any]], events: Sequence[dict[str, Any]]
    ) -> None:
        self.config, self.policy, self.rows, self.events = config, policy, rows, events
        self._own = config["policies"][policy] if "policies" in config else config
        self._series: dict[str, Series] = {}

    def setting(self, path: str, default: Any = None) -> Any:
        """As the run began with it. `last` has the present value of one that can change."""
        value = _find(self._own, path.split("."))
        value = _find(self.config, path.split(".")) if value is None else value
        return default if value is None else value

    def series(self, path: str) -> Series:
        """The rows that have a value for it, oldest first."""
        if path not in self._series:
            head, *rest = path.split(".")
            found = self._series[path] = []
            for row in self.rows:
                own = row["policies"][self.policy]
                value = own[head] if head in own else row.get(head)
                value = _find(value, rest) if rest else value
                if value is not None and (type(value) is not float or math.isfinite(value)):
                    found.append((row["steps"], value))
        return self._series[path]

    def last(self, path: str, default: Any = None) -> Any:
        """The metric's latest value, or `default` if no row has one."""
        return series[-1][1] if (series := self.series(path)) else default

    def since(self, path: str, condition: Callable[[Any], Any], lasting: int = 0) -> int | None:
        """The step from which the condition has held in every row, if that is at least `lasting` steps ago."""
        began, series = None, self.series(path)
        for steps, value in reversed(series):
            if not condition(value):
                break
            began = steps
        return began if began is not None and series[-1][0] - began >= lasting else None


def _find(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


class CheckRunner:
    """Older rows are thinned, and examinations grow rarer, so that the cost for each row stays level."""

    def __init__(self, config: Mapping[str, Any], checks: Sequence[Check], ignored: Sequence[str]) -> None:
        self._config, self._checks, self._ignored = config, checks, ignored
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
        return ranked(filter(None, (self.tell(finding, policy) for finding, policy in self._findings())))

    def holding(self) -> set[tuple[str, str | None]]:
        """The code and policy of all that the checks find at the latest row, told or not. None is any policy."""
        return {(it.code, policy) for it, whose in self._findings() for policy in (None, whose)}

    def tell(self, finding: Finding, policy: str | None) -> Event | None:
        """Nothing, if it is ignored or has been told. A note may come back as a warning."""
        is_own = len(self._policies) > 1 and finding.code not in ("nondeterministic_env", "endless_episodes")
        key = finding.code, policy if is_own else None, finding.subject
        if finding.code in self._ignored or {(*key, finding.severity), (*key, "warning")} & self._told:
            return None
        self._told.add((*key, finding.severity))
        return as_event(finding, key[1])

    def _findings(self) -> Iterator[tuple[Finding, str]]:
        charts = [self.chart(policy) for policy in self._policies] if self._rows else []
        return ((it, chart.policy) for chart in charts for check in self._checks for it in _run(check, chart))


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
