"""The tuner's cost for each trivial trial, against Ray Tune's with actor reuse, and from 1,000 to 10,000 trials."""

import json
import sys

from processes import HERE, peers_python, run, scratch

TARGET = 10


def overhead() -> None:
    print("\ntune: a trial that reports one number, two at once, with the study kept on disk")
    ours = {trials: _measure(sys.executable, "steadyrl", trials) for trials in (1_000, 10_000)}
    for trials, (seconds, memory) in ours.items():
        print(f"steadyrl, {trials:,} trials: {seconds * 1e3:.2f} ms and {memory / 1e3:.1f} kB of the driver's a trial")
    theirs, _ = _measure(peers_python(), "ray", 100)
    ratio = theirs / ours[1_000][0]
    verdict = "meets" if ratio >= TARGET else "MISSES"
    print(f"Ray Tune, 100 trials: {theirs * 1e3:.0f} ms a trial: {ratio:.0f}× steadyrl's ({verdict} {TARGET}×)")


def _measure(python: object, side: str, trials: int) -> tuple[float, float]:
    with scratch() as folder, scratch() as cache:
        run([python, HERE / "sides" / "trivial_trials.py", side, trials], folder, cache)
        return tuple(json.loads((folder / "result.json").read_text()))


if __name__ == "__main__":
    overhead()
