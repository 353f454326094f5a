"""Reads RLlib's checkpoints of both API stacks: where the policies lie, their spaces, and their connectors."""

import base64
import io
import math
import re
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from steadyrl.core.errors import InputError
from steadyrl.core.parts import is_bounded, key_of, leaves
from steadyrl.core.spaces import ONE_HOT_KINDS, Spaces
from steadyrl.importing.pickles import MAX_BYTES, Object, read_pickle
from steadyrl.importing.rllib_models import Networks, NewStack, OldStack
from steadyrl.importing.source import (
    CLONE,
    OWN_MODEL,
    NamedArrays,
    Source,
    Unsupported,
    numbers,
    pickled_space,
    spaces_of,
    to_space,
    width,
)

_ARGUMENTS = "class_and_ctor_args.pkl"
_MARKERS = ("rllib_checkpoint.json", "algorithm_state.pkl", "policy_state.pkl", "module_state.pkl", _ARGUMENTS)
_MODULES = ("learner_group/learner/rl_module/*", "learner/rl_module/*", "rl_module/*", "*", ".")
# RLlib's algorithms, and the one here that has their networks.
_ALGORITHMS = {"APPO": "appo", "IMPALA": "impala", "DQN": "dqn", "SAC": "sac", "CQL": "sac"}
_ALGORITHMS |= dict.fromkeys(("PPO", "BC", "MARWIL", "A3C", "PG"), "ppo")
# Those that change no observation and no action.
_PLUMBING = re.compile(
    r"Add(Observations|States)FromEpisodesToBatch|AddTimeDimToBatchAndZeroPad|AgentToModuleMapping|NumpyToTensor"
    r"|(Batch|UnBatchTo)IndividualItems|GetActions|TensorToNumpy|ModuleToAgentUnmapping|RemoveSingleTsTimeRankFromBatch"
    r"|ListifyDataForVectorEnv|(ObsPreprocessor|StateBuffer|ViewRequirementAgent|ClipRewardAgent)Connector"
    r"|(ConvertToNumpy|(Immutable|Normalize|Clip)Actions)Connector"
)
_FILTER_EPSILON = 1e-6
_ALPHA = 0.01  # the new stack does not save its temperature, and a trained policy's is small


def is_checkpoint(path: Path) -> bool:
    return path.name in _MARKERS if path.is_file() else any((path / name).is_file() for name in _MARKERS)


def policies_in(path: Path, normalizer: str | None) -> dict[str, Callable[[], Source]]:
    """A reader for each, by name. `path` is an algorithm's folder, or any inside it that holds policies."""
    folder = (path.parent if path.is_file() else path).resolve()
    for pattern in ("policies/*", "."):
        if found := sorted(folder.glob(f"{pattern}/policy_state.pkl")):
            return {it.parent.name: partial(_read_policy, it, normalizer) for it in found}
    for pattern in _MODULES:
        if found := sorted(folder.glob(f"{pattern}/module_state.pkl")):
            return {it.parent.name: partial(_read_module, it.parent, normalizer) for it in found}
    raise InputError(
        f"{path} has no policy_state.pkl or module_state.pkl. Give the whole of a checkpoint, of Ray 2.1 or later and "
        "saved without msgpack."
    )


