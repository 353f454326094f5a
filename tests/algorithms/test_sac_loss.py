"""SAC's one loss against the papers' three, written out with torch.distributions."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.utils.flop_counter import FlopCounterMode

from steadyrl.algorithms.sac import SAC
from steadyrl.core.errors import InputError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.off_policy import SquashedGaussian

ROWS = 32


def build(actions, model=None, masked=False, **settings):
    torch.manual_seed(0)
    spaces = Spaces.of(Box(-1, 1, (4,)), actions, mask_in_info=masked)
    settings = SAC.Settings(name="sac", batch_size=ROWS, initial_alpha=0.5, **settings)
    sac = SAC(spaces, Preprocessor(spaces, ObservationSettings()), SAC.Model(**model or {"std": "state"}), settings)
    for parameter in sac.targets.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return sac


def example(sac):
    batch = {name: torch.rand(ROWS) for name in ("reward", "discount", "weight")}
    batch |= {name: {"obs": torch.randn(ROWS, 4)} for name in ("obs", "next_obs")}
    batch["action"] = {"continuous": torch.rand(ROWS, 2), "discrete": torch.zeros(ROWS, 1, dtype=torch.int64)}
    for name in ("obs", "next_obs") if sac.spaces.masked else ():
        batch[name][MASK] = torch.rand(ROWS, 3) < torch.tensor([1, 0.5, 0.5])
    live = {name: math.inf if value is None else value for name, value in sac.settings.live_settings()}
    return batch, {"policy": torch.randn(2, ROWS, 2)}, {name: torch.tensor(value) for name, value in live.items()}


def least(values):
    return torch.stack(values).amin(0)


def continuous_losses(sac, batch, noise, alpha):
    def draw(obs, normal):
        outputs = sac.actor(obs)
        gaussian = Normal(outputs["mean"], outputs["log_std"].exp())
        squash = TanhTransform(cache_size=1)
        action = squash(gaussian.loc + gaussian.scale * normal)
        return action, TransformedDistribution(gaussian, squash).log_prob(action).sum(-1), gaussian.loc

    action, log_prob, mean = draw(batch["obs"], noise["policy"][0])
    next_action, next_log_prob, _ = draw(batch["next_obs"], noise["policy"][1])
    next_value = least(sac.targets["critics"](batch["next_obs"], next_action))[:, 0] - alpha * next_log_prob
    actor = (alpha * log_prob - least(sac.critics(batch["obs"], action))[:, 0]).mean()
    actor += sac.settings.logit_penalty * mean.square().mean()
    target = -2 if sac.settings.target_entropy is None else sac.settings.target_entropy
    taken = [q[:, 0] for q in sac.critics(batch["obs"], batch["action"]["continuous"])]
    return taken, next_value, actor, -log_prob.mean() - target


def discrete_losses(sac, batch, noise, alpha):
    def soft_values(obs, critics):
        values, spare_entropy = [], []
        legal_actions = obs.get(MASK, torch.ones(ROWS, 3, dtype=torch.bool))
        for logits, q, legal in zip(sac.actor(obs)["logits"], least(critics(obs)), legal_actions):
            policy = Categorical(logits=logits[legal])
            values.append(policy.probs @ q[legal] + alpha * policy.entropy())
            spare_entropy.append(policy.entropy() - share * math.log(legal.sum()))
        return torch.stack(values), torch.stack(spare_entropy).mean()

    given = sac.settings.target_entropy
    share = sac.settings.target_entropy_share if given is None else given / math.log(3)
    value, spare_entropy = soft_values(batch["obs"], sac.critics)
    next_value, _ = soft_values(batch["next_obs"], sac.targets["critics"])
    return [q[:, 0] for q in sac.critics(batch["obs"])], next_value, -value.mean(), spare_entropy


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (Box(-0.1, 0.1, (2,)), {}),
        (Box(-1, 1, (2,)), {"twin_critics": False, "target_entropy": -5, "logit_penalty": 3}),
        (Box(-1, 1, (2,)), {"alpha": 0.2, "model": {"std": "free", "critic_hidden": [8], "critic_activation": "elu"}}),
        (Discrete(3), {}),
        (Discrete(3), {"masked": True, "target_entropy_share": 0.9}),
        (Discrete(3), {"masked": True, "target_entropy": 0.4}),
    ],
)
def test_each_network_gets_the_gradient_of_its_own_loss_alone(actions, options):
    sac = build(actions, **options)
    batch, noise, live = example(sac)
    losses = continuous_losses if sac.spaces.continuous else discrete_losses
    taken, next_value, actor_loss, spare_entropy = losses(sac, batch, noise, options.get("alpha", 0.5))
    errors = torch.stack(taken) - (batch["reward"] + batch["discount"] * next_value).detach()
    expected = {
        "critic_lr": (0.5 * batch["weight"] * errors**2).sum(),
        "actor_lr": actor_loss,
        "alpha_lr": sac.log_alpha * spare_entropy.detach() * ("alpha" not in options),
    }
    loss = sac.loss(batch, noise, live)
    for rate, group in sac.parameter_groups().items():
        gradients = (torch.autograd.grad(total, group, retain_graph=True) for total in (loss.total, expected[rate]))
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(loss.priority, errors.abs().mean(0))


def test_an_update_multiplies_no_matrices_that_it_does_not_need():
    sac = build(Box(-1, 1, (2,)), {"hidden": [512, 512]})
    with FlopCounterMode(display=False) as counter:
        sac.loss(*example(sac)).total.backward()
    # The actor has 2 passes and 2 gradients. Each critic has 3 passes, 2 gradients for inputs and 1 for weights.
    assert round(counter.get_total_flops() / (2 * ROWS * 512 * 512)) == 4 + 2 * 6


def test_an_ended_episode_with_no_legal_action_leaves_the_gradient_finite():
    sac = build(Discrete(3), masked=True)
    batch, noise, live = example(sac)
    batch["next_obs"][MASK][:] = False
    sac.loss(batch, noise, live).total.backward()
    assert all(parameter.grad.isfinite().all() for group in sac.parameter_groups().values() for parameter in group)


def test_the_density_is_right_where_the_squash_is_flat():
    _, log_prob = SquashedGaussian(torch.tensor([[100.0], [-100.0]]), torch.tensor([-50.0])).sample_with_log_prob(
        torch.ones(2, 1)
    )
    assert log_prob.tolist() == pytest.approx([-0.5 + 50 - 0.5 * math.log(2 * math.pi) + 200 - math.log(4)] * 2)


def test_random_actions_fill_the_bounds_evenly():
    sac = build(Box(-1, 1, (1,)))
    noise = {"explore": torch.rand(4000, 2), "policy": torch.zeros(4000, 1)}
    features = {"obs": torch.zeros(4000, 4)}
    best = sac.act(features, {}, None, {}).action["continuous"]
    actions = sac.act(features, {}, noise, {"epsilon": torch.full((4000,), 0.75)}).action["continuous"]
    counts, _ = np.histogram(actions[actions != best].detach(), 4, (-1, 1))
    assert counts == pytest.approx([750] * 4, rel=0.1)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (Tuple([Discrete(4), Tuple([Box(-1, 1), Box(-1, 1)])]), "algorithm.name to ppo"),
        (MultiDiscrete([2, 3]), "algorithm.name to ppo"),
        (Box(-np.inf, np.inf), "finite low and high"),
        (Box(0, np.inf), "finite low and high"),
    ],
)
def test_actions_that_it_cannot_give_are_refused_with_a_remedy(actions, message):
    with pytest.raises(InputError, match=message):
        build(actions)
