import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder for each case of make_fixtures.py."""
    folder = tmp_path_factory.mktemp("saved")
    for archive in Path(__file__).parent.glob("*.tar.xz"):
        shutil.unpack_archive(archive, folder, filter="data")
    return folder
