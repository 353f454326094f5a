"""Turns a URL into a local folder: a downloaded copy to read, or a working copy that is uploaded as it is written.

Whatever takes a run or a study calls `local_path` to read it, or `working_path` and `writer_lock` to write it.
All three take a path too.
"""

import re
import shutil
import warnings
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from filelock import FileLock

from steadyrl.core import documents
from steadyrl.core.errors import InputError
from steadyrl.core.urls import Place, checked_url, is_url
from steadyrl.runs import lock
from steadyrl.runs.copies import (
    READING,
    URL,
    WRITING,
    copy_of,
    download_files,
    is_source,
    is_written_here,
    make_copy,
    read_marker,
)
from steadyrl.runs.files import explaining_disk_errors
from steadyrl.runs.locating import files_at, is_under, locate, manifest_or_plain, why_nothing
from steadyrl.runs.store import Store
from steadyrl.runs.store_lock import StoreLock, with_retries

_OWN_FILE = re.compile(r"(run|study|state|summary)\.json|config\.yaml|(metrics|events|trials)\.jsonl|arrays-.*")


def local_path(place: Place, *, checkpoints: bool = True) -> Path:
    """A URL is downloaded, without replay buffers. It may lead to a part of a run or study, such as a trial."""
    if not is_url(place):
        return Path(place).expanduser()
    url = checked_url(place)
    if is_written_here(url):
        return copy_of(url, WRITING)
    root, inner, files = locate(url)
    if not files:
        raise InputError(f"{url} {why_nothing(url)}")
    if is_written_here(root):
        return copy_of(root, WRITING) / inner
    # A config needs the code beside it.
    top, is_file = inner.rpartition("/")[0] if inner in files else inner, inner in files
    unwanted = re.compile("(^|/)checkpoints/" + ("segments/" if checkpoints and not is_file else ""))
    folder = copy_of(root, READING)
    with explaining_disk_errors(folder):
        make_copy(folder, None if "" in files else root)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            download_files(root, files, folder, lambda name: is_under(name, top) and not unwanted.search(name))
    return folder / inner


def read_source(source: Place) -> documents.Document:
    """A config by its URL, such as a stored study's best.yaml; or by whatever else names one."""
    return documents.read_source(local_path(source) if is_url(source) else source)


def download(place: Place, folder: Place) -> None:
    """All of it, as an ordinary folder."""
    target = Path(folder).expanduser()
    if not is_url(place) or is_url(folder):
        raise InputError("Give a URL and then a folder, as in: steadyrl download s3://bucket/runs/first runs/first")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{folder} is not empty. Name a new folder.")
    root, inner, files = locate(url := checked_url(place))
    if not files or inner in files:
        raise InputError(f"{url} {'is a file. Give its folder.' if files else why_nothing(url)}")
    partial_folder = target.absolute().with_name(f".{target.absolute().name}.partial")
    try:
        partial_folder.mkdir(parents=True, exist_ok=True)
        download_files(root, files, partial_folder, lambda name: is_under(name, inner))
        (partial_folder / inner).replace(target)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    shutil.rmtree(partial_folder, ignore_errors=True)


def write_file(place: Place, content: bytes, keep: Callable[[bytes], Iterable[str]]) -> None:
    """Never over a folder, or a run's own file. What was there is kept under the first free name that `keep` gives."""
    store = Store(url := checked_url(place))
    parent, _, name = url.rpartition("/")
    with store.explaining():
        if store.names():
            raise InputError(f"{url} is a folder. Name a file to write.")
        _, inner, files = locate(url)
        if inner or (_OWN_FILE.fullmatch(name) and files_at(Store(parent))):
            raise InputError(f"{url} is among the files that a run or a saved policy consists of. Name another place.")
        if files and (earlier := store.get("")) != content:
            folder = Store(parent)
            taken = folder.names()
            if kept := next((it for it in keep(earlier) if it not in taken), None):
                folder.put(kept, earlier)
                warnings.warn(f"{url} held something else, which is kept as {kept}.", RuntimeWarning, stacklevel=2)
        store.put("", content)


def url_of(place: Place) -> str | None:
    """Also that of a local copy, so that whoever is handed one cannot write to it behind the store's back."""
    if is_url(place):
        return checked_url(place)
    url, path = read_marker(Path(place).expanduser() / URL), Path(place).expanduser()
    return url if url and path.resolve() in (copy_of(url, WRITING), copy_of(url, READING)) else None


def with_urls(message: str, path: Path) -> str:
    """Names `path`, and the folders around it, as the user knows them."""
    folder = next((it for it in (path, *path.parents) if url_of(it)), None)
    return message.replace(str(folder), str(url_of(folder))) if folder else message


def working_path(place: Place) -> Path:
    """Where it is written. For a URL, nothing there can be relied on until `writer_lock` has returned."""
    url = url_of(place)
    return copy_of(url, WRITING) if url else Path(place).expanduser().absolute()


def stored_files(url: str) -> Container[str]:
    """Those that a writer would start with."""
    manifest = with_retries(store := Store(url), lambda: manifest_or_plain(store))
    folder = copy_of(url, WRITING)
    return {path.name for path in folder.iterdir()} if is_source(folder, manifest) else manifest.files


def writer_lock(place: Place) -> lock.WriterLock:
    """Makes the folder too."""
    if url := url_of(place):
        return StoreLock(url)
    (folder := working_path(place)).mkdir(parents=True, exist_ok=True)
    return lock.WriterLock(folder)
