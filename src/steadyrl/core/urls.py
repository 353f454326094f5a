"""Tells a URL from a path, and says where the local copies of what URLs name are kept."""

import os
import re
from pathlib import Path
from typing import Any

import platformdirs

from steadyrl.core.errors import InputError

Place = str | os.PathLike[str]  # a path or a URL

# One slash will do, since that is what `Path` leaves of two.
_URL = re.compile(r"\s*((?:\w+::)*[a-z][a-z0-9+-]+):(/+)(.*)", re.IGNORECASE | re.DOTALL)
_CREDENTIALS = re.compile(r"://[^/:@]*:(?!\d+/).*@|^https?://[^/]*@|\?")  # a web URL's user is often a token


def is_url(place: Any) -> bool:
    return isinstance(place, str | os.PathLike) and _URL.match(os.fspath(place)) is not None


def checked_url(place: Place) -> str:
    """In one spelling. It is printed and stored, so it may hold no password and no signed query."""
    match = _URL.match(os.fspath(place))
    assert match is not None
    scheme, slashes, rest = match[1].lower(), match[2], match[3].strip().rstrip("/")
    if scheme in ("file", "local"):
        return f"file://{Path('/' * (len(slashes) != 2) + rest).expanduser().resolve().as_posix()}"
    rest = re.sub(r"(?<![:/])//+", "/", rest)  # as in a path, such as "$PREFIX/name" where PREFIX ends with one
    url = f"{scheme}:{slashes.ljust(2, '/')}{rest}"
    if _CREDENTIALS.search(url):
        raise InputError(
            f"The {scheme}:// URL holds a password or a query, and a run's URL is printed and stored. Leave that out, "
            "and give it in the environment (such as AWS_SECRET_ACCESS_KEY) or in fsspec's configuration."
        )
    if not rest or {".", ".."} & set(rest.split("/")):
        raise InputError(f"{url} names no folder. Write it out in full, as in s3://bucket/runs/first.")
    return url


def from_folder(folder: Path, place: Place) -> str:
    """What a config in `folder` means by `place`."""
    return checked_url(place) if is_url(place) else str(folder.absolute() / Path(place).expanduser())


def refuse_url(place: Any, what: str) -> None:
    if is_url(place):
        raise InputError(f"{what} cannot be written to a URL. Give a path on this machine.")


def cache_root() -> Path:
    return Path(os.environ.get("STEADYRL_CACHE") or platformdirs.user_cache_dir("steadyrl")).expanduser()


def copies_root() -> Path:
    return (cache_root() / "stores").resolve()


def is_downloaded(path: Path) -> bool:
    """Such a file belongs to this user on the disk, but anyone may have written it."""
    return path.resolve().is_relative_to(copies_root())
