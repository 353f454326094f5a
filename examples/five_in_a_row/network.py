"""A network that treats a board and its rotations and reflections alike."""

import torch
from torch import nn

DIRECTIONS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


class SymmetricNetwork(nn.Module):
    """One layer reads the line through each point in each of the eight directions, and the readings are summed.

    Turning or mirroring the board only reorders that sum. So the logits turn with the board, and the value stays.
    """

    def __init__(self, input_shape, width=16, reach=4):
        super().__init__()
        size = input_shape[0]

        def point(row, column):
            return row * size + column if 0 <= row < size and 0 <= column < size else size * size

        lines = [
            point(row + step * down, column + step * right)
            for row in range(size)
            for column in range(size)
            for down, right in DIRECTIONS
            for step in range(-reach, reach + 1)
            if step
        ]
        self.register_buffer("lines", torch.tensor(lines), persistent=False)
        self.points = size * size
        self.line = nn.Linear(2 * 2 * reach, width)
        self.logit = nn.Linear(width, 1)
        self.value = nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, board):
        rows = len(board)
        stones = board.reshape(rows, self.points, 2)
        beyond_the_edge = torch.ones_like(stones[:, :1])  # blocks both players
        lines = torch.cat([stones, beyond_the_edge], 1).index_select(1, self.lines)
        readings = self.line(lines.reshape(rows, self.points, len(DIRECTIONS), -1)).relu().sum(2)
        return {"logits": self.logit(readings).squeeze(-1), "value": self.value(readings.mean(1))}
