"""What `steadyrl check-data` shows."""

from typing import Any

import numpy as np

from steadyrl.data.stored import StoredData

_MOST_COMPONENTS = 24


def summary_of(data: StoredData) -> dict[str, Any]:
    dataset = data.dataset
    terminated = int(dataset.terminated.sum())
    ranges = {
        path: {side: seen[side].ravel().tolist() for side in ("low", "high")} for path, seen in dataset.ranges.items()
    }
    constant = {path: it for path, own in dataset.ranges.items() if (it := np.count_nonzero(own["low"] == own["high"]))}
    notes = [
        f"{count:,} of the {dataset.ranges[path]['low'].size:,} components of {_short(path)} never change."
        for path, count in constant.items()
        if path != "reward" and dataset.ranges[path]["low"].ndim < 2
    ]
    return {
        "digest": dataset.digest,
        "episodes": len(dataset.lengths),
        "steps": int(dataset.lengths.sum()),
        "transitions": int(dataset.transitions.sum()),
        "terminated": terminated,
        "truncated": len(dataset.lengths) - terminated,
        "return": _spread(dataset.returns) if "reward" in dataset.names else None,
        "length": _spread(dataset.lengths),
        "observation_space": str(data.spaces.observation),
        "action_space": str(data.spaces.action),
        "columns": dataset.names,
        "ranges": ranges,
        "notes": data.notes + notes,
        "problems": [f"{key} {problem}" for key, problem in dataset.remarks.unsettled.items()],
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = [
        "{episodes:,} episodes ({terminated:,} terminated, {truncated:,} truncated), {steps:,} steps".format(**summary)
    ]
    for name in ("return", "length"):
        if spread := summary[name]:
            lines.append("{}: {mean:.2f} ± {std:.2f}, from {min:.6g} to {max:.6g}".format(name.title(), **spread))
    lines += [f"Observations: {summary['observation_space']}", f"Actions: {summary['action_space']}", "", "Columns"]
    lines += [f"  {_short(role)}: {', '.join(names)}" for role, names in summary["columns"].items()]
    lines += ["", "Ranges"]
    for path, own in summary["ranges"].items():
        pairs, names = list(zip(own["low"], own["high"])), summary["columns"].get(path, [])
        if len(pairs) > _MOST_COMPONENTS or len(pairs) == 1:
            pairs, names = [(min(own["low"]), max(own["high"]))], [_short(path)]
        elif len(names) != len(pairs):
            names = [f"{_short(path)}[{index}]" for index in range(len(pairs))]
        lines += [f"  {name}: {low:.4g} to {high:.4g}" for name, (low, high) in zip(names, pairs)]
    remarks = [f"Note: {note}" for note in summary["notes"]]
    remarks += [f"Problem, unless the data is only cloned: {problem}" for problem in summary["problems"]]
    return "\n".join([*lines, "", *(remarks or ["Nothing was found amiss."])])


def _spread(values: np.ndarray) -> dict[str, float]:
    return {name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")}


def _short(path: str) -> str:
    return path.removesuffix("/obs").removesuffix("/action")
