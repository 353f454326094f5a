"""How every command reads its arguments and describes itself, where Typer's own way would mislead."""

import shlex
import sys
from typing import Any

from typer.core import TyperCommand

from steadyrl.core.errors import InputError

_STEPS = dict.fromkeys(("steps", "timesteps", "total-timesteps", "n-timesteps"), "stop.steps")
_LR = dict.fromkeys(("lr", "learning-rate"), "algorithm.lr")
# By command, the flags that other tools have for what is a setting here.
_SETTINGS = {
    "train": _STEPS | _LR | {"seed": "seed", "algo": "algorithm.name", "algorithm": "algorithm.name"},
    "resume": _STEPS | _LR,
    **{name: {"seed": "evaluation.seed"} for name in ("eval", "play", "record")},
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would answer `--seed 3` with `--seeds`, which trains three runs."""
        if settings := _SETTINGS.get(self.name or ""):
            for word, following in zip(args, [*args[1:], ""]):
                flag, _, value = word.partition("=")
                name = flag.removeprefix("--")
                if name != flag and (key := name if "." in name else settings.get(name.replace("_", "-"))):
                    value = value or (following if following and not following.startswith("--") else "VALUE")
                    setting = shlex.quote(f"{key}={value}")
                    raise InputError(f"{flag} is not an option. Give it as a setting, without dashes: {setting}")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as the manual writes them, without Typer's second pair of brackets."""
        return ["[OPTIONS]", *(it.metavar for it in self.params if it.param_type_name == "argument" and it.metavar)]

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which the list of commands then wraps."""
        return super().get_short_help_str(sys.maxsize)
