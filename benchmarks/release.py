"""The speed of this checkout against an earlier commit's, on each work: python benchmarks/release.py COMMIT [WORK ...]

Both stay open and train a chunk in turns, so that the machine's drift falls on both alike. Run it on an idle machine.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from processes import HERE, scratch
from works import WORKS


def serve(name: str, variant_name: str) -> None:
    """Trains a chunk for each line of its input, and answers with the seconds and a hash of the weights."""
    from sides.ours import config_of

    import steadyrl as rl

    work = WORKS[name]
    (variant,) = (it for it in work.variants if it.name == variant_name)
    with rl.Trainer(config_of(work, variant, 1), out="run") as trainer:
        for _ in sys.stdin:
            started = time.perf_counter()
            trainer.train()
            seconds = time.perf_counter() - started
            weights = b"".join(it.numpy().tobytes() for it in trainer.weights().values())
            print(seconds, hashlib.sha256(weights).hexdigest(), flush=True)


def compare(name: str, variant: str, earlier: Path, seconds: float) -> None:
    with scratch() as first, scratch() as second:
        sides = [start(name, variant, *place) for place in ((earlier, first), (HERE.parent / "src", second))]
        for side in sides * 2:  # warm-up
            chunk(side)
        ratios, deadline = [], time.monotonic() + seconds
        while len(ratios) < 5 or time.monotonic() < deadline:
            turn = 1 if len(ratios) % 2 else -1
            (before, old), (now, new) = [chunk(side) for side in sides[::turn]][::turn]
            ratios.append(before / now)
        for side in sides:
            side.communicate()
    low, median, high = statistics.quantiles(ratios, n=4)
    weights = "the same weights" if old == new else "OTHER WEIGHTS"
    print(f"{name}, {variant}: {median:.3f} of its speed ({low:.3f} to {high:.3f}, {len(ratios)} pairs), {weights}")


def start(name: str, variant: str, source: Path, folder: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", f"import release; release.serve({name!r}, {variant!r})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(HERE)]), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def chunk(side: subprocess.Popen[str]) -> tuple[float, str]:
    print(file=side.stdin, flush=True)
    seconds, weights = side.stdout.readline().split()
    return float(seconds), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=15, help="of timing, for each row (default: 15)")
    arguments = parser.parse_args()
    with scratch() as folder:
        archive = subprocess.run(
            ["git", "archive", arguments.commit, "src"], cwd=HERE.parent, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name in arguments.works or WORKS:
            for variant in (it for it in WORKS[name].variants if it.precision == "fp32" and not it.policy_lag):
                compare(name, variant.name, folder / "src", arguments.seconds)


if __name__ == "__main__":
    main()
