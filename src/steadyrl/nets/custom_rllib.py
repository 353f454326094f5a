"""RLlib's RLModules and ModelV2s as `model.custom`. Each is built and called as RLlib does it, which needs Ray."""

import importlib
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from steadyrl.core.errors import SettingError
from steadyrl.core.parts import Part, nested, nested_space
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.spaces import MASK, ONE_HOT_KINDS, Spaces
from steadyrl.nets.custom import TRIAL_ROWS, build_from, expect, rllib_base
from steadyrl.nets.distributions import bounded
from steadyrl.nets.memory import STATE
from steadyrl.nets.model_checks import check_acting
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_KEY, _OUTPUT, _VALUE = "model.custom", "action_dist_inputs", "value"
_DISTRIBUTIONS = ("TorchCategorical", "TorchDiagGaussian", "TorchMultiCategorical", "TorchMultiDistribution")
_LATE = 10**7  # env steps, as RLlib gives them to forward_exploration
_OWN_LOSS = "Give that term as algorithm.extra_loss."


def raw_specs(target: Any, spaces: Spaces) -> dict[str, dict[str, str]]:
    """The observation specs under which a module gets the env's own numbers. Only a ModelV2 gets one-hot codes."""
    discrete = "one_hot" if rllib_base(target) == "ModelV2" else "categories"
    return {
        key: {"kind": discrete if part.kind in ONE_HOT_KINDS else "vector", "channel_axis": "none"}
        for key, part in spaces.observation.parts.items()
    }


