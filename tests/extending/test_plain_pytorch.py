"""A user's code does what it does in plain PyTorch: compiled or not, on any workers, and across a resume."""

import copy
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from extending import stateful_parts as parts
from support import events, off_policy, outcome, rows, same_bits, small, summary, train
from support.envs import Walk
from torch import nn

import steadyrl as rl
from steadyrl.algorithms.ppo import PPO, Advantages

COMPILED = {"compile": True}
BRIEF = {"stop": {"steps": 128}}


def weights_after(config, out):
    with rl.Trainer(config, out=out) as trainer:
        trainer.run()
        return trainer.weights()


def stateful_configs(file):
    return {
        "state of every kind": small(
            Walk, model={"encoder": f"{file}:Everything"}, numerics=COMPILED, policy_lag=1, evaluation={"every": 128}
        ),
        "the same with targets": off_policy("dqn", Walk, model={"encoder": f"{file}:Everything"}),
        "counts in either mode": small(Walk, model={"encoder": f"{file}:CountsEveryCall"}),
        "thawing and a late loss": small(
            Walk, model={"encoder": f"{file}:Thawing"}, algorithm={"extra_loss": f"{file}:penalty_after_a_while"}
        ),
        "optimiser": small(Walk, algorithm={"optimizer": f"{file}:CountingSGD"}),
    }


@pytest.mark.parametrize("name", stateful_configs(""))
def test_python_state_reaches_workers_checkpoints_and_saved_policies(name, tmp_path):
    def config(folder):
        (tmp_path / folder).mkdir()
        file = shutil.copy(parts.__file__, tmp_path / folder)
        return stateful_configs(file)[name] | {"max_episode_steps": 8}

    train(config("a"), tmp_path / "whole")
    train(config("b") | BRIEF, tmp_path / "parts", workers=2 * ("kind" in name or "either" in name))
    shutil.rmtree(tmp_path / "b")  # so that the run's own copy is imported, with fresh globals
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 256}).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert summary(tmp_path / "parts")["exact"]
    first, second = (rl.load_policy(tmp_path / run) for run in ("whole", "parts"))
    assert first.value([1, 0]) == first.value([1, 0]) == second.value([1, 0])


class Flipping(nn.Module):
    """Always prefers the first action, until it has learned twice."""

    def __init__(self):
        super().__init__()
        self.bias, self.updates = nn.Parameter(torch.zeros(1)), 0

    def forward(self, obs):
        self.updates += self.training
        logits = torch.tensor([50.0, 0.0] if self.updates < 2 else [0.0, 50.0])
        return logits.expand(len(obs), 2), self.bias.expand(len(obs))


def test_actors_and_the_saved_policy_act_on_the_learners_counter(tmp_path):
    actions = []

    class Noting(Walk):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    train(small(Noting, numerics=COMPILED, **BRIEF) | {"model": {"custom": Flipping}}, tmp_path)
    assert actions[-128:] == [0] * 64 + [1] * 64
    assert rl.load_policy(tmp_path, model=Flipping).act([0, 0]) == 1
    assert all("updates" in event["message"] for event in events(tmp_path, "eager")) and events(tmp_path, "eager")


def test_a_value_that_the_script_changes_between_iterations_takes_effect(tmp_path):
    weight = {"now": 0.0}
    algorithm = {"extra_loss": lambda obs: weight["now"] + 0 * obs.sum()}
    with rl.Trainer(small(Walk, algorithm=algorithm, numerics=COMPILED), out=tmp_path) as trainer:
        assert trainer.train()["policies"]["default"]["extra_loss"] == 0 and not events(tmp_path, "eager")
        weight["now"] = 3.0
        assert trainer.train()["policies"]["default"]["extra_loss"] == 3


def test_a_loss_that_reads_the_trainer_is_not_compiled(tmp_path):
    algorithm = {"extra_loss": lambda obs: trainer.steps + 0 * obs.sum()}
    with rl.Trainer(small(Walk, algorithm=algorithm, numerics=COMPILED, **BRIEF), out=tmp_path) as trainer:
        trainer.run()
    assert [row["policies"]["default"]["extra_loss"] for row in rows(tmp_path)] == [64, 128]


def test_state_that_cannot_be_saved_is_named_and_the_resume_is_not_exact(tmp_path):
    demonstrations = (torch.full((), float(number)) for number in range(1000))

    def imitate():
        return next(demonstrations)

    train(small(Walk, algorithm={"extra_loss": imitate}, numerics=COMPILED, stop={"steps": 64}), tmp_path)
    assert rows(tmp_path)[0]["policies"]["default"]["extra_loss"] == np.mean([0, 1, 2, 3])  # no trial took one
    with pytest.warns(RuntimeWarning, match="demonstrations holds a generator"):
        assert not rl.Trainer.resume(tmp_path, {"stop.steps": 128}, code={"algorithm.extra_loss": imitate}).run()[
            "exact"
        ]


