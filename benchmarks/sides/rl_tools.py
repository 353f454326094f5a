"""RLtools, on the same Python env, without its evaluations. It shows neither its critics nor a count of updates.

It cannot clip gradients, and its SAC works out the target once for each critic.
"""

import itertools
import sys
import tempfile
from contextlib import contextmanager

import gymnasium

tempfile.tempdir = sys.prefix  # it keeps what it compiles there, which saves half a minute a work
import rltools  # noqa: E402


class UnitActions:
    """RLtools takes only actions in ±1. Gymnasium's RescaleAction would cost it several times as much as this."""

    def __init__(self, name):
        env = gymnasium.make(name)
        self.spec, self.observation_space, self.reset = env.spec, env.observation_space, env.reset
        self.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
        bound, step = env.action_space.high, env.step
        self.step = step if (bound == 1).all() else lambda action: step(action * bound)


@contextmanager
def start(work, which, threads, workers):
    ours, (width, *_) = work.algorithm, work.model["hidden"]
    settings = {"GAMMA": ours["gamma"], "OPTIMIZER_ALPHA": ours["lr"], "N_ENVIRONMENTS": work.num_envs}
    for network in ("ACTOR", "CRITIC"):
        settings[f"{network}_HIDDEN_DIM"], settings[f"{network}_NUM_LAYERS"] = width, len(work.model["hidden"]) + 1
        settings[f"{network}_ACTIVATION_FUNCTION"] = work.model["activation"].upper()
    if ours["name"] == "ppo":
        settings |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": work.collect_steps // work.num_envs, "N_EPOCHS": ours["epochs"]}
        settings |= {"BATCH_SIZE": ours["minibatch_size"], "ACTION_ENTROPY_COEFFICIENT": ours["entropy_coef"]}
        settings |= {"LAMBDA": ours["gae_lambda"], "EPSILON_CLIP": ours["clip"], "INITIAL_ACTION_STD": 1.0}
    else:
        settings |= dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), ours["batch_size"])
        settings |= {"N_WARMUP_STEPS": ours["learning_starts"], "REPLAY_BUFFER_CAP": ours["replay"]["capacity"]}
        settings |= {"CRITIC_POLYAK": 1 - ours["tau"], "ALPHA": 1.0}
    name = f"{work.env.split('-')[0]}_{width}_{threads}"  # two that compile at once must not share one
    module = getattr(rltools, ours["name"].upper())(
        lambda: UnitActions(work.env), interface_name=name, enable_evaluation=False, STEP_LIMIT=10**9, **settings
    )
    state, chunks = module.State(0), itertools.count(1)

    def train_chunk():
        for _ in range(work.chunk_steps // work.collect_steps):
            state.step()
        return next(chunks) * work.chunk_steps, None

    yield train_chunk, lambda: None
