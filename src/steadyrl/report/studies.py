"""What the page shows of a study."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl import tune
from steadyrl.core.secrets import Secrets
from steadyrl.runs.curves import extremes, short
from steadyrl.tune.values import as_json, flattened, is_number

_CURVES, _POINTS_A_CURVE, _RUNS_IN_FULL = 50, 300, 6


def describe_study(path: Path) -> dict[str, Any]:
    study = tune.load(path)
    goal, ranking = study._goal, study.ranking
    ranked = [trial for standing in ranking for trial in standing.trials]
    ranks = {trial: rank for rank, standing in enumerate(ranking, 1) for trial in standing.trials}
    trials = ranked + [trial for trial in study.trials if trial not in ranks]
    sampled = [flattened(as_json(trial.sampled)) for trial in trials]
    keys = dict.fromkeys(key for config in sampled for key in config)
    varied = [key for key in keys if len({json.dumps(config.get(key)) for config in sampled}) > 1]
    secrets = Secrets(*(as_json(config) for trial in trials for config in (trial.sampled, trial.config)))
    shown = [flattened(secrets.hidden(as_json(trial.sampled))) for trial in trials]
    by_steps = all(is_number(report.get("steps")) for trial in trials[:_CURVES] for report in trial.reports)
    curves = []
    for trial in trials[:_CURVES]:
        points = [(report["steps"] if by_steps else n, goal.value(report)) for n, report in enumerate(trial.reports, 1)]
        x, y = np.array([point for point in points if point[1] is not None], float).reshape(-1, 2).T
        if len(x) > 1:
            kept = extremes(y, _POINTS_A_CURVE)
            curves.append({"id": trial.id, "x": short(x[kept], 12), "y": short(y[kept])})
    return {
        "metric": goal.metric or "score",
        "mode": goal.mode,
        "parameters": varied,
        "trials": [
            {"id": trial.id, "rank": ranks.get(trial), "status": trial.status, "score": study.score(trial)}
            | {"error": secrets.scrubbed(trial.error or "").strip()[-300:]}
            | {"values": [_cell(config.get(key)) for key in varied]}
            for trial, config in zip(trials, shown)
        ],
        "curves": curves,
        "curves_by": "steps" if by_steps else "reports",
        "best": [trial.folder.name for trial in trials[:_RUNS_IN_FULL]],
    }


def _cell(value: Any) -> Any:
    return value if is_number(value) or isinstance(value, str) else json.dumps(value)
