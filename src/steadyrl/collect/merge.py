"""Joins the workers' rows into rollouts, in an order that does not show which worker had which env."""

from collections.abc import Mapping, Sequence

import numpy as np

from steadyrl.core.envs import ONGOING
from steadyrl.core.experience import Rollout
from steadyrl.core.tree import Tree, concatenate, nest, take


def join_rows(shares: Sequence[Mapping[str, Tree]]) -> dict[str, Tree]:
    players = sorted({name for share in shares for name in share})
    return {name: concatenate([share[name] for share in shares if name in share]) for name in players}


def as_rollouts(rows: Mapping[str, Tree]) -> dict[str, Rollout]:
    return {name: _rollout(own) for name, own in rows.items()}


def splice_rows(pieces: Sequence[Mapping[str, Tree]]) -> dict[str, Tree]:
    """The rows of consecutive collections of the same envs, as one collection would have written them."""
    players = sorted({name for piece in pieces for name in piece})
    return {name: _spliced([piece[name] for piece in pieces if name in piece]) for name in players}


def _spliced(pieces: list[Tree]) -> Tree:
    """A slot's last row in one piece is the same turn as its first in the next, unless its episode ended there."""
    rows = concatenate(pieces)
    order = rows["slot"].argsort(kind="stable")
    piece = np.repeat(np.arange(len(pieces)), [len(own["slot"]) for own in pieces])[order]
    slot, end = rows["slot"][order], rows["end"][order]
    repeats = (slot[1:] == slot[:-1]) & (piece[1:] != piece[:-1]) & (end[:-1] == ONGOING)
    first, last = order[np.append(True, ~repeats)], order[np.append(~repeats, True)]
    return take(rows, last) | {"earned": rows["earned"][first]}


def _rollout(rows: Tree) -> Rollout:
    columns = nest(take(rows, rows["slot"].argsort(kind="stable")))
    slot, end = columns["slot"], columns["end"]
    acted, reward = np.zeros(len(slot), bool), np.zeros(len(slot))
    acted[:-1] = (slot[:-1] == slot[1:]) & (end[:-1] == ONGOING)
    np.copyto(reward[:-1], columns["earned"][1:], where=acted[:-1])
    for action in columns["action"].values():
        action[~acted] = 0  # what is left there depends on who else was acting
    memory, extras = columns.get("memory", {}), columns.get("extras", {})
    return Rollout(slot, acted, end, columns["obs"], memory, columns["action"], extras, reward)