class RLlibActorCritic(nn.Module):
    """Takes the place of `ActorCritic`.

    A recurrent state is one row: a 1, then the module's tensors. So the zeros of an episode's start stand for the
    module's own initial state.
    """

    initial_state: Tensor

    def __init__(self, observations: Preprocessor, settings: Any, sizes: dict[str, int], *, has_critic: bool) -> None:
        super().__init__()
        target, spaces = settings.custom.load(), observations.spaces
        if not issubclass(target, nn.Module):
            raise SettingError(_KEY, f"is {target.__name__}, which is no PyTorch module. Port it to PyTorch.")
        self._api: Any = _ModelV2() if rllib_base(target) == "ModelV2" else _RLModule()
        self._observations = _Observations(observations)
        self._bounds, self._length = settings.log_std_bounds, settings.sequence_length
        self._layout = list(sizes.items()) if settings.distribution else _layout(spaces)
        width = sum(sizes.values())
        arguments = (target, settings.config, self._observations.space, spaces.action.to_gymnasium(), width)
        self.network = build_from(Reference(_KEY, partial(self._api.build, *arguments)), {}, {}, "model.config")
        self._api.check(self.network, width, has_distribution=bool(settings.distribution))

        leaves, self._state_structure = tree_flatten(self.network.get_initial_state())
        initial = [torch.as_tensor(it).detach().float() for it in leaves]
        self._state_shapes = [it.shape for it in initial]
        self.register_buffer("initial_state", torch.cat([torch.ones(1), *map(torch.flatten, initial)]), False)
        self.state_size = len(self.initial_state) if initial else 0
        self._try_out(observations, width, has_critic)

    def critic_parameters(self) -> list[nn.Parameter]:
        """Those that are known to serve only the value, so none."""
        return []

    def forward(self, features: Tensors, memory: Tensors, *, with_value: bool) -> Tensors:
        outputs = self._call(features, memory, learning=with_value or torch.is_grad_enabled(), with_value=with_value)
        pieces: dict[str, list[Tensor]] = {}
        for (name, _), piece in zip(self._layout, outputs.pop(_OUTPUT).split([n for _, n in self._layout], -1)):
            pieces.setdefault(name, []).append(piece)
        outputs |= {name: own[0] if len(own) == 1 else torch.cat(own, -1) for name, own in pieces.items()}
        if "log_std" in outputs:
            outputs["log_std"] = bounded(outputs["log_std"], *self._bounds)
        return outputs

    def _call(self, features: Tensors, memory: Tensors, *, learning: bool, with_value: bool, **options: Any) -> Tensors:
        batch = {"obs": self._api.observation(self._observations, features)}
        call = partial(self._api.call, self.network, learning=learning, with_value=with_value, **options)
        if not self.state_size:
            return call(batch)
        if STATE not in memory:
            raise SettingError(_KEY, "has a recurrent state, which only PPO, APPO and IMPALA keep for it.")
        state = torch.where(memory[STATE][:, :1] > 0, memory[STATE], self.initial_state)
        if "continues" in memory:
            return self._unrolled(call, batch, state, memory["continues"])
        batch = tree_map(lambda it: it[:, None], batch) | {"state_in": self._unpacked(state)}
        outputs = call(batch | ({"seq_lens": torch.ones_like(state[:, 0], dtype=torch.int32)} if learning else {}))
        kept = (it.flatten(1).float() for it in self._state_structure.flatten_up_to(outputs.pop(STATE)))
        return {name: it[:, 0] for name, it in outputs.items()} | {STATE: torch.cat([state[:, :1], *kept], -1)}

    def _unrolled(self, call: Any, batch: dict[str, Any], state: Tensor, continues: Tensor) -> Tensors:
        """In RLlib no sequence passes from one episode into another, so ours are cut there and padded with zeros."""
        rows = torch.arange(len(state), device=state.device)
        begins = ~continues | (rows % self._length == 0)
        sequence, first_rows = begins.cumsum(0) - 1, begins.nonzero()[:, 0]
        places = (sequence, rows - first_rows[sequence])
        batch = tree_map(
            lambda it: it.new_zeros(len(first_rows), self._length, *it.shape[1:]).index_put(places, it), batch
        )
        outputs = call(batch | {"state_in": self._unpacked(state[first_rows]), "seq_lens": sequence.bincount().int()})
        return {name: it[places] for name, it in outputs.items() if name != STATE}

    def _unpacked(self, state: Tensor) -> Any:
        parts = state.split([1, *map(math.prod, self._state_shapes)], -1)[1:]
        tensors = [it.reshape(-1, *shape).clone() for it, shape in zip(parts, self._state_shapes)]
        return tree_unflatten(tensors, self._state_structure)

    def _try_out(self, observations: Preprocessor, width: int, has_critic: bool) -> None:
        blank = observations.blank(TRIAL_ROWS)
        features = {key: it + 0.5 * it.is_floating_point() if it.dim() > 1 else it for key, it in blank.items()}
        inputs = features, {STATE: torch.zeros(TRIAL_ROWS, self.state_size)}
        learn = partial(self._call, learning=True, with_value=has_critic)
        self.network.eval()
        try:
            with torch.no_grad():
                act = partial(self._call, learning=False, with_value=False)
                acting = check_acting(_KEY, self.network, act, inputs, TRIAL_ROWS)
                learning = check_acting(_KEY, self.network, learn, inputs, TRIAL_ROWS)
                others = [acting, act(*inputs, other=True), learn(*inputs, other=True)]
                with suppress(TypeError):  # it takes no t
                    others.append(act(*inputs, t=_LATE))
        except SettingError:
            raise
        except Exception as error:
            problem = f"fails on a batch of {TRIAL_ROWS}, which holds observations and states, but no other columns."
            problem += f" Its {MASK} is float32." * observations.spaces.masked
            raise SettingError(_KEY, f"{problem}\n{user_traceback(error)}") from None
        expect(_KEY, _OUTPUT, learning[_OUTPUT], (TRIAL_ROWS, width))
        if has_critic:
            expect(_KEY, "its values", learning[_VALUE], (TRIAL_ROWS,))
        if not all(torch.allclose(it, learning[name], 1e-4, 1e-5) for own in others for name, it in own.items()):
            problem = (
                "gives outputs that depend on the batch's actions or rewards, on t, or on which forward is called."
            )
            raise SettingError(_KEY, f"{problem} Give one policy, which reads only the observation.")


