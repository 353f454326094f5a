"""The `steadyrl` command. A command imports what it needs only when it runs, so that `--help` is quick."""

import sys
import warnings
from functools import partial
from typing import Annotated

import typer

import steadyrl
from steadyrl.cli import (
    comparing,
    configs,
    data,
    diagnosing,
    evaluating,
    gpu,
    policies,
    recipes,
    results,
    training,
    watching,
)
from steadyrl.cli.command import Command
from steadyrl.core.errors import InputError, SteadyError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_command = partial(app.command, cls=Command)
_command()(training.train)
_command()(training.resume)
_command("set")(training.set_settings)
_command("eval")(evaluating.evaluate)
_command()(policies.play)
_command()(diagnosing.doctor)
_command()(comparing.ls)
_command()(comparing.compare)
_command("check-data")(data.check_data)
_command("check-env")(diagnosing.check_env)
_command("check-gpu")(gpu.check_gpu)
_command()(recipes.recipes)
_command()(recipes.verify)
_command()(training.tune)
_command()(watching.watch)
_command()(results.report)
_command()(results.export)
_command()(policies.serve)
_command()(policies.record)
_command()(results.download)
_command()(configs.import_rllib)
_command()(configs.import_zoo)
_command()(policies.import_policy)
_command()(configs.new)
_command()(configs.schema)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"steadyrl {steadyrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Trains reinforcement-learning agents. To begin: steadyrl train CartPole-v1"""


def main() -> None:
    """Exit status: 0 done, 1 the run failed, 2 bad input, 130 interrupted after saving."""
    sys.path.append("")  # so that package.module:factory finds the user's own package, as `python -m` would
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="steadyrl")
    except SteadyError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
