"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shutil

import pytest
import typer.main
from support import PROJECT

import steadyrl as rl
from steadyrl.cli import app

DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", *sorted(DOCS.rglob("*.md"))]
# The others are run beside their features.
RUN_HERE = [
    "README",
    "training",
    "repeating",
    "live-control",
    "customizing",
    "memory",
    "ppo",
    "impala",
    "pqn",
    "doctor",
    "observations",
    "envs",
    "td3",
    "iqn",
    "offline",
    "hindsight",
    "tensor-envs",
    "from-tune",
    "from-sb3",
    "notebooks",
    "comparing",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.stem if page.parent in (PROJECT, DOCS) else f"{page.parent.name}/{page.stem}"


@pytest.mark.parametrize("page", [page for page in PAGES if name_of(page) in RUN_HERE], ids=name_of)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PROJECT / "examples", "examples")
    for data in (PROJECT / "src" / "steadyrl" / "recipes" / "shipped").glob("*.npz"):
        shutil.copy(data, tmp_path)
    assert blocks(page, "yaml") or blocks(page, "python")
    for text in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        with rl.Trainer("example.yaml", workers=0) as trainer:
            assert not trainer.done
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def shortened(arguments):
    """The same command, with one short iteration of a small network, in place of each that a reader waits for."""
    text = " ".join(arguments)
    for option in ("seeds", "workers", "episodes"):
        text = re.sub(rf"--{option} \d+", f"--{option} 2", text)
    short = "collect_steps=64 algorithm.minibatch_size=64 algorithm.epochs=1 model.hidden=[8] numerics.compile=false"
    more = {
        "train": f"stop.steps=64 max_episode_steps=4 {short} numerics.threads=1",
        "resume": "stop.steps=128",
        "check-env": "numerics.compile=false",
    }
    return f"{re.sub(r'stop.steps=[0-9_]+', '', text)} {more.get(arguments[0], '')}".split()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorials/*.md")), ids=name_of)
def test_a_tutorial_can_be_followed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    for display in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(display, raising=False)
    follow = runpy.run_path(DOCS / "tools" / "tutorials.py")["follow"]
    steps = list(follow(page, shortened))
    assert len(steps) >= 5
    for command, shown, real in steps:
        if "check-env" in command:  # what it finds does not depend on the length of a run
            assert re.findall(r"warning: \w+", real) == re.findall(r"warning: \w+", shown)
        if command.startswith("curl"):
            assert re.fullmatch(r'{"action": [01]}', real.strip())


def test_the_api_references_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trains_first = sorted(DOCS.glob("reference/*.md"), key=lambda page: page.stem != "training")
    for page in trains_first:
        exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_each_command_and_flag_that_is_shown_exists():
    commands = typer.main.get_command(app).commands
    known = {
        name: {"--help", *(flag for it in command.params for flag in it.opts)} for name, command in commands.items()
    }
    text = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|bash|console)"))
    shown = re.findall(r"^[$ ]*steadyrl ([a-z][a-z-]*)([^#\n]*)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(shown) > 50
    assert [(name, rest) for name, rest in shown if not set(re.findall(r"--[a-z-]+", rest)) <= known[name]] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_and_examples_exist(page):
    text = page.read_text()
    links = [page.parent / target for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    examples = [PROJECT / path for path in re.findall(r"\bexamples/[\w./-]*\w", text)]
    assert [path for path in links + examples if not path.exists()] == []
