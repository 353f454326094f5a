"""Follows the tutorials as a reader would, prints their real outputs, and remakes their pictures.

    python docs/tools/tutorials.py [first-agent own-env debugging scaling]

A block with a title is saved as that file, a `python` block is run, and so is each `$ ` line of a `console` block.
tests/test_docs.py does the same with short runs.
"""

import contextlib
import itertools
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
from PIL import Image
from typer.testing import CliRunner

import steadyrl as rl
from steadyrl.cli import app

FOLDER = Path(__file__).resolve().parents[1] / "tutorials"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
SHOWN_URL = "http://127.0.0.1:8470"


def follow(page, adapt):
    """Yields each command, the output that the page shows and the real one. `adapt` may change steadyrl's arguments."""
    names, url = {"__name__": "tutorial"}, None
    with contextlib.ExitStack() as servers:
        for language, title, text in BLOCK.findall(page.read_text()):
            if title:
                Path(title).write_text(text)
            elif language == "python":
                exec(text.replace(SHOWN_URL, str(url)), names)
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                    words = shlex.split(command.replace(SHOWN_URL, str(url)))
                    if words[:2] == ["steadyrl", "serve"]:  # the command would block, on a port that may be taken
                        url = servers.enter_context(rl.serve(*words[2:], port=0, compile=False)).url
                    else:
                        yield command, shown, output_of(words, adapt)


def output_of(words, adapt):
    if words[0] != "steadyrl":
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout
    result = CliRunner().invoke(app, adapt(words[1:]), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def save_plot(axes, name):
    axes.figure.set_size_inches(7, 3.4)
    axes.figure.savefig(name, dpi=130, bbox_inches="tight")
    Image.open(name).convert("RGB").quantize(64).save(FOLDER / name, optimize=True)


def save_animation(run, env, name, *, frames, milliseconds, every=1):
    pictures = itertools.islice(played(rl.load_policy(run), env), 0, frames * every, every)
    first, *rest = (Image.fromarray(picture) for picture in pictures)
    first.save(FOLDER / name, save_all=True, append_images=rest, duration=milliseconds, loop=0, optimize=True)


def played(policy, env):
    for seed in itertools.count():
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        yield env.render()
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(policy.act(obs))
            yield env.render()


def draw(tutorial):
    if tutorial == "first-agent":
        save_plot(rl.load_run("runs/cartpole").plot("return_mean"), "cartpole.png")
        env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        env.unwrapped.screen_height = 260
        save_animation("runs/cartpole", env, "cartpole.gif", frames=80, milliseconds=60, every=3)
    elif tutorial == "own-env":
        save_animation("runs/chase", runpy.run_path("chase.py")["Chase"](), "chase.gif", frames=40, milliseconds=200)
        env = gymnasium.make("minigrid:MiniGrid-Empty-Random-6x6-v0", render_mode="rgb_array")
        save_animation("runs/grid", env, "minigrid.gif", frames=30, milliseconds=300)
    elif tutorial == "debugging":
        save_plot(rl.compare("runs/plain", "runs/curious").plot(), "car.png")


def on_one_thread(arguments):
    """The number of threads changes the bits, and so the outputs."""
    return arguments + ["numerics.threads=1"] * (arguments[0] == "train")


if __name__ == "__main__":
    for tutorial in sys.argv[1:] or [page.stem for page in FOLDER.glob("*.md")]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for command, shown, real in follow(FOLDER / f"{tutorial}.md", on_one_thread):
                print(f"$ {command}\n{real}", flush=True)
                for line in shown.splitlines():
                    if line != "..." and line not in real:
                        print(f"{tutorial}.md is out of date. It shows: {line}", file=sys.stderr)
            draw(tutorial)
