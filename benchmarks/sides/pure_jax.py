"""Rejax, without its evaluations, a chunk in one compiled call. Its env is always gymnax's, compiled in.

It clips each gradient by value and not by norm, its PPO also clips the value loss, and it takes a time limit for a
termination.
"""

from contextlib import contextmanager

import jax
import rejax

THEIR_NAMES = {
    "lr": "learning_rate",
    "gamma": "gamma",
    "gae_lambda": "gae_lambda",
    "epochs": "num_epochs",
    "clip": "clip_eps",
    "entropy_coef": "ent_coef",
    "value_coef": "vf_coef",
    "grad_clip": "max_grad_norm",
    "batch_size": "batch_size",
    "learning_starts": "fill_buffer",
    "target_sync_every": "target_update_freq",
    "double": "ddqn",
}


class OneEndFlag:
    """gymnax 1 tells termination from truncation, and Rejax expects one flag."""

    def __init__(self, env):
        self._env, self.reset = env, env.reset
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, *arguments):
        obs, state, reward, terminated, truncated, info = self._env.step(*arguments)
        return obs, state, reward, terminated | truncated, info


@contextmanager
def start(work, which, threads, workers):
    algorithm = _algorithm(work)
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(0))

    def chunk(state):
        iterations = work.chunk_steps // work.collect_steps
        return jax.lax.fori_loop(0, iterations, lambda _, it: algorithm.train_iteration(it), state)

    state = jax.tree.map(lambda it: jax.numpy.array(it, jax.numpy.result_type(it)), state)  # donated: none shared
    compiled = jax.jit(chunk, donate_argnums=0)
    trained = [name for name in vars(state) if name.endswith("_ts")]

    def train_chunk():
        nonlocal state
        state = jax.block_until_ready(compiled(state))
        return int(state.global_step), int(getattr(state, trained[0]).step)

    yield train_chunk, lambda: sum(it.size for name in trained for it in jax.tree.leaves(getattr(state, name).params))


def _algorithm(work):
    ours, hidden = work.algorithm, tuple(work.model["hidden"])
    config = {THEIR_NAMES[key]: value for key, value in ours.items() if key in THEIR_NAMES}
    config |= {"env": "CartPole-v1" if work.kind == "tensor" else work.env, "num_envs": work.num_envs}
    config["agent_kwargs"] = {"activation": work.model["activation"]}
    if ours["name"] == "ppo":
        config["agent_kwargs"]["hidden_layer_sizes"] = hidden
        config["num_steps"] = work.collect_steps // work.num_envs
        config["num_minibatches"] = work.collect_steps // ours["minibatch_size"]
    else:
        config["num_epochs"] = round(ours["updates_per_step"] * work.collect_steps)
        config |= {"buffer_size": ours["replay"]["capacity"], "polyak": 1 - ours.get("tau", 1)}
    if ours["name"] == "sac":
        config["hidden_layer_sizes"] = hidden
    if ours["name"] == "dqn":
        config |= dict.fromkeys(("eps_start", "eps_end"), ours["epsilon"])
    algorithm = getattr(rejax, ours["name"].upper()).create(**config)
    if ours["name"] == "dqn":  # its config has no say in the widths
        algorithm = algorithm.replace(agent=algorithm.agent.clone(hidden_layer_sizes=hidden))
    return algorithm.replace(env=OneEndFlag(algorithm.env))