def _read_module(folder: Path, normalizer: str | None) -> Source:
    kind, _, arguments = _made_with(folder)
    known = re.fullmatch(r"ray\.rllib\.algorithms\.[\w.]+\.(?:Default)?(\w+?)TorchRLModule", kind.name)
    if not known or known[1].upper() not in _ALGORITHMS:
        raise Unsupported(f"has the module {kind}, and only those of {', '.join(_ALGORITHMS)} can be read. {OWN_MODEL}")
    if (catalog := arguments.get("catalog_class")) and not catalog.name.startswith("ray.rllib.algorithms."):
        raise Unsupported(f"has the catalog {catalog}, whose code the file would run. {OWN_MODEL}")
    root = next((it.parent for it in folder.parents[:3] if it.name == "learner_group"), None)
    config = _fields(_made_with(root)[1][0]) if root and (root / _ARGUMENTS).exists() else {}
    places = (root / "env_runner", root) if root else ()
    runner = next((it for it in places if (it / "env_to_module_connector").is_dir()), None)
    observation = pickled_space(arguments["observation_space"])
    connectors = _Connectors(observation)
    if runner:
        connectors.read(runner, folder.name, normalizer)
        config |= connectors.action_settings
    elif (normalizer or "").lower() != "none" and (config.get("_env_to_module_connector") or _is_filtered(observation)):
        raise Unsupported(
            "seems to have had connectors such as MeanStdFilter, which are not with it. Give the whole algorithm's "
            "checkpoint. If it had none, use steadyrl import-policy with --normalizer none."
        )

    model, weights = _fields(arguments["model_config"] or {}), NamedArrays(read_pickle(folder / "module_state.pkl"))
    spaces = spaces_of(connectors.observation, pickled_space(arguments["action_space"]))
    source = _source(known[1], NewStack(weights, model, observation.shape or ()), spaces, config | model)
    free = next((it for it in ("pi.log_std", "_pi_head.log_std") if it in weights), None)
    limit = model.get("log_std_clip_param", 20)
    _read_actions(source, config, weights.take(free) if free else None, limit)
    weights.refuse_unread(r"^_?target_|^_old_|log_std_clip_param_const$")
    if any(layer.norm for layer in (*source.actor.body, *source.actor.head)):
        source.config["model"]["layer_norm_epsilon"] = 1e-3
    if source.config["algorithm"]["name"] == "sac":
        source.tensors["log_alpha"] = np.log([_ALPHA])
        source.config["algorithm"] |= {"clip_best_action": True} if spaces.continuous else {}
    if connectors.frames > 1:
        source.config["observations"]["frame_stack"] = connectors.frames
    if runner and (runner / "state.pkl").exists():
        source.steps = int(read_pickle(runner / "state.pkl").get("num_env_steps_sampled_lifetime", 0))
    if own := connectors.filter:
        switches = own["de_mean_to_zero"], own["de_std_to_one"], own["clip_by_value"]
        _normalize(source, own["running_stats"], *switches, as_floats=connectors.filters_floats)
    if not config:
        source.notes.append("Its algorithm's checkpoint is not around it, so RLlib's default connectors are assumed.")
    return source


class _Connectors:
    """What the new stack does between the env and a module."""

    def __init__(self, of_module: gymnasium.Space) -> None:
        self.observation, self.frames, self.filters_floats = of_module, 1, False  # the first becomes the env's own
        self.filter: dict[str, Any] = {}
        self.action_settings: dict[str, Any] = {}

    def read(self, runner: Path, module: str, normalizer: str | None) -> None:
        _, (of_env, _), before = _made_with(runner / "env_to_module_connector")
        found: list[str] = []
        for kind, _, options in before["connectors"] + _made_with(runner / "module_to_env_connector")[2]["connectors"]:
            name = kind.short_name if kind.name.startswith("ray.rllib.connectors.") else kind.name
            if name == "NormalizeAndClipActions":
                self.action_settings = options
            elif name.lstrip("_") == "FrameStacking" and not found:
                self.frames = options["num_frames"]
            elif name == "MeanStdFilter" and name not in found and self.frames == 1:
                self.filters_floats = "FlattenObservations" in found
            elif not _PLUMBING.fullmatch(name) and (name != "FlattenObservations" or options.get("keys_to_remove")):
                raise Unsupported(f"has the connector {name}, which has no counterpart here. {CLONE}")
            found.append(name)
        states = {}
        if "MeanStdFilter" in found:
            states = read_pickle(runner / "env_to_module_connector" / "MeanStdFilter" / "state.pkl")
        if states or self.frames > 1 or "FlattenObservations" in found:
            own: Any = pickled_space(of_env)
            agents = own.spaces if "AgentToModuleMapping" in found else {None: own}
            agent = self._agent(agents, module, normalizer, has_filter=bool(states))
            self.observation, self.filter = agents[agent], states[agent] if states else {}

    def _agent(self, agents: Mapping[Any, Any], module: str, asked: str | None, *, has_filter: bool) -> Any:
        """One whose observations the module read. The function that says which is code."""
        size, action = math.prod(self.observation.shape or ()), gymnasium.spaces.Discrete(1)
        sizes = {key: sum(map(width, spaces_of(it, action).observation.parts.values())) for key, it in agents.items()}
        fitting = [key for key, own in sizes.items() if own * self.frames == size] or list(agents)
        fitting = [key for key in fitting if str(key) == (asked or module)] or fitting
        if len(fitting) > 1 and (has_filter or any(agents[key] != agents[fitting[0]] for key in fitting)):
            raise Unsupported(
                f"may have played {' or '.join(map(str, fitting)):.200}, whose observations were treated apart. Use "
                f"steadyrl import-policy with --policy {module} --normalizer AGENT."
            )
        return fitting[0]


