"""The command `check-gpu`, which prints Markdown to paste into a bug report."""

from collections.abc import Iterable
from typing import Annotated

import typer

from steadyrl.core.errors import RunError

_LEGEND = (
    "loss, gradient and step: the first two updates' difference from the CPU's eager ones, as a share of those.\n"
    "eager and compiled (on a GPU, a CUDA graph): updates a second; for tensor-env, its steps a second."
)


def check_gpu(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE ...]", help="Algorithms to check, such as sac. Default: all.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="cuda|cuda:N|cpu", help="The device to check.")] = "cuda",
    small: Annotated[
        bool, typer.Option("--small", help="Use tiny networks. The timings are then not representative.")
    ] = False,
) -> None:
    """Compare each algorithm on the GPU with the CPU, check that it is reproducible, and time it."""
    from steadyrl.gpu_check import COLUMNS, GpuCheck

    check, problems = GpuCheck(device, names or (), small=small), dict[str, str]()
    widths = [max(map(len, ("case", *check.cases))), *(max(len(column), 9) for column in COLUMNS[1:])]

    def print_row(cells: Iterable[str]) -> None:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(cells, widths)), "|", flush=True)

    print(*(f"- {name}: {fact}" for name, fact in check.facts().items() if fact), "", sep="\n")
    print_row(COLUMNS)
    print_row("-" * width for width in widths)
    for result in check:
        print_row(result.cells.get(column, "") for column in COLUMNS)
        problems |= {result.cells["case"]: result.problem} if result.problem else {}
    print(f"\n{_LEGEND}")
    for name, problem in problems.items():
        print(f"\n{name}:\n```\n{problem.rstrip()}\n```")
    if problems:
        raise RunError(f"{len(problems)} of {len(check.cases)} cases failed on {check.device}.")
