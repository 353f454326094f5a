"""Fails unless each dependency is installed at its lower bound.

A resolver passes over a version that conflicts with another, and the tests would then say nothing about that bound.
"""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
untested = [
    f"{wanted} is tested only with {version(wanted.name)}. Make that its lower bound."
    for wanted in map(Requirement, {*project["dependencies"], *extras})
    if wanted.name != project["name"]
    and Version(Version(version(wanted.name)).public) not in [Version(limit.version) for limit in wanted.specifier]
]
sys.exit("\n".join(sorted(untested)) or None)