def _read_policy(file: Path, normalizer: str | None) -> Source:
    state = read_pickle(file)
    spec, weights = state["policy_spec"], NamedArrays(state["weights"])
    config, kind = _fields(spec["config"]), str(spec["policy_class"])
    if re.search(r"TF[12]?Policy$", kind):
        raise Unsupported(f"was trained with TensorFlow, and only PyTorch's weights can be read. {CLONE}")
    known = re.fullmatch(r"(\w+?)TorchPolicy", kind)
    if not known or known[1].upper() not in _ALGORITHMS:
        raise Unsupported(f"has the class {kind:.200}, and only those of {', '.join(_ALGORITHMS)} can be read. {CLONE}")
    observation, action = (_described_space(spec[key]) for key in ("observation_space", "action_space"))
    spaces = spaces_of(observation, action)
    source = _source(known[1], OldStack(weights, config, observation.shape or ()), spaces, config)
    free = "_append_free_log_std.log_std"
    _read_actions(source, config, weights.take(free) if free in weights else None, 20)
    weights.refuse_unread(
        r"_value_branch|value_layer|(^|\.)(flatten|one_hot)_\d|sigma_[wb]$|^log_alpha|^target_entropy"
    )
    source.steps = int(state["global_timestep"])
    if source.config["algorithm"]["name"] == "sac":
        source.tensors["log_alpha"] = weights.take("log_alpha")
    if config.get("noisy"):
        source.notes.append("Its noisy layers come as their means, without the noise that RLlib adds to every action.")
    if is_preprocessed := not config.get("_disable_preprocessor_api"):
        _read_preprocessor(source, observation)
    filters = []
    connectors = [it for _, pipeline in state.get("connector_configs", {}).values() for it in pipeline]
    for name, options in connectors:
        if name.endswith("MeanStdObservationFilterAgentConnector"):
            filters.append(options)
        elif not _PLUMBING.fullmatch(name):
            raise Unsupported(f"has the connector {name:.100}, which has no counterpart here. {CLONE}")
    if len(filters) != (config.get("observation_filter", "NoFilter") != "NoFilter"):
        raise Unsupported("had an observation_filter whose statistics are not in it. Save it with Ray 2.3 or later.")
    as_floats = is_preprocessed and (not isinstance(observation, gymnasium.spaces.Box) or observation.shape == (128,))
    for own in filters:
        _normalize(source, own["running_stats"], own["demean"], own["destd"], own["clip"], as_floats=as_floats)
    return source


def _read_preprocessor(source: Source, observation: gymnasium.Space) -> None:
    """RLlib's preprocessor treats any space with the shape of Atari's memory or screen as Atari's."""
    for key, part in source.spaces.observation.parts.items():
        if part.kind not in ONE_HOT_KINDS and part.shape == (128,):
            source.config["observations"]["specs"][key] = {"offset": 128, "scale": 1 / 128}
        elif part.shape == (210, 160, 3):
            raise Unsupported(f"had RLlib's preprocessor for raw Atari screens, which has no counterpart here. {CLONE}")
    if list(leaves(observation, sort=False)) != list(leaves(observation, sort=True)):
        problem = "is taken to have read its observation's keys in sorted order, as RLlib does with a plain dict."
        source.warnings.append(f"{problem} If the env gave an OrderedDict in another order, it acts differently here.")


def _source(theirs: str, stack: NewStack | OldStack, spaces: Spaces, config: Mapping[str, Any]) -> Source:
    name = _ALGORITHMS[theirs.upper()]
    networks: Networks = {"dqn": stack.q_network, "sac": stack.soft_actor_critic}.get(name, stack.actor_critic)()
    if networks[0].lstm and (name in ("dqn", "sac") or _reads_its_past(config)):
        raise Unsupported(f"has an LSTM that is not PPO's plain one, with no earlier action or reward. {OWN_MODEL}")
    algorithm = {"name": name} | numbers(config, gamma="gamma", lr="lr")
    if name == "dqn":
        algorithm["epsilon"] = 0.02
        if (atoms := config.get("num_atoms", 1)) > 1:
            algorithm |= {"distributional": True, "atoms": atoms, "support": [config["v_min"], config["v_max"]]}
    elif name == "sac":
        algorithm["lr"] = 3e-4  # it has three of its own, and leaves `lr` unused
    specs = {key: {"kind": "image", "channel_axis": "last", "scale": 1.0} for key in networks[0].images}
    sections: dict[str, Any] = {"algorithm": algorithm, "model": {}, "observations": {"specs": specs}, "actions": {}}
    return Source(f"RLlib's {theirs}", spaces, list(spaces.observation.parts), *networks, sections, env=_env(config))


def _reads_its_past(config: Mapping[str, Any]) -> bool:
    model = config if "lstm_use_prev_action" in config else config.get("model") or {}
    return bool(model.get("lstm_use_prev_action") or model.get("lstm_use_prev_reward"))


