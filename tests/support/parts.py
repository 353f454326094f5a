"""Parts as a user would write them."""

import torch
from torch import nn


class Noisy(nn.Module):
    """An encoder that acts differently in training."""

    def __init__(self, input_size, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(input_size, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3))

    def forward(self, obs):
        return self.layers(obs)


class Whole(nn.Module):
    def __init__(self, input_size, action_size):
        super().__init__()
        self.logits, self.value = nn.Linear(input_size, action_size), nn.Linear(input_size, 1)

    def forward(self, obs):
        return {"logits": self.logits(obs), "value": self.value(obs)}


class ThreeNetworks(nn.Module):
    def __init__(self, input_size, action_size):
        super().__init__()
        self.mean, self.log_std, self.value = (nn.Linear(input_size, n) for n in (action_size, action_size, 1))

    def forward(self, obs):
        return self.mean(obs), self.log_std(obs), self.value(obs)


class SoftParts(nn.Module):
    class Actor(nn.Linear):
        def forward(self, obs):
            return super().forward(obs).chunk(2, -1)

    class Critic(nn.Linear):
        def forward(self, obs, action):
            return super().forward(torch.cat([obs, action], -1))

    def __init__(self, input_size, action_size):
        super().__init__()
        self.actor, self.critic = self.Actor(input_size, 2 * action_size), self.Critic(input_size + action_size, 1)


def plain_q(input_size, action_size):
    return nn.Linear(input_size, action_size)


class Laplace:
    """Takes its noise, so it can be compiled."""

    def __init__(self, params):
        self.mean, self.log_scale = params.chunk(2, -1)

    def sample(self, uniform):
        return self.mean - self.log_scale.exp() * (uniform - 0.5).sign() * (1 - 1.9999 * (uniform - 0.5).abs()).log()

    def log_prob(self, action):
        return -(action - self.mean).abs() / self.log_scale.exp() - self.log_scale - 0.693147

    def entropy(self):
        return self.log_scale + 1.693147


def beta(params):
    """One of torch's own, which draws by rejection from the global generator."""
    return torch.distributions.Beta(*(1 + params.exp()).chunk(2, -1))


def shrink(model):
    return {"size": sum(parameter.square().sum() for parameter in model.parameters())}
