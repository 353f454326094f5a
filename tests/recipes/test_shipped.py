"""The shipped recipes keep their word."""

import json

import pytest
from support import PROJECT, script
from support.commands import call

import steadyrl as rl
from steadyrl.core.documents import shipped_recipes
from steadyrl.recipes.recipe import Recipe

RECIPES = {name: Recipe.find(name) for name in shipped_recipes()}


@pytest.mark.parametrize("name", RECIPES)
def test_every_claim_is_measured_met_and_not_stale(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo leaves a log
    recipe = RECIPES[name]
    if not recipe.can_run:
        pytest.skip(f"needs the {recipe.claim.extra} extra")
    assert name.partition("-")[0] == rl.Config(name).algorithm.name
    (listed,) = json.loads(call("recipes", name, "--check", "--json").stdout)
    assert listed["status"] == "holds", f"steadyrl verify {name} --record"


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.claim.quick])
def test_the_quick_claims_hold(name, tmp_path):
    verified = call("verify", name, "--seeds", RECIPES[name].claim.seeds[0], "--out", tmp_path)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_the_manual_has_the_current_table():
    assert (PROJECT / "docs" / "scores.md").read_text("utf-8") == call("recipes", "--markdown").stdout


def test_listing_them_needs_no_torch(tmp_path):
    text = "import sys, steadyrl.cli\nsteadyrl.cli.app(['recipes'], standalone_mode=False)\n"
    listed = script(text + "assert 'torch' not in sys.modules", tmp_path)
    assert listed.returncode == 0, listed.stderr
    assert RECIPES.keys() < set(listed.stdout.split())


def test_a_recipe_takes_overrides_whose_files_are_where_the_user_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("import gymnasium\ndef make():\n    return gymnasium.make('Acrobot-v1')\n")
    short = ["env=own.py:make", "collect_steps=128", "stop.steps=128", "numerics.compile=false"]
    for _ in range(2):  # the second time, a run's folder has the recipe's name
        assert call("train", "ppo-cartpole", *short, "--out", "ppo-cartpole", "--resume").returncode == 0
    assert rl.load_policy("ppo-cartpole").act([0.0] * 6) in range(3)
    assert rl.Config("ppo-cartpole/config.yaml").algorithm.lr == rl.Config("ppo-cartpole").algorithm.lr


@pytest.mark.parametrize("command", ["train", "verify", "recipes", "check-env"])
def test_a_misspelt_name_gets_a_suggestion(command):
    refused = call(command, "PPO_cartpol")
    assert refused.returncode == 2
    assert "Did you mean ppo-cartpole?" in refused.stderr


@pytest.mark.parametrize("command", ["train", "verify"])
@pytest.mark.parametrize("name", ["~nobody-by-this-name/a.yaml", "a" * 300], ids=["no such home", "too long"])
def test_a_name_that_cannot_be_a_path_gets_one_message(command, name):
    refused = call(command, name)
    assert refused.returncode == 2
    assert "cannot be opened" in refused.stderr