def _read_actions(source: Source, config: Mapping[str, Any], log_std: np.ndarray | None, limit: float) -> None:
    """Its outputs go part by part in sorted order, and a box's are its means and then its log standard deviations."""
    parts, name = source.spaces.action.parts, source.config["algorithm"]["name"]
    boxes = [part for part in parts.values() if part.kind == "box"]
    if not boxes and len(parts) == 1:
        return
    rows, start = {}, 0
    for part in sorted(parts.values(), key=lambda part: part.path):
        size = sum(part.choices) or part.low.size * (2 if log_std is None else 1)
        rows[key_of(part.path)], start = range(start, start + size), start + size
    if start != len(output := source.actor.head[-1]):
        raise Unsupported(
            f"has {len(output)} outputs, where the usual distribution of its actions has {start}. {CLONE}"
        )
    logits = [row for part in parts.values() if part.choices for row in rows[key_of(part.path)]]
    means, rest = (
        [row for it in boxes for row in rows[key_of(it.path)][it.low.size * half :][: it.low.size]] for half in (0, 1)
    )
    source.actor = source.actor.with_output(output.rows(logits + means + rest))
    if not boxes:
        return
    source.tensors |= {} if log_std is None else {"log_std": log_std}
    source.config["model"]["log_std_bounds"] = [-5, 2] if name == "sac" else [-limit, limit]
    normalizes = config.get("normalize_actions", True)
    rescaled = [normalizes and np.isfinite([it.low, it.high]).all() for it in boxes]
    is_linear = all((is_bounded(it) == own).all() for it, own in zip(boxes, rescaled))
    if name == "sac" and (config.get("_use_beta_distribution") or not (is_linear and normalizes)):
        raise Unsupported(f"does not squash its actions into their bounds with a tanh, as sac does here. {CLONE}")
    if not is_linear and any(rescaled):
        raise Unsupported(f"rescales only some of its bounded actions, and here it is all or none. {CLONE}")
    if not is_linear:
        source.config["actions"]["scale"] = "none"
        if normalizes or not config.get("clip_actions"):
            source.warnings.append("could give the env actions beyond their bounds in RLlib. Here they are clipped.")


def _normalize(source: Source, running: Any, centres: bool, divides: bool, limit: Any, *, as_floats: bool) -> None:
    parts = source.spaces.observation.parts
    if not as_floats and any(part.dtype.kind != "f" for part in parts.values()):
        raise Unsupported(f"has a MeanStdFilter over whole numbers, whose results RLlib cuts to whole numbers. {CLONE}")
    count = int(running[0]["num_pushes"])
    mean, squares = (
        np.hstack([_array(it[key]).ravel() for it in running]) for key in ("mean_array", "sum_sq_diff_array")
    )
    deviation = np.sqrt(np.maximum(squares, 0) / (count - 1) if count > 1 else 0 * squares) + _FILTER_EPSILON
    both, start = np.stack([mean * centres, deviation if divides else np.ones_like(mean)]), 0
    for key, part in parts.items():
        shape = [-1] if part.kind in ONE_HOT_KINDS else part.shape
        own = both[:, start : start + width(part)].reshape(2, *shape)
        source.statistics[key] = own[0], own[1]
        start += width(part)
    source.config["observations"]["normalized_limit"] = limit or 1e30
    source.steps = source.steps or count


def _is_filtered(space: gymnasium.Space) -> bool:
    """`MeanStdFilter` gives its module these bounds."""
    return isinstance(space, gymnasium.spaces.Box) and bool((space.low == -10).all() and (space.high == 10).all())


def _env(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only an id with plain arguments. Any other name could be made to run something."""
    name, arguments = config.get("env"), _fields(config.get("env_config") or {})
    is_id = isinstance(name, str) and re.fullmatch(r"(ale_py:)?(\w+/)?[\w-]+-v\d+", name)
    values = (it for value in arguments.values() for it in (value if isinstance(value, list) else [value]))
    if not is_id or not all(it is None or isinstance(it, str | int | float) for it in (*arguments, *values)):
        return {}
    return {"env": name} | ({"env_config": arguments} if arguments else {})


def _made_with(folder: Path) -> tuple[Object, tuple[Any, ...], dict[str, Any]]:
    content = read_pickle(folder / _ARGUMENTS)
    args, kwargs = content["ctor_args_and_kwargs"]
    return content["class"], args, kwargs


def _fields(config: Any) -> dict[str, Any]:
    """Of a dict, or of an object such as `DefaultModelConfig`."""
    return dict(config.items or config.state or {} if isinstance(config, Object) else config)


def _described_space(described: Mapping[str, Any]) -> gymnasium.Space:
    def read(space: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
        arrays = {key: _array(space[key]) for key in ("low", "high", "nvec") if key in space}
        return space["space"].replace("-", ""), {**space, **arrays}

    return to_space(described.get("original_space", described)["space"], read)


def _array(stored: str | np.ndarray) -> np.ndarray:
    if isinstance(stored, np.ndarray):
        return stored
    content = zlib.decompressobj().decompress(base64.b64decode(stored), MAX_BYTES // 16)
    return np.load(io.BytesIO(content), allow_pickle=False)
