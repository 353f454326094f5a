"""The speed of this checkout against an earlier commit's, on each work: python benchmarks/release.py COMMIT [WORK ...]

Both stay open and train a chunk in turns, so that the machine's drift falls on both alike. Run it on an idle machine.
The work `apex-pong` is that recipe's whole process until it scores 19, with a cold cache. It takes minutes a seed.
"""

import argparse
import compileall
import hashlib
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from processes import HERE, Failed, run, scratch
from works import WORKS

SOURCE = HERE.parent / "src"
PONG, PONG_SEEDS, PONG_SCORE = "apex-pong", [21, 22, 23, 24, 25], 19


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
    with (
        scratch() as first,
        scratch() as second,
        start(name, variant, earlier, first) as old_side,
        start(name, variant, SOURCE, second) as new_side,
    ):
        sides = [old_side, new_side]
        for side in sides * (1 + WORKS[name].warm_up_chunks):
            chunk(side)
        ratios, deadline = [], time.monotonic() + seconds
        while len(ratios) < 5 or time.monotonic() < deadline:
            turn = 1 if len(ratios) % 2 else -1
            (before, old), (now, new) = [chunk(side) for side in sides[::turn]][::turn]
            ratios.append(before / now)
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
    if not (line := side.stdout.readline()):
        raise BrokenPipeError
    seconds, weights = line.split()
    return float(seconds), weights


def compare_pong(earlier: Path, seeds: list[int]) -> None:
    for source in (earlier, SOURCE):  # so that neither is timed while it makes its bytecode
        compileall.compile_dir(source, quiet=1)
    times = []
    for number, seed in enumerate(seeds):
        turn = 1 if number % 2 else -1
        (before, old), (now, new) = [time_pong(source, seed) for source in (earlier, SOURCE)[::turn]][::turn]
        times.append((before, now))
        weights = "the same weights" if old["policies"] == new["policies"] else "OTHER WEIGHTS"
        steps = f"{new['steps']:,} steps against {old['steps']:,}"
        print(f"{PONG}, seed {seed}: {now:.0f} s against {before:.0f}, {steps}, {weights}", flush=True)
    before, now = map(statistics.median, zip(*times))
    if math.inf in (before, now):
        print(f"{PONG}: inf is a run that ended short of {PONG_SCORE}")
    print(f"{PONG}, the median: {now:.0f} s against {before:.0f}, which is {now / before:.2f} of its time")


def time_pong(source: Path, seed: int) -> tuple[float, dict]:
    """The seconds, which are infinite for a run that ends short of the score, and the run's summary."""
    with scratch() as folder, scratch() as cache:
        command = [sys.executable, "-m", "steadyrl", "train", PONG, f"seed={seed}", "--out", "run"]
        began = time.perf_counter()
        run(command, folder, cache, PYTHONPATH=str(source))
        seconds = time.perf_counter() - began
        summary = json.loads((folder / "run/summary.json").read_text())
        evaluation = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["evaluation"]
    return seconds if evaluation and evaluation["return_mean"] >= PONG_SCORE else math.inf, summary


def compare_work(name: str, earlier: Path, arguments: argparse.Namespace) -> bool:
    """Whether both could do it. An earlier commit may lack a work's env."""
    try:
        if name == PONG:
            compare_pong(earlier, arguments.seeds)
        else:
            for variant in (it for it in WORKS[name].variants if it.precision == "fp32" and not it.policy_lag):
                compare(name, variant.name, earlier, arguments.seconds)
    except (BrokenPipeError, Failed) as failure:
        print(f"{name}: not compared, since a side failed. {failure}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)} (the default), or {PONG}")
    parser.add_argument("--seconds", type=float, default=15, help="of timing, for each row (default: 15)")
    parser.add_argument("--seeds", type=int, nargs="+", default=PONG_SEEDS, help=f"of {PONG} (default: 21 to 25)")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - {*WORKS, PONG}:
        parser.error(f"there is no work called {', '.join(sorted(unknown))}. Choose from {', '.join([*WORKS, PONG])}.")
    archive = subprocess.run(["git", "archive", arguments.commit, "src"], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        parser.error(f"git cannot read {arguments.commit}: {archive.stderr.decode().strip()}")
    with scratch() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        failed = [name for name in arguments.works or WORKS if not compare_work(name, folder / "src", arguments)]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