def test_features_left_for_the_loss_compile_and_stay_current(tmp_path):
    built = []

    class Leaving(parts.Base):
        def forward(self, obs):
            self.features = self.linear(obs)
            return self.features

    def sparse(model):
        return model.features.abs().mean()

    def make(input_size):
        built.append(module := Leaving(input_size))
        return module

    config = small(Walk, model={"encoder": make, "shared": True}, algorithm={"extra_loss": sparse}, **BRIEF)
    left = {}
    for compiled in (False, True):
        built.clear()
        train(config | {"numerics": {"compile": compiled}}, tmp_path / str(compiled))
        left[compiled] = next(it.features for it in built if len(getattr(it, "features", ())) == 32)
    assert not events(tmp_path / "True", "eager")
    torch.testing.assert_close(left[True], left[False], atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant, tmp_path):
    def config(reentrant, compiled):
        model = {"encoder": parts.Recomputing, "config": {"reentrant": reentrant}}
        return small(Walk, model=model, numerics={"compile": compiled}, stop={"steps": 64})

    plain = weights_after(config(None, False), tmp_path / "plain")
    torch.testing.assert_close(weights_after(config(reentrant, True), tmp_path / "recomputed"), plain)


def test_frozen_parts_stay_and_a_pretrained_network_is_left_to_the_script(tmp_path):
    pretrained = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4).eval())
    original = copy.deepcopy(pretrained.state_dict())

    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.pretrained, self.held, self.free = pretrained, nn.BatchNorm1d(4), nn.BatchNorm1d(4)

        def train(self, mode=True):
            super().train(mode)
            self.held.eval()
            return self

        def forward(self, obs):
            return self.free(self.held(self.pretrained(obs)))

    weights = weights_after(small(Walk, model={"encoder": Tuned, "shared": True}, **BRIEF), tmp_path)
    own = {name.partition("network.")[2]: tensor for name, tensor in weights.items()}
    assert [own[f"{layer}.num_batches_tracked"] for layer in ("pretrained.1", "held", "free")] == [0, 0, 8]
    assert not own["pretrained.0.weight"].equal(original["0.weight"])
    assert same_bits(pretrained.state_dict(), original)


def test_a_parameter_without_a_gradient_is_named_and_does_not_decay(tmp_path):
    class Idle(parts.Base):
        def __init__(self, input_size):
            super().__init__(input_size)
            self.spare = nn.Parameter(torch.ones(3))

        def forward(self, obs):
            return self.linear(obs)

    config = small(Walk, model={"encoder": Idle, "shared": True}, algorithm={"weight_decay": 0.1}, numerics=COMPILED)
    with pytest.warns(RuntimeWarning, match=r"No gradient has reached \S*\.spare so far"):
        weights = weights_after(config | BRIEF, tmp_path)
    assert weights["model.policy_body.inputs.network.spare"].tolist() == [1, 1, 1]
    assert not events(tmp_path, "eager")


def test_an_optimisers_own_groups_keep_their_shares_of_the_rate(tmp_path):
    def grouped(parameters, lr):
        matrices, others = ([it for it in parameters if (it.dim() == 2) == wanted] for wanted in (True, False))
        return torch.optim.SGD([{"params": matrices}, {"params": others, "lr": 0.0}], lr)

    with rl.Trainer(small(Walk, algorithm={"optimizer": grouped}, **BRIEF), out=tmp_path) as trainer:
        before = trainer.weights()
        trainer.run()
    assert all(after.equal(before[name]) == (after.dim() == 1) for name, after in trainer.weights().items())


def test_what_an_algorithms_feed_counts_survives_a_resume(tmp_path):
    class Annealing(Advantages):
        rollouts = None

        def prepare(self, rollout, live):
            self.rollouts = (self.rollouts or 0) + 1
            return super().prepare(rollout, live | {"gae_lambda": 1 / self.rollouts})

    class Annealed(PPO):
        def feed(self, context):
            return Annealing(self, context)

    config = small(Walk, algorithm={"name": Annealed})
    train(config | BRIEF, tmp_path / "parts")
    resumed = rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 256}, code={"algorithm.name": Annealed}).run()
    assert resumed["policies"] == train(config, tmp_path / "whole")["policies"]


