"""Words the comparisons: in full for the terminal, and as the table in docs/performance.md."""

import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import distributions, version

from processes import HERE, peers_python
from results import Comparison, Timed
from works import PEERS, WORKS, Variant

PAGE = HERE.parent / "docs" / "performance.md"
START, END = "<!-- make benchmark writes from here -->", "<!-- to here -->"
PACKAGES = {
    "sb3": ["stable_baselines3"],
    "sbx": ["sbx_rl", "jax"],
    "rltools": ["rltools"],
    "rejax": ["rejax", "gymnax", "jax"],
    "rllib": ["ray"],
}


def details(comparison: Comparison) -> str:
    limit = comparison.limit
    step = f"{limit['env_seconds'] * 1e6:,.1f} µs of env and {limit['operations'] / 1e6:,.2f} MFLOP"
    lines = [f"\n{comparison.work}: a step is {step}. A core does {limit['peaks']['fp32'] / 1e9:.0f} GFLOP/s in fp32."]
    lines.append(f"{'':18}{'steps/s':>32}{'threads':>9}{'workers':>9}{'parameters':>12}{'updates/step':>14}")
    peers = {name: it for name, it in comparison.peers.items() if it}
    lines += [_line(PEERS[name], it) for name, it in peers.items()]
    for variant in WORKS[comparison.work].variants:
        if ours := comparison.ours.get(variant.name):
            lines += [_line(f"steadyrl {variant.name}", ours), f"    of the limit: {_share(comparison, variant)}"]
            for name, theirs in peers.items():
                lines.append(f"    against {PEERS[name]}: {_ratio(ours, theirs, '.2f')}")
                if target := variant.targets.get(name):
                    meets = statistics.median(_ratios(ours, theirs)) >= target
                    lines[-1] += f", which {'meets' if meets else 'MISSES'} {target:g}×"
    return "\n".join(lines)


def markdown(comparisons: Sequence[Comparison]) -> str:
    """Where a cell was measured more than once, it shows the latest. A ratio is always of sides that took turns."""
    peers = [name for name in PEERS if any(it.peers.get(name) for it in comparisons)]
    rows = [["`WORK`", "work", "steadyrl, steps a second", "share of the limit", *map(PEERS.get, peers)]]
    for name, work in WORKS.items():
        for variant in work.variants:
            if found := [it for it in reversed(comparisons) if it.work == name and it.ours.get(variant.name)]:
                label = [f"`{name}`", work.title] if variant is work.variants[0] else ["", variant.name]
                own = [_spread(found[0].ours[variant.name].rates, ",.0f"), _share(found[0], variant)]
                rows.append([*label, *own, *(_latest_ratio(found, variant, peer) for peer in peers)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join([f"On {comparisons[0].machine}.", f"{_versions(peers)}.", "", *lines])


def write(table: str) -> None:
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text(f"{before}{START}\n\n{table}\n\n{END}{rest.split(END)[1]}")


def _line(label: str, side: Timed) -> str:
    counts = f"{side.parameters or '?':>12}{format(side.updates_a_step, '.4g') if side.updates_a_step else '?':>14}"
    return f"{label:18}{_spread(side.rates, ',.0f'):>32}{side.threads:9}{side.workers:9}{counts}"


def _spread(values: Sequence[float], form: str, unit: str = "") -> str:
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}}–{max(values):{form}})"


def _ratios(ours: Timed, theirs: Timed) -> list[float]:
    return [own / other for own, other in zip(ours.rates, theirs.rates)]


def _latest_ratio(latest_first: Sequence[Comparison], variant: Variant, peer: str) -> str:
    for comparison in latest_first:
        if theirs := comparison.peers.get(peer):
            return _ratio(comparison.ours[variant.name], theirs, ".1f")
    return ""


def _ratio(ours: Timed, theirs: Timed, form: str) -> str:
    text = _spread(_ratios(ours, theirs), form, "×")
    if theirs.parameters and abs((share := theirs.parameters / ours.parameters) - 1) > 0.01:
        text += f", with {share:.0%} of the parameters"
    if theirs.updates_a_step is not None and abs((share := theirs.updates_a_step / ours.updates_a_step) - 1) > 0.05:
        text += f", with {share:.0%} of the updates"
    return text


def _share(comparison: Comparison, variant: Variant) -> str:
    limit, ours = comparison.limit, comparison.ours[variant.name]
    least_seconds = limit["env_seconds"] + limit["operations"] / limit["peaks"][variant.precision]
    busy = ours.threads + ours.workers if variant.policy_lag else max(ours.threads, ours.workers)
    cores = min(busy, comparison.cores)
    return f"{ours.rate * least_seconds / cores:.0%} of {cores} core{'s' if cores > 1 else ''}"


def _versions(peers: Sequence[str]) -> str:
    found = [f"Python {platform.python_version()}", f"torch {version('torch')}"]
    for name in dict.fromkeys(name for peer in peers for name in PACKAGES[peer]):
        folders = [str(it) for it in peers_python().parents[1].glob("lib/*/site-packages")]
        found += [f"{it.name} {it.version}" for it in distributions(name=name, path=folders)]
    return ", ".join(found)
