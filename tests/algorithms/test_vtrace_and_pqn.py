"""IMPALA, APPO and PQN against values worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import rows, small, train
from support.probes import NameTheBit, PaysTheAction, Peak, RememberTheBit, SometimesLegal
from support.rollouts import rollout_of

import steadyrl as rl
from steadyrl.core.envs import TERMINATED, TRUNCATED
from steadyrl.core.spaces import MASK
from steadyrl.core.tree import nest


def prepared(config, rollout, folder):
    """The algorithm, a batch of the whole rollout, and the live settings."""
    with rl.Trainer(config, out=folder) as trainer:
        run = trainer._session.run
        learner, live = run.learners["default"], run.schedules.at("default", 0)
        batch = learner._feed.prepare(rollout, live) | {"weight": np.float32(rollout.acted / rollout.acted.sum())}
    tensors = {key: torch.tensor(it) for key, it in live.items() if it is not None}
    return learner.algorithm, nest({path: torch.tensor(it) for path, it in batch.items()}), tensors


class FixedPolicy(torch.nn.Module):
    """π is (0.2, 0.8), and V is 0."""

    def __init__(self):
        super().__init__()
        self.logits, self.value = torch.nn.Parameter(torch.tensor([0.2, 0.8]).log()), torch.nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return {"logits": self.logits.expand(len(obs), 2), "value": self.value.expand(len(obs), 1)}


def gradients(name, folder, moved_to=None, **settings):
    """Of the first logit and of the value, after μ = (0.5, 0.5) took each action once and earned -1 and 2."""
    plain = {"normalize_advantages": False, "normalize_returns": False, "rho_clip": 1, "entropy_coef": 0}
    config = small(PaysTheAction, algorithm={"name": name} | plain | settings) | {"model": {"custom": FixedPolicy}}
    rollout = replace(
        rollout_of(([-1], TERMINATED), ([2], TERMINATED)),
        obs={"obs": np.zeros((4, 1), np.float32)},
        action={"discrete": np.array([[0], [0], [1], [0]])},
        extras={"log_prob": np.full(4, math.log(0.5), np.float32)},
    )
    algorithm, batch, live = prepared(config, rollout, folder)
    model = algorithm.model.network
    if moved_to:
        model.logits.data.copy_(torch.tensor(moved_to).log())
    found = torch.autograd.grad(algorithm.loss(batch, {}, live).total, [model.logits, model.value])
    return [it[0].item() for it in found]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # Unclipped, they are π's own: the return -p + 2 (1 - p) falls by 3 p (1 - p) with the logit, and is 1.4.
        ({"rho_clip": 10}, [0.48, -1.4]),
        ({}, [(0.4 * 0.8 + 2 * 0.2) / 2, -(2 - 0.4) / 2]),  # ρ is (0.4, 1)
        ({"rho_clip": 10, "moved_to": [0.4, 0.6]}, [0.72, -1.4]),
    ],
)
def test_impalas_gradient_is_that_of_the_learners_policy(settings, expected, tmp_path):
    assert gradients("impala", tmp_path, **settings) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("moved_to", "expected"),
    [
        # The ratios are π / (0.25, 0.8), and the advantages (-0.4, 2).
        (None, (0.4 * 0.8 * 0.8 + 2 * 0.2) / 2),
        ([0.1, 0.9], 2 * 1.125 * 0.1 / 2),  # the worse action's is clipped
        ([0.01, 0.99], 0),  # and so is the better one's
        ([0.6, 0.4], (0.4 * 2.4 * 0.4 + 2 * 0.5 * 0.6) / 2),  # a move the wrong way never is
    ],
)
def test_appo_clips_around_its_target_policy(moved_to, expected, tmp_path):
    assert gradients("appo", tmp_path, moved_to, clip=0.22) == pytest.approx([expected, -0.8], abs=1e-5)


def test_the_lag_shows_in_impalas_reports(tmp_path):
    algorithm = {"name": "impala", "lr": 0.03, "epochs": 1, "minibatch_size": 64}
    config = small(NameTheBit, algorithm=algorithm, report_every=512, stop={"steps": 512})
    config["observations"] = {"normalize": False}
    for lag in (0, 3):
        train(config | {"policy_lag": lag}, tmp_path / str(lag))
    fresh, stale = (rows(tmp_path / lag)[-1]["policies"]["default"] for lag in "03")
    assert [fresh["kl"], fresh["rho_mean"]] == pytest.approx([0, 1], abs=1e-5)
    assert stale["kl"] > 0.01 and stale["rho_mean"] < 0.95


def test_appo_ends_an_iteration_that_moves_its_policy_too_far(tmp_path):
    algorithm = {"name": "appo", "lr": 0.03, "epochs": 8, "target_kl": 0.001}
    train(small(NameTheBit, algorithm=algorithm, stop={"steps": 64}), tmp_path)
    report = rows(tmp_path)[-1]["policies"]["default"]
    assert report["kl_stops"] == 1 and 0 < report["updates"] < 16


class FixedValues(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q = torch.nn.Parameter(torch.tensor([1.0, 2.0, 10.0]))

    def forward(self, obs):
        return self.q.expand(len(obs), 3)


@pytest.mark.parametrize(
    ("end", "last_mask", "last_target"),
    [(TERMINATED, [1, 1, 1], 4), (TRUNCATED, [1, 1, 1], 4 + 0.5 * 10), (TRUNCATED, [0, 0, 0], 4 + 0.5 * 1)],
)
def test_pqn_learns_lambda_returns_of_the_best_legal_actions(end, last_mask, last_target, tmp_path):
    """Neither action is the best one, and that cuts no trace. With no legal action, the value stays finite."""
    algorithm = {"name": "pqn", "gamma": 0.5, "trace_lambda": 0.25, "normalize_returns": False}
    rollout = replace(
        rollout_of(([3, 4], end)),
        obs={"obs": np.zeros((3, 2), np.float32), MASK: np.array([[1, 1, 1], [1, 1, 0], last_mask], bool)},
        action={"discrete": np.array([[1], [0], [0]])},
    )
    pqn, batch, live = prepared(
        small(SometimesLegal, algorithm=algorithm) | {"model": {"custom": FixedValues}}, rollout, tmp_path
    )
    first_target = 3 + 0.5 * (0.75 * 2 + 0.25 * last_target)
    (gradient,) = torch.autograd.grad(pqn.loss(batch, {}, live).total, list(pqn.model.parameters()))
    assert gradient.tolist() == pytest.approx([(1 - last_target) / 2, (2 - first_target) / 2, 0])


def test_pqns_memory_carries_a_bit_and_its_values_are_in_the_rewards_units(tmp_path):
    algorithm = {"name": "pqn", "gamma": 0.9, "lr": [[0, 0.03], [3072, 0]], "epsilon": 0.5, "trace_lambda": 0}
    model = {"memory": "gru", "memory_size": 8, "sequence_length": 5}
    sizes = {"num_envs": 16, "collect_steps": 128, "report_every": 3072, "stop": {"steps": 3072}}
    train(small(RememberTheBit, algorithm=algorithm | {"minibatch_size": 80}, model=model, **sizes), tmp_path)
    policy = rl.load_policy(tmp_path)
    for bit in (0, 1):
        policy.reset()
        seen = [RememberTheBit.seen((2 * bit - 1) * (place == 0), place) for place in range(4)]
        assert policy.value(seen[0]) == pytest.approx(0.9**3, abs=0.1)
        assert [policy.act(obs) for obs in seen][-1] == bit


def test_pqn_refuses_other_actions(tmp_path):
    with pytest.raises(rl.InputError, match=r"pqn needs one Discrete action.*ppo or sac"):
        rl.Trainer(small(Peak, algorithm={"name": "pqn"}), out=tmp_path)
