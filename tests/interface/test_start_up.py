"""What needs no network answers without importing torch, which takes seconds."""

import json
import pkgutil

import pytest
from support import script, small, train

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.stand_ins import TABLE, section_classes, stand_in, table_text
from steadyrl.core.errors import SettingError
from steadyrl.core.validation import validate

COMMANDS = """
import contextlib, io, json, sys
import steadyrl
from steadyrl.cli import main

answers = {}
for command in json.load(open("commands.json")):
    sys.argv, printed, status = ["steadyrl", *command.split()], io.StringIO(), None
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            main()
    except SystemExit as ending:
        status = ending.code
    assert "torch" not in sys.modules, command
    answers[command] = status, printed.getvalue()
run = steadyrl.load_run("run")
assert run.status == "finished" and run._repr_html_() and not {"torch", "pandas", "matplotlib"} & set(sys.modules)
json.dump(answers, open("answers.json", "w"))
"""
EXPECTED = {
    "--help": (0, "Trains reinforcement-learning agents"),
    "train broken.yaml": (2, "broken.yaml:1: this is not valid YAML"),
    "train misspelt.yaml": (2, "misspelt.yaml:4: algorithm.replay.capacty is not a setting. Did you mean capacity?"),
    "train CartPol-v1": (2, "Did you mean CartPole-v1?"),
    "train CartPole-v1 sead=1": (2, "Did you mean seed?"),
    "train CartPole-v1 lr=1": (2, "Did you mean algorithm.lr?"),
    "train CartPole-v1 seed=x": (2, "must be a whole number"),
    "train CartPole-v1 --workers -1": (2, "resources.workers is -1"),
    "train CartPole-v1 stop.step=5": (2, "Did you mean steps?"),
    "train CartPole-v1 algorithm=ppoo": (2, "Did you mean ppo?"),
    "train CartPole-v1 algorithm.lr=-1": (2, "algorithm.lr is -1, but it must be at least 0"),
    "train CartPole-v1 algorithm.minibatch_size=x --dry-run": (2, "must be a whole number"),
    "check-env CartPole-v1 model.hiden=[8]": (2, "Did you mean hidden?"),
    "play nothing": (2, "nothing does not exist"),
    "eval nothing": (2, "nothing does not exist"),
    "resume nothing": (2, "nothing does not exist"),
    "doctor run": (0, "The run is short"),
    "doctor run run": (0, "runs_agree"),
    "report run": (0, "report.html"),
    "set run lr=1": (2, "is not training"),
    "recipes": (0, "Train one"),
}


def test_help_bad_configs_and_reading_a_run_import_no_torch(tmp_path):
    train(small("CartPole-v1", stop={"steps": 64}), tmp_path / "run")
    (tmp_path / "broken.yaml").write_text("env: [CartPole-v1\n")
    (tmp_path / "misspelt.yaml").write_text("env: CartPole-v1\nalgorithm:\n  name: dqn\n  replay: {capacty: 9}\n")
    (tmp_path / "commands.json").write_text(json.dumps(list(EXPECTED)))
    result = script(COMMANDS, tmp_path)
    assert result.returncode == 0, result.stderr
    answers = json.loads((tmp_path / "answers.json").read_text())
    for command, (status, words) in EXPECTED.items():
        assert answers[command][0] == status and words in answers[command][1], (command, answers[command])


def test_the_table_of_stand_ins_is_up_to_date():
    assert TABLE.read_text() == table_text(), "Run: python -m steadyrl.config.stand_ins"


def refusal(settings, data):
    try:
        validate(settings, data)
    except SettingError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_stand_in_refuses_only_what_the_real_class_does_and_in_its_words(name):
    values = [-1, 0, 0.5, 3, 1e9, "1e3", "x", "none", "ReLU", True, None, [1], [[0, 1], [9, 2]], {}, {"x": 1}]
    refused = 0
    for section, real in section_classes(pkgutil.resolve_name(BUILT_IN[name])).items():
        prefix, required = f"{name}.{section}", {"name": name} if section == "algorithm" else {}
        paths = [key.split(".")[2:] for key in json.loads(TABLE.read_text()) if key.startswith(f"{prefix}.")]
        for path, value in [(path, value) for path in paths for value in values] + [(["capacty"], 1)]:
            for key in reversed(path):
                value = {key: value}
            if message := refusal(stand_in(prefix), required | value):
                assert message == refusal(real, required | value)
                refused += 1
    assert refused > 150
