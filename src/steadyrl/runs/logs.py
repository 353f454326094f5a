"""A JSON-lines file that only grows, until a resume cuts it back to its length at the checkpoint."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import Damaged
from steadyrl.runs.files import explaining_disk_errors, strict_json


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        """In bytes."""
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, row: Mapping[str, Any]) -> None:
        line = f"{strict_json(row)}\n".encode()
        with explaining_disk_errors(self.path), self.path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a kill or a full disk tore the last row
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            file.write(line)

    def sync(self) -> None:
        with explaining_disk_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def truncate(self, size: int) -> None:
        """Never lengthens the file."""
        if size < self.size:
            with explaining_disk_errors(self.path):
                os.truncate(self.path, size)

    def read(self) -> list[dict[str, Any]]:
        """Every whole row."""
        *lines, _torn = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError:
                raise Damaged(f"{self.path}:{number} is damaged: it is not JSON. Delete that line.") from None
        return rows
