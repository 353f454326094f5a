"""What `data` means for the rest of a config: an offline run, or stored episodes mixed into an online one."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.config.policies import PolicyConfig
from steadyrl.config.schema import RunSettings
from steadyrl.core.documents import Document
from steadyrl.core.errors import SettingError
from steadyrl.core.tree import dotted
from steadyrl.core.urls import is_url
from steadyrl.core.validation import validate
from steadyrl.data.formats import whole_path
from steadyrl.data.settings import DataSettings, is_offline

if TYPE_CHECKING:  # a bad config is refused before torch is imported
    from steadyrl.config.config import Config
    from steadyrl.data.stored import StoredData
    from steadyrl.nets.algorithm import Algorithm

_MIXED_SHARE, _HELD_OUT = 0.5, 0.1
_UPDATES_BETWEEN_EVALUATIONS = 5000
_ITERATION = {"collect_steps": 250, "policy_lag": 0}
# The settings that need an env or a replay buffer, with the value at which each does nothing.
_ONLINE_ONLY = {"learning_starts": 0, "curiosity": 0, "policy_checkpoints": False}
_REPLAY_ONLY = {"prioritized": False, "hindsight": False}
_OF_UPDATES = ("steps", "minutes", "custom", "evaluation", "policies", "time")


def read_data(document: Document) -> DataSettings:
    """With a path that holds wherever the run is resumed. One in a file starts from that file's folder."""
    if (given := document.data.get("data")) is None:
        raise SettingError("data", "is missing. Give it the path of the stored episodes.")
    data = validate(DataSettings, {"path": given} if isinstance(given, str | Path) else given, "data")
    if is_url(data.path):
        raise SettingError("data.path", "is a URL. Download the data, and give its path on this machine.")
    is_in_file = document.where("data.path").startswith(document.origins[""])
    return data.model_copy(update={"path": whole_path(data.path, document.folder if is_in_file else Path.cwd())})


def with_data_defaults(top: RunSettings, policies: Mapping[str, PolicyConfig], document: Document) -> RunSettings:
    """Fills in data.share, data.validation and evaluation.every, whose defaults depend on the algorithm."""
    from steadyrl.algorithms.off_policy import OffPolicy

    (policy, *others), data, evaluation = policies.values(), read_data(document), top.evaluation
    if others or top.self_play:
        raise SettingError("data", "holds the episodes of one policy. Train one, without self_play.")
    if not issubclass(policy.algorithm, OffPolicy):
        remedy = "Set algorithm.name to bc, iql, td3_bc or cql, or to an off-policy one such as sac or dqn."
        raise SettingError("data", f"cannot be learned from by an on-policy algorithm. {remedy}")
    share = data.share or (1.0 if policy.algorithm.offline else _MIXED_SHARE)
    if share < 1 and top.env is None and top.model_copy(update={"data": None}).needs_env:
        remedy = "Name one, or learn from the data alone: with bc, iql, td3_bc or cql, or with data.share: 1."
        raise SettingError("env", f"is missing, and the stored episodes are only {share:.0%} of each batch. {remedy}")
    if share == 1 and top.env is not None and "every" not in evaluation.model_fields_set:  # or nothing would use it
        evaluation = evaluation.model_copy(update={"every": _UPDATES_BETWEEN_EVALUATIONS})
    validation = _HELD_OUT * (share == 1) if data.validation is None else data.validation
    data = data.model_copy(update={"share": share, "validation": validation})
    return top.model_copy(update={"data": data, "evaluation": evaluation})


def check_offline_metric(key: str, metric: str) -> None:
    if metric.partition(".")[0] not in _OF_UPDATES:
        remedy = "Use steps, which counts updates, evaluation.return_mean, or one of policies.default's metrics."
        raise SettingError(key, f"cannot go by {metric}, since an offline run plays no episodes. {remedy}")


def offline_defaults(config: Config, algorithm: type[Algorithm]) -> dict[str, Any]:
    """Laid over the algorithm's own."""
    if not is_offline(config.data):
        return {}
    own = {key: value for key, value in _ONLINE_ONLY.items() if key in algorithm.Settings.model_fields}
    return _ITERATION | {"algorithm": own | {"updates_per_step": 1, "replay": _REPLAY_ONLY}}


def check_data(data: StoredData, algorithm: Any) -> None:
    if algorithm.needs_rewards:
        for key, problem in data.dataset.remarks.unsettled.items():
            raise SettingError(key, problem)
    settings = dict(algorithm.settings) | dotted({"replay": dict(algorithm.settings.replay)})
    if not is_offline(data.settings):
        if settings["batch_size"] < 2 * algorithm.sequence_length:
            raise SettingError("algorithm.batch_size", "is too small to be shared with stored data. Double it.")
        return
    for key, idle in dotted(_ONLINE_ONLY | {"replay": _REPLAY_ONLY}).items():
        if settings.get(key, idle) not in (idle, "auto"):
            raise SettingError(f"algorithm.{key}", "would have no effect, since the run is offline. Leave it out.")
