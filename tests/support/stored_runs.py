"""Run folders written by hand, whose scores are whatever a test needs."""

import json

from steadyrl.core.documents import to_yaml
from steadyrl.core.tree import merged


def write_run(path, curve, status="finished", evaluations=(), **settings):
    """`curve` and `evaluations` give the return by step."""
    path.mkdir(parents=True)
    config = merged({"env": "CartPole-v1", "seed": 0, "algorithm": {"name": "ppo", "lr": 0.001}}, settings)
    rows = []
    for steps, score in curve.items():
        made = [{"steps": at, "return_mean": evaluations[at]} for at in evaluations if at <= steps]
        row = {"steps": steps, "episodes": steps // 10, "return_mean": score, "custom": {"cost": score}}
        rows.append(json.dumps(row | {"evaluation": made[-1] if made else None, "time": {"seconds": steps / 100}}))
    (path / "run.json").write_text('{"format_version": 2}')
    (path / "config.yaml").write_text(to_yaml(config))
    (path / "metrics.jsonl").write_text("".join(f"{row}\n" for row in rows))
    (path / "summary.json").write_text(json.dumps({"status": status, "steps": max(curve, default=0), "reason": "why"}))
    return path


def write_seeds(path, scores, steps=1000, **settings):
    for seed, score in enumerate(scores):
        write_run(path / f"seed-{seed}", {steps // 2: 0, steps: score}, seed=seed, **settings)
    return path
