"""Off-policy evaluation: what a saved policy would earn, judged from stored episodes alone."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from steadyrl.compiler import why_no_builds
from steadyrl.config.changes import by_path
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.settings import Settings, value_at
from steadyrl.core.streams import stream
from steadyrl.core.validation import validate
from steadyrl.data.dataset import Dataset, open_dataset
from steadyrl.data.formats import METADATA, find_files, whole_path
from steadyrl.data.settings import DataSettings
from steadyrl.data.stored import StoredData
from steadyrl.driver.saved_policies import Checkpoint, read_policies_state, read_policy
from steadyrl.nets.columns import HOST
from steadyrl.nets.torch_settings import torch_settings, torch_threads
from steadyrl.ope.coverage import coverage
from steadyrl.ope.fitted_q import FittedQ, FittedQSettings
from steadyrl.ope.transitions import Transitions
from steadyrl.runs.folder import RunFolder

_TAIL = 0.005  # of a steady reward's value, which a horizon without a time limit leaves out
_LONGEST_HORIZON = 10_000
_FITS, _T_QUANTILE = 5, 2.776  # Student's, at 97.5%, for 4 degrees of freedom
_FEWEST_EPISODES = 5


class _Evaluation(Settings):
    sample: bool = False
    seed: int = Field(0, ge=0)


class _Overrides(Settings):
    data: DataSettings
    fqe: FittedQSettings = FittedQSettings()
    evaluation: _Evaluation = _Evaluation()


def evaluate_on_data(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: Checkpoint = "last",
    policy: str | None = None,
    code: Mapping[str, Callable[..., Any]] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Estimates a policy's discounted return by fitted Q evaluation, and finds where the policy leaves the data.

    Args:
        run: A run's folder or URL.
        data: The path of the logged episodes.
        overrides: Settings by dotted path: any under `data` and `fqe`, `evaluation.sample` and `evaluation.seed`.
        checkpoint: `"last"`, `"best"` or a step.
        policy: Which policy, if the run has several.
        code: Code that the run cannot import, such as a notebook's class, by its key in the config.
        trust_code: Lets the code run that someone else's run holds.

    Returns:
        What `steadyrl eval --data --json` prints.
    """
    state = read_policies_state(run, checkpoint, trust_code=trust_code)
    saved = read_policy(state, policy, code or {})
    if saved.statistics:
        raise InputError("The policy was trained behind a wrapper that normalises observations, which data lacks.")
    stored = RunFolder.open(run).read_config().data if RunFolder.holds_run(run) else {}
    asked = _read_overrides(stored.get("data"), whole_path(os.fspath(data), Path.cwd()), overrides or {})
    gamma = value_at(saved.policy_spec.settings.gamma, state["steps"]) if asked.fqe.gamma is None else asked.fqe.gamma

    dataset, spaces = open_dataset(asked.data), saved.policy_spec.spaces
    horizon = _horizon(asked.fqe.horizon or stored.get("max_episode_steps") or _time_limit(dataset), gamma)
    for key, problem in dataset.remarks.unsettled.items():
        raise SettingError(key, problem)
    episodes = StoredData(dataset, asked.data, replace(spaces, observation=spaces.own_observation))
    seed, notes = asked.evaluation.seed, episodes.notes
    with torch_threads(1), torch_settings(HOST):
        transitions = Transitions(episodes, saved, asked.evaluation.sample, stream(seed, "fqe"))
        if len(transitions.episodes) < _FEWEST_EPISODES:
            problem = f"The data has {len(transitions.episodes)} episodes, and an interval needs {_FEWEST_EPISODES}."
            raise InputError(f"{problem} Give more, or check with `steadyrl check-data` that their ends are found.")
        fitted_q = FittedQ(transitions, asked.fqe, compiled=asked.fqe.compile and not why_no_builds())
        fits = [fitted_q.estimate(gamma, horizon, stream(seed, "fqe", it)) for it in range(_FITS)]
        outside = coverage(transitions, stream(seed, "coverage"))
    estimate, reach = float(np.mean(fits)), _T_QUANTILE * float(np.std(fits, ddof=1))
    result = {"steps": state["steps"], "episodes": len(transitions.episodes)}
    result |= {"transitions": transitions.episodes.transitions, "gamma": gamma, "horizon": horizon}
    result |= {"discounted_return": estimate, "interval": [estimate - reach, estimate + reach]}
    return result | {"data_discounted_return": transitions.discounted_return(gamma, horizon), **outside, "notes": notes}


def _read_overrides(trained_on: Mapping[str, Any] | None, path: str, overrides: Mapping[str, Any]) -> _Overrides:
    """Files of the kind that the run was trained on are read as those were. Another Minari set has its own units."""
    is_alike = trained_on and Path(trained_on["path"]).suffix.lower() == Path(path).suffix.lower()
    if trained_on and trained_on["path"] != path and find_files(path)[0].name == METADATA:
        is_alike = False
    data = {**(trained_on if trained_on and is_alike else {}), "path": path, "share": None, "validation": 0}
    for key in by_path(overrides).keys() & {"data", "data.path", "data.share", "data.validation"}:
        raise SettingError(key, "has no effect on an evaluation, which reads all of the data that it is given.")
    return validate(_Overrides, Document.of({"data": data}).overridden(overrides, "the overrides").data)


def _time_limit(dataset: Dataset) -> int | None:
    """The greatest length, if several episodes were truncated at it."""
    longest = int(dataset.lengths.max())
    return longest if np.count_nonzero(dataset.lengths[~dataset.terminated] == longest) > 1 else None


def _horizon(limit: int | None, gamma: float) -> int:
    needed = math.inf if gamma == 1 else math.ceil(math.log(_TAIL) / math.log(max(gamma, _TAIL)))
    if (horizon := min(limit or math.inf, needed)) > _LONGEST_HORIZON:
        problem = f"is needed, since a discount factor of {gamma:g} looks more than {_LONGEST_HORIZON:,} steps ahead."
        raise SettingError("fqe.horizon", f"{problem} Set it to the episodes' length, or lower fqe.gamma.")
    return int(horizon)