def test_a_worker_that_would_compute_other_bits_is_refused(tmp_path, monkeypatch):
    def without_a_compiler():
        os.environ["CC"] = "false"
        return Walk()

    with pytest.raises(rl.InputError, match=r"numerics\.compile .* a worker has no C compiler"):
        rl.Trainer(small(without_a_compiler, numerics=COMPILED), workers=1, out=tmp_path / "compiled")
    monkeypatch.setattr(np, "__version__", "2.0.other")
    with pytest.raises(rl.InputError, match=r"numerics\.reproducible .* NumPy"):
        rl.Trainer(small(Walk), workers=1, out=tmp_path / "strict")
    with pytest.warns(RuntimeWarning, match="may give other bits"):
        assert not train(small(Walk, numerics={"reproducible": False}, **BRIEF), tmp_path / "free", workers=1)["exact"]


def test_an_optimisers_option_can_be_overridden_on_resume(tmp_path):
    algorithm = {"optimizer": "torch.optim:SGD", "optimizer_config": {"momentum": 0.9}}
    train(small(Walk, algorithm=algorithm, stop={"steps": 64}), tmp_path / "kept")
    shutil.copytree(tmp_path / "kept", tmp_path / "changed")
    kept, changed = (
        rl.Trainer.resume(tmp_path / run, {"stop.steps": 128, "algorithm.optimizer_config.momentum": momentum}).run()
        for run, momentum in (("kept", 0.9), ("changed", 0.1))
    )
    assert kept["policies"] != changed["policies"]


def mistaken(forward, setup=lambda self: None):
    class Mistaken(parts.Base):
        def __init__(self, input_size):
            super().__init__(input_size)
            setup(self)

    Mistaken.forward = forward
    return Mistaken


def carry(self, obs):
    self.hidden = self.linear(obs) + getattr(self, "hidden", torch.zeros(())).mean()
    return self.hidden


def scale_once(self, obs):
    if not self.ready:
        self.linear.weight.data /= obs.std() + 0.5
        self.ready = True
    return self.linear(obs)


MISTAKES = {
    "hidden.*model.memory": mistaken(carry),
    "draws random numbers in evaluation": mistaken(lambda self, obs: obs * (np.random.rand() < 2)),
    "mixes the rows": mistaken(lambda self, obs: obs - obs.mean(0)),
    "linear.weight.*at its first call": mistaken(scale_once, lambda self: setattr(self, "ready", False)),
    "nn.ModuleList": mistaken(
        lambda self, obs: self.more[0](obs), lambda self: setattr(self, "more", [nn.Linear(2, 2)])
    ),
    "random `order`": mistaken(
        lambda self, obs: obs * self.order[0], lambda self: setattr(self, "order", torch.randperm(50).tolist())
    ),
    "in one memory": mistaken(
        lambda self, obs: obs @ self.tied, lambda self: setattr(self, "tied", self.linear.weight.detach().T)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_would_depend_on_the_workers_is_refused_before_training(message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.Trainer(small(Walk, model={"encoder": MISTAKES[message]}), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_distribution_that_ignores_its_noise_is_refused(tmp_path):
    class Careless(torch.distributions.Categorical):
        def __init__(self, params):
            super().__init__(logits=params)

        def sample(self, gumbel):
            return super().sample()

    with pytest.raises(rl.InputError, match=r"model\.distribution draws from torch while acting"):
        rl.Trainer(small(Walk, model={"distribution": Careless}), out=tmp_path)


def test_workers_get_what_the_script_has_set_in_a_module(tmp_path, monkeypatch):
    source = "import torch\nGAIN = 1\nclass Net(torch.nn.Identity):\n    def forward(self, obs): return obs * GAIN\n"
    Path(tmp_path, "gained.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("gained.GAIN", 30)
    config = small(Walk, model={"encoder": "gained:Net"}, **BRIEF)
    assert train(config, tmp_path / "a")["policies"] == train(config, tmp_path / "b", workers=1)["policies"]


def test_the_scripts_torch_settings_change_nothing_and_are_given_back(tmp_path):
    config = small(Walk, model={"encoder": parts.Reassigning}, **BRIEF)
    usual = train(config, tmp_path / "usual")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            assert train(config, tmp_path / "other")["policies"] == usual["policies"]
            value = rl.load_policy(tmp_path / "other").value([1, 0])
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert value == rl.load_policy(tmp_path / "usual").value([1, 0])


def test_trainers_on_threads_keep_their_own_random_streams(tmp_path):
    class Yielding(parts.Base):
        def __init__(self, input_size):
            time.sleep(0.002)
            super().__init__(input_size)

        def forward(self, obs):
            time.sleep(0.0002)
            return self.linear(obs) + (np.random.rand() * torch.rand(()) if self.training else 0)

    def result(name):
        return train(small(Walk, model={"encoder": Yielding}, **BRIEF), tmp_path / name)["policies"]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(result, "abc")) == [result("alone")] * 3
