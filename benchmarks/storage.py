"""A run in S3 that is killed again and again, each time on an empty disk, ends with an unbroken run's weights.

    python benchmarks/storage.py [--kills 20] [--outage 60] [--seed 11] [--lease 30]

It needs `minio` on the path, and starts it on loopback. The run is DQN, so its replay buffer must survive too.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from stores import MinIO

URL = "s3://runs/killed"
CONFIG = {
    "env": "paced.py:make",
    "num_envs": 4,
    "collect_steps": 64,
    "report_every": 128,
    "checkpoint": {"every": 128},
    "algorithm": {"name": "dqn", "batch_size": 32, "learning_starts": 128, "updates_per_step": 1 / 16},
    "model": {"hidden": [32]},
    "numerics": {"compile": False, "threads": 1},
}
# It sleeps, so that a kill finds the run unfinished on any machine.
ENV = """
import os, pathlib, time
import gymnasium as gym

class Paced(gym.Wrapper):
    def step(self, action):
        time.sleep(float(os.environ["STEP_SECONDS"]))
        return self.env.step(action)

def make():
    return Paced(gym.make("CartPole-v1"))
"""
STEP_SECONDS, MOST_CHECKPOINTS = 0.005, 4  # the second: in one job's life


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--outage", type=float, default=60, help="seconds")
    parser.add_argument("--seed", type=int, default=11, help="of the run, and of the moments of the kills")
    parser.add_argument("--lease", type=float, default=30, help="seconds, which each restart waits")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, MinIO(Path(folder, "server")) as server:
        sys.exit(0 if Experiment(Path(folder), server, options).holds() else 1)


class Experiment:
    def __init__(self, folder, server, options):
        self.folder, self.server, self.options, self.disk = folder, server, options, folder / "disk"
        in_outage = round((options.outage + 30) / STEP_SECONDS / 128)
        steps = 128 * (in_outage + options.kills * (MOST_CHECKPOINTS + 1))
        (folder / "paced.py").write_text(ENV)
        (folder / "config.json").write_text(json.dumps(CONFIG | {"seed": options.seed, "stop": {"steps": steps}}))

    def holds(self):
        moments = random.Random(self.options.seed)
        outage_at = moments.randrange(self.options.kills)
        for kill in range(self.options.kills):
            job = self.start("train", "config.json", "--out", URL, "--resume", pace=STEP_SECONDS)
            # One in four is killed as it starts, while it restores the run.
            is_early = moments.random() < 0.25 and kill != outage_at
            self.wait(job, lambda: self.file(".copy-id"))
            first = self.steps()
            if not is_early:
                goal = first + 128 * moments.randint(1, MOST_CHECKPOINTS)
                self.wait(job, lambda: self.steps() >= goal)  # noqa: B023
            if kill == outage_at:
                self.server.stop()
                before = self.steps()
                time.sleep(self.options.outage)
                print(f"         the server was down for {self.options.outage:g} s: steps {before} to {self.steps()}")
                self.server.start()
                time.sleep(self.options.lease / 3)
            time.sleep(moments.uniform(0, 128 * STEP_SECONDS))
            assert job.poll() is None, (self.folder / "log").read_text()
            job.kill()
            job.wait()
            print(f"kill {kill + 1:2}: fetched step {first}, saved step {self.steps()}", flush=True)
        self.finish("train", "config.json", "--out", URL, "--resume")
        self.finish("download", URL, "killed")
        self.finish("train", "config.json", "--out", "unbroken")
        killed, unbroken = (self.outcome(name) for name in ("killed", "unbroken"))
        for name, (summary, rows) in {"killed": killed, "unbroken": unbroken}.items():
            weights = summary["policies"]["default"]["weights_sha256"]
            print(f"{name:9}{summary['steps']} steps, {len(rows)} rows, exact {summary['exact']}, weights {weights}")
        print("The weights and all metrics are the same." if killed == unbroken else "THEY DIFFER.")
        return killed == unbroken

    def start(self, *arguments, pace=0.0):
        """On an empty disk. The uploader of the job before may take a moment to see that its job is gone."""
        self.disk = Path(tempfile.mkdtemp(dir=self.folder, prefix="disk-"))
        for old in set(self.folder.glob("disk-*")) - {self.disk}:
            shutil.rmtree(old, ignore_errors=True)
        own = {"STEADYRL_CACHE": self.disk, "XDG_DATA_HOME": self.disk, "STEADYRL_LEASE_SECONDS": self.options.lease}
        variables = os.environ | self.server.variables | {key: str(it) for key, it in own.items()}
        with (self.folder / "log").open("w") as log:
            command = [sys.executable, "-m", "steadyrl", *arguments]
            variables["STEP_SECONDS"] = str(pace)
            return subprocess.Popen(command, cwd=self.folder, env=variables, stdout=log, stderr=log)

    def finish(self, *arguments):
        assert self.start(*arguments).wait() == 0, (self.folder / "log").read_text()

    def wait(self, job, condition):
        while not condition():
            assert job.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.05)

    def file(self, name):
        return next(self.disk.glob(f"stores/writing/*/killed/{name}"), None)

    def steps(self):
        saved = self.disk.glob("stores/writing/*/killed/checkpoints/step-*")
        return max((int(path.name.removeprefix("step-")) for path in saved), default=0)

    def outcome(self, name):
        summary = json.loads((self.folder / name / "summary.json").read_text())
        rows = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return {key: summary[key] for key in ("steps", "exact", "policies")}, [row | {"time": None} for row in rows]


if __name__ == "__main__":
    main()
