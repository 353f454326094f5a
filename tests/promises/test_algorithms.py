"""The promises, for every built-in algorithm and for each feature that keeps a state beside it."""

import json
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from support import PROJECT, events, outcome, rows, same_bits, train
from support.commands import call

import steadyrl as rl
from steadyrl.algorithms import BUILT_IN
from steadyrl.core.tree import merged

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EPOCHS = {"minibatch_size": 32, "epochs": 2}
REPLAY = {"batch_size": 16, "learning_starts": 32, "updates_per_step": 1 / 16, "replay": {"capacity": 150}}
GRU = {"memory": "gru", "memory_size": 4}
ATTENTION = {"memory": f"{PROJECT}/examples/attention.py:Attention", "memory_config": {"width": 4, "span": 3}}
WINDOW = {"sequence_length": 2, "burn_in": 1}  # short, to compile quickly
# What TD7 changes without an optimiser: the bounds of its values, and copies that lag.
FOLLOWERS = ("target_range", "value_bounds", "fixed_encoder.", "candidate.", "checkpoint.", "assessed")


class Case(NamedTuple):
    name: str
    is_discrete: bool
    algorithm: dict
    model: dict | None = None
    has_goals: bool = False


CASES = {
    "ppo with curiosity": Case("ppo", True, EPOCHS | {"curiosity": 1}),
    "appo": Case("appo", False, EPOCHS),
    "impala with memory": Case("impala", True, EPOCHS, GRU | {"sequence_length": 2}),
    "pqn": Case("pqn", True, EPOCHS | {"epsilon": 0.3}),
    "sac with pink noise": Case("sac", False, REPLAY | {"noise_exponent": 1}),
    "td3 with memory": Case("td3", False, REPLAY | {"policy_delay": 3}, GRU | WINDOW),
    "td7": Case("td7", False, REPLAY | {"target_delay": 6, "policy_checkpoints": True}, {"embedding_size": 8}),
    "dqn with hindsight": Case("dqn", True, merged(REPLAY, {"replay": {"hindsight": True}}), has_goals=True),
    "rainbow with attention": Case("rainbow", True, REPLAY | {"average_over": 5, "n_step": 2}, ATTENTION | WINDOW),
    "apex with curiosity": Case("apex", True, REPLAY | {"curiosity": 1}),
    "iqn with Munchausen": Case("iqn", True, REPLAY | {"quantiles": 3, "munchausen": 0.9}),
    "bc with memory and MARWIL's weights": Case("bc", True, {"batch_size": 16, "beta": 1}, GRU | WINDOW),
    "iql": Case("iql", False, {"batch_size": 16}),
    "td3_bc": Case("td3_bc", False, {"batch_size": 16}),
    "cql": Case("cql", True, {"batch_size": 16}),
}
OFFLINE = "bc", "iql", "td3_bc", "cql"  # they have only the policy a, and learn from its random episodes


class Pair(ParallelEnv):
    """Two agents, each paid for staying near 0. One discrete action in each step is illegal, and taking it raises.

    The second agent's ninth reward is NaN.
    """

    metadata = {"name": "pair"}  # noqa: RUF012
    possible_agents = ["a", "b"]  # noqa: RUF012

    def __init__(self, is_discrete, has_goals):
        self.is_discrete, self.has_goals = is_discrete, has_goals

    def observation_space(self, agent):
        place = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        goals = dict.fromkeys(("achieved_goal", "desired_goal") * self.has_goals, spaces.Box(-np.inf, np.inf, (1,)))
        return spaces.Dict(observation=place, action_mask=spaces.MultiBinary(3), **goals) if self.is_discrete else place

    def action_space(self, agent):
        return spaces.Discrete(3) if self.is_discrete else spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.generator, self.agents, self.time = np.random.default_rng(seed), ["a", "b"], 0
        self.places = self.generator.normal(size=2)
        return self.observe(), {"a": {}, "b": {}}

    def step(self, actions):
        assert not self.is_discrete or self.illegal not in actions.values()
        self.places += 0.2 * (np.ravel([actions["a"], actions["b"]]) - self.is_discrete)
        self.time += 1
        terminated, truncated = bool(self.generator.random() < 0.05), self.time == 13
        self.agents = [] if terminated or truncated else self.agents
        ends = dict.fromkeys("ab", terminated), dict.fromkeys("ab", truncated)
        rewards = {"a": -abs(self.places[0]), "b": np.nan if self.time == 9 else -abs(self.places[1])}
        return self.observe(), rewards, *ends, {"a": {}, "b": {}}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[..., 0]

    def observe(self):
        self.illegal = self.generator.integers(3)
        return {"a": self.seen(np.float32(self.places)), "b": self.seen(np.float32(self.places[::-1]))}

    def seen(self, places):
        goals = {"achieved_goal": places[:1], "desired_goal": np.zeros(1, np.float32)} if self.has_goals else {}
        mask = np.int8(np.arange(3) != self.illegal)
        return {"observation": places, "action_mask": mask, **goals} if self.is_discrete else places


