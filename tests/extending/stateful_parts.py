"""Encoders and losses that use the freedoms of plain PyTorch. Each file that names one gets fresh globals."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

TICKS = 0


@dataclasses.dataclass
class Schedule:
    gain: float = 0.1


class Base(nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.linear = nn.Linear(input_size, 6)


class Everything(Base):
    """Each kind of state moves in training, and scales the output in either mode."""

    passes = 0

    def __init__(self, input_size):
        super().__init__(input_size)
        self.calls, self.nested, self.schedule = 0, {"recent": [collections.deque(maxlen=3)]}, Schedule()
        self.plain, self.array, self.count = torch.zeros(6), np.zeros(6, np.float32), itertools.count()
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("growing", torch.zeros(1))
        self.own = np.random.default_rng(3), random.Random(3), torch.Generator().manual_seed(3)
        self.unseeded = np.random.default_rng()
        seen = 0

        def tally(step):
            nonlocal seen
            seen += step
            return seen

        self.tally = tally

    def forward(self, obs):
        global TICKS
        x = self.linear(obs)
        if self.training:
            TICKS += 1
            type(self).passes += 1
            self.calls += 1
            self.nested["recent"][0].append(x.detach().mean())
            self.schedule = Schedule(self.schedule.gain + 0.05)
            self.plain = 0.5 * self.plain + x.detach().mean(0)
            self.array += 0.01
            self.unsaved += 0.02
            self.growing = torch.cat([self.growing, x.detach()[0, :1]])
            self.late = next(self.count)
            draws = (
                self.own[0].random(),
                self.own[1].random(),
                self.unseeded.random(),
                np.random.rand(),
                random.random(),
            )
            x = x + (sum(draws) + np.random.default_rng().random()) * torch.rand(6, generator=self.own[2])
        counts = TICKS + self.passes + (self.calls > 5) + self.tally(int(self.training)) + getattr(self, "late", 0)
        shift = sum(self.nested["recent"][0]) + self.plain + torch.tensor(self.array) + self.unsaved
        return (x * self.schedule.gain + shift + self.growing.mean() + counts / 50).tanh()


class CountsEveryCall(Base):
    """Acting and the doctor call it too, as often as there are workers."""

    def __init__(self, input_size):
        super().__init__(input_size)
        self.calls = 0
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, obs):
        self.calls += 1
        self.rows += len(obs)
        return self.linear(obs) * (2 if self.calls > 12 else 1) + (self.rows > 400)


class Thawing(Base):
    def __init__(self, input_size):
        super().__init__(input_size)
        self.linear.requires_grad_(False)
        self.head, self.calls = nn.Linear(6, 6), 0

    def forward(self, obs):
        self.calls += self.training
        if self.calls == 3:
            self.linear.requires_grad_(True)
        if self.calls == 10:
            self.head.requires_grad_(False)
        return self.head(self.linear(obs))


class Reassigning(Base):
    def __init__(self, input_size):
        super().__init__(input_size)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("before", torch.zeros(6))

    def forward(self, obs):
        if self.training:
            self.linear.weight.data = self.linear.weight.data.clamp(-0.3, 0.3)
        x = self.linear(obs)
        if self.training:
            self.before, self.mean = self.mean, 0.5 * self.mean + x.detach().mean(0)
        return x - self.mean + 0.5 * self.before


class Recomputing(Base):
    def __init__(self, input_size, reentrant):
        super().__init__(input_size)
        self.block, self.reentrant = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.4)), reentrant

    def forward(self, obs):
        x = self.linear(obs)
        if self.reentrant is None or not self.training:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


def penalty_after_a_while(model, calls=[]):  # noqa: B006
    calls.append(None)
    size = sum(parameter.square().sum() for parameter in model.parameters())
    return {"late": size * torch.rand(())} if len(calls) > 6 else {"early": 0}


class CountingSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "steps": 0})
        self.scale = 1.0

    def step(self):
        self.scale *= 1.1
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                past = self.state[parameter].setdefault("past", [])
                past[:] = [*past[-1:], parameter.grad.clone()]
                parameter.data = parameter.data - group["lr"] * self.scale * group["steps"] * sum(past)
