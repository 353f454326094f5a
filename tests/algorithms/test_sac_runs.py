"""SAC keeps the promises: workers and stops change nothing, and each setting is the one that is used."""

import numpy as np
import pytest
from gymnasium import spaces
from support import outcome, rows, same_bits, train
from support.envs import AnySpaces, Catch

import steadyrl as rl
from steadyrl.core.tree import merged

SMALL_SAC = {
    "env": "steadyrl.tasks:Docking",
    "num_envs": 7,
    "collect_steps": 100,
    "report_every": 100,
    "stop": {"steps": 1000},
    "algorithm": {"name": "sac", "batch_size": 16, "updates_per_step": 0.025, "learning_starts": 200},
    "model": {"hidden": [16]},
    "numerics": {"compile": False, "threads": 1},
}
TASKS = {
    "continuous": {"observations": {"normalize": True}, "actions": {"scale": "log"}},
    "discrete": {
        "env": "steadyrl.tasks:LaneChange",
        "algorithm": {"tau": 1, "target_sync_every": 150, "epsilon": [[0, 1], [1000, 0]]},
        "policy_lag": 1,
    },
    "five agents": {"env": "steadyrl.tasks:FleetDocking"},
}


def small(**settings):
    return merged(SMALL_SAC, settings)


@pytest.mark.parametrize("task", TASKS)
def test_neither_workers_nor_a_stop_change_the_result(tmp_path, task):
    replay = {"capacity": 600 if task == "five agents" else 300, "prioritized": task == "discrete"}
    config = merged(small(**TASKS[task]), {"algorithm": {"replay": replay}, "numerics": {"compile": "auto"}})
    ending = train(config, tmp_path / "0")
    assert ending["policies"]["default"]["updates"] == 20
    train(config | {"stop": {"steps": 500}}, tmp_path / "resumed", workers=2)
    rl.Trainer.resume(tmp_path / "resumed", {"stop.steps": 1000}, workers=7).run()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "0")


def moved(trainer):
    before = trainer.weights()
    trainer.train()
    after = trainer.weights()
    return {name.partition(".")[0] for name in after if not same_bits({0: before[name]}, {0: after[name]})}


def test_each_rate_moves_its_own_network(tmp_path):
    with rl.Trainer(small(algorithm={"learning_starts": 0}), out=tmp_path / "run") as trainer:
        assert moved(trainer) == {"actor", "critics", "log_alpha"}
        for rate, network in {"actor_lr": "actor", "critic_lr": "critics", "alpha_lr": "log_alpha"}.items():
            trainer.set({"lr": 0, rate: 0.01})
            assert moved(trainer) == {network}
    report = rows(tmp_path / "run")[-1]["policies"]["default"]
    assert (report["actor_lr"], report["critic_lr"], report["alpha_lr"]) == (0, 0, 0.01)


def test_the_temperature_can_be_fixed_mid_run_and_set_free_again(tmp_path):
    with rl.Trainer(small(algorithm={"learning_starts": 0}), out=tmp_path / "run") as trainer:
        trainer.train()
        trainer.set(alpha=0.25)
        assert trainer.train()["policies"]["default"]["temperature"] == 0.25
        trainer.set(alpha=None)
        assert trainer.train()["policies"]["default"]["temperature"] == pytest.approx(1, abs=0.05)


def test_weight_decay_shrinks_the_networks_and_not_the_temperature(tmp_path):
    algorithm = {"optimizer": "adamw", "weight_decay": 1e5, "lr": 1e-6, "initial_alpha": 0.01}
    with rl.Trainer(small(algorithm=algorithm), out=tmp_path / "run") as trainer:
        before = trainer.weights()
        trainer.run()
        shrinkage = {name: float(after.norm() / before[name].norm()) for name, after in trainer.weights().items()}
    assert shrinkage["log_alpha"] == pytest.approx(1, abs=1e-4)
    assert shrinkage["critics.0.head.weight"] == pytest.approx(0.9**20, abs=1e-3)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1)),
        (spaces.MultiBinary([2, 3, 2]), spaces.Box(0, 5, (2, 2))),
        (spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 2, (2,), np.float64)),
        (
            spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8), gear=spaces.MultiDiscrete([2, 3])),
            spaces.Dict(steer=spaces.Box(-1, 1, ()), pedals=spaces.Tuple([spaces.Box(0, 1, (2,))])),
        ),
        (Catch().observation_space, Catch.action_space),
    ],
)
def test_every_kind_of_space_trains_and_gets_actions_that_fit(tmp_path, observations, actions):
    config = small(env=lambda: AnySpaces(observations, actions), stop={"steps": 400}, observations={"frame_stack": 2})
    assert train(config, tmp_path / "run")["policies"]["default"]["updates"] == 5
    policy = rl.load_policy(tmp_path / "run", seed=0)
    assert all(policy.act(observations.sample(), sample=sample) in actions for sample in (False, True))
    assert np.isfinite(policy.value(observations.sample()))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"alpha": 0.1, "target_entropy": -3}, "algorithm.alpha fixes the temperature"),
        ({"target_entropy_share": 0.5}, "the actions are continuous"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, algorithm, message):
    with pytest.raises(rl.InputError, match=message):
        rl.Trainer(small(algorithm=algorithm), out=tmp_path / "run")


def test_the_lane_change_recipe_succeeds_with_many_simulators(tmp_path):
    config = rl.Config("sac-lane-change", num_envs=39, stop={"custom.success": 0.8})
    assert train(config, tmp_path / "run")["steps"] < 50_000
    assert {"success_left", "success_right", "success_across"} < rows(tmp_path / "run")[-1]["custom"].keys()


def test_the_log_scale_docks_far_closer_than_the_linear_one(tmp_path):
    distances = {}
    for scale in ("log", "linear"):
        train(rl.Config("sac-docking", actions={"scale": scale}, stop={"steps": 10_000}), tmp_path / scale)
        distances[scale] = rl.evaluate(tmp_path / scale)["custom"]["distance"]
    assert distances["log"] < 1e-4
    assert distances["linear"] > 100 * distances["log"]