class _Observations:
    """From features to the env's own structure, with the mask among a Dict's keys and stacked frames last."""

    def __init__(self, observations: Preprocessor) -> None:
        self._settings, spaces = observations.settings, observations.spaces
        self._parts = {key: self._stacked(part) for key, part in observations.parts.items()}
        self._whole = {
            key for key, spec in observations.specs.items() if not spec.is_normalized(self._settings.normalize)
        }
        if spaces.masked and all(part.path and isinstance(part.path[0], str) for part in self._parts.values()):
            zeros = np.zeros(sum(spaces.choices), np.float32)
            self._parts[MASK] = Part("box", (MASK,), zeros, zeros + 1)
        self._parts = dict(sorted(self._parts.items(), key=lambda it: it[1].path))
        self.space = nested_space({part.path: part.to_gymnasium() for part in self._parts.values()})

    def nested(self, features: Tensors) -> Any:
        """Whole numbers keep their type, unless they have been normalised."""
        tensors = self._tensors(features)
        for key in self._whole:
            if self._parts[key].dtype.kind in "iu":
                tensors[key] = tensors[key].to(getattr(torch, self._parts[key].dtype.name))
        return nested({part.path: tensors[key] for key, part in self._parts.items()})

    def flat(self, features: Tensors) -> Tensor:
        """As the old API stack's preprocessors give it. A lone Box keeps its shape."""
        tensors = list(self._tensors(features).values())
        if isinstance(self.space, gymnasium.spaces.Box):
            return tensors[0]
        return torch.cat([it.reshape(len(it), -1) for it in tensors], -1)

    def _tensors(self, features: Tensors) -> Tensors:
        tensors = {key: features[key].float() for key in self._parts}
        for key in tensors.keys() - {MASK} if self._settings.frame_stack > 1 else ():
            tensors[key] = tensors[key].movedim(1, -1).reshape(-1, *self._parts[key].shape)
        return tensors

    def _stacked(self, part: Part) -> Part:
        if (frames := self._settings.frame_stack) == 1:
            return part
        if part.kind != "box":
            raise SettingError("observations.frame_stack", "can stack only a Box for RLlib's modules. Set it to 1.")
        shape = (*part.shape[: -1 if part.shape[-1:] == (1,) else None], frames)
        low, high = (np.stack([bound] * frames, -1).reshape(shape) for bound in (part.low, part.high))
        return Part("box", part.path, low, high)


def _layout(spaces: Spaces) -> list[tuple[str, int]]:
    """RLlib's distribution inputs hold, for each part of the action in turn, logits, or means and then log stds."""
    parts = list(spaces.action.parts.values())
    if parts != sorted(parts, key=lambda part: part.path):
        raise SettingError("spaces.action_order", "must be sorted, as RLlib's modules give a Dict action.")
    layout = []
    for part in parts:
        size = math.prod(part.shape)
        layout += [("logits", sum(part.choices))] if part.choices else [("mean", size), ("log_std", size)]
    return layout


class _RLModule:
    """The new API stack. With `other`, a call takes the method or the actions that must make no difference."""

    observation = staticmethod(_Observations.nested)

    @staticmethod
    def build(target: Any, config: Mapping[str, Any], seen: Any, actions: Any, width: int) -> Any:
        spaces = {"observation_space": seen, "action_space": actions}
        return target(**spaces, inference_only=False, model_config=dict(config), catalog_class=None)

    def check(self, module: Any, width: int, *, has_distribution: bool) -> None:
        if not type(module).forward_train.__module__.startswith("ray.rllib."):
            raise SettingError(_KEY, "overrides forward_train, which would never be called. Rename it _forward_train.")
        if hasattr(module, "compute_self_supervised_loss"):
            raise SettingError(_KEY, f"has compute_self_supervised_loss, which would never be called. {_OWN_LOSS}")
        for phase in () if has_distribution else ("inference", "exploration", "train"):
            try:
                kind = getattr(module, f"get_{phase}_action_dist_cls")()
            except ValueError:  # RLlib has no default for this action space
                continue
            for part in _distribution_classes(kind, width):
                if part.__name__ not in _DISTRIBUTIONS or not part.__module__.startswith("ray.rllib."):
                    raise SettingError(_KEY, f"draws from {part.__name__}. Write that class as model.distribution.")

    def call(
        self, module: Any, batch: dict[str, Any], *, learning: bool, with_value: bool, other: bool = False, **time: int
    ) -> Any:
        if learning:  # `forward_train` would also switch to training mode
            like = tree_flatten(batch["obs"])[0][0]
            rows = like.shape[: 1 + ("state_in" in batch)]
            batch = batch | {"actions": _actions(module.action_space, rows, like.device, float(other))}
            batch |= {"rewards": torch.ones(rows)} if other else {}
            result = module._forward_train(dict(batch))
        else:
            result = (module.forward_inference if other else module.forward_exploration)(dict(batch), **time)
        if _OUTPUT not in result or "actions" in result:
            raise SettingError(_KEY, f"must give {_OUTPUT} and no actions of its own, since the algorithm draws them.")
        outputs = {_OUTPUT: result[_OUTPUT]} | ({STATE: result["state_out"]} if "state_in" in batch else {})
        if with_value:
            outputs[_VALUE] = module.compute_values(dict(batch), embeddings=result.get("embeddings"))
        return outputs


