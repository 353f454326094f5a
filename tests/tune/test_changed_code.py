"""A study goes on only with what it began with."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from steadyrl import tune
from steadyrl.core.errors import InputError


def scaled(factor, config):
    return factor * config["x"]


def closing_over(data):
    return lambda config: float(np.sum(data)) * config["x"]


def in_a_script(code):
    exec(code + "\ndef function(config): return helper(config['x'])", scope := {"__name__": "__main__"})
    return scope["function"]


CHANGES = {
    "body": lambda k: (lambda config: config["x"]) if k == 1 else (lambda config: config["x"] * 2),
    "closure": lambda k: closing_over(np.full(1, k)),
    "partial": lambda k: functools.partial(scaled, k),
    "default": lambda k: lambda config, factor=k: factor * config["x"],
    "global": lambda k: in_a_script(f"FACTORS = {{'a': {k}}}\ndef helper(x): return FACTORS['a'] * x"),
    "helper": lambda k: in_a_script(f"import reprlib\n@reprlib.recursive_repr()\ndef helper(x): return {k} * x"),
    "method": lambda k: in_a_script(f"class Net:\n    def __call__(self, x): return {k} * x\nhelper = Net()"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_function_is_refused_until_the_setting_allows_it(tmp_path, change):
    def scores(factor, **settings):
        study = tune.run(CHANGES[change](factor), {"x": 3}, metric="score", out=tmp_path, **settings)
        return [study.score(trial) for trial in study.trials]

    assert scores(1) == scores(1) == [3]
    with pytest.raises(InputError, match=r"the function.* has changed.*allow_changed_code"):
        scores(2)
    assert scores(2, num_samples=2, allow_changed_code=True) == scores(2, num_samples=2) == [3, 6]


def test_a_changed_object_of_the_space_is_refused(tmp_path):
    for key, wrap in {"given": lambda made: made, "drawn": tune.sample_from}.items():
        tune.run(len, {key: wrap((lambda k: lambda: k)(1))}, out=tmp_path / key)
        with pytest.raises(InputError, match=rf"config\.{key} has changed"):
            tune.run(len, {key: wrap((lambda k: lambda: k)(2))}, out=tmp_path / key)


def test_only_the_options_that_the_function_reads_count(tmp_path):
    def run(**given):
        args = SimpleNamespace(**given)
        return tune.run(lambda config: args.rate, num_samples=args.trials, out=tmp_path)

    run(rate=1, trials=1)
    assert len(run(rate=1, trials=2).trials) == 2
    with pytest.raises(InputError, match=r"`args\.rate` has changed"):
        run(rate=2, trials=2)


def test_a_study_that_only_failed_runs_again_with_the_fix(tmp_path):
    assert tune.run(lambda config: 1 / 0, out=tmp_path).trials[0].status == "error"
    assert tune.run(lambda config: 1 / 2, out=tmp_path).trials[0].result == {"score": 0.5}


SCRIPT = """
import dataclasses, enum, logging, re
from random import random
import numpy as np
import pydantic
from steadyrl import tune

class Kind(enum.Enum):
    A = "a"

@dataclasses.dataclass
class Options:
    names: set
    kind: Kind = Kind.A

class Checked(pydantic.BaseModel):
    rate: float = 1

things = [Options({"a", "b", "c", "d"}), Checked(), re.compile("x"), logging.getLogger("a"), np.random.default_rng(1)]
things.append(things)

def function(config):
    from parts import scale
    return scale.factor * len(things) + random() * (config.get("name") in {"p", "q", "r"})

print(tune.run(function, metric="score", out="study").best.result["score"])
"""


def test_a_new_process_and_new_comments_change_nothing_but_an_imported_file_does(tmp_path):
    def run(hash_seed, comment, factor):
        (tmp_path / "script.py").write_text(comment + SCRIPT)
        (tmp_path / "parts/scale.py").write_text(comment + "from .numbers import factor")
        (tmp_path / "parts/numbers.py").write_text(f"factor = {factor}")
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True)

    (tmp_path / "parts").mkdir()
    for done in (run("1", "", 1), run("2", "# A remark.\n\n", 1)):
        assert done.stdout.strip() == b"6.0", done.stderr
    assert b"the function has changed" in run("1", "", 10).stderr
