"""`serve`: answers requests for a saved policy's actions."""

import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steadyrl.collect.actors import NetworkActor, NetworkActorSpec
from steadyrl.compiler import why_no_builds
from steadyrl.core.errors import InputError
from steadyrl.core.validation import validate
from steadyrl.driver.saved_policies import Checkpoint, SavedPolicy, read_policies_state, read_policy
from steadyrl.nets.columns import HOST
from steadyrl.nets.weights import Weights
from steadyrl.serving.server import Server
from steadyrl.serving.service import ServedPolicy, Service
from steadyrl.serving.settings import ServerSettings


def serve(
    run: str | os.PathLike[str],
    *,
    checkpoint: Checkpoint = "last",
    sample: bool = False,
    seed: int | None = None,
    compile: bool = True,
    code: Mapping[str, Callable[..., Any]] | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Server:
    """Serves a run's policies over HTTP, from another thread, until the server is closed.

    ```python
    with rl.serve("runs/cartpole", port=0) as server, Client(server.url) as client:
        client.act([0.0, 0.1, 0.05, 0.2])
    ```

    Args:
        run: A run's folder or URL, or a copy of its `policy/`.
        checkpoint: `"last"`, `"best"` or a step.
        sample: Draws actions as in training, where the default takes the best ones.
        seed: For sampled actions.
        compile: Compiles the policy, if there is a C compiler.
        code: Code that the run cannot import, such as a notebook's class, by its key in the config.
        trust_code: Lets the code run that someone else's run holds.
        **settings: `host`, `port`, `max_body_bytes`, `max_episodes` and `episode_timeout`. Port 0 is any free one.
    """
    checked = validate(ServerSettings, settings)
    checked.token()  # a refusal should not wait for the policies
    state = read_policies_state(run, checkpoint, trust_code=trust_code)
    compiled = compile and not why_no_builds()
    policies = {name: _served(read_policy(state, name, code or {}), sample, compiled) for name in state["policies"]}
    agents = {agent: name for agent, name in state["lineup"].items() if name in policies}
    return Server(Service(policies, agents, checked, secrets.randbits(64) if seed is None else seed), checked)


def _served(saved: SavedPolicy, sample: bool, compiled: bool) -> ServedPolicy:
    if saved.statistics:
        raise InputError(
            "The policy was trained behind a wrapper that normalises observations, which clients lack. Train with "
            "observations.normalize instead, or use load_policy with restore_statistics."
        )
    spec = NetworkActorSpec([], saved.policy_spec, list(saved.live), compiled, learns=False, greedy=not sample)
    actor, algorithm = NetworkActor(spec, 1, HOST), saved.actor().algorithm
    actor.load(Weights(algorithm).snapshot())
    live = {key: np.full(1, value, np.float32) for key, value in saved.live.items()}
    return ServedPolicy(actor, saved.policy_spec.spaces, algorithm.acting_keys, needs_mask=True, live=live)
