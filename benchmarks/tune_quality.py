"""How well the tuner's searches and schedulers do, over seeds 0 to 9, on problems with known answers."""

import math
import statistics

import numpy as np

from steadyrl import tune

HARTMANN_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
HARTMANN_WIDTHS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)
REGRESSION_EPOCHS = 27


def branin(config: dict) -> float:
    """Its least value is 0.397887."""
    x, y = config["x"], config["y"]
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann(config: dict) -> float:
    """Its least value is -3.32237."""
    return -HARTMANN_WEIGHTS @ np.exp(-(HARTMANN_WIDTHS * (np.array(config["x"]) - HARTMANN_CENTRES) ** 2).sum(1))


def regression(config: dict) -> None:
    """Fits a noisy, ill-conditioned linear model by SGD with momentum. The least expected test loss is 1."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(1024, 20)) * np.geomspace(0.2, 2, 20)
    targets = inputs @ generator.normal(size=20) + generator.normal(size=1024)
    state = tune.get_checkpoint() or {"epoch": 0, "weights": np.zeros(20), "velocity": np.zeros(20)}
    weights, velocity = state["weights"], state["velocity"]
    for epoch in range(state["epoch"] + 1, REGRESSION_EPOCHS + 1):
        for x, y in zip(np.split(inputs[:512], 8), np.split(targets[:512], 8)):
            velocity = config["momentum"] * velocity + np.clip(x.T @ (x @ weights - y) / len(y), -100, 100)
            weights = weights - config["lr"] * velocity
        is_saved = epoch % config.get("save_every", math.inf) == 0
        state = {"epoch": epoch, "weights": weights, "velocity": velocity}
        tune.report(loss=np.mean((inputs[512:] @ weights - targets[512:]) ** 2), checkpoint=state if is_saved else None)


PROBLEMS = {
    "Branin": (branin, {"x": tune.uniform(-5, 10), "y": tune.uniform(0, 15)}),
    "Hartmann-6": (hartmann, {"x": [tune.uniform(0, 1)] * 6}),
}


def searched(problem: str, search: str, seed: int, trials: int = 100) -> float:
    study = tune.run(*PROBLEMS[problem], metric="score", mode="min", search=search, num_samples=trials, seed=seed)
    return study.score(study.best)


def halved(seed: int, trials: int = 50) -> tuple[float, float]:
    """ASHA's best loss and its steps, each as a share of the full search's."""
    space = {"lr": tune.loguniform(1e-4, 1), "momentum": tune.uniform(0, 0.95)}
    full, asha = (
        tune.run(regression, space, metric="loss", mode="min", num_samples=trials, seed=seed, scheduler=scheduler)
        for scheduler in (None, tune.ASHAScheduler(max_t=REGRESSION_EPOCHS, reduction_factor=3))
    )
    steps = sum(len(trial.reports) for trial in asha.trials)
    return asha.score(asha.best) / full.score(full.best), steps / (trials * REGRESSION_EPOCHS)


def rescued(seed: int) -> tuple[float, float]:
    """The best loss of eight trials whose rates start far too low: without population-based training, and with it."""
    space = {"lr": tune.loguniform(1e-6, 1e-5), "momentum": 0.5, "save_every": 3}
    pbt = tune.PopulationBasedTraining(perturbation_interval=3, hyperparam_mutations={"lr": tune.loguniform(1e-6, 1)})
    alone, together = (
        tune.run(regression, space, metric="loss", mode="min", num_samples=8, seed=seed, scheduler=scheduler)
        for scheduler in (None, pbt)
    )
    return alone.score(alone.best), together.score(together.best)


def show(name: str, values: list[float]) -> None:
    print(f"{name:32} mean {statistics.fmean(values):7.3f}  by seed: {' '.join(f'{value:.3f}' for value in values)}")


if __name__ == "__main__":
    seeds = range(10)
    for problem in PROBLEMS:
        for search in ("random", "tpe"):
            show(f"{problem}, {search}", [searched(problem, search, seed) for seed in seeds])
    for name, values in zip(("ASHA's loss / full search's", "ASHA's steps / full search's"), zip(*map(halved, seeds))):
        show(name, values)
    for name, values in zip(("bad rates, left alone", "bad rates, with PBT"), zip(*map(rescued, seeds))):
        show(name, values)
