"""The manual's examples run, and its links lead somewhere."""

import re
import shutil

import pytest
from support import PROJECT

import steadyrl as rl

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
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
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in RUN_HERE], ids=lambda page: page.stem)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_and_examples_exist(page):
    text = page.read_text()
    links = [page.parent / target for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    examples = [PROJECT / path for path in re.findall(r"\bexamples/[\w./-]*\w", text)]
    assert [path for path in links + examples if not path.exists()] == []
