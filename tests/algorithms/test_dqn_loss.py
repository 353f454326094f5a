import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

from steadyrl.algorithms.dqn import DQN, ApeX
from steadyrl.core.errors import InputError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.streams import draw_noise
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.q_network import NoisyLinear


def build(kind=DQN, action=None, model=None, **settings):
    torch.manual_seed(0)
    spaces = Spaces.of(gym.Box(-1, 1, (2,)), action or gym.Discrete(3))
    observations = Preprocessor(spaces, ObservationSettings())
    settings = kind.Settings(**{"name": "dqn", "dueling": False, **settings})
    return kind(spaces, observations, kind.Model(**{"hidden": [], **(model or {})}), settings)


def fix(network, outputs):
    """Makes a network give `outputs` for every observation."""
    layer = network.streams[0].output
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.tensor(outputs).flatten())


def features(rows, mask=None):
    return {"obs": torch.ones(rows, 2)} | ({MASK: torch.tensor([mask] * rows).bool()} if mask else {})


def loss_of(dqn, *, reward=0.0, discount=0.5, next_mask=None, weight=1.0):
    batch = {"obs": features(1), "next_obs": features(1, next_mask), "action": {"discrete": torch.tensor([[0]])}}
    numbers = {"reward": reward, "discount": discount, "weight": weight}
    return dqn.loss(batch | {name: torch.tensor([number]) for name, number in numbers.items()}, {}, {})


def noise_for(dqn, rows):
    noise = draw_noise(dqn.acting_noise, np.random.default_rng(0), (rows,))
    return {name: torch.from_numpy(array) for name, array in noise.items()}


@pytest.mark.parametrize(
    ("double", "mask", "target"),
    [(False, None, 4.5), (False, [0, 1, 1], 1), (True, None, 0.5), (True, [1, 0, 1], 1)],
)
def test_the_target_is_the_best_legal_action_as_the_chooser_sees_it(double, mask, target):
    dqn = build(double=double)
    fix(dqn.model, [0.0, 5, 3])
    fix(dqn.targets["model"], [9.0, 1, 2])
    assert loss_of(dqn, next_mask=mask).priority.item() == target


@pytest.mark.parametrize(("loss", "total"), [("huber", 2.5 / 4), ("squared", 9 / 4)])
def test_the_loss_is_weighted_and_the_priority_is_not(loss, total):
    dqn = build(loss=loss)
    fix(dqn.model, [1.0, 0, 0])
    result = loss_of(dqn, reward=4.0, discount=0.0, weight=0.25)
    assert (result.total.item(), result.priority.item()) == (total, 3)
    assert result.statistics == {"q_mean": 1, "q_max": 1, "td_error": 3}


def test_dueling_centres_the_advantages_on_the_value():
    dqn = build(dueling=True)
    fix(dqn.model, [1.0, 2, 6, 10])
    assert dqn.model(features(1)).flatten().tolist() == [8, 9, 13]


@pytest.mark.parametrize(("reward", "discount"), [(2.0, 0.0), (0.0, 1.0), (0.3, 0.9), (50.0, 0.9), (-7.0, 0.5)])
def test_the_distributional_loss_is_the_cross_entropy_to_the_projected_target(reward, discount):
    dqn = build(distributional=True, atoms=11, double=False)
    online, future = torch.randn(2, 3, 11).double()
    fix(dqn.model, online.tolist())
    fix(dqn.targets["model"], future.tolist())
    atoms = torch.linspace(-10, 10, 11).double()
    chances = future.softmax(-1)[(future.softmax(-1) @ atoms).argmax()]
    landing = (reward + discount * atoms).clamp(-10, 10)
    wanted = (1 - (landing[None] - atoms[:, None]).abs() / 2).clamp(min=0) @ chances
    assert wanted.sum() == pytest.approx(1)
    result = loss_of(dqn, reward=reward, discount=discount)
    entropy = float(-wanted @ online[0].log_softmax(-1))
    assert result.total.item() == result.priority.item() == pytest.approx(entropy, 1e-5)


def test_a_noisy_layer_is_a_linear_one_with_factorised_noise_in_its_weights():
    layer, inputs, factors = NoisyLinear(4, 3, 0.5), torch.randn(5, 4), torch.randn(7)
    weight = layer.weight + layer.weight_spread * torch.outer(factors[4:], factors[:4])
    torch.testing.assert_close(layer(inputs, factors), inputs @ weight.T + layer.bias + layer.bias_spread * factors[4:])
    assert (layer.weight_spread == 0.25).all()


def test_noisy_layers_explore_in_each_env_apart_and_rest_without_noise():
    dqn = build(noisy=True, dueling=True, model={"head_hidden": [8]})
    explored = dqn.act(features(200), {}, noise_for(dqn, 200), {"epsilon": torch.zeros(200)}).action["discrete"]
    assert len(explored.unique()) == 3
    assert len(dqn.act(features(200), {}, None, {}).action["discrete"].unique()) == 1


def test_exploration_is_even_over_the_legal_actions():
    dqn, rows = build(), 4000
    fix(dqn.model, [9.0, 1, 2])
    decision = dqn.act(features(rows, [0, 1, 1]), {}, noise_for(dqn, rows), {"epsilon": torch.full((rows,), 0.5)})
    counts = decision.action["discrete"].flatten().bincount()
    assert counts[0] == 0 and counts[1] / rows == pytest.approx(0.25, abs=0.02)
    assert dqn.value(features(1, [0, 1, 1]), {}).item() == 2


def test_apex_gives_each_env_its_own_epsilon_once_learning_starts():
    apex = build(ApeX, learning_starts=10)
    live = dict(apex.settings.live_settings())
    assert apex.acting_settings(live, 9, 3)["epsilon"].tolist() == [1, 1, 1]
    assert apex.acting_settings(live, 10, 8)["epsilon"] == pytest.approx(0.4 ** np.arange(1, 9))
    assert apex.acting_settings(live, 10, 1)["epsilon"] == pytest.approx([0.4**4.5])
    assert [apex.scored_envs(count) for count in (1, 9, 16)] == [range(1), range(6, 9), range(10, 16)]


@pytest.mark.parametrize(("action", "able"), [(gym.Box(-1, 1, (1,)), "ppo or sac"), (gym.MultiDiscrete([2, 2]), "ppo")])
def test_other_action_spaces_are_refused_with_an_algorithm_that_takes_them(action, able):
    with pytest.raises(InputError, match=f"Set algorithm.name to {able}\\.$"):
        build(action=action)
