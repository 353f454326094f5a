"""`steadyrl set`."""

import shlex
from typing import Annotated

import typer

from steadyrl.cli.options import RunPath
from steadyrl.core.errors import InputError, NeedsResume

_WORDS = {"freeze": "frozen=true", "unfreeze": "frozen=false"}


def set_settings(
    run: RunPath,
    settings: Annotated[
        list[str], typer.Argument(metavar="a.b=value ...", help="Such as lr=1e-4; or freeze, or unfreeze.")
    ],
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Default: all policies.")] = None,
) -> None:
    """Change settings of a run that is training, and wait until it has taken them."""
    from steadyrl.core.documents import parse_overrides
    from steadyrl.core.values import to_stored
    from steadyrl.hooks.remote_control import ask
    from steadyrl.runs.folder import RunFolder

    settings = [_WORDS.get(setting, setting) for setting in settings]
    by_key, folder = parse_overrides(settings), RunFolder.open(run)
    if not folder.is_being_written():
        overrides = [f"policies.{policy}.{setting}" if policy else setting for setting in settings]
        remedy = shlex.join(["steadyrl", "resume", str(run), *overrides])
        raise InputError(f"{run} is not training. Go on with it under the new settings: {remedy}")
    stored = {key: to_stored(it, mid_run=True) if "env_config" in key else it for key, it in by_key.items()}
    answer = ask(folder, {"set": stored, "policy": policy})
    if "needs_resume" in answer:
        key, override = answer["needs_resume"]
        raise InputError(f"Nothing was changed: {NeedsResume(key, override, str(run))}")
    if "error" in answer:
        raise InputError(f"Nothing was changed: {answer['error']}")
    for change in answer["changes"]:
        whose = f" for {change['policy']}" if change["policy"] else ""
        for path, value in change["set"].items():
            print(f"{path} = {value}{whose}, from step {answer['steps']:,}")
