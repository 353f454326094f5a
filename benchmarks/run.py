"""Measures steadyrl against its peers on the same work, and prints the ratios. Run it on an idle machine.

Each side has a process of its own, and is timed after a warm-up. It is tried with one thread and with all, and then
with workers. The sides take turns for several rounds, since a machine's speed drifts, and each counts with the way
that has the best median. A ratio is the median of the rounds' ratios, with the least and the greatest.
The peers are installed in .venv-peers, unless STEADYRL_PEERS names a venv that has them.
"""

import argparse
import sys
import time
from pathlib import Path

import atari
import guards_cost
import machine
import results
import simulators
import speed
import table
import tune
import whole_runs
from processes import HERE, Failed
from works import PEERS, WORKS

WHOLE_RUNS = {
    **simulators.JOBS,
    "solve": whole_runs.time_to_solve,
    "start-up": whole_runs.start_up,
    "guards": guards_cost.cost,
    "atari": atari.cost,
    "memory": whole_runs.memory,
    "own-model": whole_runs.own_model,
    "replay": whole_runs.replay,
    "scaling": whole_runs.scaling,
    "tune": tune.overhead,
}
GROUPS = {name: {name, work.group, "table"} for name, work in WORKS.items()} | {name: {name} for name in WHOLE_RUNS}


def parse() -> argparse.Namespace:
    known = sorted(set().union(*GROUPS.values()))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(known)}; by default, the table")
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of each timing (default: 1.5)")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is timed (default: 3)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all; with --targets, each target's own")
    parser.add_argument("--targets", action="store_true", help="only the rows that have a target")
    parser.add_argument(
        "--results",
        type=Path,
        default=HERE.parent / "runs" / time.strftime("benchmark-%Y%m%d-%H%M%S.jsonl"),
        metavar="FILE",
        help="keeps each work's result as it comes. What it holds is in the table too, and is not measured again",
    )
    parser.add_argument(
        "--write", action="store_true", help="replace the table in docs/performance.md, after each work"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(known):
        parser.error(f"there is no work called {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    if arguments.rounds < (least := 3 if arguments.write else 1):
        parser.error(f"--rounds is {arguments.rounds}. Make it at least {least}.")
    if arguments.write and table.START not in table.PAGE.read_text():
        parser.error(f"{table.PAGE} has no place for the table. Add the lines {table.START} and {table.END}.")
    if others := {it.machine for it in results.read(arguments.results)} - {machine.described()}:
        parser.error(f"{arguments.results} is from {others.pop()}, and a table is of one machine. Use another file.")
    return arguments


def compare(name: str, arguments: argparse.Namespace) -> bool:
    """Measures what the results lack of a work, and says whether every side ran."""
    variants = [it for it in WORKS[name].variants if it.precision != "bf16" or machine.has_bf16()]
    wanted = PEERS
    if arguments.targets:
        variants = [variant for variant in variants if variant.targets]
        wanted = [peer for variant in variants for peer in variant.targets]
    peers = [peer for peer in WORKS[name].peers if peer in (wanted if arguments.peers is None else arguments.peers)]
    earlier = [it for it in results.read(arguments.results) if it.work == name]
    held = set().union(*(it.pairs for it in earlier))
    lacking = {(variant.name, peer) for variant in variants for peer in peers or [None]} - held
    if not lacking:
        return True
    variants = [variant for variant in variants if any(variant.name == it for it, _ in lacking)]
    peers = [peer for peer in peers if any(peer == it for _, it in lacking)]
    began = time.perf_counter()
    comparison = speed.compare(name, variants, peers, arguments.seconds, arguments.rounds, earlier)
    results.append(arguments.results, comparison)
    print(table.details(comparison), f"\nThat took {time.perf_counter() - began:.0f} s.", flush=True)
    return comparison.is_complete


def main() -> int:
    arguments, failed = parse(), False
    chosen = (name for given in arguments.works or ["table"] for name, groups in GROUPS.items() if given in groups)
    for name in dict.fromkeys(chosen):
        try:
            if name in WORKS:
                failed |= not compare(name, arguments)
            else:
                WHOLE_RUNS[name]()
        except Failed as failure:
            print(f"\n{name} failed:\n{failure}", file=sys.stderr)
            failed = True
        if arguments.write and (comparisons := results.read(arguments.results)):
            table.write(table.markdown(comparisons))
    if comparisons := results.read(arguments.results):
        print(f"\n{table.markdown(comparisons)}\n\nThe results are in {arguments.results}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
