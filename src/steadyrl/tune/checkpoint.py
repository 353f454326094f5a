"""A trial's checkpoint: a folder of the user's own files, or a state such as a `state_dict()`."""

import contextlib
import importlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.tune.values import rebuilt

STAGED = ".checkpoint.partial"  # in a trial's folder: its copy, until the driver has recorded it
_METADATA = ".metadata.json"
_KIND = "steadyrl.kind"  # marks a tensor, a tuple or a dict with other keys than text


class Checkpoint:
    """A folder with a trial's state. `tune.report` copies it at once, so the caller may then delete it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise InputError(f"A Checkpoint's path must be a folder on this machine, not {path}. Download it first.")
        self.path = str(Path(path).expanduser().absolute())

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        return cls(path)

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The folder itself, for reading."""
        yield self._existing()

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """A copy, by default in a temporary folder that the caller deletes."""
        source, target = self._existing(), Checkpoint(path or tempfile.mkdtemp(prefix="checkpoint-")).path
        if source != target:
            shutil.copytree(source, target, dirs_exist_ok=True)
        return target

    def get_metadata(self) -> dict[str, Any]:
        file = Path(self.path, _METADATA)
        return json.loads(file.read_bytes()) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        Path(self._existing(), _METADATA).write_text(json.dumps(metadata))

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path})"

    def _stage(self, staged: Path) -> None:
        """A function may give its own working folder, in which its earlier checkpoints lie."""
        source, own = self._existing(), str(staged.parent)

        def left_out(folder: str, names: list[str]) -> list[str]:
            is_own = os.path.realpath(folder) == os.path.realpath(own)
            return [it for it in names if is_own and (it == STAGED or it.removeprefix("checkpoint_").isdigit())]

        shutil.copytree(source, staged, ignore=left_out, dirs_exist_ok=True)

    def _existing(self) -> str:
        if not Path(self.path).is_dir():
            raise InputError(f"The checkpoint {self.path} is not a folder. Give the folder that holds its files.")
        return self.path


def to_tree(state: Any) -> Any:
    """A state without tensors, tuples or keys other than text, so that any `state_dict()` can be saved."""
    torch = sys.modules.get("torch")
    if torch and isinstance(state, torch.Tensor):
        tensor = state.detach().cpu()
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return {_KIND: "tensor", "value": array, "dtype": str(tensor.dtype).removeprefix("torch.")}
    if isinstance(state, tuple):
        return {_KIND: "tuple", "value": to_tree(list(state))}
    if isinstance(state, Mapping) and not all(isinstance(key, str) for key in state):
        return {_KIND: "dict", "value": to_tree([list(pair) for pair in state.items()])}
    return rebuilt(dict(state) if isinstance(state, dict) else state, lambda _, child: to_tree(child))


def from_tree(tree: Any) -> Any:
    tree = rebuilt(tree, lambda _, child: from_tree(child))
    kind = tree.get(_KIND) if isinstance(tree, dict) else None
    if kind == "tensor":
        torch = importlib.import_module("torch")
        return torch.from_numpy(tree["value"]).to(getattr(torch, tree["dtype"]))
    return {"tuple": tuple, "dict": dict}[kind](tree["value"]) if kind else tree
