"""Trains on other people's tasks with nothing but the env and its steps, and prints the table of scores.

With --advice, a run is made again with the overrides of each warning, on the same seed and steps. The advice has helped
or harmed if the score moves by more than the task's margin, about a tenth of the way from a poor policy to a good one.

Runs and results are kept in --out, so the same command goes on after an interruption. Besides the `test` extra, it
needs popgym, minatar, panda-gym and highway-env.
"""

import argparse
import hashlib
import importlib
import json
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

PROJECT = Path(__file__).resolve().parents[1]


class Task(NamedTuple):
    steps: int
    margin: float
    metric: str = "return_mean"
    episodes: int = 100
    package: str = ""  # this and `aid` are for a source that refuses the bare id
    aid: dict[str, Any] | None = None


_NO_MISSION = {"wrappers": [{"FilterObservation": {"filter_keys": ["direction", "image"]}}]}
TASKS = {
    "LunarLander-v3": Task(500_000, 40, episodes=30),
    "BipedalWalker-v3": Task(1_000_000, 40, episodes=10),
    "Taxi-v4": Task(300_000, 20),
    "MountainCar-v0": Task(300_000, 10, episodes=50),
    "MountainCarContinuous-v0": Task(50_000, 10, episodes=20),
    "MiniGrid-Empty-8x8-v0": Task(100_000, 0.1, episodes=5, package="minigrid", aid=_NO_MISSION),
    "MiniGrid-DoorKey-6x6-v0": Task(500_000, 0.1, episodes=30, package="minigrid", aid=_NO_MISSION),
    "PandaReach-v3": Task(20_000, 0.1, "success_rate", episodes=50, package="panda_gym"),
    "PandaPush-v3": Task(500_000, 0.1, "success_rate", episodes=50, package="panda_gym"),
    "parking-v0": Task(100_000, 0.1, "success_rate", episodes=20, package="highway_env"),
    "highway-fast-v0": Task(50_000, 2, episodes=20, package="highway_env"),
    "popgym-RepeatPreviousEasy-v0": Task(1_000_000, 0.15, package="popgym"),
    "MinAtar/Breakout-v1": Task(1_000_000, 3, package="minatar.gym"),
    "connect_four_v3": Task(500_000, 0.05, "win_rate", episodes=500),
}


def measure(env: str, given: dict[str, Any], out: Path) -> dict[str, Any]:
    """The score is that of the last weights, with the best actions."""
    import steadyrl as rl
    from steadyrl.doctor.diagnosis import diagnose
    from steadyrl.runs.folder import RunFolder

    digest = hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:8]
    task, run, started = TASKS[env], out / f"{env.replace('/', '-')}-{digest}", time.process_time()
    if not (scored := run / "score.json").exists():
        config, aided = configured(env, given)
        summary = rl.Trainer(config, out=run, resume=True).run()
        against = "random" if task.metric == "win_rate" else None
        scores = rl.evaluate(run, {"evaluation.max_episode_steps": 2000}, episodes=task.episodes, against=against)
        found = (it for it in diagnose(RunFolder.open(run)) if it["severity"] != "note")
        result = {"score": scores.get(task.metric), "return": scores["return_mean"], "training": summary["return_mean"]}
        result |= {"aided": aided, "run": run.name, "cpu_seconds": round(time.process_time() - started)}
        result["findings"] = [{key: it[key] for key in ("code", "steps", "overrides")} for it in found]
        scored.write_text(json.dumps(result))
    return json.loads(scored.read_text())


def configured(env: str, given: dict[str, Any]) -> tuple[Any, bool]:
    """Also whether the bare id was refused."""
    import steadyrl as rl
    from steadyrl.driver.assembly import start_source

    task = TASKS[env]
    try:
        config = rl.Config(env, given)
        if task.aid:
            with ExitStack() as cleanup:
                start_source(config, cleanup)
        return config, False
    except rl.InputError:
        if not task.package:
            raise
        getattr(importlib.import_module(task.package), "register_envs", lambda: None)()
        return rl.Config(env, given | (task.aid or {})), True


