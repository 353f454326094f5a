"""TD3, against the paper's algorithm written out in plain PyTorch."""

import copy
from typing import Annotated

import pytest
import torch
from support import off_policy, same_bits, train
from support.probes import Peak

import steadyrl as rl
from steadyrl.algorithms.td3 import TD3, TD3Settings
from steadyrl.core.tree import nest
from steadyrl.extend import Live, Loss, Scheduled, UpdateStage
from steadyrl.nets.columns import fetch


def one_update_a_step(**algorithm):
    algorithm |= {"updates_per_step": 1, "learning_starts": 16, "batch_size": 8}
    return off_policy("td3", "Pendulum-v1", num_envs=1, collect_steps=1, report_every=1, algorithm=algorithm)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("delay", [1, 3])
def test_its_updates_are_those_of_the_paper(tmp_path, monkeypatch, compiled, delay):
    config = one_update_a_step(policy_delay=delay, tau=0.1, lr=0.01) | {"stop": {"steps": 23}}
    trainer = rl.Trainer(rl.Config(config, {"numerics.compile": compiled}), out=tmp_path)
    learner, batches = trainer._session.run.learners["default"], []
    actor, critics = copy.deepcopy(learner.algorithm.actor), copy.deepcopy(learner.algorithm.critics)
    run_updates = learner._run_updates

    def recording(stages, stack, updates):
        outputs = run_updates(stages, stack, updates)
        batches.append(nest({path: torch.tensor(it[updates.start]) for path, it in fetch(stack).items()}))
        return outputs

    monkeypatch.setattr(learner, "_run_updates", recording)
    trainer.run()

    slow_actor, slow_critics = copy.deepcopy(actor), copy.deepcopy(critics)
    actor_adam, critic_adam = (torch.optim.Adam(it.parameters(), 0.01) for it in (actor, critics))
    for number, batch in enumerate(batches, 1):
        with torch.no_grad():
            action = (slow_actor(batch["next_obs"]) + (0.2 * batch["noise"]["target"]).clamp(-0.5, 0.5)).clamp(-1, 1)
            target = batch["reward"] + batch["discount"] * torch.min(*slow_critics(batch["next_obs"], action))[:, 0]
        critic_adam.zero_grad()
        sum((q[:, 0] - target).square().mean() for q in critics(batch["obs"], batch["action"]["continuous"])).backward()
        critic_adam.step()
        if number % delay == 0:
            actor_adam.zero_grad()
            (-critics[0](batch["obs"], actor(batch["obs"])).mean()).backward()
            actor_adam.step()
            for slow, fast in ((slow_actor, actor), (slow_critics, critics)):
                for kept, current in zip(slow.parameters(), fast.parameters()):
                    kept.data.lerp_(current.data, 0.1)

    ours = learner.algorithm
    assert len(batches) == 7
    pairs = [(ours.actor, actor), (ours.critics, critics), *zip(ours.targets.values(), (slow_actor, slow_critics))]
    for got, wanted in pairs:
        torch.testing.assert_close(got.state_dict(), wanted.state_dict(), atol=2e-4, rtol=0)


def test_the_actor_and_its_optimiser_keep_their_bits_between_delayed_updates(tmp_path):
    with rl.Trainer(one_update_a_step(policy_delay=3), out=tmp_path) as trainer:
        learner, moved = trainer._session.run.learners["default"], []

        def actor():
            adam = {key: torch.tensor(it) for key, it in learner.state()["optimizers"]["actor_lr"].items()}
            return adam | {key: it for key, it in trainer.weights().items() if key.startswith("actor")}

        while learner.updates < 7:
            before = actor()
            trainer.train()
            moved += [learner.updates] * (not same_bits(before, actor()))
    assert moved == [3, 6]


def test_ddpg_is_td3_without_its_three_changes(tmp_path):
    config = one_update_a_step(twin_critics=False, policy_delay=1, target_noise=0) | {"stop": {"steps": 20}}
    train(config, tmp_path)
    policy = rl.load_policy(tmp_path)
    assert {key.split(".")[1] for key in policy.state_dict() if key.startswith("critics")} == {"0"}
    assert -2 <= policy.act([1, 0, 0]).item() <= 2


def test_discrete_actions_are_refused(tmp_path):
    with pytest.raises(rl.InputError, match="td3 needs continuous actions"):
        train(off_policy("td3", "CartPole-v1"), tmp_path)


def test_stages_that_leave_something_out_are_refused(tmp_path):
    class Forgetful(TD3):
        def stages(self):
            return [UpdateStage(self.critic_loss, ("critic_lr",), targets=("actor", "critics"))]

    with pytest.raises(rl.InputError, match="Give each to a stage"):
        train(off_policy(Forgetful, Peak), tmp_path)


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_loss_needs_a_priority_only_for_prioritized_replay(tmp_path, prioritized):
    class Unranked(TD3):
        def critic_loss(self, batch, noise, live):
            return Loss(super().critic_loss(batch, noise, live).total)

    config = off_policy(Unranked, Peak, algorithm={"replay": {"prioritized": prioritized}})
    if prioritized:
        with pytest.raises(rl.InputError, match="Loss has no priority"):
            train(config, tmp_path)
    else:
        assert train(config, tmp_path)["policies"]["default"]["updates"] == 14


def test_setting_lr_clears_the_declared_learning_rates_and_nothing_else(tmp_path):
    class Own(TD3):
        class Settings(TD3Settings):
            baseline_lr: Annotated[Scheduled, Live()] = 0.5

    with rl.Trainer(off_policy(Own, Peak, algorithm={"actor_lr": 0.25}), out=tmp_path) as trainer:
        trainer.set(lr=0.125)
        row = trainer.train()["policies"]["default"]
    assert (row["actor_lr"], row["baseline_lr"]) == (0.125, 0.5)
