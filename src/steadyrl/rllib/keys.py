"""RLlib's keys: how they are spelt, their defaults, and those that have no counterpart."""

import functools
import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from steadyrl.config.conversion import Fate, KeyMapper
from steadyrl.core.errors import suggestion
from steadyrl.core.tree import dotted

_KEPT_WHOLE = (
    "env_config",
    "policies",
    "custom_model_config",
    "tf_session_args",
    "local_tf_session_args",
    "stats_cls_lookup",
)
_MAY_BE_MINUS_ONE = ("stop.", "config.v_m", "config.target_entropy")  # elsewhere RLlib marks a retired key with -1
_KEYS_OF_A_DUMP = 90  # no one writes so many by hand


class Mapper(KeyMapper):
    """Names are of keys under `config`, or with a leading slash, of the experiment's own."""

    def __init__(self, experiment: Mapping[str, Any], algorithm: str) -> None:
        super().__init__("RLlib", dotted(experiment, whole=_is_one_value))
        self.algorithm, self.rllib_defaults = algorithm, _rllib_defaults(algorithm)
        self.untouched = {key for key in self.given if len(self.given) > _KEYS_OF_A_DUMP and self.is_default(key)}

    def key_of(self, name: str) -> str | None:
        key = name[1:] if name.startswith("/") else f"config.{name}"
        return None if key in self.given and self._is_retired(key) else key

    def is_default(self, key: str) -> bool:
        value = self.given[key]
        return self._is_retired(key) or (key in self.rllib_defaults and _comparable(value) == self.rllib_defaults[key])

    def _is_retired(self, key: str) -> bool:
        return type(self.given[key]) is int and self.given[key] == -1 and not key.startswith(_MAY_BE_MINUS_ONE)


def _is_one_value(path: str, section: Mapping[Any, Any]) -> bool:
    return type(section) is not dict or not section or path.rpartition(".")[2] in _KEPT_WHOLE


@functools.cache
def _rllib_defaults(algorithm: str) -> dict[str, Any]:
    """What `to_dict()` gives in Ray 2.61. A class or function stands there as <its name>."""
    known = json.loads((resources.files(__package__) / "defaults.json").read_bytes())
    return {f"config.{key}": value for key, value in (known["common"] | known.get(algorithm, {})).items()}


def _comparable(value: Any) -> Any:
    text = json.dumps(value, skipkeys=True, default=lambda it: f"<{getattr(it, '__qualname__', type(it).__name__)}>")
    return json.loads(text)


