"""The `steadyrl` command. A command imports what it needs only when it runs, so that `--help` is quick."""

import sys
import warnings
from typing import Annotated

import typer

import steadyrl
from steadyrl.cli import comparing, configs, data, gpu, policies, recipes, results, training, watching
from steadyrl.core.errors import InputError, SteadyError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(training.train)
app.command()(training.resume)
app.command("set")(training.set_settings)
app.command("eval")(results.evaluate)
app.command()(policies.play)
app.command()(results.doctor)
app.command()(comparing.ls)
app.command()(comparing.compare)
app.command("check-data")(data.check_data)
app.command("check-env")(results.check_env)
app.command("check-gpu")(gpu.check_gpu)
app.command()(recipes.recipes)
app.command()(recipes.verify)
app.command()(training.tune)
app.command()(watching.watch)
app.command()(results.report)
app.command()(results.export)
app.command()(policies.serve)
app.command()(policies.record)
app.command()(results.download)
app.command()(configs.import_rllib)
app.command()(configs.import_zoo)
app.command()(policies.import_policy)
app.command()(configs.new)
app.command()(configs.schema)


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
