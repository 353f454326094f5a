"""Work that is dropped was not needed, and work that only looks the same is kept."""

import torch
from compiler.twins import assert_matches_eager

from steadyrl.compiler.graph import Loop, Product, Reduction
from steadyrl.compiler.lower import lower
from steadyrl.compiler.record import record
from steadyrl.compiler.schedule import schedule


def scheduled(step):
    return schedule(lower(record(step).calls))


def test_a_norm_of_joined_products_stores_nothing_but_the_products():
    a, b, out = torch.ones(32, 32), torch.ones(32, 32), torch.zeros(())
    nodes = scheduled(lambda: out.copy_(torch.cat([(a @ b).flatten(), (b @ a).flatten()]).square().sum()))
    assert [type(node) for node in nodes] == [Product, Product, Reduction, Loop]


def test_a_repeated_product_is_made_once_and_activated_in_place():
    a, out = torch.ones(32, 32), torch.zeros(32)
    product, loop, *rest = scheduled(lambda: out.copy_(((a @ a).relu() + (a @ a).tanh()).sum(0)))
    assert loop.writes[0].buffer is product.out.buffer
    assert not any(isinstance(node, Product) for node in rest)


def test_a_value_that_changes_meanwhile_is_not_shared():
    given = torch.randn(32, 32)

    def function():
        x = given + 1
        before, twin, copy = x @ x, x @ x, x.clone()
        x[3] = 0
        twin[5] = 1
        kept = before.clone()
        joined = torch.cat([before, kept.exp()])
        joined[0] = 2
        overwritten = given @ given
        first, second = overwritten * 2, overwritten + 1
        squares = x.square()
        folded = given + 2
        torch.sum(folded.square(), 1, out=folded[:, 0])
        results = folded, x @ x, before, twin, copy, kept, joined, first @ second, squares.sum(), squares
        return {str(n): result for n, result in enumerate(results)}

    assert_matches_eager(function, rtol=1e-3, atol=1e-2)
