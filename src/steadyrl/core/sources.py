"""What a path or a name given in place of a config means."""

import os
import re
from dataclasses import replace
from pathlib import Path

from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, suggestion

CLAIM_ENDING = ".claim.yaml"
_CONFIG_ENDINGS, _CODE_ENDINGS = (".yaml", ".yml", ".json"), (".py", ".jl")
_RECIPES = Path(__file__).parents[1] / "recipes" / "shipped"


def read_source(source: str | os.PathLike[str]) -> Document:
    """A file, or else the name of a recipe or of an env."""
    path, name, recipes = path_of(source), os.fspath(source), shipped_recipes()
    if name in recipes and not path.is_file():
        return replace(Document.read(recipes[name]), folder=Path.cwd())  # where the files of an override are
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. Use `steadyrl resume {path}`, or train from {path / 'config.yaml'}.")
    if path.suffix.lower() in _CONFIG_ENDINGS or (path.is_file() and path.suffix not in _CODE_ENDINGS):
        return Document.read(path)
    like_a_recipe = re.fullmatch(r"([a-z]+)[-_][\w-]+", name.lower()) if not re.search(r"[-_]v\d+$", name) else None
    if like_a_recipe and any(known.startswith(f"{like_a_recipe[1]}-") for known in recipes):
        raise unknown_recipe(name)
    return Document.of({"env": name}, "command line")


def path_of(source: str | os.PathLike[str]) -> Path:
    """One that can be asked whether it exists."""
    try:
        (path := Path(source).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"{os.fspath(source)[:100]} cannot be opened: {reason}. Check the name.") from None
    return path


def shipped_recipes() -> dict[str, Path]:
    """Each one's config, by name."""
    names = sorted(path.name.removesuffix(CLAIM_ENDING) for path in _RECIPES.glob(f"*{CLAIM_ENDING}"))
    return {name: _RECIPES / f"{name}.yaml" for name in names}


def unknown_recipe(name: str) -> InputError:
    return InputError(f"There is no recipe {name!r}.{suggestion(name, shipped_recipes())} See: steadyrl recipes")
