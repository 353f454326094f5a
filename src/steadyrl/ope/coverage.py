"""Where a policy leaves the data: where no similar stored observation was followed by an action like the policy's.

"Like" is measured against the data itself, as the distance within which nearly all stored actions have a neighbour's.
"""

from typing import Any

import numpy as np
import torch

from steadyrl.ope.transitions import Transitions

_PROBES, _REFERENCES, _NEIGHBOURS = 2000, 20_000, 50
_MOST_BYTES = 32 << 20  # of the raw observations that are compared
_USUAL = 0.99
_CLOSE = 0.1  # actions lie in ±1, and are always alike within this distance
_OFTEN = 0.05
_MOST_COMPONENTS = 512


def coverage(transitions: Transitions, generator: np.random.Generator) -> dict[str, Any]:
    count = min(len(transitions.acted), _REFERENCES, max(256, _MOST_BYTES // transitions.row_bytes))
    references = generator.choice(transitions.acted, count, replace=False)
    probes = references[:_PROBES]
    features = transitions.features(references).values()
    points = torch.cat(
        [*(it.flatten(1).float() for it in features), torch.from_numpy(transitions.memory[references])], 1
    )
    distances = torch.cdist(points[: len(probes)], points).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(_NEIGHBOURS, count - 1), largest=False).indices.numpy()
    theirs = torch.from_numpy(transitions.action[references[nearest]])
    stored, own = (
        torch.cdist(torch.from_numpy(actions[probes, None]), theirs).amin((1, 2)).numpy()
        for actions in (transitions.action, transitions.policy_action)
    )
    outside = own > max(np.quantile(stored, _USUAL, method="lower"), _CLOSE) + 1e-3
    share = float(outside.mean())
    finding = f"its action is unlike any stored near {share:.1%} of the observations"
    if share < _OFTEN:
        message = f"The policy stays within the data: {finding}."
    else:
        trust = "There the estimate is a guess, which the interval may not cover. Store episodes with such actions."
        message = f"The policy leaves the data: {finding}{_where(transitions, probes, outside)}. {trust}"
    return {"outside_share": share, "leaves_data": share >= _OFTEN, "coverage": message}


def _where(transitions: Transitions, probes: np.ndarray, outside: np.ndarray) -> str:
    """The one bound on one component that best tells those observations from the others, if any does so well."""
    if outside.all():
        return ""
    best, words = 0.3, ""  # the least correlation that is worth telling
    for key in transitions.observe.parts:
        values = transitions.buffer.obs[key].take(transitions.rows[probes], 0).reshape(len(probes), -1)
        if values.shape[1] > _MOST_COMPONENTS:
            continue
        for component, column in enumerate(values.T.astype(float)):
            for bound in np.unique(np.quantile(column, np.linspace(0.025, 0.975, 39), method="lower")):
                if (above := column > bound).any() and abs(fit := np.corrcoef(above, outside)[0, 1]) > best:
                    side, inside = ("above", above) if fit > 0 else ("at most", ~above)
                    place = f"{key}[{component}] is {side} {bound:.3g}"
                    best, words = abs(fit), f", and near {outside[inside].mean():.0%} of those where {place}"
    return words