def record(case, path):
    env, generator, steps = Pair(case.is_discrete, False), np.random.default_rng(0), []
    for episode in range(20):
        obs = env.reset(seed=episode)[0]["a"]
        while env.agents:
            action = (env.illegal + generator.integers(1, 3)) % 3 if case.is_discrete else generator.uniform(-2, 2, 1)
            after, reward, terminated, truncated = (it["a"] for it in env.step({"a": action, "b": action})[:4])
            seen = (
                {"obs/observation": obs["observation"], "action_mask": obs["action_mask"]}
                if case.is_discrete
                else {"obs": obs}
            )
            steps.append(seen | {"action": action, "reward": reward, "terminated": terminated, "truncated": truncated})
            obs = after
    np.savez(path, **{key: np.array([step[key] for step in steps]) for key in steps[0]})


def config_of(case, steps, run):
    """`run` is the folder of the case's first run, beside which any data lies."""
    online = {
        "env": Pair,
        "env_config": {"is_discrete": case.is_discrete, "has_goals": case.has_goals},
        "num_envs": 5,  # which divides neither an iteration nor among the workers
        "policies": {"a": {}, "b": {}},
    }
    return ({"data": run.with_suffix(".npz"), "policies": {"a": {}}} if case.name in OFFLINE else online) | {
        "collect_steps": 64,
        "report_every": 64,
        "stop": {"steps": steps},
        "algorithm": {"name": case.name, **case.algorithm},
        "model": {"hidden": [8], **(case.model or {})},
        "numerics": {"compile": True, "threads": 1},
    }


@pytest.fixture(scope="module", params=CASES)
def trained(request, tmp_path_factory):
    case, run = CASES[request.param], tmp_path_factory.mktemp("whole")
    if case.name in OFFLINE:
        record(case, run.with_suffix(".npz"))
    train(config_of(case, 384, run), run)
    return case, run


def test_the_table_and_the_recipes_have_every_algorithm():
    recipes = [it["recipe"] for it in json.loads(call("recipes", "--json").stdout)]
    assert {case.name for case in CASES.values()} == set(BUILT_IN)
    assert {name.partition("-")[0] for name in recipes} == set(BUILT_IN)


def test_it_is_compiled_and_both_agents_learn(trained):
    _, run = trained
    assert not events(run, "eager") and not events(run, "no_gradient")
    for policy in rows(run)[-1]["policies"].values():
        assert policy["updates"] > 0 and policy["skipped_updates"] == 0


def test_workers_and_a_resume_change_nothing(trained, tmp_path):
    case, run = trained
    workers, env = (0, None) if case.name in OFFLINE else (2, Pair)
    train(config_of(case, 128, run), tmp_path, workers=workers)
    rl.Trainer.resume(tmp_path, {"stop.steps": 384}, workers=0, env=env).run()
    assert outcome(tmp_path) == outcome(run)
    assert outcome(run)["exact"]


def learned(trainer, policy):
    return {name: it for name, it in trainer.weights(policy).items() if not name.startswith(FOLLOWERS)}


def test_a_learning_rate_of_zero_holds_only_its_own_policy(trained, tmp_path):
    case, run = trained
    with rl.Trainer(config_of(case, 384, run), out=tmp_path) as trainer:
        names = trainer.train()["policies"]
        trainer.set(lr=0, policy="a")
        before = {name: learned(trainer, name) for name in names}
        assert trainer.train()["policies"]["a"]["lr"] == 0
        assert [same_bits(before[name], learned(trainer, name)) for name in names] == [it == "a" for it in names]


def test_the_saved_policy_and_its_onnx_file_act_alike(trained, tmp_path):
    case, run = trained
    policy, env = rl.load_policy(run, "a"), Pair(case.is_discrete, case.has_goals)
    policy.export_onnx(tmp_path / "policy.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx", options)
    names = [it.name for it in session.get_outputs()]
    blank = {it.name: np.zeros((1, *it.shape[1:]), np.float32) for it in session.get_inputs() if "memory" in it.name}
    for seed in range(5):
        (obs, _), memory = env.reset(seed=seed), blank
        policy.reset()
        while env.agents:
            own, action = obs["a"], policy.act(obs["a"])
            given = {f"obs/{key}": it for key, it in own.items()} if case.is_discrete else {"obs": own}
            if case.is_discrete:
                given["action_mask"] = given.pop("obs/action_mask") > 0
            found = dict(zip(names, session.run(None, {name: it[None] for name, it in given.items()} | memory)))
            np.testing.assert_allclose(found["action"][0], action, atol=1e-5)
            memory = {name: found[f"next_{name}"] for name in memory}
            obs = env.step({"a": action, "b": action})[0]


def test_the_doctor_names_the_policy_whose_rewards_were_not_numbers(trained):
    case, run = trained
    findings = json.loads(call("doctor", run, "--json").stdout)
    assert [it["policy"] for it in findings if it["code"] == "non_finite"] == ["b"] * (case.name not in OFFLINE)