def _distribution_classes(kind: Any, width: int) -> Iterator[type]:
    """The class, and those of its parts, which only an instance shows."""
    waiting = [kind]
    with suppress(Exception):  # RLlib could not use it either
        waiting += [kind.from_logits(torch.zeros(1, width))]
    for each in waiting:
        waiting += getattr(each, "_flat_child_distributions", ())
        own: Any = each if isinstance(each, type) else type(each)
        yield own.__base__ if own.__name__.endswith("Partial") else own


def _actions(space: Any, rows: torch.Size, device: torch.device, value: float) -> Any:
    """A training batch has them, and some modules report their log-probabilities."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _actions(inner, rows, device, value) for key, inner in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_actions(inner, rows, device, value) for inner in space)
    dtype = torch.float32 if isinstance(space, gymnasium.spaces.Box) else torch.int64
    return torch.full((*rows, *space.shape), value, dtype=dtype, device=device)


class _ModelV2:
    """The old API stack, whose sequences lie one after another in the batch."""

    observation = staticmethod(_Observations.flat)

    def __init__(self) -> None:
        self._batch = importlib.import_module("ray.rllib.policy.sample_batch").SampleBatch

    @staticmethod
    def build(target: Any, config: Mapping[str, Any], seen: Any, actions: Any, width: int) -> Any:
        models = importlib.import_module("ray.rllib.models")
        config = {**models.MODEL_DEFAULTS, **config, "custom_model": target}
        if not isinstance(seen, gymnasium.spaces.Box):
            seen = models.ModelCatalog.get_preprocessor_for_space(seen, config).observation_space
        return models.ModelCatalog.get_model_v2(seen, actions, width, config, framework="torch")

    def check(self, module: Any, width: int, *, has_distribution: bool) -> None:
        if type(module).custom_loss.__qualname__ != "ModelV2.custom_loss":
            raise SettingError(_KEY, f"has custom_loss, which would never be called. {_OWN_LOSS}")
        for name in module.view_requirements:
            if name != "obs" and not name.startswith("state_"):
                raise SettingError(_KEY, f"has the view requirement {name}. Wrap the env to put it in the observation.")

    def call(self, module: Any, batch: dict[str, Any], *, with_value: bool, other: bool = False, **_: Any) -> Any:
        obs, state, lengths = batch["obs"], batch.get("state_in", []), batch.get("seq_lens")
        rows = obs.shape[: 1 + bool(state)]
        if state and lengths is None:
            lengths = torch.ones(len(obs), dtype=torch.int32, device=obs.device)
        columns = {"obs": obs.flatten(0, len(rows) - 1)}
        if other:  # RLlib gives these to a model that looks for them
            flat = columns["obs"].shape[:1]
            columns |= {
                "prev_actions": _actions(module.action_space, flat, obs.device, 1),
                "prev_rewards": torch.ones(flat),
            }
        result, state = module(self._batch(columns, _is_training=module.training), state, lengths)
        outputs = {_OUTPUT: result.unflatten(0, rows)} | ({STATE: state} if state else {})
        return outputs | ({_VALUE: module.value_function().unflatten(0, rows)} if with_value else {})
