"""The works that are timed. Each is written once, in steadyrl's terms, and each side translates it."""

from dataclasses import dataclass, field, replace
from typing import Any

PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rltools": "RLtools", "rejax": "Rejax", "rllib": "RLlib"}


@dataclass(frozen=True)
class Variant:
    """A way for steadyrl to do a work: a row of the table."""

    name: str = "compiled"
    targets: dict[str, float] = field(default_factory=dict)
    """The ratio aimed at, by peer."""
    compile: bool = True
    precision: str = "fp32"
    policy_lag: int = 0


@dataclass(frozen=True)
class Work:
    title: str
    group: str
    env: str
    num_envs: int
    collect_steps: int
    algorithm: dict[str, Any]
    model: dict[str, Any]
    peers: tuple[str, ...]
    variants: tuple[Variant, ...]
    chunk_steps: int
    """Steps between two looks at the clock, and between two of steadyrl's reports."""
    cores: int | None = None
    """Every side is confined to so many. None is all."""
    kind: str = "gymnasium"
    warm_up_chunks: int = 1
    """Untimed, after learning has started."""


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
OFF_POLICY = {"gamma": 0.99, "n_step": 1, "learning_starts": 256, "replay": {"capacity": 100_000, "prioritized": False}}
SMALL = {"hidden": [64, 64], "activation": "tanh"}
LARGE = {"hidden": [256, 256], "activation": "relu"}
NATURE = {"conv": [[32, 8, 4], [64, 4, 2], [64, 3, 1]], "hidden": [512], "activation": "relu"}
ALL_BUT_RLTOOLS = ("sb3", "sbx", "rejax", "rllib")  # it has no discrete actions

_PPO = Work(
    title="PPO, CartPole: 8 envs × 256 steps, 10 epochs, minibatch 256, two 64×64 networks",
    group="ppo",
    env="CartPole-v1",
    num_envs=8,
    collect_steps=2048,
    chunk_steps=2048,
    algorithm=PPO | {"minibatch_size": 256},
    model=SMALL,
    peers=ALL_BUT_RLTOOLS,
    variants=(Variant(targets={"sb3": 10}), Variant("lag 1", policy_lag=1), Variant("eager", compile=False)),
)
_TENSOR = replace(
    _PPO,
    title="PPO, the tensor CartPole, two cores: as `ppo-cartpole`",
    group="tensor",
    kind="tensor",
    env="steadyrl.tasks:TensorCartPole",
    cores=2,
    warm_up_chunks=3,
    peers=("rejax",),
    variants=(Variant(targets={"rejax": 2}),),
)
_SAC = Work(
    title="SAC, Pendulum: 256×256, batch 256, an update a step",
    group="sac",
    env="Pendulum-v1",
    num_envs=1,
    collect_steps=1,
    chunk_steps=256,
    algorithm=OFF_POLICY
    | {"name": "sac", "lr": 3e-4, "batch_size": 256, "updates_per_step": 1, "tau": 0.005, "noise_exponent": 0},
    model=LARGE,
    peers=("sb3", "sbx", "rltools", "rejax"),  # RLlib's critics cannot be given this shape
    variants=(Variant(targets={"sb3": 4}), Variant("bf16", precision="bf16")),
)
_SAC_ON_ONE_CORE = replace(_SAC, group="one-core", cores=1, variants=(Variant(targets={"rltools": 1.5}),))

WORKS = {
    "ppo-cartpole": _PPO,
    "ppo-halfcheetah": replace(
        _PPO,
        title="PPO, HalfCheetah: the same, with minibatch 64",
        env="HalfCheetah-v5",
        algorithm=PPO | {"minibatch_size": 64},
        peers=("sb3", "sbx", "rltools", "rllib"),
    ),
    "ppo-pendulum": replace(
        _PPO,
        title="PPO, Pendulum, one core: 4 envs × 1,024 steps, 2 epochs, minibatch 256, 64×64",
        group="one-core",
        env="Pendulum-v1",
        num_envs=4,
        collect_steps=4096,
        chunk_steps=4096,
        algorithm=PPO | {"epochs": 2, "minibatch_size": 256},
        model=SMALL | {"activation": "relu"},  # RLtools' default, and its fastest
        cores=1,
        peers=tuple(PEERS),
        variants=(Variant(targets={"rltools": 1.1}),),
    ),
    "ppo-tensor-8": _TENSOR,
    "ppo-tensor-1024": replace(
        _TENSOR,
        title="The same, with 1,024 envs × 64 steps and minibatch 4,096",
        num_envs=1024,
        collect_steps=65536,
        chunk_steps=65536,
        algorithm=PPO | {"minibatch_size": 4096},
    ),
    "dqn-cartpole": Work(
        title="DQN, CartPole: 4 envs, 256×256, a batch of 64 every 4 steps",
        group="dqn",
        env="CartPole-v1",
        num_envs=4,
        collect_steps=4,
        chunk_steps=1024,
        algorithm=OFF_POLICY
        | {"name": "dqn", "lr": 1e-4, "batch_size": 64, "updates_per_step": 0.25}
        | {"target_sync_every": 1000, "grad_clip": 10, "epsilon": 0.05, "double": False, "dueling": False},
        model=LARGE | {"layer_norm": False},
        peers=ALL_BUT_RLTOOLS,
        variants=(Variant(targets={"sb3": 4.5}),),
    ),
    "sac-pendulum": _SAC,
    "sac-256": replace(_SAC_ON_ONE_CORE, title="The same, on one core"),
    "sac-64": replace(
        _SAC_ON_ONE_CORE,
        title="SAC, Pendulum, one core: 64×64, batch 100, an update a step",
        chunk_steps=1024,
        algorithm=_SAC.algorithm | {"batch_size": 100},
        model=LARGE | {"hidden": [64, 64]},
    ),
    "ppo-spread": replace(
        _PPO,
        title="PPO, a shared policy on `simple_spread_v4`: as `ppo-cartpole`",
        group="multi-agent",
        kind="pettingzoo",
        env="mpe2.simple_spread_v4:parallel_env",
        peers=("rllib",),
        variants=(Variant(),),
    ),
    "ppo-pong": Work(
        title="PPO, Pong: the Nature network, 8 envs × 128 steps, 4 epochs, minibatch 256",
        group="images",
        kind="atari",
        env="PongNoFrameskip-v4",
        num_envs=8,
        collect_steps=1024,
        chunk_steps=1024,
        algorithm=PPO | {"lr": 2.5e-4, "epochs": 4, "minibatch_size": 256, "clip": 0.1, "entropy_coef": 0.01},
        model=NATURE | {"shared": True},  # on four frames of 84×84
        peers=("sb3", "rllib"),  # SBX passes each batch through the convolutions twice
        variants=(Variant(targets={"sb3": 2.5}), Variant("bf16", {"sb3": 4}, precision="bf16")),
    ),
}
