"""A MkDocs hook that ends each section of commands.md with the command's own help, so that the two cannot differ."""

import html
import re

import typer.main

from steadyrl.cli import app


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "commands.md":
        return markdown
    introduction, *rest = re.split(r"^## steadyrl (\S+)\n", markdown, flags=re.MULTILINE)
    commands = typer.main.get_command(app).commands
    texts = dict(zip(rest[::2], rest[1::2]))
    texts |= {name: "" for name, command in commands.items() if name not in texts and not command.hidden}
    return "\n".join([introduction, *(section(name, commands[name], text) for name, text in texts.items())])


def section(name, command, text):
    rows = [row(parameter) for parameter in command.params if not parameter.hidden]
    table = ["| argument | meaning |", "|---|---|", *rows] if rows else []
    return "\n".join([f"## steadyrl {name}", "", html.escape(command.help, quote=False), text, *table, ""])


def row(parameter):
    is_option = parameter.param_type_name == "option"
    takes_value = not (is_option and parameter.is_flag)
    words = parameter.opts * is_option + [parameter.metavar or parameter.name.upper()] * takes_value
    default = f" Default: `{parameter.default}`." if takes_value and parameter.default is not None else ""
    return f"| `{' '.join(words)}` | {html.escape(parameter.help or '', quote=False)}{default} |"
