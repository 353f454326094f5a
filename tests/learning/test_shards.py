"""`numerics.shards` changes only the rounding, and `resources.learners` nothing at all."""

import os
import signal

import pytest
from promises.test_algorithms import CASES, OFFLINE, Pair, config_of, record
from support import PROJECT, events, off_policy, outcome, parts, rows, small, train
from support.envs import Walk
from torch import nn

import steadyrl as rl
from steadyrl.algorithms.ppo import PPO
from steadyrl.core.tree import dotted, merged
from steadyrl.extend import Loss, whole_batch
from steadyrl.learning.update import Update

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sharded(config, shards=4, learners=1):
    return merged(config, {"numerics": {"shards": shards}, "resources": {"learners": learners}})


def assert_like_whole_batches(config, folder, monkeypatch):
    """Adam would blow rounding errors up, unless its epsilon is large."""
    config = merged(config, {"algorithm": {"adam_epsilon": 0.1}, "numerics": {"compile": False}})
    config["doctor"] = {"enabled": False}
    apply, seen = Update.apply, {1: [], 4: []}

    def noting(self, stage, gradients, *others):
        priority = [] if gradients.loss.priority is None else [gradients.loss.priority.detach().clone()]
        seen[shards].append([it.clone() for it in gradients.vectors.values()] + priority)
        return apply(self, stage, gradients, *others)

    monkeypatch.setattr(Update, "apply", noting)
    for shards in seen:
        train(sharded(config, shards), folder / str(shards))
    assert len(seen[1]) == len(seen[4]) > 1
    for whole, summed in zip(seen[1], seen[4]):
        for wanted, got in zip(whole, summed, strict=True):
            assert (got - wanted).norm() <= 1e-4 * wanted.norm() + 1e-7
    wanted, got = ({key: it or 0 for key, it in dotted(rows(folder / name)[-1]).items()} for name in "14")
    assert got == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_gradients_priorities_and_statistics_are_those_of_the_whole_batch(name, tmp_path, monkeypatch):
    config = config_of(CASES[name], 64, tmp_path / "episodes")
    del config["policies"]
    if CASES[name].name in OFFLINE:
        record(CASES[name], config["data"])
        config |= {"collect_steps": 2, "stop": {"steps": 2}}
    assert_like_whole_batches(config, tmp_path, monkeypatch)


def test_noise_that_all_rows_share_is_not_cut_though_it_is_as_long_as_the_batch(tmp_path, monkeypatch):
    config = off_policy("iqn", Walk, algorithm={"quantiles": 16, "batch_size": 16}, stop={"steps": 64})
    assert_like_whole_batches(config, tmp_path, monkeypatch)


def test_an_algorithm_of_ones_own_is_sharded_too(tmp_path, monkeypatch):
    config = off_policy(f"{PROJECT}/examples/td3.py:TD3", "Pendulum-v1", stop={"steps": 64})
    assert_like_whole_batches(config, tmp_path, monkeypatch)


def test_the_kl_that_ends_an_iteration_is_the_whole_batchs(tmp_path, monkeypatch):
    config = small("CartPole-v1", algorithm={"lr": 0.3, "epochs": 8, "target_kl": 0.01}, stop={"steps": 64})
    assert_like_whole_batches(config, tmp_path, monkeypatch)
    assert rows(tmp_path / "4")[-1]["policies"]["default"]["kl_stops"] == 1


class Standardizing(PPO):
    def loss(self, batch, noise, live):
        centred = batch["advantage"] - whole_batch(batch["advantage"].mean())
        return super().loss(batch | {"advantage": centred / whole_batch(centred.square().mean()).sqrt()}, noise, live)


def test_a_loss_can_standardize_by_the_whole_batch(tmp_path, monkeypatch):
    assert_like_whole_batches(small(Walk, algorithm={"name": Standardizing}, stop={"steps": 64}), tmp_path, monkeypatch)


