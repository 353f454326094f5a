"""The works that are timed. Each is written once, in steadyrl's terms, and each side translates it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Variant:
    """A way for steadyrl to do a work: a row of the table."""

    name: str
    targets: dict[str, float]
    """The ratio aimed at, by peer."""
    compile: bool = True
    precision: str = "fp32"
    policy_lag: int = 0


@dataclass(frozen=True)
class Work:
    group: str
    env: str
    num_envs: int
    collect_steps: int
    algorithm: dict[str, Any]
    model: dict[str, Any]
    peers: tuple[str, ...]
    variants: tuple[Variant, ...]
    chunk_steps: int
    """Steps between two looks at the clock. The first chunk is the warm-up, and outlasts `learning_starts`."""
    gains_from_threads: bool = False
    """If not, steadyrl is tried on one thread only, which saves a compilation. Peers are always tried both ways."""
    kind: str = "gymnasium"


PPO = {
    "name": "ppo",
    "lr": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "epochs": 10,
    "clip": 0.2,
    "entropy_coef": 0.0,
    "value_coef": 0.5,
    "grad_clip": 0.5,
    "target_kl": None,
    "normalize_returns": False,
}
OFF_POLICY = {"gamma": 0.99, "n_step": 1, "learning_starts": 100, "replay": {"capacity": 100_000, "prioritized": False}}
SMALL = {"hidden": [64, 64], "activation": "tanh"}
LARGE = {"hidden": [256, 256], "activation": "relu"}
NATURE = {"conv": [[32, 8, 4], [64, 4, 2], [64, 3, 1]], "hidden": [512], "activation": "relu"}


def _ppo(env: str, minibatch_size: int) -> Work:
    return Work(
        group="ppo",
        env=env,
        num_envs=8,
        collect_steps=2048,
        chunk_steps=2048,
        algorithm=PPO | {"minibatch_size": minibatch_size},
        model=SMALL,
        peers=("sb3", "sbx", "rllib"),
        variants=(
            Variant("compiled", {"sb3": 5, "sbx": 3, "rllib": 8}),
            Variant("compiled, lag 1", {"sb3": 6}, policy_lag=1),
            Variant("eager", {"sb3": 1.5}, compile=False),
        ),
    )


WORKS = {
    "ppo-cartpole": _ppo("CartPole-v1", 256),
    "ppo-halfcheetah": _ppo("HalfCheetah-v5", 64),
    "sac-pendulum": Work(
        group="sac",
        env="Pendulum-v1",
        num_envs=1,
        collect_steps=1,
        chunk_steps=128,
        algorithm=OFF_POLICY | {"name": "sac", "lr": 3e-4, "batch_size": 256, "updates_per_step": 1, "tau": 0.005},
        model=LARGE,
        gains_from_threads=True,
        peers=("sb3", "sbx"),
        variants=(Variant("compiled", {"sb3": 2.5, "sbx": 1.5}), Variant("bf16", {"sb3": 4.5}, precision="bf16")),
    ),
    "dqn-cartpole": Work(
        group="dqn",
        env="CartPole-v1",
        num_envs=4,
        collect_steps=4,
        chunk_steps=1024,
        algorithm=OFF_POLICY
        | {"name": "dqn", "lr": 1e-4, "batch_size": 64, "updates_per_step": 0.25}
        | {"target_sync_every": 1000, "grad_clip": 10, "epsilon": 0.05, "double": False, "dueling": False},
        model=LARGE | {"layer_norm": False},
        gains_from_threads=True,
        peers=("sb3",),
        variants=(Variant("compiled", {"sb3": 3}),),
    ),
    "ppo-spread": Work(
        group="multi-agent",
        kind="pettingzoo",
        env="mpe2.simple_spread_v4:parallel_env",
        num_envs=8,
        collect_steps=2048,
        chunk_steps=2048,
        algorithm=PPO | {"minibatch_size": 256},
        model=SMALL,
        peers=("rllib",),
        variants=(Variant("compiled", {"rllib": 3}),),
    ),
    "ppo-pong": Work(
        group="images",
        kind="atari",
        env="PongNoFrameskip-v4",
        num_envs=8,
        collect_steps=1024,
        chunk_steps=1024,
        algorithm=PPO | {"lr": 2.5e-4, "epochs": 4, "minibatch_size": 256, "clip": 0.1, "entropy_coef": 0.01},
        model=NATURE | {"shared": True},  # on four frames of 84×84
        gains_from_threads=True,
        peers=("sb3",),
        variants=(Variant("compiled", {"sb3": 2}), Variant("bf16", {"sb3": 4}, precision="bf16")),
    ),
}
