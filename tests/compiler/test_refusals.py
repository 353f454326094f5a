"""What cannot be replayed is refused with its reason, and nothing is changed."""

import itertools

import numpy as np
import pytest
import torch

from steadyrl.compiler import NotCompilable, compile_step

CASES = {
    "item": (lambda x: x.sum().item(), "reads a tensor's value"),
    "bool": (lambda x: 1 if x.sum() > 0 else 0, "reads a tensor's value"),
    "numpy": (lambda x: x.numpy(), "reads a tensor's value"),
    "asarray": (lambda x: np.asarray(x), "reads a tensor's value"),
    "tolist": (lambda x: x.tolist(), "reads a tensor's value"),
    "tensor of tensors": (lambda x: torch.tensor([x[0], x[1]]), "reads a tensor's value"),
    "validation": (lambda x: torch.distributions.Normal(x, x, validate_args=True), "reads a tensor's value"),
    "mask": (lambda x: x[x > 0], "shape depends on the data"),
    "nonzero": (lambda x: x.nonzero(), "shape depends on the data"),
    "one_hot": (lambda x: torch.nn.functional.one_hot(x.long()), "shape depends on the data"),
    "sparse": (lambda x: x.to_sparse(), "not plain and dense"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_names_the_users_line(name):
    (function, reason), x = CASES[name], torch.zeros(3)
    with pytest.raises(NotCompilable, match=f"test_refusals.py:{function.__code__.co_firstlineno} .*{reason}"):
        compile_step(lambda: function(x.add_(1)))
    assert x.tolist() == [0, 0, 0]


def test_state_in_python_is_refused():
    x, counter, held = torch.zeros(3), itertools.count(), {"state": torch.zeros(3)}
    for step in (
        lambda: x.add_(next(counter)),
        lambda: held.update(state=held["state"] * 2),
        lambda: x.add_(torch.from_numpy(np.random.rand(3))),
        lambda: x.add_(torch.tensor(np.random.rand())),
    ):
        with pytest.raises(NotCompilable, match="two runs of the step differ"):
            compile_step(step)


def test_tensors_that_secretly_share_memory_are_refused():
    array = np.zeros(8, np.float32)
    one, other = torch.from_numpy(array[:5]), torch.from_numpy(array[3:])
    with pytest.raises(NotCompilable, match="shares memory"):
        compile_step(lambda: one.copy_(other + 1))


def test_the_steps_own_error_comes_through_with_nothing_changed():
    x = torch.zeros(3)
    with pytest.raises(RuntimeError, match="size"):
        compile_step(lambda: x.add_(1) + torch.ones(2))
    assert x.tolist() == [0, 0, 0]
