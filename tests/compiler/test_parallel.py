"""Independent parts of a small step run on threads of their own, with the bits of one thread."""

import pytest
import torch
from compiler.twins import compiled_results, same_bits
from torch import nn

from steadyrl.compiler import build, compile_step, program
from steadyrl.compiler.graph import Product, TaskGraph
from steadyrl.compiler.lower import lower
from steadyrl.compiler.parallel import parallelize
from steadyrl.compiler.record import record
from steadyrl.compiler.schedule import schedule


def planned(step, threads):
    return parallelize(schedule(lower(record(step).calls)), threads)


def actor_and_critic():
    torch.manual_seed(0)
    actor, critic = (
        nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1)
    )
    x, action = torch.randn(256, 4), torch.randint(2, (256, 1))

    def function():
        loss = (actor(x).gather(1, action) + critic(x).square()).mean()
        gradients = torch.autograd.grad(loss, [*actor.parameters(), *critic.parameters()])
        vector = torch.cat([it.flatten() for it in gradients])
        return {"loss": loss, "step": (vector / vector.norm()).tanh()}

    return function, action


def as_step(function):
    places = {name: torch.zeros_like(value) for name, value in function().items()}
    return lambda: [places[name].copy_(value.detach()) for name, value in function().items()]


def test_each_thread_gets_half_of_the_large_products():
    (graph,) = planned(as_step(actor_and_critic()[0]), 2)
    products = [task for task in graph.tasks if isinstance(task.node, Product)]
    large = [task.thread for task in products if all(min(view.shape[1:]) >= 64 for view in task.node.reads)]
    assert sorted(large) == [0, 0, 0, 1, 1, 1]


def test_a_single_large_product_is_cut_instead():
    x, out = torch.ones(256, 256), torch.zeros(256, 256)
    assert not any(isinstance(node, TaskGraph) for node in planned(lambda: out.copy_(x @ x), 2))


@pytest.mark.parametrize(("threads", "has_openmp"), [(2, True), (3, True), (2, False)])
def test_the_bits_are_those_of_one_thread(threads, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(program, "build", lambda sources, _: build.build(sources, 1))
    function, _ = actor_and_critic()
    one = compiled_results(function)
    torch.testing.assert_close(one, function())
    assert isinstance(planned(as_step(function), threads)[0], TaskGraph)
    several = compiled_results(function, threads)
    assert all(same_bits(one[name], several[name]) for name in one)


def test_an_index_out_of_range_stops_every_thread():
    function, action = actor_and_critic()
    compiled = compile_step(as_step(function), threads=2)
    action[200] = 2
    with pytest.raises(IndexError):
        compiled()
    action[200] = 1
    compiled()
