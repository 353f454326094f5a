"""Generated models learn the same compiled, eagerly, and in a loop of plain PyTorch."""

import random

import numpy as np
import pytest
import torch
from support import events, small
from support.envs import Walk
from torch import nn
from torch.utils.checkpoint import checkpoint

import steadyrl as rl
from steadyrl.core.generators import generators_seeded
from steadyrl.core.streams import derive_seed
from steadyrl.extend import Algorithm, AlgorithmSettings, Decision, Epochs, Loss

WIDTH, UPDATES, RATE = 6, 6, 0.02
DATA = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, through_numpy):
        context.through_numpy = through_numpy
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return (torch.from_numpy(2 * gradient.numpy()) if context.through_numpy else 2 * gradient), None


class Layer(nn.Module):
    """A linear layer with one habit. Those in `PURE` must compile."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.linear, self.extra = habit, nn.Linear(WIDTH, WIDTH), nn.Identity()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.calls, self.recent, self.generator = 0, [], np.random.default_rng(0)
        match habit:
            case "batch norm" | "frozen":
                self.extra = nn.BatchNorm1d(WIDTH)
                self.extra.requires_grad_(habit != "frozen").train(habit != "frozen")
            case "dropout" | "checkpointed dropout":
                self.extra = nn.Dropout(0.3)
            case "tied":
                self.extra = nn.Linear(WIDTH, WIDTH)
                self.extra.weight = self.linear.weight
            case "spectral norm":
                nn.utils.parametrizations.spectral_norm(self.linear)
            case "hook":
                self.linear.register_forward_hook(lambda module, inputs, output: output * 0.5)
            case "late start":
                self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if self.training and self.habit == "clamped weight":
            self.linear.weight.data = self.linear.weight.data.clamp(-0.3, 0.3)
        x = self.linear(x).tanh()
        match self.habit if self.training else None:
            case "checkpointed" | "checkpointed dropout":
                return checkpoint(lambda x: self.extra(x).sin(), x, use_reentrant=False)
            case "function" | "numpy backward":
                return Doubled.apply(x, self.habit == "numpy backward")
            case "reassigned buffer":
                self.mean = 0.5 * self.mean + x.detach().mean(0)
            case "late start":
                self.calls += 1
                return self.extra(x) if self.calls > 3 else x
            case "history":
                self.recent.append(x.detach())
                return x + self.recent[max(0, len(self.recent) - 4)]
            case "rare draw":
                return -x if random.random() < 0.3 else x
            case "own generator":
                return x * (1 + (self.generator.random() > 0.8))
            case "reseeding":
                with torch.random.fork_rng():
                    torch.manual_seed(1)
                    return x + torch.rand_like(x)
            case "caught read":
                try:
                    return x * x.abs().max().item()
                except Exception:
                    return x
        return self.extra(x) - self.mean


PURE = ["batch norm", "frozen", "dropout", "tied", "spectral norm", "hook", "clamped weight", "checkpointed"]
PURE += ["function", "reassigned buffer"]
IMPURE = ["checkpointed dropout", "numpy backward", "late start", "history", "rare draw", "own generator"]
IMPURE += ["reseeding", "caught read"]


class Updates(Epochs):
    def batches(self, rollout, steps, live):
        return [{"weight": np.ones((UPDATES, 1), np.float32)}]


class Settings(AlgorithmSettings):
    habits: tuple[str, ...] = ()


class Regression(Algorithm):
    """Learns from fixed data, so that a plain loop can do the same."""

    Settings = Settings

    def __init__(self, spaces, observations, model, settings):
        super().__init__(spaces, observations, model, settings)
        self.network = nn.Sequential(*map(Layer, settings.habits))

    def act(self, features, memory, noise, live):
        return Decision({"discrete": features["obs"][:, :1].long() * 0}, {}, {})

    def feed(self, context):
        return Updates(context, 1)

    def loss(self, batch, noise, live):
        return Loss((self.network(DATA) - DATA.flip(1)).square().mean())


def plainly_trained(habits, first_weights):
    network = nn.Sequential(*map(Layer, habits))
    network.load_state_dict({name.removeprefix("network."): it for name, it in first_weights.items()})
    optimizer = torch.optim.AdamW(network.parameters(), RATE, eps=1e-3, weight_decay=0.1)
    with generators_seeded(derive_seed(derive_seed(0, "policy", "default"), 0)):
        for _ in range(UPDATES):
            optimizer.zero_grad()
            (network(DATA) - DATA.flip(1)).square().mean().backward()
            optimizer.step()
    return {f"network.{name}": tensor for name, tensor in network.state_dict().items()}


@pytest.mark.parametrize("seed", range(len(IMPURE) + 3))
def test_a_generated_model_learns_as_in_plain_pytorch(seed, tmp_path):
    """Each impure habit is in one model, beside pure ones. The last three share out all of those, and must compile."""
    chance = random.Random(seed)
    habits = [IMPURE[seed], *chance.sample(PURE, 2)] if seed < len(IMPURE) else PURE[seed % 3 :: 3]
    chance.shuffle(habits)
    algorithm = {"name": Regression, "habits": habits, "optimizer": "adamw", "lr": RATE, "weight_decay": 0.1}
    config = small(Walk, stop={"steps": 64}) | {"algorithm": algorithm | {"adam_epsilon": 1e-3, "grad_clip": None}}
    for compiled in (False, True):
        with rl.Trainer(config | {"numerics": {"compile": compiled}}, out=tmp_path / str(compiled)) as trainer:
            first = trainer.weights()
            trainer.run()
        torch.testing.assert_close(trainer.weights(), plainly_trained(habits, first), rtol=1e-3, atol=1e-4)
    assert bool(events(tmp_path / "True", "eager")) == (seed < len(IMPURE))
