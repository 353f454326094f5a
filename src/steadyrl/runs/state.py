"""A nested state as a folder: `state.json`, and the arrays in a safetensors file that is named by its checksum.

A save over an existing folder adds its arrays beside the old ones and then replaces `state.json`, which names them.
That one rename is the commit, so the folder is whole at every moment.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.numpy

from steadyrl.core.errors import Damaged
from steadyrl.core.tree import Segment
from steadyrl.runs import codec
from steadyrl.runs.files import explaining_disk_errors, refuse_newer, sync_folder, write_atomically

FORMAT_VERSION = 1
_INDEX = "state.json"


def save_state(folder: Path, state: Any, store: Callable[[Segment], str] | None = None) -> None:
    """Tuples come back as lists. Only with `store` may the state hold segments."""
    tree, arrays = codec.encode(state, store)
    blob = safetensors.numpy.save(arrays)
    content = {"arrays_sha256": _sha256(blob), "state": tree}
    index = json.dumps({"format_version": FORMAT_VERSION, "sha256": _sha256(json.dumps(content).encode()), **content})
    partial = folder.with_name(f".{folder.name}.partial")
    with explaining_disk_errors(folder):
        target = folder if folder.is_dir() else partial
        try:
            target.mkdir(parents=True, exist_ok=True)
            write_atomically(_arrays_path(target, content), blob)
            write_atomically(target / _INDEX, index)
            if target is partial:
                partial.rename(folder)
                sync_folder(folder.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            _remove_unused(folder)


def load_state(folder: Path, fetch: Callable[[str, str], Segment] | None = None) -> Any:
    content = _read_index(folder)
    path = _arrays_path(folder, content)
    try:
        blob = _read(path)
    except Damaged:
        if _read_index(folder) == content:
            raise
        return load_state(folder, fetch)  # a running trainer replaced it meanwhile
    if _sha256(blob) != content["arrays_sha256"]:
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    return codec.decode(content["state"], safetensors.numpy.load(blob), fetch)


def read_tree(folder: Path) -> Any:
    """The state as `codec` encoded it, without the cost of reading its arrays."""
    return _read_index(folder)["state"]


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / _INDEX
    try:
        content = json.loads(_read(path))
        version, checksum = int(content.pop("format_version")), content.pop("sha256", None)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is damaged: it is cut short or is not a saved state.") from None
    refuse_newer(path, version, FORMAT_VERSION)
    if _sha256(json.dumps(content).encode()) != checksum:
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    return content


def _remove_unused(folder: Path) -> None:
    try:
        used = _arrays_path(folder, _read_index(folder))
    except Damaged:
        return
    for path in [*folder.glob("arrays-*.safetensors"), *folder.glob(".*.partial")]:
        if path != used:
            path.unlink()


def _arrays_path(folder: Path, content: dict[str, Any]) -> Path:
    return folder / f"arrays-{content['arrays_sha256'][:16]}.safetensors"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}.") from None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
