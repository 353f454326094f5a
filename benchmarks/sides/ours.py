"""steadyrl, through its public API, with its guards, doctor and metrics. Like the peers, it saves no checkpoints."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory

import steadyrl as rl


def config_of(work, variant, threads):
    return {
        "env": work.env,
        "num_envs": work.num_envs,
        "collect_steps": work.collect_steps,
        "policy_lag": variant.policy_lag,
        "report_every": work.chunk_steps,
        "stop": {"steps": 10**9},
        "checkpoint": {"every": None},
        "algorithm": work.algorithm,
        "model": work.model,
        "observations": {"normalize": False},
        "numerics": {"compile": variant.compile, "precision": variant.precision, "threads": threads, "device": "cpu"},
    }


@contextmanager
def start(work, which, threads, workers):
    (variant,) = (variant for variant in work.variants if variant.name == which)
    with (
        TemporaryDirectory() as folder,
        rl.Trainer(config_of(work, variant, threads), workers=workers, out=f"{folder}/run") as trainer,
    ):

        def train_chunk():
            row = trainer.train()
            return row["steps"], row["policies"]["default"]["updates"]

        yield train_chunk, lambda: sum(it.numel() for it in trainer.weights("default").values())
