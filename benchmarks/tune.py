"""The tuner's cost for each trivial trial, against Ray Tune's with actor reuse, and from 1,000 to 10,000 trials."""

import json
import statistics
import sys

from processes import HERE, peers_python, run, scratch

TARGET, ROUNDS = 10, 3


def overhead() -> None:
    print("\ntune: a trial that reports one number, two at once, with the study kept on disk")
    ours = {trials: _measure(sys.executable, "steadyrl", trials) for trials in (1_000, 10_000)}
    for trials, (seconds, memory) in ours.items():
        print(f"steadyrl, {trials:,} trials: {seconds * 1e3:.2f} ms and {memory / 1e3:.1f} kB of the driver's a trial")
    rounds = [
        (_measure(peers_python(), "ray", 100)[0], _measure(sys.executable, "steadyrl", 1_000)[0]) for _ in range(ROUNDS)
    ]
    for theirs, own in rounds:
        print(f"in turns: Ray Tune (100 trials) {theirs * 1e3:.0f} ms a trial, steadyrl {own * 1e3:.2f} ms")
    ratio = statistics.median(theirs / own for theirs, own in rounds)
    print(f"Ray Tune takes {ratio:.1f}× as long ({'meets' if ratio >= TARGET else 'MISSES'} {TARGET}×)")


def _measure(python: object, side: str, trials: int) -> tuple[float, float]:
    with scratch() as folder, scratch() as cache:
        run([python, HERE / "sides" / "trivial_trials.py", side, trials], folder, cache)
        return tuple(json.loads((folder / "result.json").read_text()))


if __name__ == "__main__":
    overhead()
