import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from support import off_policy, train
from support.probes import Chain, one_hot
from torch import nn

import steadyrl as rl
from steadyrl.algorithms.iqn import IQN
from steadyrl.core.errors import InputError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.streams import draw_noise
from steadyrl.nets.observations import ObservationSettings, Preprocessor

COUNT = 5
CENTRES = (np.arange(COUNT) + 0.5) / COUNT


def build(**settings):
    """With outputs of about 1, and a target network that is unlike the online one."""
    torch.manual_seed(0)
    spaces = Spaces.of(gym.Box(-1, 1, (2,)), gym.Discrete(3))
    settings = IQN.Settings(name="iqn", quantiles=COUNT, **settings)
    iqn = IQN(spaces, Preprocessor(spaces, ObservationSettings()), IQN.Model(hidden=[6]), settings)
    for parameter in iqn.parameters():
        nn.init.normal_(parameter, std=0.4)
    return iqn


def drawn(spec, *rows):
    return {name: torch.from_numpy(it) for name, it in draw_noise(spec, np.random.default_rng(0), rows).items()}


def plain_quantiles(network, obs, fractions):
    """The paper's network with a dueling head, for one observation and one fraction at a time: [action, quantile]."""
    body, head = network.body.dense[0], network.streams[0].output
    columns = []
    for fraction in fractions:
        embedded = network.embedding(torch.tensor([np.cos(np.pi * i * fraction) for i in range(1, 65)]).float())
        *advantages, value = head(body(obs).tanh() * embedded.relu())
        columns.append(value + torch.stack(advantages) - sum(advantages) / 3)
    return torch.stack(columns, 1)


@pytest.mark.parametrize(("double", "threshold"), [(True, 1.0), (False, 0.3)])
def test_the_loss_its_gradient_and_the_priorities_are_those_of_a_plain_loop(double, threshold):
    iqn, rows = build(double=double, huber_threshold=threshold), 8
    obs, after, reward, weight = torch.randn(rows, 2), torch.randn(rows, 2), torch.randn(rows), torch.rand(rows)
    action, discount = torch.randint(3, (rows, 1)), torch.tensor([0.9, 0.5, 0.0, 0.9] * 2)
    legal = torch.arange(3) != torch.arange(rows)[:, None] % 4
    noise = drawn(iqn.learning_noise)
    batch = {"obs": {"obs": obs}, "next_obs": {"obs": after, MASK: legal}, "action": {"discrete": action}}
    loss = iqn.loss(batch | {"reward": reward, "discount": discount, "weight": weight}, noise, {})

    fractions = {name: (np.arange(COUNT) + it.numpy()) / COUNT for name, it in noise.items()}
    total, priorities = 0, []
    for row in range(rows):
        future = plain_quantiles(iqn.targets["model"], after[row], fractions["target"])
        chooser = plain_quantiles(iqn.model, after[row], fractions["choice"]) if double else future
        best = max((it for it in range(3) if legal[row, it]), key=lambda it: chooser[it].mean())
        returns = reward[row] + discount[row] * future[best]
        taken = plain_quantiles(iqn.model, obs[row], fractions["online"])[action[row, 0]]
        priorities.append(abs(returns.mean() - taken.mean()).item())
        for fraction, quantile in zip(fractions["online"].tolist(), taken):
            for error in returns - quantile:
                huber = error**2 / 2 if abs(error) <= threshold else threshold * (abs(error) - threshold / 2)
                total += weight[row] * abs(fraction - bool(error < 0)) * huber / threshold / COUNT

    assert loss.total.item() == pytest.approx(total.item(), 1e-4)
    assert loss.priority.tolist() == pytest.approx(priorities, abs=1e-4)
    ours, plain = (torch.autograd.grad(it, list(iqn.model.parameters())) for it in (loss.total, total))
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-3)


def test_munchausens_target_is_that_of_the_paper():
    iqn, rows, alpha, tau = build(munchausen=0.9, munchausen_temperature=0.5, double=False), 8, 0.9, 0.5
    obs, after, reward = 3 * torch.randn(rows, 2), torch.randn(rows, 2), torch.randn(rows)
    action, legal = torch.arange(rows)[:, None] % 3, torch.arange(3) != (torch.arange(rows)[:, None] + 1) % 3
    batch = {"obs": {"obs": obs, MASK: legal}, "next_obs": {"obs": after, MASK: legal}, "action": {"discrete": action}}
    noise = drawn(iqn.learning_noise)
    loss = iqn.loss(batch | {"reward": reward, "discount": torch.full((rows,), 0.9), "weight": reward}, noise, {})

    fractions = {name: (np.arange(COUNT) + it.numpy()) / COUNT for name, it in noise.items()}
    errors, bonuses = [], []
    for row in range(rows):
        q = plain_quantiles(iqn.model, obs[row], fractions["online"]).mean(1).detach()
        later = plain_quantiles(iqn.targets["model"], after[row], fractions["target"]).mean(1).detach()
        soft_value, soft_later = (tau * np.log(np.exp(it[legal[row]].numpy() / tau).sum()) for it in (q, later))
        bonuses.append(max(q[action[row, 0]].item() - soft_value, -1))
        errors.append(abs(reward[row] + alpha * bonuses[-1] + 0.9 * soft_later - q[action[row, 0]]).item())
    assert min(bonuses) == -1 < max(bonuses) < 0
    assert loss.priority.tolist() == pytest.approx(errors, abs=1e-4)


