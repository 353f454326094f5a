"""The examples of the pages on results and on RLlib."""

import re

import pytest
from support import PROJECT

import steadyrl as rl


@pytest.mark.parametrize("page", ["results", "from-rllib"])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (PROJECT / "docs" / f"{page}.md").read_text(), re.M | re.S)
    for text in (text for language, text in blocks if language == "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert rl.Config("example.yaml").env == "CartPole-v1"
    exec("\n".join(text for language, text in blocks if language == "python"), scope := {})
    assert "rl" in scope
