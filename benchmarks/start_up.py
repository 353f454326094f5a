"""The seconds that a run's first chunk spends recording and compiling: start_up.py WORK."""

import json
import sys
import time
from pathlib import Path

from sides.ours import config_of
from works import WORKS

import steadyrl as rl
from steadyrl.compiler import compile_step
from steadyrl.nets import program

spent = []


def timed(step, **options):
    began = time.perf_counter()
    compiled = compile_step(step, **options)
    spent.append(time.perf_counter() - began)
    return compiled


if __name__ == "__main__":
    program.compile_step, work = timed, WORKS[sys.argv[1]]
    with rl.Trainer(config_of(work, work.variants[0], 1), out="run") as trainer:
        trainer.train()
    Path("result.json").write_text(json.dumps(sum(spent)))
