"""Measures steadyrl against its peers on the same work, and prints the ratios. Run it on an idle machine.

Each timing has a process of its own, and starts after a first chunk of training. Each side is tried with one thread
and with all, and then with workers. The sides take turns for several rounds, since a machine's speed drifts, and each
counts with the way that has the best median.
The peers are installed in .venv-peers, unless STEADYRL_PEERS names a venv that has them.
"""

import argparse
import functools
import sys

import guards_cost
import simulators
import speed
import tune
import whole_runs
from processes import Failed
from works import WORKS

WHOLE_RUNS = {
    **simulators.JOBS,
    "solve": whole_runs.time_to_solve,
    "start-up": whole_runs.start_up,
    "guards": guards_cost.cost,
    "memory": whole_runs.memory,
    "own-model": whole_runs.own_model,
    "replay": whole_runs.replay,
    "scaling": whole_runs.scaling,
    "tune": tune.overhead,
}


def main() -> int:
    groups = {name: {name, work.group} for name, work in WORKS.items()} | {name: {name} for name in WHOLE_RUNS}
    known = sorted(set().union(*groups.values()))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(known)}; by default, all")
    parser.add_argument("--seconds", type=float, default=3, help="the least length of each timing (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is timed (default: 3)")
    parser.add_argument("--peers", nargs="*", choices=speed.PEERS, default=speed.PEERS, help="by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(known):
        parser.error(f"there is no work called {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    options = arguments.seconds, arguments.rounds, arguments.peers
    jobs = {name: functools.partial(speed.compare, name, *options) for name in WORKS}
    jobs |= WHOLE_RUNS
    print(f"{speed.CORES} cores")
    status = 0
    for name, job in jobs.items():
        if not arguments.works or groups[name] & set(arguments.works):
            try:
                job()
            except Failed as failure:
                print(f"\n{name} failed:\n{failure}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
