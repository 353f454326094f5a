"""A memory of your own, for any algorithm that takes one: `model.memory=examples/attention.py:Attention`."""

import torch
from torch import nn


class Attention(nn.Module):
    """Keeps the latest `span` turns, and attends over them."""

    def __init__(self, input_size, width=32, span=8):
        super().__init__()
        self.memory_spec = {"turns": (span, width), "is_filled": (span,)}  # zeros when an episode starts
        self.embed, self.query = nn.Linear(input_size, width), nn.Linear(width, width)
        self.ages = nn.Parameter(torch.randn(span, width))

    def forward(self, inputs, memory):
        """One turn: from `inputs` [row, input_size] to the output and the next memory."""
        now = self.embed(inputs)
        turns = torch.cat([now[:, None], memory["turns"][:, :-1]], 1)
        is_filled = torch.cat([torch.ones_like(now[:, :1]), memory["is_filled"][:, :-1]], 1)
        scores = ((turns + self.ages) * self.query(now)[:, None]).sum(-1) / now.shape[1] ** 0.5
        weights = scores.masked_fill(is_filled == 0, -torch.inf).softmax(-1)
        recalled = (weights[:, :, None] * turns).sum(1)
        return torch.cat([now, recalled], -1), {"turns": turns, "is_filled": is_filled}
