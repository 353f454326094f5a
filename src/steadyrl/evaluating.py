"""`evaluate`: scores a saved policy."""

import json
import os
from collections.abc import Mapping
from typing import Any

from steadyrl.assembly import pool_for
from steadyrl.collect.players import NetworkRole
from steadyrl.config.changes import leaves
from steadyrl.config.config import Config
from steadyrl.config.plan import stage_of
from steadyrl.config.policies import seat_agents
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError
from steadyrl.core.validation import located
from steadyrl.hooks.evaluation import Evaluator
from steadyrl.nets.weights import Weights
from steadyrl.resuming import from_working_directory
from steadyrl.runs.files import strict_json
from steadyrl.runs.folder import RunFolder
from steadyrl.saved_policies import Checkpoint, read_policies_state, read_policy

_MAY_BE_OVERRIDDEN = ("env", "env_config", "evaluation", "max_episode_steps", "num_envs", "resources", "policy_map")


def evaluate(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    episodes: int | None = None,
    checkpoint: Checkpoint = "last",
) -> dict[str, Any]:
    """Plays episodes under the run's `evaluation` settings. `overrides` are by dotted path, and may give code again."""
    folder = RunFolder.open(run)
    asked = {key: from_working_directory(value) for key, value in leaves(overrides or {}).items()}
    asked |= {} if episodes is None else {"evaluation.episodes": episodes}
    code = {key: value for key, value in asked.items() if callable(value)}
    for key in asked.keys() - code.keys():
        if key.partition(".")[0] not in _MAY_BE_OVERRIDDEN:
            hint = " Did you mean evaluation.seed?" if key == "seed" else ""
            raise InputError(f"{key} has no effect on an evaluation.{hint or f' These do: {_MAY_BE_OVERRIDDEN}.'}")
    # What is asked for now wins over the run's held-out settings too.
    asked |= {f"evaluation.{key}": value for key, value in asked.items() if key.startswith("env_config.")}
    stored = Document.read(folder.config_path)
    # Callbacks may add metrics, but one that was a Python object is no reason to refuse.
    importable = [it for it in stored.data.get("callbacks", []) if "<" not in it and not it.startswith("__main__:")]
    config = Config(stored.overridden({"resources.workers": 0, "callbacks": importable} | asked, "the overrides"))
    state = read_policies_state(run, checkpoint)
    saved = {name: read_policy(state, name, code) for name in state["policies"]}
    settings, resources = config.evaluation, config.resources

    with pool_for(resources) as pool, located(config._document):
        evaluator = Evaluator(pool, resources.workers, stage_of(config), settings)
        lineup = seat_agents(config._settings, list(saved), list(evaluator.agents))
        evaluator.check({agent: saved[name].blueprint.spaces for agent, name in lineup.items()})
        roles = {
            name: NetworkRole(
                [agent for agent in lineup if lineup[agent] == name],
                policy.blueprint,
                list(policy.live),
                compiled=bool(config.numerics.compile),
                learns=False,
                greedy=not settings.sample,
            )
            for name, policy in saved.items()
        }
        evaluator.backend.cast(roles)
        weights = {name: Weights(policy.actor().algorithm).snapshot() for name, policy in saved.items()}
        scores = evaluator.score(weights, {name: policy.live for name, policy in saved.items()}, [lineup])
    return json.loads(strict_json({"steps": state["steps"], **scores}))