def verdict(result: dict[str, Any], finding: dict[str, Any]) -> str:
    if not finding["overrides"]:
        return "gave no overrides"
    if "advised" not in finding:
        return "was not tried"
    gain = finding["advised"]["score"] - result["score"]
    return "did nothing" if abs(gain) <= TASKS[result["env"]].margin else "helped" if gain > 0 else "harmed"


def print_tables(results: list[dict[str, Any]]) -> None:
    latest = {(it["name"], it["env"], it["steps"], it["seed"]): it for it in results}
    names = list(dict.fromkeys(name for name, *_ in latest))
    cases = sorted({key[1:] for key in latest}, key=lambda case: (list(TASKS).index(case[0]), case))
    print(f"| env | steps | seed | metric | {' | '.join(names)} |\n{'|---' * (4 + len(names))}|")
    for env, steps, seed in cases:
        own = (latest.get((name, env, steps, seed)) for name in names)
        cells = [f"{it['score']:.3g}" + " (aided)" * it["aided"] if it else "" for it in own]
        print(f"| `{env}` | {steps:,} | {seed} | `{TASKS[env].metric}` | {' | '.join(cells)} |")
    print("\nAided: the bare id was refused, so its package was imported, and MiniGrid's mission left out.")
    for name in names:
        warned = [it for case in cases if (it := latest.get((name, *case))) and it["findings"]]
        print(f"\n| env, {name} | steps | seed | warning | overrides | score | with them | so it |\n{'|---' * 8}|")
        for it, finding in ((own, finding) for own in warned for finding in own["findings"]):
            overrides = " ".join(f"`{key}={value}`" for key, value in finding["overrides"].items())
            advised = f"{finding['advised']['score']:.3g}" if "advised" in finding else ""
            cells = [f"`{finding['code']}`", overrides, f"{it['score']:.3g}", advised, verdict(it, finding)]
            print(f"| `{it['env']}` | {it['steps']:,} | {it['seed']} | {' | '.join(cells)} |")
        print(f"\nThe first advice: {json.dumps(Counter(verdict(it, it['findings'][0]) for it in warned))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV[=STEPS]", help=f"any of {', '.join(TASKS)} (default: all)")
    parser.add_argument("--source", type=Path, default=PROJECT / "src", help="the folder that holds steadyrl/")
    parser.add_argument("--name", default="defaults", help="of the column. Another source needs another name")
    parser.add_argument("--set", nargs="*", default=[], metavar="a.b=value", help="overrides, to try other defaults")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--advice", action="store_true", help="also try the doctor's advice")
    parser.add_argument("--table", action="store_true", help="only print what has been measured")
    parser.add_argument("--out", type=Path, default=PROJECT / "runs" / "defaults")
    arguments = parser.parse_args()
    chosen = [it.partition("=")[::2] for it in arguments.envs or TASKS]
    for env, steps in chosen:
        if env not in TASKS or not (steps or "1").isdigit():
            parser.error(f"{env} is no task, or its steps are no whole number. Choose from {', '.join(TASKS)}.")
    if not (arguments.source / "steadyrl").is_dir():
        parser.error(f"{arguments.source} holds no steadyrl/. Give the src folder of a checkout.")
    sys.path.insert(0, str(arguments.source.resolve()))
    from steadyrl.core.documents import parse_overrides

    (runs := arguments.out.resolve() / arguments.name).mkdir(parents=True, exist_ok=True)
    (file := runs.parent / "results.jsonl").touch()
    warnings.simplefilter("ignore")
    for env, steps, seed in () if arguments.table else ((*it, seed) for seed in arguments.seeds for it in chosen):
        case = {"name": arguments.name, "env": env, "steps": int(steps or TASKS[env].steps), "seed": seed}
        given = {"seed": seed, "stop.steps": case["steps"], "numerics.threads": 1, **parse_overrides(arguments.set)}
        result = case | {"set": arguments.set} | measure(env, given, runs)
        for finding in (it for it in result["findings"] if arguments.advice and it["overrides"]):
            finding["advised"] = measure(env, given | finding["overrides"], runs)
        print(json.dumps(result), file=sys.stderr, flush=True)
        with file.open("a") as lines:
            print(json.dumps(result), file=lines)
    print_tables([json.loads(line) for line in file.read_text().splitlines()])


if __name__ == "__main__":
    main()
