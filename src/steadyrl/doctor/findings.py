"""What a check finds, and the order in which findings are told."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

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
    "no_reward_signal",
    "reward_scale",
    "entropy_target",
    "low_update_ratio",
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


@dataclass(frozen=True)
class Finding:
    """`problem` has the evidence in numbers and the cause in words. `overrides` are the remedy, by dotted path."""

    code: str
    problem: str
    remedy: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    began: int = 0  # the step
    severity: Severity = "warning"
    subject: str = ""  # a code is told once for each policy and subject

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


def _to_paste(finding: Event) -> list[str]:
    overrides = shlex.join(f"{key}={json.dumps(value)}" for key, value in finding["overrides"].items())
    return [f"Try: {overrides}"] if overrides else []


def _rank(finding: Event) -> tuple[Any, ...]:
    code, is_note = finding["code"], finding["severity"] == "note"
    if code in _CAUSES and finding.get("subject") != UPDATE:
        return is_note, 0, _CAUSES.index(code)
    return is_note, 1, finding.get("began", 0), _SYMPTOMS.index(code) if code in _SYMPTOMS else len(_SYMPTOMS)
