"""What several test files share: short runs, and toy envs with known answers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import steadyrl as rl
from steadyrl.core.tree import merged

TESTS = Path(__file__).parents[1]
PROJECT = TESTS.parent

SMALL_PPO = {
    "num_envs": 4,
    "collect_steps": 64,
    "report_every": 64,
    "stop": {"steps": 256},
    "algorithm": {"minibatch_size": 32, "epochs": 2},
    "model": {"hidden": [16]},
    "numerics": {"compile": False, "threads": 1},
}


def small(env, **settings):
    """A PPO config that runs in a moment. Sections are merged key by key."""
    return merged(SMALL_PPO, {"env": env, **settings})


def train(config, out, **arguments):
    return rl.Trainer(config, out=out, **arguments).run()


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def rows(run):
    """metrics.jsonl without `time`, the one part that may differ between equal runs."""
    return [{key: value for key, value in row.items() if key != "time"} for row in read_lines(run / "metrics.jsonl")]


def events(run, kind=None):
    return [event for event in read_lines(run / "events.jsonl") if kind in (None, event["kind"])]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def outcome(run):
    """All that must be equal between runs that differ only in their workers or their stops."""
    ending = summary(run)
    return {key: ending[key] for key in ("steps", "exact", "policies")} | {"rows": rows(run)}


def same_bits(first, second):
    return first.keys() == second.keys() and all(
        first[name].numpy().tobytes() == second[name].numpy().tobytes() for name in first
    )


def environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(PROJECT / "src")])} | variables


def start_command(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "steadyrl", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment(**variables), **pipes)


def command(*arguments, cwd=None, **variables):
    """Runs `steadyrl` in a process of its own."""
    process = start_command(*arguments, cwd=cwd, **variables)
    output, errors = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def script(text, folder, **variables):
    (folder / "script.py").write_text(text)
    arguments = {"cwd": folder, "env": environment(**variables), "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "script.py"], timeout=300, check=False, **arguments)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def off_policy(name, env, **settings):
    """The same for an algorithm with replay."""
    algorithm = {"name": name, "batch_size": 16, "learning_starts": 32, "updates_per_step": 1 / 16}
    return merged(small(env) | {"algorithm": algorithm | {"replay": {"capacity": 1000}}}, settings)
