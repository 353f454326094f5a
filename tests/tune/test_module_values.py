from support import script

PROJECT_MODULE = """
import dataclasses, pathlib

@dataclasses.dataclass(frozen=True)
class Config:
    epochs: int = 1

class Defaults:
    WIDTH = 1

config, FOLDER, RATE, OPTIONS, DATA = Config(), pathlib.Path("a"), 10**-3, dict(depth=1), None

def load():
    global DATA
    DATA = [1, 2]

def objective(_):
    return {"seen": [config.epochs, Defaults.WIDTH, str(FOLDER), RATE, OPTIONS["depth"], DATA]}
"""
SCRIPT = """
import pathlib, project
from steadyrl import tune

project.config, project.FOLDER, project.RATE = project.Config(5), pathlib.Path("b"), 0.5
project.Defaults.WIDTH = project.OPTIONS["depth"] = 5
project.load()
print(tune.run(project.objective, {}).trials[0].result["seen"])
"""


def test_a_trial_reads_the_settings_that_the_script_made_in_its_modules(tmp_path):
    (tmp_path / "project.py").write_text(PROJECT_MODULE)
    result = script(SCRIPT, tmp_path)
    assert result.stdout.strip() == "[5, 5, 'b', 0.5, 5, [1, 2]]", result.stderr
