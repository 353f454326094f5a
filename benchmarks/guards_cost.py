"""What the guards and the doctor cost together, on the speed benchmarks' own works."""

import contextlib
import statistics
import time
import warnings

from processes import scratch
from works import WORKS

_WORKS = ("ppo-cartpole", "ppo-halfcheetah", "sac-pendulum", "dqn-cartpole")
_SECONDS, _TARGET = 10, 0.05


def cost(names: tuple[str, ...] = _WORKS, seconds: float = _SECONDS) -> None:
    """Two trainers take turns chunk by chunk, so that whatever else slows the machine slows both."""
    from sides.ours import config_of

    import steadyrl as rl  # only now, since the other benchmarks measure their processes' memory

    print("\nguards and doctor, against a run with neither: compiled, one thread, processor time")
    for name in names:
        work = WORKS[name]
        guarded = config_of(work, work.variants[0], threads=1)
        algorithm = {key: it for key, it in work.algorithm.items() if key not in ("grad_clip", "target_kl")}
        bare = guarded | {"algorithm": algorithm | {"guards": False}, "doctor": {"enabled": False}}
        with scratch() as folder, contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            configs = {"guarded": guarded, "bare": bare}
            trainers = [stack.enter_context(rl.Trainer(it, out=folder / key)) for key, it in configs.items()]
            for trainer in trainers:
                trainer.train()
            pairs: list[list[float]] = []
            while sum(map(sum, pairs)) < seconds:
                pairs.append([_chunk_seconds(trainer) for trainer in trainers])
        total, bare_total = map(sum, zip(*pairs))
        share, median = total / bare_total - 1, statistics.median(a / b for a, b in pairs) - 1
        verdict = f"{'meets' if share < _TARGET else 'MISSES'} {_TARGET:.0%}"
        print(f"{name:20}{share:+7.1%} in all ({verdict}); the median of {len(pairs)} chunks is {median:+.1%}")


def _chunk_seconds(trainer) -> float:
    began = time.process_time()
    trainer.train()
    return time.process_time() - began
