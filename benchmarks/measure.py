"""Times one side on one work, in this process: measure.py SIDE WORK THREADS WORKERS SECONDS RESULT [VARIANT]."""

import importlib
import json
import sys
import time
from pathlib import Path

from works import WORKS

MODULES = {"steadyrl": "ours", "sb3": "baselines", "sbx": "baselines", "rllib": "rllib"}


def measure(side: str, name: str, threads: int, workers: int, seconds: float, variant: str) -> dict[str, float]:
    module = importlib.import_module(f"sides.{MODULES[side]}")
    with module.start(WORKS[name], variant or side, threads, workers) as (train_chunk, count_parameters):
        warm_steps = train_chunk()
        warm = time.perf_counter()
        while True:
            steps, elapsed = train_chunk() - warm_steps, time.perf_counter() - warm
            if elapsed >= seconds:
                break
        return {"rate": steps / elapsed, "parameters": count_parameters()}


if __name__ == "__main__":
    side, name, threads, workers, seconds, result, *variant = sys.argv[1:]
    measured = measure(side, name, int(threads), int(workers), float(seconds), "".join(variant))
    Path(result).write_text(json.dumps(measured))
