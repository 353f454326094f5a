"""steadyrl, through its public API, writing its run folder as it always does."""

from contextlib import contextmanager

import steadyrl as rl


def config_of(work, variant, threads):
    return {
        "env": work.env,
        "num_envs": work.num_envs,
        "collect_steps": work.collect_steps,
        "policy_lag": variant.policy_lag,
        "report_every": work.chunk_steps,
        "stop": {"steps": 10**9},
        "algorithm": work.algorithm,
        "model": work.model,
        "observations": {"normalize": False},
        "numerics": {"compile": variant.compile, "precision": variant.precision, "threads": threads, "device": "cpu"},
    }


@contextmanager
def start(work, which, threads, workers):
    (variant,) = (variant for variant in work.variants if variant.name == which)
    with rl.Trainer(config_of(work, variant, threads), workers=workers, out="run") as trainer:
        yield lambda: trainer.train()["steps"], lambda: sum(w.numel() for w in trainer.weights("default").values())
