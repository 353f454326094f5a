import re
import shutil

import pytest
from support import PROJECT, rows, small, train

import steadyrl as rl


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (PROJECT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_configs_are_valid(tmp_path):
    shutil.copytree(PROJECT / "examples", tmp_path / "examples")
    for text in blocks("simulators.md", "yaml") + blocks("clusters.md", "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert not rl.Config(tmp_path / "example.yaml").resources.unused()


@pytest.mark.skipif(not shutil.which("julia"), reason="Julia is not on the path")
def test_the_julia_file_trains_and_its_policy_counts_from_one(tmp_path):
    (tmp_path / "sim.jl").write_text(*blocks("simulators.md", "julia"))
    train(small(f"{tmp_path}/sim.jl", algorithm={"lr": 0.02}, stop={"steps": 1024}), tmp_path / "run")
    assert rows(tmp_path / "run")[-1]["custom"]["success"] > 0.8
    assert rl.load_policy(tmp_path / "run").act([0.4]) == 2
    assert rl.Config(tmp_path / "run/config.yaml").env.endswith("/sim.jl")
