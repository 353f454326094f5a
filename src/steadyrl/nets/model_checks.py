"""Tries a user's module before training, for whatever would make it differ between the learner and the workers."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from steadyrl.core.errors import SettingError
from steadyrl.core.generators import generators_kept
from steadyrl.core.state_codec import Unsaveable, is_dense
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import comparable
from steadyrl.nets.python_state import SCRATCH, PythonState
from steadyrl.nets.reachable import DATA, GENERATORS, Reachable, package_of
from steadyrl.nets.snapshot import Place, has_own_stream

_FEWER_ROWS = 5
_ONLY_IN_TRAINING = "Draw only if self.training, as in F.dropout(x, p, training=self.training)."


def with_own_parts(module: nn.Module, is_older: Callable[[Any], bool]) -> nn.Module:
    """Copies the parts that the constructor did not make, such as a pretrained network that the script holds.

    Learner, targets and actors each need their own, and the script's must stay as it is.
    """
    memo: dict[int, Any] = {}
    if is_older(module):
        return copy.deepcopy(module)

    def replace_in(parent: nn.Module) -> None:
        for holder in (parent._modules, parent._parameters, parent._buffers):
            for name, part in holder.items():
                if part is not None and is_older(part):
                    holder[name] = copy.deepcopy(part, memo)  # type: ignore[assignment]
                elif isinstance(part, nn.Module):
                    replace_in(part)

    replace_in(module)
    return module


def check_construction(key: str, module: nn.Module, build: Callable[[], nn.Module]) -> None:
    """Every process builds the module for itself, and is then sent only its state_dict and what changes."""
    state = _state_of(module)
    _refuse_shared_memory(key, module, state)
    if not (places := _unsaved_places(state)):
        return
    with generators_kept():
        twin = _state_of(build())
    for place in places:
        if place.namespace not in twin.namespaces or _contents(state, place) == _contents(twin, place):
            continue
        if isinstance(value := state[place], GENERATORS):  # it was made without a seed
            now = hashlib.sha256(torch.get_rng_state().numpy().tobytes()).hexdigest()
            _seed(value, derive_seed(0, now, str(place)))
            continue
        name, remedy = str(place).partition(".")[2], "Keep it with self.register_buffer."
        if place.name == "_parameters":
            name, remedy = name.removesuffix("._parameters"), "Keep layers in attributes, or in an nn.ModuleList."
        elif place.name == "_buffers":
            name = ", ".join(key for key, it in value.items() if it is not None and it not in state.registered)
            remedy = "Register it with persistent=True."
        problem = f"has a random `{name}` outside its state_dict, so workers and saved policies would have another."
        raise SettingError(key, f"{problem} {remedy}")


def check_acting(key: str, module: nn.Module, call: Callable[..., Any], inputs: Any, rows: int) -> Any:
    """In evaluation mode a row's outputs must follow from that row alone. Returns those of `call(*inputs)`."""
    unused = _state_of(module)
    shared, tensors = unused.snapshot(lambda namespace: namespace.is_shared), unused.registered.copies()
    first = call(*inputs)  # lazy layers and caches fill here
    _refuse_setup_from_data(key, unused, unused.registered.differing(tensors))

    def varied(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[:1], torch.ones_like(tensor[1:])]) if tensor.dtype != torch.bool else tensor

    state, others = _state_of(module), tree_map_only(Tensor, varied, inputs)
    fewer, beside_others = tree_map_only(Tensor, lambda tensor: tensor[-_FEWER_ROWS:], others), first
    with state.on_trial() as effects:
        call(*inputs)
        seen = [_changes(state)]
        with suppress(Exception):  # it may check its input, and these are made up
            beside_others = call(*others)
            for _ in range(2):
                call(*fewer)
                seen.append(_changes(state))
        last = call(*inputs)
        seen.append(_changes(state))
    scratch = _written_before_read(state, seen)
    changed = [place for place in effects.places if place not in scratch]
    if effects.draws or any(isinstance(state[place], (*GENERATORS, itertools.count)) for place in changed):
        problem = "draws random numbers in evaluation mode, so acting would not repeat."
        raise SettingError(key, f"{problem} {_ONLY_IN_TRAINING}")
    if not _are_close(tree_leaves(first), tree_leaves(last)):
        what = ", ".join(map(str, [*changed, *effects.tensors])) or "some state"
        raise SettingError(
            key,
            f"changes {what} in evaluation mode, and its outputs with it, so the result would depend on the workers. "
            "Change it only if self.training. For a recurrent state, set model.memory.",
        )
    if not _are_close(*(_first_rows(outputs, rows) for outputs in (first, beside_others))):
        raise SettingError(
            key,
            "mixes the rows of a batch in evaluation mode, so an env's action would depend on the others and on the "
            "workers. Use batch statistics only if self.training, and give attention and RNN layers batch_first=True.",
        )
    if any(state.namespaces[place.namespace].is_shared for place in changed):
        shared.restore()
    for place in scratch:
        attributes = state.namespaces[place.namespace].items
        attributes[SCRATCH] = (*attributes.get(SCRATCH, ()), place.name)
    return first


