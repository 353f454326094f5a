"""PPO's spaces, switches and metrics, through the public API."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from support import events, rows, small, train
from support.envs import AnySpaces, Walk
from support.probes import Chain

import steadyrl as rl

VECTOR = Box(-1, 1, (3,))
NESTED = Dict(a=Tuple([Discrete(3), Box(0, 255, (12, 12), np.uint8)]), b=Dict(c=MultiBinary(2), d=Box(0, 1, ())))


def learner_row(run):
    return rows(run)[-1]["policies"]["default"]


def check_spaces(observations, actions, folder, /, **settings):
    def make():
        return AnySpaces(observations, actions)

    train(small(make, stop={"steps": 128}, **settings), folder)
    assert (learner_row(folder)["updates"], learner_row(folder)["skipped_updates"]) == (8, 0)
    policy = rl.load_policy(folder)
    for sample in (False, True):
        assert actions.contains(policy.act(observations.sample(), sample=sample))
    assert math.isfinite(policy.value(observations.sample()))


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (2, 3), np.float64),
        Box(-5, 5, (2,), np.int32),
        Box(0, 1, (2, 2, 2, 2), bool),
        Box(0, 255, (1, 30, 30), np.uint8),
        Box(0, 1, (9, 9, 2), np.float32),
        Discrete(3, start=5),
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-1, 2]]),
        MultiBinary([2, 3, 2]),
        NESTED,
    ],
    ids=str,
)
@pytest.mark.parametrize("frames", [1, 2])
def test_every_kind_of_observation_trains(space, frames, tmp_path):
    check_spaces(space, Discrete(2), tmp_path, observations={"frame_stack": frames, "normalize": True})


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 5]]),
        MultiBinary([2, 2]),
        Box(-np.inf, np.inf, (2,)),
        Box(0, np.inf, ()),
        Box(0.1, 0.7, (2, 2), np.float64),
        Box(-3, 3, (2,), np.int64),
        Tuple([Discrete(4), Tuple([Box(0, 1, (1,)), Box(-2, 2, (2,))])]),
        Dict(turn=Box(-1, 1, (1,)), gear=Discrete(3)),
    ],
    ids=str,
)
def test_every_kind_of_action_stays_in_its_space(space, tmp_path):
    check_spaces(VECTOR, space, tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_compiled_update_follows_the_eager_one(precision, tmp_path):
    def make():
        return AnySpaces(NESTED, Tuple([MultiDiscrete([2, 3]), Box(-2, 2, (2,), np.float64)]))

    weights = []
    for compiled in (False, True):
        config = small(make, stop={"steps": 64}, numerics={"compile": compiled, "precision": precision})
        with rl.Trainer(config, out=tmp_path / str(compiled)) as trainer:
            start = trainer.weights()
            trainer.run()
            weights.append(torch.cat([(it - start[name]).flatten() for name, it in trainer.weights().items()]))
    assert not events(tmp_path / "True", "eager")
    assert (weights[0] - weights[1]).norm() < (0.01 if precision == "fp32" else 0.3) * weights[0].norm()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_it_trains_and_resumes_on_a_gpu(compiled, tmp_path):
    train(small("Pendulum-v1", numerics={"device": "cuda", "compile": compiled}), tmp_path)
    assert rl.Trainer.resume(tmp_path, {"stop.steps": 512}).run()["policies"]["default"]["updates"] == 32


def test_the_order_of_an_observations_keys_does_not_matter(tmp_path):
    class Keyed(Walk):
        def __init__(self, keys):
            super().__init__()
            self.keys, self.observation_space = keys, Dict(OrderedDict((key, Box(-np.inf, np.inf, ())) for key in keys))

        def observe(self):
            values = dict(zip("xy", super().observe()))
            return {key: values[key] for key in self.keys}

    first, second = (train(small(Keyed, env_config={"keys": keys}), tmp_path / keys) for keys in ("xy", "yx"))
    assert first["policies"] == second["policies"]
    policy = rl.load_policy(tmp_path / "xy")
    assert policy.value({"x": 1, "y": 0}) == policy.value({"y": 0, "x": 1}) != policy.value({"x": 0, "y": 1})


def test_a_reset_is_not_a_step(tmp_path):
    config = small(Chain, env_config={"rewards": [1, 1, 1]}, num_envs=1, collect_steps=10, stop={"steps": 30})
    train(config | {"algorithm": {}}, tmp_path)
    row = rows(tmp_path)[-1]
    assert (row["steps"], row["episodes"], row["length_mean"], row["return_mean"]) == (30, 10, 3, 3)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_the_ratio_is_one_before_the_first_step_of_a_phase(memory, lag, tmp_path):
    algorithm = {"epochs": 1, "minibatch_size": 128, "lr": 0.05}
    config = small(Walk, env_config={"length": 999}, collect_steps=128, policy_lag=lag, algorithm=algorithm)
    with rl.Trainer(config | {"model": {"memory": memory}, "stop": {"steps": 512}}, out=tmp_path) as trainer:
        trainer.train()
        trainer.set(lr=0)
        assert trainer.train()["policies"]["default"]["kl_max"] == pytest.approx(0, abs=1e-6)


def test_the_metrics_of_a_policy_that_has_not_moved(tmp_path):
    train(small("Pendulum-v1", algorithm={"lr": 0}, model={"initial_log_std": -1}), tmp_path)
    row = learner_row(tmp_path)
    assert row["entropy"] == pytest.approx(0.5 * math.log(2 * math.pi * math.e) - 1)
    assert [row[f"log_std_{name}"] for name in ("min", "mean", "max")] == [-1, -1, -1]
    assert (row["clip_fraction"], row["lr"], row["updates"]) == (0, 0, 16)
    assert row["loss"] == pytest.approx(row["policy_loss"] + 0.5 * row["value_loss"], abs=1e-6)
    assert row["grad_norm"] > row["grad_clip"]  # so it was taken before clipping
    assert row["explained_variance"] <= 1


def test_the_kl_stop_ends_phases_early(tmp_path):
    for target in (None, 0.001):
        train(small(Walk, algorithm={"lr": 0.03, "epochs": 10, "target_kl": target}), tmp_path / str(target))
    free, stopped = learner_row(tmp_path / "None"), learner_row(tmp_path / "0.001")
    assert (free["updates"], free["kl_stops"], stopped["kl_stops"]) == (80, 0, 1)
    assert stopped["updates"] < 20


@pytest.mark.parametrize(("target", "factor"), [(1e-9, 1.5), (10, 0.5)])
def test_the_kl_penalty_adapts_towards_its_target(target, factor, tmp_path):
    train(small(Walk, algorithm={"kl_penalty": 0.2, "kl_penalty_target": target}), tmp_path)
    weights = [row["policies"]["default"]["kl_weight"] for row in rows(tmp_path)]
    assert weights == pytest.approx([0.2 * factor**phase for phase in range(4)])


def test_the_deviation_keeps_within_its_bounds(tmp_path):
    model = {"std": "state", "initial_log_std": 0, "log_std_bounds": [-1, 0.05]}
    train(small("Pendulum-v1", model=model, algorithm={"entropy_coef": 10, "lr": 0.05, "target_kl": None}), tmp_path)
    assert learner_row(tmp_path)["log_std_max"] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ({"hidden": [8], "value_hidden": [4]}, (3 * 8 + 9 * 2) + (3 * 4 + 5)),
        ({"hidden": [8], "shared": True}, 3 * 8 + 9 * 2 + 9),
    ],
)
def test_the_networks_have_the_sizes_asked_for(model, parameters, tmp_path):
    with rl.Trainer(small(Walk, model=model), out=tmp_path) as trainer:
        assert sum(tensor.numel() for tensor in trainer.weights().values()) == parameters


@pytest.mark.parametrize("compiled", [False, True])
def test_an_update_that_is_not_finite_reaches_nothing(compiled, tmp_path):
    algorithm = {"value_coef": [[64, 0.5], [65, 1e300], [128, 1e300], [129, 0.5]]}
    config = small(Walk, algorithm=algorithm, numerics={"compile": compiled})
    with rl.Trainer(config, out=tmp_path) as trainer, pytest.warns(RuntimeWarning, match="finite"):
        trainer.train()
        before = trainer.weights()
        assert trainer.train()["policies"]["default"]["skipped_updates"] == 4
        assert all(torch.equal(before[name], tensor) for name, tensor in trainer.weights().items())
        trainer.run()
    assert learner_row(tmp_path)["updates"] == 12
    assert all(tensor.isfinite().all() for tensor in trainer.weights().values())


def test_a_value_whose_error_is_over_the_cap_teaches_nothing(tmp_path):
    algorithm = {"value_loss_clip": 1e-12, "normalize_returns": False}
    with rl.Trainer(small(Walk, algorithm=algorithm), out=tmp_path) as trainer:
        before = trainer.weights()
        trainer.train()
        moved = {name.split(".")[1] for name, it in trainer.weights().items() if (it - before[name]).abs().max() > 1e-9}
    assert moved == {"policy_body", "heads"}
