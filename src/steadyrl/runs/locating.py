"""Finds the stored run or study that a URL leads to, and its files."""

from contextlib import suppress

from steadyrl.core.errors import suggestion
from steadyrl.core.urls import Place, checked_url, is_url
from steadyrl.runs.store import Files, Manifest, Store


def places_in(place: Place) -> list[Place]:
    """The runs and studies directly under a URL that is none itself. Anything else stays as it is."""
    if not is_url(place) or locate(url := checked_url(place))[2]:
        return [place]
    store = Store(url)
    with store.explaining():
        inner = [f"{url}/{name}" for name in store.names()]
        held = store.each(lambda it: not {"run.json", "study.json"}.isdisjoint(files_at(Store(it))), inner)
    return [it for it, holds in zip(inner, held) if holds] or [place]


def locate(url: str, *, anything: bool = False) -> tuple[str, str, Files]:
    """The URL of the stored folder that `url` lies in, the path from there, and that folder's files."""
    store = Store(url)
    with store.explaining():
        if files := files_at(store):
            return url, "", files
        root = url
        while "//" in (root := root.rpartition("/")[0]) and not root.endswith("/"):
            with suppress(PermissionError):  # credentials may be good for one prefix only
                files, inner = Store(root).manifest().files, url[len(root) + 1 :]
                if any(anything or is_under(name, inner) for name in files):
                    return root, inner, files
    return url, "", {}


def manifest_or_plain(store: Store) -> Manifest:
    manifest = store.manifest()
    return manifest if manifest.writer else manifest.model_copy(update={"files": store.plain_files()})


def files_at(store: Store) -> Files:
    return manifest_or_plain(store).files


def why_nothing(url: str) -> str:
    if (inner := places_in(url)) != [url]:
        return f"is not a run, but it holds some. Give one of them, such as {inner[-1]}"
    parent, _, name = url.rpartition("/")
    with suppress(Exception):
        return f"holds no run.{suggestion(name, set(Store(parent).names()) - {name}) or ' Check the URL.'}"
    return "holds no run. Check the URL."


def is_under(name: str, folder: str) -> bool:
    return not folder or f"{name}/".startswith(f"{folder}/")
