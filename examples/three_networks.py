"""Separate networks for the action's mean, its log standard deviation and the value. One of them cannot learn."""

from torch import nn


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class ThreeNetworks(nn.Module):
    def __init__(self, input_size, action_size):
        super().__init__()
        self.mean = network(input_size, action_size)
        self.log_std = network(input_size, action_size)
        self.value = network(input_size, 1)
        nn.init.constant_(self.log_std[-1].bias, 10)  # meant to start the standard deviation at 1

    def forward(self, obs):
        log_std = 2.5 * (self.log_std(obs).tanh() - 1)  # within [-5, 0]
        return {"mean": self.mean(obs), "log_std": log_std, "value": self.value(obs)}
