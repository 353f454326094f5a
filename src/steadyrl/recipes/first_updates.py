"""A recipe's first updates tell in a moment whether the library still trains it as it did when it was measured."""

import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

from steadyrl.config.config import Config
from steadyrl.core.documents import Document
from steadyrl.core.tree import dotted
from steadyrl.recipes.recipe import (
    FirstUpdates,
    Measured,
    Recipe,
)
from steadyrl.trainer import Trainer

# Eager fp32 on one CPU thread is what every machine has, and its numbers differ between them by rounding alone.
_ANYWHERE = {
    "seed": 0,
    "numerics": {"compile": False, "precision": "fp32", "threads": 1, "device": "cpu"},
    "resources": {},
    "loggers": [],
    "doctor": {"enabled": False},
    "evaluation": {},
    "stop": {"steps": 1},
}
_LEARNED_BY = ("algorithm", "model", "observations", "actions", "policies", "self_play")
_PACED_BY = ("num_envs", "collect_steps", "policy_lag", "max_episode_steps")
# So few that rounding errors cannot grow, and no step is taken with the new weights.
_EPOCHS, _REPLAYED_UPDATES = 2, 4
_LEAST_RANDOM_STEPS, _RANDOM_STEPS_AN_ENV = 256, 16
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2e-3, 1e-6


def first_updates(recipe: Recipe) -> FirstUpdates:
    config = Config(recipe.config.overridden(_ANYWHERE, "the check of the first updates"))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        with Trainer(config, out=Path(folder, "resolved")) as trainer:
            resolved = dotted(Document.read(trainer.out / "config.yaml").data)
        with Trainer(Config(config, _shortened(resolved)), out=Path(folder, "trained")) as trainer:
            numbers = _train(trainer)
    stated = dotted(recipe.config.data)
    defaults = {
        key: value
        for key, value in resolved.items()
        if key.partition(".")[0] in (*_LEARNED_BY, *_PACED_BY) and key not in stated
    }
    return FirstUpdates(defaults=defaults, numbers=numbers)


def why_stale(then: Measured, now: Measured) -> str | None:
    """A setting or a statistic that only one of them knows is no change: the library may gain and lose some."""
    if then.config_sha256 != now.config_sha256:
        return "its config, or how it is scored, has changed"
    before, after = then.first_updates, now.first_updates
    for key, value in before.defaults.items():
        if after.defaults.get(key, value) != value:
            return f"the default of {key} was {value}, and is {after.defaults[key]}"
    for name, number in before.numbers.items():
        new = after.numbers.get(name, number)
        if not math.isclose(number, new, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE):
            return f"its first updates gave {name} {number:.5g}, and give {new:.5g}"
    return None


def unmeasured(recipe: Recipe) -> Measured:
    """What a measurement that starts now is of."""
    return Measured(config_sha256=recipe.config_sha256, first_updates=first_updates(recipe))


def _shortened(resolved: dict[str, Any]) -> dict[str, Any]:
    """One iteration of learning, as early as it can be."""
    iteration, start = resolved["collect_steps"], 0
    changes: dict[str, Any] = {}
    for key in resolved:
        section, _, name = key.rpartition(".")
        if section.endswith("algorithm") and name == "epochs":
            changes[key] = _EPOCHS
        if section.endswith("algorithm") and name == "learning_starts":
            least = max(_LEAST_RANDOM_STEPS, _RANDOM_STEPS_AN_ENV * resolved["num_envs"])
            start = 0 if resolved.get("data.share") == 1 else iteration * math.ceil(least / iteration)
            changes |= {key: start, f"{section}.updates_per_step": _REPLAYED_UPDATES / iteration}
    return changes | {"stop.steps": start + iteration, "report_every": start + iteration}


def _train(trainer: Trainer) -> dict[str, float]:
    """Only smooth statistics: a count, such as the share of clipped ratios, can jump with rounding."""
    before = {name: trainer.weights(name) for name in trainer._session.run.learners}
    row = trainer.train()
    numbers: dict[str, float] = {}
    for policy, weights in before.items():
        own = {
            name: value
            for name, value in row["policies"][policy].items()
            if (name in ("loss", "grad_norm", "entropy") or name.endswith("_loss")) and value is not None
        }
        after = trainer.weights(policy)
        own["weights_moved"] = math.hypot(*(float((after[key].double() - it).norm()) for key, it in weights.items()))
        numbers |= {f"{policy}.{name}": float(f"{value:.7g}") for name, value in own.items()}
    return numbers
