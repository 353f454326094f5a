"""`steadyrl watch`."""

from typing import Annotated

import typer


def watch(
    folders: Annotated[
        list[str] | None, typer.Argument(metavar="[DIR ...]", help="Runs, or folders that hold some. Default: runs")
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="Port; 0 picks a free one.")] = 8480,
) -> None:
    """Follow runs and studies in a browser: curves, warnings, videos and current settings."""
    from steadyrl.report.server import Watcher

    folders = folders or ["runs"]
    watcher = Watcher(folders, port)
    print(f"Watching {', '.join(folders)} until Ctrl-C. Open {watcher.url}", flush=True)
    watcher.run()