# Patterns of keys under `config`, or of the experiment's own. The first that matches counts.
_NOT_NEEDED = {
    "steadyrl uses PyTorch, and compiles the update itself": (
        "framework framework_str use_pytorch eager* *tf_session_args torch_* enable_tf1* _tf_* simple_optimizer"
    ),
    "numerics.device picks a GPU where one pays": "gpu num_gpus* _fake_gpus local_gpu_idx num_learner*",
    "Ray's placement; --workers and --backend say where envs run": (
        "num_cpus* custom_resources* resources_per_trial* trial_resources* placement_strategy *memory_per_worker "
        "create_local_env_runner create_env_on_driver remote_* evaluation_num_*ers evaluation_parallel_* gym_env_vec*"
    ),
    "a worker that fails is replaced unasked, and its episodes are replayed": (
        "recreate_failed_* restart_failed_* ignore_*_failures max_num_*_restarts num_consecutive_* max_failures "
        "delay_between_* *_health_probe_* validate_*_after_construction"
    ),
    "replay holds each frame once, and is in every checkpoint": "compress_observations store_buffer_in_checkpoints",
    "reports fall on steps, so that they repeat": "min_iter_time_s min_time_s_per_* min_train_timesteps_per_*",
    "an iteration has a fixed size, and episodes run on across iterations": "batch_mode",
    "policy_lag fixes how old the acting weights are, so nothing is queued": (
        "broadcast_interval learner_queue_* simple_queue_size minibatch_buffer_size max_sample_requests_* timeout_s_* "
        "num_aggregat* num_data_loader_buffers num_multi_gpu_tower_stacks num_gpu_loader_threads"
    ),
    "there is always a checkpoint at the end": "checkpoint_at_end checkpoint_config.checkpoint_at_end",
    "--out names the run's folder": "local_dir storage_path name upload_dir",
    "actions are always scaled to the env's bounds and kept within them": "clip_actions normalize_actions",
    "it is read from the env": "observation_space action_space _is_atari",
    "`wandb login` or WANDB_API_KEY gives the key, which stays out of configs": "*wandb.api_key*",
    "the config is always logged": "*wandb.log_config",
    "it has no effect on what is learned": (
        "log_* verbose *_timeout_s max_requests_* disable_env_checking render_env evaluation_config.render_env "
        "*_filter_stats synchronize_filters keep_per_episode_* export_native_* _prior_* _validate_config"
    ),
    "it arranges RLlib's own machinery": (
        "optimizer.* optimizer_class enable_rl_module* enable_env_runner* enable_connectors _enable_* _disable_* "
        "algo_class *worker_side_prioritization per_worker_exploration "
        "*.no_local_replay_buffer *.replay_buffer_shards_* sample_async"
    ),
    "no schedule uses it": "schedule_max_timesteps",
    "only a policy and a value function can share layers": "model.vf_share_layers",
    "there is no LSTM": "model.lstm_cell_size model.max_seq_len",
    "it only applies to Atari": "model.dim model.grayscale model.zero_mean model.framestack preprocessor_pref",
}
_UNSUPPORTED = {
    "write the model as a torch module, and name it as model.custom": "*custom_model* *rl_module_spec*",
    "write it as a class, and name it as model.distribution": "*custom_action_dist",
    "set model.memory to lstm, gru, or a module of your own": "*use_lstm *lstm_* *attention*",
    'give metrics in info["metrics"], or write a callback for `callbacks`': "callbacks* custom_eval*",
    "IMPALA and APPO learn from fresh rollouts only; algorithm.epochs reuses them": "replay_proportion replay_*_slots",
    "wrap the env instead": "*_connector *custom_preprocessor observation_fn",
    "steadyrl does not train from stored data or write it": "input* output* offline_*",
    "RLlib's checkpoints cannot be read": "restore",
    "steps are always env steps": "*count_steps_by",
}
_ALWAYS_SO = {  # what steadyrl does anyway
    "explore": True,
    "exploration_enabled": True,
    "shuffle_sequences": True,
    "exploration_config.type": "StochasticSampling",
    "replay_buffer_config.replay_sequence_length": 1,
    "multiagent.count_steps_by": "env_steps",
    "use_state_preprocessor": False,
}


def record_unmapped(mapper: Mapper) -> None:
    """The keys that have no counterpart: why none is needed, or what to do instead."""
    for key in [key for key in mapper.given if key not in mapper.entries]:
        mapper.record(key, *_fate(mapper, key))


def _fate(mapper: Mapper, key: str) -> tuple[Fate, str]:
    name, value = key.removeprefix("config."), mapper.given[key]
    if why := _look_up(_NOT_NEEDED, name):
        return "not needed", why
    if mapper.is_default(key):
        return "untouched default", ""
    if value is None or (isinstance(value, dict | list) and not value):
        return "not needed", "it is empty"
    if name in _ALWAYS_SO and value == _ALWAYS_SO[name]:
        return "not needed", "it is always so"
    if remedy := _look_up(_UNSUPPORTED, name):
        return "unsupported", remedy
    if key in mapper.rllib_defaults or name in _ALWAYS_SO:
        return "unsupported", "steadyrl has nothing like it"
    known = (it.removeprefix("config.") for it in mapper.rllib_defaults)
    return "unsupported", f"it is not a known key of {mapper.algorithm.upper()}.{suggestion(name, known)}"


def _look_up(table: dict[str, str], name: str) -> str | None:
    matching = (text for text, patterns in table.items() if any(fnmatchcase(name, it) for it in patterns.split()))
    return next(matching, None)
