"""Maps the keys of one RLlib experiment to ours, and reports what became of each."""

import functools
import json
import reprlib
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, create_model

from steadyrl.core.documents import Document
from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Live, Scheduled, Settings
from steadyrl.core.tree import dotted
from steadyrl.core.validation import validate

Fate = Literal["carried over", "changed", "not needed", "unsupported", "untouched default"]

_WIDTH = 110
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class Entry(NamedTuple):
    key: str
    value: Any
    fate: Fate
    detail: str


@dataclass(frozen=True)
class Conversion:
    """`config` goes to `Trainer` or `tune.run`. Printing it says what became of each key."""

    name: str
    _document: Document = field(repr=False)
    entries: list[Entry] = field(repr=False)
    _defaults: dict[str, Any] = field(repr=False)  # RLlib's, by our keys, where the source was silent
    notes: list[str] = field(repr=False)

    @property
    def config(self) -> dict[str, Any]:
        return self._document.data

    @property
    def unsupported(self) -> list[Entry]:
        return self._with("unsupported")

    def __str__(self) -> str:
        lines = [f"{self.name}: {len(self.entries)} keys"]
        for fate in ("carried over", "changed", "not needed", "unsupported"):
            told = [f"{_short(it.key)}: {brief(it.value)} -> {it.detail}" for it in self._with(fate)]
            lines += _block(f"{fate.capitalize()} ({len(told)})", told)
        untouched = [_short(entry.key) for entry in self._with("untouched default")]
        lines += _block(f"Untouched defaults ({len(untouched)})", [", ".join(untouched)])
        written = ", ".join(f"{key}={brief(value)}" for key, value in self._defaults.items())
        lines += _block("Written in to match RLlib's defaults", [written])
        return "\n".join(lines + _block("Notes", self.notes))

    def _with(self, fate: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.fate == fate]


def brief(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.isprintable() and len(value) < 200 else _BRIEF.repr(value)


def _short(key: str) -> str:
    return key.removeprefix("config.")


def _block(heading: str, paragraphs: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "      ", break_long_words=False, break_on_hyphens=False)
    lines = [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]
    return ["", heading, *lines] if lines else []


Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[Scheduled, Live(least=0)]
Layers = list[Size]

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


class Found(NamedTuple):
    value: Any
    key: str | None  # none: the source is silent, and this is RLlib's default


class KeyMapper:
    """Setting one of our keys also records what became of RLlib's, so that none is dropped.

    Names are of keys under `config`, or with a leading slash, of the experiment's own.
    """

    def __init__(self, experiment: Mapping[str, Any], algorithm: str) -> None:
        self.algorithm, self.given = algorithm, dotted(experiment, whole=_is_one_value)
        self.config: dict[str, Any] = {}  # by dotted path
        self.sources: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        self.notes: list[str] = []
        self.entries: dict[str, Entry] = {}
        self.rllib_defaults = _rllib_defaults(algorithm)
        is_dump = len(self.given) > _KEYS_OF_A_DUMP
        self._untouched = {key for key in self.given if is_dump and self.is_default(key)}

    def is_default(self, key: str) -> bool:
        value = self.given[key]
        return self._is_retired(key) or (key in self.rllib_defaults and _comparable(value) == self.rllib_defaults[key])

    def has(self, *names: str) -> bool:
        return bool(self._present(names, None))

    def read(self, kind: Any, default: Any, *names: str, nullable: bool = False) -> Found:
        """The first of several spellings that is there."""
        keys = self._present(names, ... if nullable else None)
        if not keys:
            return Found(default, None)
        for other in keys[1:]:
            self.record(other, "not needed", f"{keys[0].removeprefix('config.')} overrides it")
        try:
            return Found(validate(_model(kind), {"value": self.given[keys[0]]}).value, keys[0])
        except SettingError as error:
            raise SettingError(keys[0], error.problem) from None

    def put(self, target: str, value: Any, *origins: Found, how: str = "") -> None:
        """Sets one of our keys. With `how`, its origins count as changed."""
        self.config[target] = value = _as_lists(value)
        keys = [origin.key for origin in origins if origin.key]
        if all(key in self._untouched for key in keys):
            self.defaults[target] = value
        for key in keys:
            self.sources.setdefault(target, key)
            detail = f"{target}={brief(value)} ({how})" if how else target
            if (earlier := self.entries.get(key)) and earlier.fate in ("carried over", "changed"):
                self.record(key, "changed" if how else earlier.fate, f"{earlier.detail}; {detail}")
            else:
                self.record(key, "changed" if how else "carried over", detail)

    def carry(self, target: str, kind: Any, default: Any, *names: str, nullable: bool = False) -> Any:
        """With no default, a key that is absent stays so."""
        found = self.read(kind, default, *names, nullable=nullable)
        if found.key or default is not None or nullable:
            self.put(target, found.value, found)
        return found.value

    def drop(self, why: str, *names: str) -> None:
        for key in self._present(names, None):
            self.record(key, "not needed", why)

    def record(self, key: str | None, fate: Fate, detail: str) -> None:
        if key is not None:
            value = "..." if key.endswith("api_key") else self.given[key]
            self.entries[key] = Entry(key, value, "untouched default" if key in self._untouched else fate, detail)

    def _is_retired(self, key: str) -> bool:
        return type(self.given[key]) is int and self.given[key] == -1 and not key.startswith(_MAY_BE_MINUS_ONE)

    def _present(self, names: tuple[str, ...], absent: Any) -> list[str]:
        keys = (name[1:] if name.startswith("/") else f"config.{name}" for name in names)
        found = [key for key in keys if self.given.get(key, absent) is not absent and not self._is_retired(key)]
        return sorted(found, key=lambda key: key in self._untouched)


def _is_one_value(path: str, section: Mapping[Any, Any]) -> bool:
    return type(section) is not dict or not section or path.rpartition(".")[2] in _KEPT_WHOLE


@functools.cache
def _model(kind: Any) -> Any:
    return create_model("Value", __base__=Settings, value=(kind, ...))


@functools.cache
def _rllib_defaults(algorithm: str) -> dict[str, Any]:
    """What `to_dict()` gives in Ray 2.61. A class or function stands there as <its name>."""
    known = json.loads((resources.files(__package__) / "defaults.json").read_bytes())
    return {f"config.{key}": value for key, value in (known["common"] | known.get(algorithm, {})).items()}


def _comparable(value: Any) -> Any:
    text = json.dumps(value, skipkeys=True, default=lambda it: f"<{getattr(it, '__qualname__', type(it).__name__)}>")
    return json.loads(text)


def _as_lists(value: Any) -> Any:
    return [_as_lists(inner) for inner in value] if isinstance(value, list | tuple) else value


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


def record_unmapped(mapper: KeyMapper) -> None:
    """The keys that have no counterpart: why none is needed, or what to do instead."""
    for key in [key for key in mapper.given if key not in mapper.entries]:
        mapper.record(key, *_fate(mapper, key))


def _fate(mapper: KeyMapper, key: str) -> tuple[Fate, str]:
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
