"""The time and size of a report on a million rows, each with all the fields of a PPO run's."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steadyrl as rl

ROWS, DISTINCT = 1_000_000, 5000


def jittered(value, earlier):
    """What moved between two real rows is drawn afresh."""
    if isinstance(value, dict):
        return {key: jittered(inner, (earlier or {}).get(key)) for key, inner in value.items()}
    return value * random.uniform(0.5, 1.5) if isinstance(value, float) and value != earlier else value


def real_rows(run: Path) -> list[str]:
    """Trains a short run, and gives rows like its own, with places for the steps, the return and the seconds."""
    trainer = rl.Trainer({"env": "CartPole-v1", "stop": {"steps": 4096}, "numerics": {"compile": False}}, out=run)
    earlier, row = trainer.train(), trainer.train()
    random.seed(0)
    marks = {"steps": "%d", "return_mean": "%f", "time": row["time"] | {"seconds": "%f"}}
    return [
        json.dumps(jittered(row | marks, earlier)).replace('"%d"', "%d").replace('"%f"', "%f") for _ in range(DISTINCT)
    ]


def write_rows(run: Path) -> None:
    lines = real_rows(run)
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(random.choice(lines) % (2048 * n, random.random(), n / 10) + "\n" for n in range(1, ROWS + 1))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(run := Path(folder))
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([sys.executable, "-m", "steadyrl", "report", run], check=True, capture_output=True)
        seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = sum(after[:2]) - sum(before[:2])
        rows, page = ((run / name).stat().st_size / 1e6 for name in ("metrics.jsonl", "report.html"))
        print(f"{ROWS:,} rows ({rows:,.0f} MB): {page:.1f} MB in {seconds:.1f} s ({cpu:.1f} s of CPU)")


if __name__ == "__main__":
    main()
