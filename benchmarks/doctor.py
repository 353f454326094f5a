"""Measures the guards and the doctor on seeded runs. None of the figures is a time.

dead      the three-network model, before and after the suggested remedy
grid      PPO on the spacecraft, over a grid of harsh settings, with the guards on and off
fleet     three faults planted in the five-craft task, before and after the suggested remedy
fitted, held-out    every code planted, and healthy runs: see planted.py
"""

import argparse
import itertools
import json
import math
import random
import statistics
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import planted

import steadyrl as rl
from steadyrl.doctor.diagnosis import diagnose
from steadyrl.runs.folder import RunFolder

EXAMPLES = Path(__file__).parents[1] / "examples"
GRID = {
    "algorithm.lr": [3e-3, 1e-3, 3e-4, 1e-4],
    "algorithm.entropy_coef": [3e-3, 3e-4, 3e-5, 3e-6],
    "algorithm.clip": [0.3, 0.2, 0.1, 0.01],
    "collect_steps": [1024, 2048],
    "algorithm.minibatch_size": [64, 128, 256, 512],
    "algorithm.epochs": [1, 3, 5, 10],
}
FLEET_FAULTS = {
    "action_saturation": {"env_config.max_thrust": 0.1},
    "entropy_target": {"algorithm.target_entropy": 2.6},  # -1 a component, if the bounds were ±0.1 and not scaled
    "observation_outliers": {"env_config.outlier_rate": 0.01},
}


class Outcome:
    def __init__(self, out: Path, source, overrides=None) -> None:
        """A run that `out` already holds is read, not repeated."""
        config = rl.Config(source, {"numerics.threads": 1, "numerics.compile": True, **(overrides or {})})
        if not out.exists():
            try:
                rl.Trainer(config, out=out).run()
            except rl.RunError as error:
                print(f"{out.name} failed: {error}")
        folder = RunFolder.open(out)
        self.rows, self.findings, self.status = folder.metrics.read(), diagnose(folder), folder.read_summary()["status"]
        self.learning = [row["policies"]["default"] for row in self.rows]
        self.returns = [row["return_mean"] for row in self.rows]
        self.out = out

    @property
    def told(self) -> str:
        return ", ".join(f"{it['code']} ({it['severity']}, step {it['steps']})" for it in self.findings) or "nothing"

    def names_first(self, code: str) -> bool:
        return [it["code"] for it in self.findings[:1]] == [code]

    def is_finite(self) -> bool:
        weights = rl.load_policy(self.out).state_dict().values()
        figures = (own.get(name, 0) for own in self.learning for name in ("loss", "grad_norm", "entropy", "kl"))
        return all(it.isfinite().all() for it in weights) and None not in (*figures, *self.returns)

    def idles(self) -> bool:
        """Whether any report passed without an update."""
        counts = [0, *(own["updates"] for own in self.learning)]
        return self.status != "finished" or any(a == b for a, b in itertools.pairwise(counts))


def dead(out: Path, arguments: argparse.Namespace) -> None:
    config = EXAMPLES / "ppo-three-networks.yaml"
    for seed in arguments.seeds:
        faulty = Outcome(out / f"{seed}", config, {"seed": seed})
        mended = Outcome(out / f"{seed}-mended", config, {"seed": seed} | faulty.findings[0]["overrides"])
        for run in (faulty, mended):
            entropy = " to ".join(f"{run.learning[index]['entropy']:.3f}" for index in (0, -1))
            arrival = statistics.fmean(row["custom"]["arrival"] for row in run.rows[-5:])
            print(f"{run.out.name}: entropy {entropy}, return {run.returns[-1]:.1f}, arrival {arrival:.0%}; {run.told}")


def grid(out: Path, arguments: argparse.Namespace) -> None:
    """The corners with the largest rate, the widest clip and the most updates come first. The rest are drawn."""
    harshest = [[3e-3], [3e-3, 3e-6], [0.3], [1024, 2048], [64], [10]]
    draws, generator = list(itertools.product(*harshest)), random.Random(0)
    draws += [tuple(map(generator.choice, GRID.values())) for _ in range(arguments.draws - len(draws))]
    models = {"built-in": {}, "three-networks": {"model.custom": planted.THREE_NETWORKS}}
    for guards, (model, custom) in itertools.product(arguments.guards, models.items()):
        counts: Counter[str] = Counter()
        for seed, draw in enumerate(draws):
            overrides = dict(zip(GRID, draw)) | custom | {"algorithm.guards": guards == "on", "seed": seed}
            overrides["stop.steps"] = arguments.steps
            run = Outcome(out / f"{guards}-{model}-{seed}", "steadyrl.tasks:Spacecraft", overrides)
            counts["not finite"] += not run.is_finite()
            counts["idle"] += run.idles()
            counts["skipped an update"] += run.learning[-1]["skipped_updates"] > 0
            counts["KL above 1"] += any((own.get("kl_max") or math.inf) > 1 for own in run.learning)
            late = statistics.fmean(-math.inf if it is None else it for it in run.returns[-3:])
            counts["gained 2 or more"] += late >= (run.returns[0] or 0) + 2
            counts["return above 5"] += late > 5
        print(f"{model}, guards {guards}, of {len(draws)}: {json.dumps(counts)}")


def fleet(out: Path, arguments: argparse.Namespace) -> None:
    """A gain is from the healthy run's first report, which is mostly of random actions, to the final evaluation."""
    config = "sac-fleet-docking"
    for seed in arguments.seeds:
        common = {"seed": seed, "report_every": 1000}
        healthy = Outcome(out / f"{seed}-healthy", config, common)
        start, end = healthy.returns[0], healthy.rows[-1]["evaluation"]["return_mean"]
        print(f"seed {seed}, healthy: return {start:.2f} to {end:.2f}; {healthy.told}")
        for code, fault in FLEET_FAULTS.items():
            runs = [faulty := Outcome(out / f"{seed}-{code}", config, common | fault)]
            if faulty.names_first(code):
                remedy = faulty.findings[0]["overrides"]
                runs.append(Outcome(out / f"{seed}-{code}-mended", config, common | fault | remedy))
            for run in runs:
                share = (run.rows[-1]["evaluation"]["return_mean"] - start) / (end - start)
                print(f"  {run.out.name}: {share:.0%} of the gain; {run.told}")


def suite(out: Path, arguments: argparse.Namespace) -> None:
    named = warned = 0
    for code, config in planted.PLANTED[arguments.what].items():
        run = Outcome(out / code, config)
        named += run.names_first(code)
        print(f"{'named ' if run.names_first(code) else 'MISSED'} {code}: {run.told}")
    for name, config in planted.HEALTHY[arguments.what].items():
        run = Outcome(out / name, config)
        warned += any(it["severity"] != "note" for it in run.findings)
        print(f"healthy {name}: {run.told}")
    print(f"{named} of {len(planted.PLANTED[arguments.what])} faults named first")
    print(f"{warned} of {len(planted.HEALTHY[arguments.what])} healthy runs have a warning")


def main() -> None:
    jobs = {"dead": dead, "grid": grid, "fleet": fleet, "fitted": suite, "held-out": suite}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=jobs)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of dead and fleet")
    parser.add_argument("--draws", type=int, default=60, help="of the grid, for each model")
    parser.add_argument("--steps", type=int, default=20_480, help="of each run in the grid")
    parser.add_argument("--guards", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--out", type=Path, help="keep the runs here; those already there are not repeated")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)
    with tempfile.TemporaryDirectory() as scratch:
        jobs[arguments.what]((arguments.out or Path(scratch)) / arguments.what, arguments)


if __name__ == "__main__":
    main()
