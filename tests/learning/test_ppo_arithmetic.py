"""The pieces of the update, each against a plain computation or a worked figure."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import unstacked
from support.rollouts import STRETCHES, rollout_of

from steadyrl.buffers.epochs import Epochs
from steadyrl.learning.optimizers import Adam
from steadyrl.nets.algorithm import AlgorithmSettings, FeedContext
from steadyrl.nets.distributions import Categorical, Gaussian, MultiCategorical, bounded, masked
from steadyrl.nets.memory import Recurrent
from steadyrl.nets.observations import Normalizer
from steadyrl.nets.weights import ParameterGroup


@settings(derandomize=True, max_examples=60, deadline=None)
@given(STRETCHES, st.sampled_from([1, 4]))
def test_an_epoch_weighs_every_transition_once_and_nothing_else(stretches, length):
    class Numbered(Epochs):
        def prepare(self, rollout, live):
            return {"row": np.arange(len(rollout.acted))}

    rollout = rollout_of(*stretches)
    feed = Numbered(FeedContext(np.random.default_rng(0), 1, 1, None), 8, length)
    batches = unstacked(feed.batches(rollout, range(1), {"epochs": 1}))
    assert all(len(batch["row"]) == 8 and batch["weight"].sum() == pytest.approx(1) for batch in batches)
    weighed = [row for batch in batches for row in batch["row"][batch["weight"] > 0]]
    assert sorted(weighed) == np.flatnonzero(rollout.acted).tolist()


@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_the_optimiser_moves_weights_as_torchs_does(name, reference):
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 50)) for _ in range(2))
    optimizer = Adam(ParameterGroup([ours]), AlgorithmSettings(name="any", optimizer=name))
    plain = reference([theirs], lr=0.01, eps=1e-5, weight_decay=0.1)
    for _ in range(30):
        theirs.grad = torch.randn(50, generator=generator)
        with torch.no_grad():
            optimizer.step(theirs.grad, torch.tensor(0.01), torch.tensor(0.1), torch.tensor(True))
            optimizer.step(torch.zeros(50), torch.tensor(0.01), torch.tensor(0.1), torch.tensor(False))
        plain.step()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_the_normaliser_matches_the_worked_figures_and_refuses_what_is_not_finite():
    normalizer = Normalizer(())
    for values in ([1, 2, 3], [np.nan], [10, 20], [1e300], [np.inf, 1]):
        normalizer.update(np.array(values, float))
    assert (normalizer.count, normalizer.exact_mean, normalizer.squares) == (
        5,
        pytest.approx(7.2),
        pytest.approx(254.8),
    )


def test_a_masked_choice_has_no_probability_and_no_nan():
    logits = torch.tensor([[1.0, 2.0, 5.0]], requires_grad=True)
    choice = Categorical(masked(logits, torch.tensor([[True, True, False]])))
    choice.entropy().sum().backward()
    assert choice.log_probabilities.exp()[0].tolist() == pytest.approx([0.269, 0.731, 0], abs=1e-3)
    assert choice.entropy().item() == pytest.approx(0.5822, abs=1e-4)
    assert logits.grad.isfinite().all()


def test_distributions_agree_with_torchs():
    first, second, point = torch.randn(3, 6, 5, generator=torch.Generator().manual_seed(0))
    normal = torch.distributions.Normal(first, second.exp())
    torch.testing.assert_close(Gaussian(first, second).log_prob(point), normal.log_prob(point).sum(-1))
    torch.testing.assert_close(Gaussian(first, second).entropy(), normal.entropy().sum(-1))
    parts = [torch.distributions.Categorical(logits=logits) for logits in first.split([2, 3], -1)]
    action = torch.tensor([[1, 2]] * 6)
    expected = parts[0].log_prob(action[:, 0]) + parts[1].log_prob(action[:, 1])
    torch.testing.assert_close(MultiCategorical(first, [2, 3]).log_prob(action), expected)


@pytest.mark.parametrize(("push", "expected"), [(1.0, [0, 1, 1]), (-1.0, [-1, -1, 0])])
def test_a_bound_passes_the_gradient_that_leads_back_inside(push, expected):
    values = torch.tensor([-9.0, 0.0, 9.0], requires_grad=True)
    (push * bounded(values, -1, 1)).sum().backward()
    assert values.grad.tolist() == expected


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_recurrent_layers_agree_with_torchs_and_restart_where_told(kind):
    torch.manual_seed(0)
    ours, theirs = Recurrent(kind, 3, 4), (torch.nn.LSTM if kind == "lstm" else torch.nn.GRU)(3, 4)
    for name, layer in (("ih", ours.from_input), ("hh", ours.from_state)):
        layer.load_state_dict({part: theirs.state_dict()[f"{part}_{name}_l0"] for part in ("weight", "bias")})
    inputs, continues = torch.randn(6, 3), torch.tensor([False, True, True, True, False, True])
    outputs = ours.unroll(inputs, torch.zeros(6, ours.state_size), continues, 6)
    torch.testing.assert_close(outputs, torch.cat([theirs(inputs[:4])[0], theirs(inputs[4:])[0]]))