class Thawing(nn.Module):
    """It has dropout, a number that the script changes, and a layer that it unfreezes."""

    def __init__(self, input_size):
        super().__init__()
        self.first, self.second = nn.Linear(input_size, 8).requires_grad_(False), nn.Linear(8, 8)
        self.dropout, self.gain = nn.Dropout(0.3), 1.0

    def forward(self, obs):
        return self.gain * self.second(self.dropout(self.first(obs)))


def test_three_learners_follow_a_users_model_and_a_dead_one_is_replaced(tmp_path):
    config = small(Walk, model={"encoder": Thawing}, algorithm={"name": Standardizing})
    for learners in (1, 3):
        with rl.Trainer(sharded(config, 4, learners), out=tmp_path / str(learners)) as trainer:
            trainer.train()
            for module in trainer._learner(None).algorithm.modules():
                if isinstance(module, Thawing):
                    module.requires_grad_(True).gain = 2.0
            trainer.train()
            if group := trainer._learner(None).sharded.group:
                os.kill(group.workers[-1].pid, signal.SIGKILL)
            trainer.run()
    assert outcome(tmp_path / "3") == outcome(tmp_path / "1")
    (restart,) = events(tmp_path / "3", "learner_restart")
    assert "Learner 3 was killed by SIGKILL" in restart["message"]


def test_a_compiled_run_of_two_policies_resumes_with_another_count_of_learners(tmp_path):
    config = config_of(CASES["apex with curiosity"], 192, tmp_path)
    train(sharded(config), tmp_path / "one")
    train(sharded(config, learners=4) | {"stop": {"steps": 64}}, run := tmp_path / "several")
    rl.Trainer.resume(run, {"stop.steps": 192, "resources.learners": 2}, env=Pair).run()
    assert outcome(run) == outcome(tmp_path / "one") and outcome(run)["exact"]
    assert not events(run, "eager")


class Homesick(nn.Linear):
    def __init__(self, home, raises):
        super().__init__(2, 4)
        self.home, self.raises = home, raises

    def forward(self, obs):
        is_away = self.training and os.getpid() != self.home
        if is_away and self.raises:
            raise ValueError("not here")
        return super().forward(obs) + is_away


@pytest.mark.parametrize(("raises", "message"), [(True, "ValueError: not here"), (False, "another gradient")])
def test_a_learner_that_raises_or_computes_otherwise_ends_the_run(raises, message, tmp_path):
    model = {"encoder": Homesick, "config": {"home": os.getpid(), "raises": raises}}
    with pytest.raises(rl.RunError, match=f"(?s)Learner 2 .*{message}"):
        train(sharded(small(Walk, model=model), learners=2), tmp_path)


class Counting(nn.Linear):
    def __init__(self, input_size):
        super().__init__(input_size, 4)
        self.calls = 0

    def forward(self, obs):
        self.calls += self.training
        return super().forward(obs) * (1 + self.calls)


def spread(model, obs):
    return 100 * model(obs).var(0).sum() ** 2


class Halting(PPO):
    def loss(self, batch, noise, live):
        loss = super().loss(batch, noise, live)
        return Loss(loss.total, halt=loss.statistics["kl"] > 1)


REFUSED = {
    "numerics.shards is 4, and each learner": {"resources": {"learners": 5}},
    "minibatch_size is 30, which has no 4 equal parts": {"algorithm": {"minibatch_size": 30}},
    "in sequences of 16.*multiple of 64": {"model": {"memory": "gru"}},
    r"batch norm \(.*layers.1\)": {"model": {"encoder": parts.Noisy}},
    "computing the loss changes .*calls": {"model": {"encoder": Counting}},
    "the loss mixes rows": {"model": {"encoder": lambda: nn.Linear(2, 4)}, "algorithm": {"extra_loss": spread}},
    "halt is true or false": {"algorithm": {"name": Halting}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_shards_would_change_is_refused_by_name(message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        train(merged(sharded(small(Walk)), REFUSED[message]), tmp_path)
