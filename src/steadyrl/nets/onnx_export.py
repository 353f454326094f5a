"""An actor as an ONNX model: raw observations in, the env's best action out, for any number of rows."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from steadyrl.core.errors import RunError, import_extra
from steadyrl.core.spaces import MASK, Space
from steadyrl.core.tree import Tree, nest, under
from steadyrl.nets.actor import FRAMES, Actor

FORMAT_VERSION = 1
_EXAMPLE_ROWS = 2  # with one row, the exporter would fix the batch size


class _Positional(nn.Module):
    """ONNX knows only lists of tensors."""

    def __init__(self, actor: Actor, inputs: list[str], outputs: list[str], live: dict[str, float]) -> None:
        super().__init__()
        self.actor, self._inputs, self._outputs, self._live = actor, inputs, outputs, live

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        live = {key: torch.full(tensors[0].shape[:1], value) for key, value in self._live.items()}
        results = self.actor(nest(dict(zip(self._inputs, tensors))) | {"live": live})
        return [results[path] for path in self._outputs]


def to_onnx(actor: Actor, live: dict[str, float]) -> bytes:
    import_extra("onnxscript", "onnx", "Export to ONNX")
    spaces, read = actor.spaces, (*actor.algorithm.acting_keys, MASK)
    seen = {key: rows for key, rows in spaces.blank_observations(_EXAMPLE_ROWS).items() if key in read}
    unread = {FRAMES + key for key in spaces.observation.parts if key not in read}
    memory = {key: rows for key, rows in actor.blank_memory(_EXAMPLE_ROWS).items() if key not in unread}
    example: Tree = under("obs", seen) | under("memory", memory)
    input_names = [MASK if key == MASK else _name("obs", key, spaces.observation) for key in seen]
    outputs = [*under("env_action", spaces.action.parts), *under("next_memory", memory)]
    output_names = [_name("action", key, spaces.action) for key in spaces.action.parts]
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Positional(actor, list(example), outputs, live).eval(),
                ([torch.tensor(rows) for rows in example.values()],),
                input_names=[*input_names, *under("memory", memory)],
                output_names=[*output_names, *under("next_memory", memory)],
                dynamic_shapes=([{0: "batch"} for _ in example],),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"The model cannot be exported to ONNX: {cause} A custom model must not branch on a tensor's values or "
            "leave torch. Change that, or export a state_dict."
        ) from error
    assert program is not None
    about = {
        "format_version": FORMAT_VERSION,
        "observations": str(spaces.own_observation),
        "actions": str(spaces.action),
    }
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with this machine's paths
    model.metadata_props.add(key="steadyrl", value=json.dumps(about))
    return model.SerializeToString()


def signature(path: Path) -> list[list[str]]:
    """A row for each input and output of an ONNX file: which it is, its name, its dtype and its shape."""
    import onnx

    graph, rows = onnx.load(path, "protobuf").graph, []
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
            rows.append([side, value.name, f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"])
    return rows


def _name(whole: str, key: str, space: Space) -> str:
    return f"{whole}/{key}" if space.parts[key].path else whole


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own affairs, such as torchvision being absent."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier)