def existing_parts(target: Any, config: Any) -> Callable[[Any], bool]:
    """Tells the modules and tensors that a constructor can reach before it runs."""
    found = Reachable([package_of(target)], constructors=True).add({"target": target, "config": config})
    parts = {id(it): it for it in (*found.objects.values(), *found.tensors.values())}
    return lambda part: id(part) in parts


def _state_of(module: nn.Module) -> PythonState:
    return PythonState(module, [package_of(type(module))])


def _unsaved_places(state: PythonState) -> list[Place]:
    """A tensor that a layer works out from its parameters before each call is no loss."""
    places = []
    for path, namespace in state.reachable.namespaces.items():
        for name, value in () if namespace.is_shared else namespace.items.items():
            held = [it for it in tree_leaves(value) if isinstance(it, Tensor | np.ndarray)]
            unsaved = [it for it in held if isinstance(it, np.ndarray) or not (it in state.registered or it.grad_fn)]
            is_read = namespace.is_users and name in state.reachable.read and name != "training"
            if (unsaved and not namespace.items.get("_forward_pre_hooks")) or (is_read and isinstance(value, DATA)):
                places += [Place(path, name)] if has_own_stream(value) else []
    return places


def _refuse_shared_memory(key: str, module: nn.Module, state: PythonState) -> None:
    """The learner moves all parameters into one vector, which would part them from their views."""
    tensors = dict(state.registered.tensors)
    for path, inner in module.named_modules():
        own = vars(inner) | dict(inner._buffers.items())
        tensors |= {f"{path}.{name}".lstrip("."): it for name, it in own.items() if name in state.reachable.read}
    hooked = {id(vars(it).get("weight")) for it in module.modules() if it._forward_pre_hooks}
    spans = sorted((_span(it), name) for name, it in tensors.items() if is_dense(it) and id(it) not in hooked)
    for ((_, end), one), ((start, _), other) in itertools.pairwise(spans):
        pair = tensors[one], tensors[other]
        if start < end and pair[0] is not pair[1] and any(it.requires_grad for it in pair):
            problem = f"has `{one}` and `{other}` in one memory, and they would not stay so while it learns."
            raise SettingError(key, f"{problem} Give both places the same Parameter, or take the view in forward.")
    for name, parameter in module.named_parameters():
        if parameter.dtype == torch.bfloat16 or (parameter.requires_grad and parameter.dtype == torch.float16):
            problem = f"has `{name}` as {parameter.dtype}, but weights are kept as torch.float32."
            raise SettingError(key, f"{problem} Call .float() on it, and set numerics.precision to bf16.")


def _refuse_setup_from_data(key: str, state: PythonState, written: list[str]) -> None:
    """It shows as a flag that the first call sets along with some weights."""
    tensors = state.registered.tensors
    flags = [str(place) for place in state.differing() if isinstance(state[place], bool)]
    flags += [path for path in written if tensors[path].dtype in (torch.bool, torch.uint8)]
    for path in (path for path in written if flags and tensors[path].is_floating_point()):
        problem = f"sets `{path}` and `{flags[0]}` at its first call, which is a trial on made-up observations."
        raise SettingError(key, f"{problem} Do that only if self.training, or in the constructor.")


def _written_before_read(state: PythonState, seen: list[dict[Place, Any]]) -> list[Place]:
    """The attributes whose contents followed from the latest input alone, over calls with inputs A, B, B and A."""
    first, *between, last = seen
    return [
        place
        for place in dict.fromkeys(itertools.chain(*seen))
        if first.get(place) == last.get(place) and len({changes.get(place) for changes in between}) <= 1
        if not (namespace := state.namespaces[place.namespace]).is_shared and "_modules" in namespace.items
        if not place.name.endswith(("_hooks", "_buffers", "_parameters", "_modules"))
    ]


def _changes(state: PythonState) -> dict[Place, Any]:
    state.settle()
    return {place: _contents(state, place) for place in state.differing()}


def _contents(state: PythonState, place: Place) -> Any:
    try:
        return comparable(state.codec.encode(state[place]))
    except Unsaveable as what:
        return str(what)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def _first_rows(outputs: Any, rows: int) -> list[Tensor]:
    return [it[0] for it in tree_leaves(outputs) if isinstance(it, Tensor) and it.dim() > 0 and len(it) == rows]


def _are_close(ones: Iterable[Any], others: Iterable[Any]) -> bool:
    pairs = [pair for pair in zip(ones, others) if isinstance(pair[0], Tensor)]
    return all(one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-5, True) for one, other in pairs)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
