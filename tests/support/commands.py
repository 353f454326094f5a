"""Runs `steadyrl` in this process, which has already imported torch."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

from steadyrl.cli import main


def call(*arguments):
    output, errors, status = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO(), 0
    with (
        mock.patch.multiple(sys, argv=["steadyrl", *map(str, arguments)], path=list(sys.path)),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(arguments, status, output.buffer.getvalue().decode(), errors.getvalue())
