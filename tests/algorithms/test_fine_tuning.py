"""A run that starts from another algorithm's policy acts as that policy did, until its critic has learned."""

import numpy as np
import pytest
from support import events, off_policy, rows, small, train

import steadyrl as rl

OBSERVATIONS = np.float32(np.random.default_rng(1).uniform(-1, 1, (20, 3)))
MODEL = {"hidden": [7], "activation": "elu"}  # unlike any default, and never said again


def offline_run(folder, name, **model):
    generator = np.random.default_rng(0)
    obs, ends = np.float32(generator.uniform(0, 1, (100, 3))), np.arange(100) % 10 == 9
    np.savez(folder / "steps.npz", obs=obs, actions=2 * obs[:, :1], rewards=obs[:, 1], timeouts=ends)
    config = small("Pendulum-v1", data=folder / "steps.npz", collect_steps=8, stop={"steps": 8}, model=MODEL | model)
    config |= {"algorithm": {"name": name, "batch_size": 16, "lr": 0.05}, "evaluation": {"every": None}}
    train({key: it for key, it in config.items() if key != "num_envs"}, folder / name)
    return folder / name


def online(name, source, **settings):
    config = small("Pendulum-v1", **settings) if name == "ppo" else off_policy(name, "Pendulum-v1", **settings)
    return config | {"model": {}, "initial_weights": source}


def actions(run):
    policy = rl.load_policy(run)
    return np.array([policy.act(obs) for obs in OBSERVATIONS])


@pytest.mark.parametrize(
    ("source", "model", "name"),
    [
        ("bc", {"memory": "gru", "memory_size": 3, "sequence_length": 2, "burn_in": 0}, "ppo"),
        ("bc", {}, "sac"),
        ("iql", {}, "td3"),
        ("td3_bc", {}, "ppo"),
    ],
)
def test_the_policy_acts_as_before_while_the_critic_learns(tmp_path, source, model, name):
    first = offline_run(tmp_path, source, **model)
    with rl.Trainer(online(name, first), out=tmp_path / "next") as trainer:
        before = trainer.weights()
        trainer.train()
        moved = [key for key, it in trainer.weights().items() if not it.equal(before[key])]
    assert moved and all("critic" in key or "value" in key for key in moved)
    assert np.ptp(actions(first)) > 0.1
    np.testing.assert_allclose(actions(tmp_path / "next"), actions(first), atol=1e-6)
    assert not rows(tmp_path / "next")[0]["policies"]["default"].get("random_start_share")


def test_the_actor_then_rises_to_the_given_rate_and_a_resume_keeps_that(tmp_path):
    config = online("ppo", offline_run(tmp_path, "bc"), algorithm={"lr": 0.01, "epochs": 1})
    train(config, tmp_path / "next")
    rl.Trainer.resume(tmp_path / "next", {"stop.steps": 1024}).run()
    rates = {row["steps"]: row["policies"]["default"]["actor_lr"] for row in rows(tmp_path / "next")}
    assert [rates[320], rates[640], rates[1024]] == pytest.approx([0, 0.005, 0.01])
    assert not np.allclose(actions(tmp_path / "next"), actions(tmp_path / "bc"), atol=1e-3)
    assert not events(tmp_path / "next", "config_changed")


def test_a_policy_that_would_act_otherwise_is_refused(tmp_path):
    with pytest.raises(rl.InputError, match="is not the tanh"):
        train(online("sac", offline_run(tmp_path, "bc", tanh_mean=False)), tmp_path / "next")
