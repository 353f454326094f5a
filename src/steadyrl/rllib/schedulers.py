"""PyTorch's learning-rate schedulers as a schedule of ours. They are stepped here as RLlib steps them."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

from steadyrl.rllib.keys import Mapper

_ITERATIONS = 2000  # for a run without a limit on its steps, and the most for any


def translate_schedulers(mapper: Mapper) -> None:
    """After the limits, which say how far the schedule must reach. Only PPO's iteration is one step of theirs."""
    found = mapper.read(Any, None, "torch_lr_scheduler_classes")
    config, makers = mapper.config, found.value
    if not (makers and isinstance(makers, list | tuple) and all(map(callable, makers)) and mapper.is_new):
        return
    if mapper.algorithm != "ppo" or not isinstance(config.get("algorithm.lr"), int | float):
        mapper.record(found.key, "unsupported", "only PPO with one constant lr takes them; give lr as a schedule")
        return
    steps = config["collect_steps"]
    iterations = min(-(-(config.get("stop.steps") or steps * _ITERATIONS) // steps), _ITERATIONS)
    try:
        rates = _rates(makers, config["algorithm.lr"], iterations)
    except Exception as error:
        mapper.record(found.key, "unsupported", f"{str(error).rstrip('.')}; give lr as a schedule")
        return
    # An iteration learns with the values of its last step.
    points = [[steps * (at + 1), rate] for at, rate in enumerate(rates) if rates[max(at - 1, 0) : at + 2] != [rate] * 3]
    mapper.put("algorithm.lr", points, found, how=f"their rate in each of {iterations:,} iterations, and then the last")


def _rates(makers: Sequence[Any], first: float, iterations: int) -> list[float]:
    torch = importlib.import_module("torch")
    optimizer = torch.optim.Adam([torch.zeros(1)], first)
    group = optimizer.param_groups[0]
    betas, schedulers = group["betas"], [make(optimizer) for make in makers]
    rates = [float(group["lr"])]
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has taken no step
        for _ in range(iterations - 1):
            for scheduler in schedulers:
                scheduler.step()
            rates.append(float(group["lr"]))
    if group["betas"] != betas:
        raise ValueError("they change Adam's momentum too")
    return rates
