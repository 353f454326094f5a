"""How often `compare`'s interval covers the truth, how often it names a false winner, and how often a true one.

python benchmarks/comparing.py [--trials 2000] [--seeds 5 10]

The scores are simulated, so the population's interquartile mean is known. The figures do not depend on the machine.
"""

import argparse

import numpy as np
from scipy import stats

import steadyrl as rl


def failing(share):
    return lambda rng, size: rng.normal(np.where(rng.random(size) < share, 50, 450), 20)


def capped(share):
    return lambda rng, size: np.minimum(rng.normal(500 + 100 * stats.norm.ppf(share), 100, size), 500)


DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed (log-normal)": lambda rng, size: rng.lognormal(size=size),
    "heavy-tailed (Student, 2 degrees)": lambda rng, size: rng.standard_t(2, size),
    "20% of seeds fail": failing(0.2),
    "30% of seeds fail": failing(0.3),
    "40% of seeds fail": failing(0.4),
    "30% of seeds at the maximum": capped(0.3),
    "50% of seeds at the maximum": capped(0.5),
    "70% of seeds at the maximum": capped(0.7),
}
SHIFTS = (1, 2)  # in standard deviations of the middle 99.9%, since the heavy tails have none


def measure(draw, seeds, trials):
    """Coverage, that of the plain percentile bootstrap, false winners, and true winners for each shift."""
    rng = np.random.default_rng(2022)
    population = np.sort(draw(rng, 2_000_000))
    truth, deviation = stats.trim_mean(population, 0.25), population[1000:-1000].std()
    covered, plain, false, true = [], [], [], {shift: [] for shift in SHIFTS}
    for trial in range(trials):
        first, second = draw(rng, seeds), draw(rng, seeds)
        found = rl.compare(first, second)
        covered += [low <= truth <= high for low, high in (it["interval"] for it in found.configs)]
        false.append(found.winner is not None)
        low, high = np.quantile(stats.trim_mean(rng.choice(first, (500, seeds)), 0.25, axis=1), [0.025, 0.975])
        plain.append(low <= truth <= high)
        shift = SHIFTS[trial % len(SHIFTS)]
        true[shift].append(rl.compare({"better": first + shift * deviation, "worse": second}).winner == "better")
    return [np.mean(it) for it in (covered, plain, false, *true.values())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[5])
    arguments = parser.parse_args()
    for seeds in arguments.seeds:
        print(f"\n{seeds} seeds, {arguments.trials:,} trials\n")
        print("| scores | coverage | plain bootstrap's | false winners | power at 1 sd | at 2 sd |\n|" + "---|" * 6)
        for name, draw in DISTRIBUTIONS.items():
            shares = measure(draw, seeds, arguments.trials)
            print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
