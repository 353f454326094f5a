"""Peak memory of converting and training from a file of one million transitions, and of ten million. Linux only.

python benchmarks/large_data.py [--millions 1 10]

Pages of mapped files are counted apart, since the system takes them back when it needs the room.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from processes import scratch

_WIDTHS = {"observations": (17,), "actions": (6,), "rewards": ()}  # HalfCheetah's
_EPISODE, _BLOCK = 1000, 100_000
_CONFIG = "{data: data.hdf5, algorithm: td3_bc, model: {hidden: [64, 64]}, stop: {steps: 3000}}"


def write(path: Path, rows: int) -> None:
    """In D4RL's layout."""
    generator = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, shape in _WIDTHS.items():
            column = file.create_dataset(name, (rows, *shape), np.float32)
            for start in range(0, rows, _BLOCK):
                column[start : start + _BLOCK] = generator.random((_BLOCK, *shape), np.float32)
        file["timeouts"], file["terminals"] = np.arange(rows) % _EPISODE == _EPISODE - 1, np.zeros(rows, bool)


def peaks(arguments: list[str], folder: Path) -> str:
    command, started = [sys.executable, "-m", "steadyrl", *arguments], time.monotonic()
    most = dict.fromkeys(("RssAnon", "RssFile"), 0)
    variables = os.environ | {"STEADYRL_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            most = {key: max(it, int(status.get(key, "0").split()[0])) for key, it in most.items()}
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed")
    own, mapped = (it / 1024 for it in most.values())
    return f"{own:5,.0f} MB of its own, {mapped:6,.0f} MB of mapped files, {time.monotonic() - started:4.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10])
    for millions in parser.parse_args().millions:
        with scratch() as folder:
            write(file := folder / "data.hdf5", millions * 1_000_000)
            (folder / "config.yaml").write_text(_CONFIG)
            print(f"{millions} million transitions, {file.stat().st_size / 1e6:,.0f} MB")
            print("  converting:", peaks(["check-data", file.name], folder))
            print("  training:  ", peaks(["train", "config.yaml"], folder), flush=True)


if __name__ == "__main__":
    main()
