"""A folder's format in an object store, which can neither rename nor append.

`manifests/N.json` lists every file as a series of objects, and names the writer. The highest N is the folder. Only one
writer can create N + 1, so that one put both commits an upload and proves that nobody else has taken over.
`objects/EPOCH/` holds a writer's objects and its heartbeat. EPOCH is the N with which it took over.
"""

import errno
import hashlib
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, ValidationError

from steadyrl.core.errors import Damaged, InputError, RunError, SteadyError, missing_extra
from steadyrl.core.secrets import Secrets
from steadyrl.runs.files import refuse_newer, write_atomically

FORMAT_VERSION = 1
PART_BYTES = 8 * 2**20  # one put each. Of a log that grows, only the last part is sent again
RELEASED = b"released"  # the last heartbeat
MARKERS = {"run.json", "study.json", "state.json"}
_CONNECTIONS = 8
_T = TypeVar("_T")


class Part(NamedTuple):
    key: str
    sha256: str | None  # None for a file that was copied into the store by other means


Files = dict[str, list[Part]]


class Writer(BaseModel):
    copy_id: str  # of the local folder that it uploads
    epoch: int
    name: str
    lease_seconds: float = Field(gt=0, le=3600)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    number: int = 0
    writer: Writer | None = None
    files: Files = {}


class Unreachable(RunError):
    """A failure of the store that may pass."""


