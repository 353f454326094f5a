"""What `data` means for the rest of a config: an offline run, or stored episodes mixed into an online one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steadyrl.algorithms.off_policy import OffPolicy
from steadyrl.config.config import Config
from steadyrl.core.documents import Document
from steadyrl.core.errors import SettingError
from steadyrl.core.tree import dotted
from steadyrl.data.formats import whole_path
from steadyrl.data.settings import DataSettings
from steadyrl.data.stored import StoredData
from steadyrl.hooks.limits import Limit
from steadyrl.hooks.settings import EvaluationSettings
from steadyrl.nets.algorithm import Algorithm

_MIXED_SHARE, _HELD_OUT = 0.5, 0.1
_UPDATES_BETWEEN_EVALUATIONS = 5000
_ITERATION = {"collect_steps": 250, "policy_lag": 0}
# The settings that need an env or a replay buffer, with the value at which each does nothing.
_ONLINE_ONLY = {"learning_starts": 0, "curiosity": 0, "policy_checkpoints": False}
_REPLAY_ONLY = {"prioritized": False, "hindsight": False}
_OF_UPDATES = ("steps", "minutes", "custom", "evaluation", "policies", "time")


def data_of(config: Config) -> DataSettings | None:
    """With its defaults, and a path that holds wherever the run is resumed."""
    top, policies, document = config._settings, config._policies, config._document
    (policy, *others), data = policies.values(), top.data
    if data is None:
        for _ in (it for it in policies.values() if it.algorithm.offline):
            raise SettingError("data", "is missing, and the algorithm learns from stored episodes. Give their path.")
        return None
    if others or top.self_play:
        raise SettingError("data", "holds the episodes of one policy. Train one, without self_play.")
    if not issubclass(policy.algorithm, OffPolicy):
        remedy = "Set algorithm.name to bc, iql, td3_bc or cql, or to an off-policy one such as sac or dqn."
        raise SettingError("data", f"cannot be learned from by an on-policy algorithm. {remedy}")
    share = data.share or (1.0 if policy.algorithm.offline else _MIXED_SHARE)
    if share < 1 and top.env is None and top.model_copy(update={"data": None}).needs_env:
        remedy = "Name one, or learn from the data alone: with bc, iql, td3_bc or cql, or with data.share: 1."
        raise SettingError("env", f"is missing, and the stored episodes are only {share:.0%} of each batch. {remedy}")
    validation = _HELD_OUT * (share == 1) if data.validation is None else data.validation
    return data.model_copy(update={"path": located_path(data.path, document), "share": share, "validation": validation})


def is_offline(config: Config) -> bool:
    return (data := data_of(config)) is not None and data.share == 1


def located_path(path: str | Path, document: Document) -> str:
    """One in a file starts from that file's folder, and any other from the current one."""
    is_in_file = document.where("data.path").startswith(document.origins[""])
    return whole_path(path, document.folder if is_in_file else Path.cwd())


def check_offline_limits(limits: Iterable[Limit]) -> None:
    for limit in (it for it in limits if it.metric.partition(".")[0] not in _OF_UPDATES):
        remedy = "Use steps, which counts updates, or evaluation.return_mean with an env and evaluation.every."
        raise SettingError(limit.key, f"can never be reached, since an offline run plays no episodes. {remedy}")


def offline_defaults(config: Config, algorithm: type[Algorithm]) -> dict[str, Any]:
    """Laid over the algorithm's own."""
    if not is_offline(config):
        return {}
    own = {key: value for key, value in _ONLINE_ONLY.items() if key in algorithm.Settings.model_fields}
    return _ITERATION | {"algorithm": own | {"updates_per_step": 1, "replay": _REPLAY_ONLY}}


def evaluation_of(config: Config) -> EvaluationSettings:
    """In an offline run, nothing else would use the env."""
    given = config._evaluation_from(config._document.folder)
    is_default = is_offline(config) and config._env and "every" not in config._settings.evaluation.model_fields_set
    return given.model_copy(update={"every": _UPDATES_BETWEEN_EVALUATIONS}) if is_default else given


def check_data(data: StoredData, algorithm: Algorithm) -> None:
    assert isinstance(algorithm, OffPolicy)
    for key, problem in data.dataset.remarks.unsettled.items() if algorithm.needs_rewards else ():
        raise SettingError(key, problem)
    settings = dict(algorithm.settings) | dotted({"replay": dict(algorithm.settings.replay)})
    if data.settings.share != 1:
        if settings["batch_size"] < 2 * algorithm.sequence_length:
            raise SettingError("algorithm.batch_size", "is too small to be shared with stored data. Double it.")
        return
    for key, idle in dotted(_ONLINE_ONLY | {"replay": _REPLAY_ONLY}).items():
        if settings.get(key, idle) not in (idle, "auto"):
            raise SettingError(f"algorithm.{key}", "would have no effect, since the run is offline. Leave it out.")