def test_acting_draws_fractions_for_each_env_and_spaces_them_evenly_without_noise():
    iqn, obs = build(), torch.tensor([0.3, -0.8])
    features, noise = {"obs": obs.expand(20, 2)}, drawn(iqn.acting_noise, 20)
    fractions = (np.arange(COUNT) + noise["online"].numpy()) / COUNT
    with torch.no_grad():  # a tie on average, so that the fractions decide
        iqn.model.streams[0].output.bias[:3] -= plain_quantiles(iqn.model, obs, fractions.flatten()).mean(1)
    chosen = iqn.act(features, {}, noise, {"epsilon": torch.zeros(20)}).action["discrete"].flatten().tolist()
    each = [plain_quantiles(iqn.model, obs, it) for it in fractions]
    assert chosen == [it.mean(1).argmax() for it in each] and len(set(chosen)) > 1
    values = plain_quantiles(iqn.model, obs, CENTRES).mean(1)
    assert (iqn.act(features, {}, None, {}).action["discrete"] == values.argmax()).all()
    assert iqn.value(features, {}).tolist() == pytest.approx([values.max().item()] * 20, abs=1e-4)


class Lottery(Chain):
    """Pays 1, and then 4u for the first action or 3u² for the second, where u is a uniform draw from 0 to 1."""

    def __init__(self):
        super().__init__(rewards=(1, 0))

    def step(self, action):
        obs, reward, ended, truncated, info = super().step(action)
        draw = self.np_random.random()
        return obs, (4 * draw, 3 * draw**2)[action] if ended else reward, ended, truncated, info


class Lines(nn.Module):
    """A quantile function that is a straight line."""

    def __init__(self, input_size, action_size):
        super().__init__()
        self.start, self.slope = nn.Linear(input_size, action_size), nn.Linear(input_size, action_size)

    def forward(self, obs, fractions):
        return (self.start(obs)[:, :, None] + self.slope(obs)[:, :, None] * fractions[:, None]).flatten(1)


def learnt_quantiles(folder, model, **settings):
    """[state, action, quantile], at a discount factor of 0.5."""
    algorithm = {"quantiles": COUNT, "huber_threshold": 0.01, "gamma": 0.5, "n_step": 1, "epsilon": 1}
    algorithm |= {"batch_size": 128, "updates_per_step": 0.12}
    algorithm |= {"learning_starts": 1000, "target_sync_every": 0, "replay": {"capacity": 5000}, **settings}
    pace = {"num_envs": 50, "collect_steps": 500, "report_every": 5000, "stop": {"steps": 5000}}
    config = off_policy("iqn", Lottery, algorithm=algorithm, observations={"normalize": False}, **pace)
    train(config | {"model": model}, folder)
    policy = rl.load_policy(folder)
    assert policy.act(one_hot(1, 2)) == 0
    return policy._actor.algorithm.model({"obs": torch.eye(2)}).detach().numpy()


def test_the_learnt_quantiles_are_those_of_the_return(tmp_path):
    first, last = learnt_quantiles(tmp_path, {"hidden": [16]}, lr=[[2000, 0.01], [5000, 0.0005]])
    assert last[0] == pytest.approx(4 * CENTRES, abs=0.4)
    assert last[1] == pytest.approx(3 * CENTRES**2, abs=0.4)
    assert first == pytest.approx(np.stack([1 + 0.5 * 4 * CENTRES] * 2), abs=0.4)


def test_a_users_model_is_given_the_fractions(tmp_path):
    _, last = learnt_quantiles(tmp_path, {"custom": Lines}, dueling=False, lr=[[3500, 0.1], [5000, 0.001]])
    assert last[0] == pytest.approx(4 * CENTRES, abs=0.4)


def test_a_users_model_cannot_be_dueling(tmp_path):
    with pytest.raises(InputError, match=r"Set algorithm\.dueling to false"):
        train(off_policy("iqn", Lottery) | {"model": {"custom": Lines}}, tmp_path)
