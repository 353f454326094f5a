"""Memory in each off-policy algorithm. The windows themselves are checked in learning/test_sequences.py."""

import pytest
import torch
from gymnasium import make, wrappers
from support import PROJECT, off_policy
from support.iterations import train_once
from support.probes import RememberTheBit

import steadyrl as rl
from steadyrl.core.tree import merged, nest
from steadyrl.nets.observations import HISTORY, TARGET_HISTORY

MEMORY = {"memory": "lstm", "memory_size": 4, "sequence_length": 4, "burn_in": 2}
ATTENTION = {"memory": f"{PROJECT}/examples/attention.py:Attention", "memory_config": {"width": 4, "span": 3}}
CASES = [(name, "CartPole-v1") for name in ("dqn", "rainbow", "apex", "iqn", "sac")]
CASES += [(name, "Pendulum-v1") for name in ("sac", "td3", "td7")]


def with_a_clock():
    return wrappers.TimeAwareObservation(make("Pendulum-v1"), flatten=False)


def trained(name, env, out, **settings):
    """Its learner after one iteration, the weights before it, and a batch."""
    config = merged(off_policy(name, env, model=MEMORY, algorithm={"updates_per_step": 1 / 8}), settings)
    with rl.Trainer(config, out=out) as trainer:
        before = trainer.weights()
        learner, batches = train_once(trainer)
    return learner, before, nest({path: torch.tensor(it[0]) for path, it in batches[-1].items()})


@pytest.mark.parametrize(("name", "env"), CASES)
def test_only_the_critics_train_the_memory_and_targets_read_its_target(name, env, tmp_path):
    syncs = {"td3": {}, "td7": {"target_delay": 2}}.get(name, {"target_sync_every": 8})
    learner, before, batch = trained(name, env, tmp_path, algorithm=syncs)
    algorithm, live = learner.algorithm, learner._update._live
    if name == "td7":
        algorithm.value_bounds.copy_(torch.tensor([-100, 100]))
    for key, now in algorithm.history_encoder.state_dict().items():
        first, target = before[f"history_encoder.{key}"], algorithm.targets["history_encoder"].state_dict()[key]
        assert not torch.equal(now, first) and not torch.equal(target, first)

    def losses(batch):
        stages = [it for it in algorithm.stages() if it.groups is None or "lr" in it.groups]
        return sum(stage.loss(batch, batch.get("noise", {}), live).total for stage in stages)

    unrolled = algorithm.unroll(batch)
    without_critics = losses(unrolled | {"weight": torch.zeros_like(batch["weight"])})
    assert not torch.autograd.grad(without_critics, unrolled["obs"][HISTORY])[0].any()
    after = unrolled["next_obs"]
    assert losses(unrolled | {"next_obs": after | {TARGET_HISTORY: after[TARGET_HISTORY] + 1}}) != losses(unrolled)


@pytest.mark.parametrize(("name", "env"), [("dqn", RememberTheBit), ("td3", "Pendulum-v1")])
def test_while_nothing_learns_a_window_gives_the_states_that_were_acted_with(name, env, tmp_path):
    settings = {"algorithm": {"lr": 0}, "observations": {"normalize": False}, "max_episode_steps": 7}
    learner, _, batch = trained(name, env, tmp_path, **settings)
    columns, feed = learner._feed._buffer.columns, learner._feed
    acted = torch.tensor(columns["memory/recurrent"][feed._drawn[0], :4])  # after the transition's own turn
    assert acted.any(-1).all()
    torch.testing.assert_close(learner.algorithm.unroll(batch)["obs"][HISTORY][:, -4:], acted)
    previous = torch.tensor(columns["memory/previous_action"][feed._drawn[0]])
    (action,) = batch["action"].values()
    assert torch.equal(previous, torch.eye(2)[action[:, 0]] if name == "dqn" else action)


def test_a_memory_of_ones_own_is_averaged_like_the_rest_and_a_loaded_policy_carries_it(tmp_path):
    config = off_policy("dqn", RememberTheBit, model=ATTENTION, algorithm={"average_over": 10**9, "lr": 0.1})
    values = []
    for steps in (32, 96):  # before the first update, and after some
        settings = {"stop": {"steps": steps}, "collect_steps": 32, "observations": {"normalize": False}}
        with rl.Trainer(config | settings, out=tmp_path / str(steps)) as trainer:
            trainer.run()
        policy = rl.load_policy(tmp_path / str(steps))
        for sign in (-1, 1):
            policy.reset()
            policy.act(RememberTheBit.seen(sign, 0))
            values.append(policy.value(RememberTheBit.seen(0, 1)))
    assert values[:2] == pytest.approx(values[2:], abs=1e-6) and abs(values[0] - values[1]) > 1e-4


@pytest.mark.parametrize(
    ("env", "settings", "said"),
    [
        (RememberTheBit, {"model": {"burn_in": 4}}, "no effect, since model.memory is null"),
        (RememberTheBit, {"model": MEMORY, "algorithm": {"batch_size": 18}}, "multiple of model.sequence_length, 4"),
        (
            RememberTheBit,
            {"model": {"memory": "gru", "memory_size": 512}, "algorithm": {"replay": {"capacity": 10**9}}},
            r"needs 2,1\d\d\.\d GB",
        ),
        (with_a_clock, {"model": MEMORY | {"actor_keys": ["obs"]}}, "Let both read the same keys"),
        ("Pendulum-v1", {"model": MEMORY, "algorithm": {"name": "td7", "policy_checkpoints": True}}, "go on changing"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, said, tmp_path):
    with pytest.raises(rl.InputError, match=said):
        rl.Trainer(off_policy("sac", env, **settings), out=tmp_path)