class Store:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        with self.explaining():
            try:
                self.fs, root = fsspec.url_to_fs(url)
            except ImportError as error:
                if url.startswith(("s3:", "s3a:")):
                    raise missing_extra(url, "s3") from error
                raise InputError(f"{url} needs a package that is not installed: {error}") from error
        self._root = root.rstrip("/")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Each file system has exceptions of its own, and their text may quote a key."""
        try:
            yield
        except SteadyError:
            raise
        except Exception as error:
            cause = Secrets().scrubbed(str(error) or type(error).__name__).rstrip(". ")[:500]
            if _may_pass(error):
                raise Unreachable(f"{self.url} cannot be reached: {cause}.") from None
            remedy = "Check the URL, that its bucket exists, and the credentials."
            raise InputError(f"{self.url} cannot be used: {cause}. {remedy}") from None

    def names(self, folder: str = "") -> list[str]:
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self._path(folder), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(it.rstrip("/").rpartition("/")[2] for it in paths if it.strip("/") != self._root.strip("/"))

    def get(self, key: str) -> bytes:
        return self.fs.cat_file(self._path(key))

    def put(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        if not self.fs.async_impl:  # object stores have no folders, and would make the bucket
            self.fs.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(self._path(key), content, **({"mode": "create"} if exclusive else {}))

    def each(self, work: Callable[[str], _T], names: Iterable[str]) -> list[_T]:
        """Side by side, on the file systems that threads can share."""
        if not self.fs.async_impl:
            return list(map(work, names))
        threads = ThreadPoolExecutor(_CONNECTIONS)
        try:
            return list(threads.map(work, names))
        finally:
            threads.shutdown(cancel_futures=True)

    def manifest(self, known: Manifest | None = None) -> Manifest:
        """The newest. It is not fetched again if it is the `known` one."""
        numbers = self._numbers()
        for number in reversed(numbers):
            if known and number == known.number:
                return known.model_copy(update={"number": numbers[-1]})
            try:
                content = json.loads(self.get(_manifest_key(number)))
                refuse_newer(self.url, content["format_version"], FORMAT_VERSION)
                return Manifest.model_validate(content | {"number": numbers[-1]})
            except FileNotFoundError:  # pruned since the listing
                if self._numbers() != numbers:
                    return self.manifest(known)
            except (json.JSONDecodeError, UnicodeDecodeError):  # where a put is not atomic, a kill can tear it
                pass
            except (ValidationError, KeyError, TypeError):
                raise Damaged(f"{self.url} is damaged: {_manifest_key(number)} is not a manifest.") from None
        if numbers and numbers != [1]:
            raise Damaged(f"{self.url} is damaged: nothing in its manifests/ can be read.")
        return Manifest(number=len(numbers))

    def plain_files(self) -> Files:
        """Those of a run, a study or a policy that was copied here as it lay on a disk. Or the one file that it is."""
        if MARKERS.isdisjoint(names := self.names()):
            return {"": [Part("", None)]} if not names and self.fs.isfile(self._root) else {}
        keys = (it.lstrip("/").removeprefix(self._root.lstrip("/")).lstrip("/") for it in self.fs.find(self._root))
        return {key: [Part(key, None)] for key in keys if travels(key)}

    def commit(self, after: Manifest, writer: Writer, files: Files) -> Manifest:
        """Returns the newest manifest, which is another writer's if that was quicker."""
        new = Manifest(number=after.number + 1, writer=writer, files=files)
        try:
            self.put(_manifest_key(new.number), new.model_dump_json().encode(), exclusive=True)
        except Exception:  # stores differ in how they refuse, and a put may have landed although its answer was lost
            if self._numbers()[-1:] < [new.number]:
                raise
        return self.manifest()  # the number may also have been free because it had been pruned

    def heartbeat(self, writer: Writer) -> bytes:
        try:
            return self.get(_heartbeat_key(writer))
        except FileNotFoundError:
            return b""

    def beat(self, writer: Writer, content: bytes = b"") -> None:
        self.put(_heartbeat_key(writer), content or uuid.uuid4().hex.encode())

    def put_part(self, writer: Writer, content: bytes) -> str:
        """Under a key that is never used again, so that no late deletion can hit it."""
        self.put(key := f"objects/{writer.epoch:012d}/{uuid.uuid4().hex}", content)
        return key

    def prune(self, newest: Manifest, used: Iterable[str]) -> None:
        """It spares later writers' objects. Those of `newest` must be among the `used`, since they inherit them."""
        assert newest.writer is not None
        unused = [_manifest_key(number) for number in self._numbers() if number < newest.number - 1]
        kept = {*used, _heartbeat_key(newest.writer)}
        for epoch in self.names("objects"):
            if re.fullmatch(r"\d{12}", epoch) and int(epoch) <= newest.writer.epoch:
                unused += {f"objects/{epoch}/{name}" for name in self.names(f"objects/{epoch}")} - kept
        self.each(lambda key: self.fs.rm_file(self._path(key)), unused)

    def download(self, files: Mapping[str, list[Part]], folder: Path) -> None:
        """Fetches those that `folder` lacks. A saved state's index comes after its arrays, for whoever is reading."""

        def fetch(name: str) -> None:
            path, parts = folder / name, files[name]
            if not path.is_file() or [sha256(it) for it in read_parts(path)] != [part.sha256 for part in parts]:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, (self._checked(name, part) for part in parts))

        if odd := [name for name in files if name and not travels(name)]:
            raise Damaged(f"{self.url} is damaged: its manifest names the file {odd[0][:200]!r}, which no run has.")
        self.each(fetch, [name for name in files if not name.endswith("state.json")])
        self.each(fetch, [name for name in files if name.endswith("state.json")])

    def _checked(self, name: str, part: Part) -> bytes:
        try:
            content = self.get(part.key) if not part.key or travels(part.key) else b""
        except FileNotFoundError:
            raise Damaged(f"{self.url} is damaged: {part.key}, a part of {name}, is missing.") from None
        if part.sha256 not in (None, sha256(content)):
            raise Damaged(f"{self.url} is damaged: {part.key}, a part of {name}, does not match its checksum.")
        return content

    def _numbers(self) -> list[int]:
        return [int(name[:12]) for name in self.names("manifests") if re.fullmatch(r"\d{12}\.json", name)]

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root


def travels(name: str) -> bool:
    """Locks, half-written files and the messages of `steadyrl set` belong to one machine. No name may lead outside."""
    return not re.search(r"(^|/)(\.|/|$)|[\\\0]|^[A-Za-z]:|(^|/)(request|answer)-\d+-\w+\.json$|^request-", name)


def read_parts(path: Path, size: int | None = None) -> Iterator[bytes]:
    """Of its first `size` bytes."""
    left = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while content := file.read(min(PART_BYTES, left)):
            left -= len(content)
            yield content


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _manifest_key(number: int) -> str:
    return f"manifests/{number:012d}.json"


def _heartbeat_key(writer: Writer) -> str:
    return f"objects/{writer.epoch:012d}/heartbeat"


def _may_pass(error: Any) -> bool:
    if isinstance(error, OSError):
        is_refusal = isinstance(error, PermissionError | FileNotFoundError | FileExistsError | NotADirectoryError)
        return not is_refusal and error.errno not in (errno.EINVAL, errno.EROFS, errno.ENAMETOOLONG)
    return any(re.search("Connect|Timeout|Http|HTTP|Payload|Stream", kind.__name__) for kind in type(error).__mro__)
