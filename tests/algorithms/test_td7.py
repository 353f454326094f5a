"""TD7, against the paper's algorithm written out in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from support import off_policy, same_bits, train
from support.probes import Chain, Peak
from torch import nn
from torch.nn.functional import elu, relu

import steadyrl as rl
from steadyrl.core.tree import nest
from steadyrl.nets.columns import fetch

MODEL = {"hidden": [16, 16], "embedding_size": 8}


def one_update_a_step(env, **algorithm):
    algorithm = {"updates_per_step": 1, "learning_starts": 16, "batch_size": 8, "target_delay": 3} | algorithm
    return off_policy("td7", env, num_envs=1, collect_steps=1, report_every=1, algorithm=algorithm, model=MODEL)


def layers_of(module):
    """The weight and the bias of each linear layer in turn. One over several inputs is put together again."""
    layers = [it for it in module.modules() if hasattr(it, "bias")]
    weights = [torch.cat([*it.weights], 1) if hasattr(it, "weights") else it.weight for it in layers]
    return copied([tensor for weight, layer in zip(weights, layers) for tensor in (weight, layer.bias)])


def copied(tensors):
    return [it.detach().clone().requires_grad_() for it in tensors]


def mlp(p, activation, *inputs):
    hidden = activation(torch.cat(inputs, 1) @ p[0].T + p[1])
    return activation(hidden @ p[2].T + p[3]) @ p[4].T + p[5]


def norm(x):
    return x / x.abs().mean(-1, keepdim=True)


def f(encoder, s):
    return norm(mlp(encoder[:6], elu, s))


def g(encoder, z, a):
    return mlp(encoder[6:], elu, z, a)


def pi(actor, encoder, s):
    return mlp(actor[2:], relu, norm(s @ actor[0].T + actor[1]), f(encoder, s)).tanh()


def q(critics, encoder, s, a):
    z, both = f(encoder, s), torch.cat([s, a], 1)
    return torch.cat(
        [mlp(p[2:], elu, norm(both @ p[0].T + p[1]), g(encoder, z, a), z) for p in (critics[:8], critics[8:])], 1
    )


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("compiled", [False, True])
def test_its_updates_are_those_of_the_paper(tmp_path, monkeypatch, compiled):
    # Rewards so small that some errors are below 1, and some values outside the bounds.
    config = one_update_a_step("Pendulum-v1", lr=0.01, adam_epsilon=1e-4, reward_scale=0.2, logit_penalty=0)
    config |= {"stop": {"steps": 27}}
    trainer = rl.Trainer(rl.Config(config, {"numerics.compile": compiled}), out=tmp_path)
    learner, seen = trainer._session.run.learners["default"], []
    ours, run_updates = learner.algorithm, learner._run_updates
    actor, critics, encoder = map(layers_of, (ours.actor, ours.critics, ours.encoder))

    def recording(stages, stack, updates):
        outputs = run_updates(stages, stack, updates)
        batch = nest({path: torch.tensor(it[0]) for path, it in fetch(stack).items()})
        seen.append((batch, torch.tensor(outputs["priority"][0])))
        return outputs

    monkeypatch.setattr(learner, "_run_updates", recording)
    trainer.run()

    slow_actor, slow_critics, fixed, slow_fixed = map(copied, (actor, critics, encoder, encoder))
    actor_adam, critic_adam, encoder_adam = (torch.optim.Adam(it, 0.01, eps=1e-4) for it in (actor, critics, encoder))
    targets, bounds, clipped = [0.0], (0.0, 0.0), []
    for number, (batch, priority) in enumerate(seen, 1):
        s, a, after = batch["obs"]["obs"], batch["action"]["continuous"], batch["next_obs"]["obs"]
        descend(encoder_adam, (g(encoder, f(encoder, s), a) - f(encoder, after).detach()).square().mean())
        with torch.no_grad():
            action = (pi(slow_actor, slow_fixed, after) + (0.2 * batch["noise"]["target"]).clamp(-0.5, 0.5)).clamp(
                -1, 1
            )
            next_q = q(slow_critics, slow_fixed, after, action).amin(1)
            y = batch["reward"] + 0.99 * next_q.clamp(*bounds)
        targets += y.tolist()
        clipped += (next_q != next_q.clamp(*bounds)).tolist()
        error = (q(critics, fixed, s, a) - y[:, None]).abs()
        descend(critic_adam, torch.where(error < 1, error.square() / 2, error).sum(1).mean())
        torch.testing.assert_close(priority, error.detach().amax(1).clamp(min=1), atol=1e-3, rtol=0)
        if number % 2 == 0:
            descend(actor_adam, -q(critics, fixed, s, pi(actor, fixed, s)).mean())
        if number % 3 == 0:
            slow_actor, slow_critics, slow_fixed, fixed = map(copied, (actor, critics, fixed, encoder))
            bounds = min(targets), max(targets)

    priorities = torch.cat([priority for _, priority in seen])
    assert len(seen) == 11
    assert set(clipped) == set((priorities > 1).tolist()) == {False, True}
    networks = ours.actor, ours.critics, ours.encoder, ours.fixed_encoder, *ours.targets.values()
    for got, wanted in zip(
        networks, (actor, critics, encoder, fixed, slow_actor, slow_critics, slow_fixed), strict=True
    ):
        torch.testing.assert_close(layers_of(got), wanted, atol=2e-4, rtol=0)
    assert ours.value_bounds.tolist() == pytest.approx(bounds, abs=1e-3)
    assert not compiled or all(program.is_native for program in learner._programs.values())


def test_transitions_are_drawn_by_their_error_but_never_less_than_at_an_error_of_1(tmp_path):
    """With values that stay at 0, each error is the reward."""
    zeros = {f"critics.{critic}.layers.4.{name}": 0 for critic in (0, 1) for name in ("weight", "bias")}
    config = one_update_a_step(Chain, lr=0, batch_size=500, learning_starts=30)
    config |= {"env_config": {"rewards": [0.01, 1, 32], "continuous": True}, "collect_steps": 3, "stop": {"steps": 36}}
    with rl.Trainer(rl.Config(config, {"model.initial_values": zeros, "algorithm.gamma": 0}), out=tmp_path) as trainer:
        learner = trainer._session.run.learners["default"]
        while not trainer.done:
            trainer.train()
        places, weights = learner._feed._sampler.draw(learner._values["replay.importance_exponent"])
        rewards = learner._feed._buffer.reward[places]
    assert np.unique(rewards, return_counts=True)[1] / 500 == pytest.approx([1 / 6, 1 / 6, 4 / 6], abs=0.03)
    assert weights == pytest.approx(1 / 500)


@pytest.mark.filterwarnings("ignore:1 update was skipped")
def test_a_skipped_update_leaves_the_value_bounds_alone(tmp_path):
    with rl.Trainer(one_update_a_step(Peak, target_delay=1), out=tmp_path) as trainer:
        learner = trainer._session.run.learners["default"]
        while learner.updates < 3:
            trainer.train()
        before = trainer.weights()
        learner.algorithm.targets["critics"][0].layers[-1].bias.fill_(torch.nan)
        trainer.train()
        assert learner.skipped_updates == 1
        assert before["value_bounds"][0] < 0
        assert all(trainer.weights()[name].equal(before[name]) for name in ("target_range", "value_bounds"))


class Normalizing(nn.Sequential):
    def __init__(self, input_size):
        super().__init__(nn.Linear(input_size, 4), nn.BatchNorm1d(4))


def test_the_fixed_copy_of_a_users_encoder_changes_only_at_a_sync(tmp_path):
    config = rl.Config(one_update_a_step("Pendulum-v1"), {"model.encoder": Normalizing})
    with rl.Trainer(config, out=tmp_path) as trainer:
        ours, moved = trainer._session.run.learners["default"].algorithm, []
        for step in range(1, 26):
            before = {name: it.clone() for name, it in ours.fixed_encoder.state_dict().items()}
            trainer.train()
            moved += [step] * (not same_bits(before, ours.fixed_encoder.state_dict()))
        assert moved == [19, 22, 25]
        assert same_bits(ours.fixed_encoder.state_dict(), ours.encoder.state_dict())


@pytest.mark.parametrize(
    ("env", "model", "message"),
    [("CartPole-v1", {}, "td7 needs continuous actions"), (Peak, {"custom": Normalizing}, "as model.encoder")],
)
def test_what_it_cannot_learn_with_is_refused(tmp_path, env, model, message):
    with pytest.raises(rl.InputError, match=message):
        train(off_policy("td7", env) | {"model": model}, tmp_path)


class Scripted(Chain):
    """Episodes of ten steps, whose returns are `returns` in turn, whatever the actions."""

    def __init__(self, returns=range(1, 9)):
        super().__init__([0] * 10, continuous=True)
        self.returns, self.ended = returns, 0

    def step(self, action):
        obs, _, terminated, *rest = super().step(action)
        reward, self.ended = self.returns[self.ended] / 10, self.ended + terminated
        return obs, reward, terminated, *rest


def checkpointing(env, collect_steps, **algorithm):
    algorithm = {"policy_checkpoints": True, "learning_starts": 20, "updates_per_step": 0.2, "lr": 0.01} | algorithm
    return rl.Config(one_update_a_step(env, **algorithm), {"collect_steps": collect_steps})


def assessments(config, out, iterations):
    """By the step: the record if a candidate has become the checkpoint, or None if one has failed."""
    found = {}
    with rl.Trainer(config, out=out) as trainer:
        ours = trainer._session.run.learners["default"].algorithm
        for _ in range(iterations):
            candidate, checkpoint = (copy.deepcopy(it.state_dict()) for it in (ours.candidate, ours.checkpoint))
            number, row = ours.candidate_number(), trainer.train()
            if ours.candidate_number() == number:
                assert same_bits(ours.candidate.state_dict(), candidate)
                assert same_bits(ours.checkpoint.state_dict(), checkpoint)
                continue
            assert same_bits(ours.candidate.actor.state_dict(), ours.actor.state_dict())
            assert same_bits(ours.candidate.encoder.state_dict(), ours.fixed_encoder.state.state_dict())
            passed = same_bits(ours.checkpoint.state_dict(), candidate)
            assert passed or same_bits(ours.checkpoint.state_dict(), checkpoint)
            found[row["steps"]] = round(row["policies"]["default"].get("checkpoint_return", -1), 3) if passed else None
    return found


def test_the_checkpoint_is_the_policy_whose_worst_episode_was_best(tmp_path):
    """The random start sets no record. From step 60, three episodes must each reach 0.9 of it."""
    returns = [900, 900, 50, 40, 100, 99, 95, 120, 91, 200, 90, 93, 94, 92]
    config = checkpointing(Scripted, 5, assessment_episodes=[[60, 1], [61, 3]], reward_scale=0.5)
    found = assessments(rl.Config(config, {"env_config.returns": returns}), tmp_path, 28)
    assert found == {30: 50, 40: None, 50: 100, 60: None, 90: 91, 110: None, 140: 92}


@pytest.mark.parametrize(("lag", "expected"), [(0, {30: 3, 40: 4, 50: 5, 60: 6}), (1, {30: 3, 50: 5})])
def test_an_episode_counts_only_for_the_candidate_that_played_it(tmp_path, lag, expected):
    config = rl.Config(checkpointing(Scripted, 5), {"policy_lag": lag})
    assert assessments(config, tmp_path, 12) == expected


def test_a_candidate_is_replaced_though_no_episode_ends(tmp_path):
    config = rl.Config(checkpointing("Pendulum-v1", 10, assessment_steps=30))
    assert assessments(config, tmp_path, 9).keys() == {30, 60, 90}


def test_the_saved_policy_is_the_checkpoint(tmp_path):
    config = rl.Config(checkpointing(Scripted, 10), {"env_config.returns": [0, 0, 1, 2, 0, 0], "stop.steps": 60})
    with rl.Trainer(config, out=tmp_path) as trainer:
        ours, s, actions = trainer._session.run.learners["default"].algorithm, torch.eye(10)[:1], []
        while not trainer.done:
            trainer.train()
            actions.append(pi(layers_of(ours.actor), layers_of(ours.fixed_encoder), s).item())
    saved = rl.load_policy(tmp_path).act(s[0].numpy())[0]
    assert [abs(saved - it) < 1e-6 for it in actions] == [False, False, True, False, False, False]


@pytest.mark.parametrize("settings", [{}, {"logit_penalty": 0}])
def test_the_default_logit_penalty_frees_a_saturated_actor(tmp_path, settings):
    config = one_update_a_step(Peak, lr=0.01, **settings) | {"stop": {"steps": 24}}
    train(rl.Config(config, {"model.initial_values": {"actor.layers.4.bias": 30}, "doctor.enabled": False}), tmp_path)
    assert (rl.load_policy(tmp_path).state_dict()["actor.layers.4.bias"].item() < 30) == (not settings)


def test_a_learning_rate_of_zero_holds_every_network_that_learns(tmp_path):
    """The value bounds and the copies still catch up."""
    with rl.Trainer(checkpointing(Peak, 10), out=tmp_path) as trainer:
        for _ in range(3):
            trainer.train()
        trainer.set(lr=0)
        before = trainer.weights()
        assert trainer.train()["policies"]["default"]["updates"] == 4
        moved = {name.partition(".")[0] for name, it in trainer.weights().items() if not it.equal(before[name])}
    assert "fixed_encoder" in moved and not moved & {"actor", "critics", "encoder"}
