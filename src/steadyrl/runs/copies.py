"""The copies of stored runs on this machine: one for reading and one for writing, in a private folder."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from steadyrl.core.errors import Damaged
from steadyrl.core.urls import copies_root
from steadyrl.runs import lock
from steadyrl.runs.files import write_atomically
from steadyrl.runs.locating import files_at
from steadyrl.runs.store import Files, Manifest, Store, sha256, travels
from steadyrl.runs.uploader import COPY_ID

_DOWNLOAD_ATTEMPTS = 5
WRITING, READING = "writing", "reading"
# In a copy: what it is a copy of, whether the store has all of it, and what gave way to the store's files.
URL, ALL_SENT, REPLACED = ".url", ".all-sent", ".replaced"
_LONGEST_NAME = 200  # in bytes, which leaves room for that of a lock beside it


def download_files(url: str, files: Files, folder: Path, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Afterwards `folder` has the wanted files, and none that the store has not."""
    store = Store(url)
    for attempts_left in reversed(range(_DOWNLOAD_ATTEMPTS)):
        with store.explaining():
            try:
                store.download({name: parts for name, parts in files.items() if is_wanted(name)}, folder)
                break
            except Damaged:  # unless its writer has moved on, and has pruned them
                earlier, files = files, files_at(store)
                if not attempts_left or files == earlier:
                    raise
    for path in sorted(folder.rglob("*"), reverse=True):
        if travels(name := path.relative_to(folder).as_posix()) and name not in files:
            if not path.is_dir() or path.is_symlink():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()


def copy_of(url: str, purpose: str) -> Path:
    """It has the URL's own name, which loggers and reports show."""
    parent, _, name = url.rpartition("/")
    words = re.sub(r"\W+", "-", parent, flags=re.ASCII)[-60:].strip("-")
    name = re.sub(r"[^\w .=,+@~-]", lambda match: quote(match[0]), name)
    if len(name.encode()) > _LONGEST_NAME:
        name = f"{name[:40]}-{sha256(name.encode())[:16]}"
    return copies_root() / purpose / f"{words}-{sha256(parent.encode())[:8]}" / name


def make_copy(folder: Path, url: str | None) -> None:
    """Only for this user's eyes, whoever may read the bucket. Without a `url` it is to be a file."""
    copies_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder if url else folder.parent).mkdir(parents=True, exist_ok=True)
    if url and read_marker(folder / URL) != url:
        write_atomically(folder / URL, url)


def is_source(folder: Path, manifest: Manifest) -> bool:
    """Whether the manifest was made of this copy, which has lost nothing since, and so may be ahead of it.

    A job that was killed may have pruned checkpoints that the store still has, but nothing at the top of its folder.
    """
    copy_id, _, number = read_marker(folder / COPY_ID).partition(" ")
    if not (manifest.writer and manifest.writer.copy_id == copy_id and number.isdecimal()):
        return False
    names = manifest.files if (folder / ALL_SENT).exists() else {name.partition("/")[0] for name in manifest.files}
    return int(number) >= manifest.number and all((folder / name).exists() for name in names)


def is_written_here(url: str) -> bool:
    return (copy_of(url, WRITING) / COPY_ID).exists() and lock.is_held(copy_of(url, WRITING))


def read_marker(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, ValueError):
        return ""
