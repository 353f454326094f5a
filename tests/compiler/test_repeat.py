"""Many runs of a program in one call, against a loop in NumPy."""

import numpy as np
import pytest

from steadyrl.nets.columns import Rows, batch_at
from steadyrl.nets.program import Program

WAYS = {"native": (True, "cpu"), "eager": (False, "cpu"), "device": (False, "cpu:0")}


def accumulate(inputs):
    total = inputs["total"] + inputs["rows"].sum(1) * inputs["scale"]
    return {"next": total, "sum": total.sum(), "full": total.sum() > inputs["limit"]}


def started(way, batches, limit):
    compiled, device = WAYS[way]
    example = batch_at(batches, 0) | {"total": np.zeros(4), "limit": np.array(limit)}
    program = Program(accumulate, example, compiled=compiled, device=device)
    program(example)
    assert program.is_native == compiled
    return program


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("gathered", "until"), [(True, "full"), (True, None), (False, None)])
def test_runs_gather_their_rows_carry_state_and_stop(way, width, gathered, until):
    generator = np.random.default_rng(0)
    column, places = (
        generator.integers(1, 9, (50, 2 * width)).astype(float)[:, ::2],
        generator.integers(50, size=(9, 4)),
    )
    batches = {"rows": Rows(column, places) if gathered else column[places], "scale": np.arange(9.0)}
    totals = np.cumsum(column[places].sum(2)[2:] * batches["scale"][2:, None], 0)
    program, count = started(way, batches, totals[3].sum() - 0.5), 4 if until else 7

    outputs = program.repeat(batches, range(2, 9), {"total": "next"}, until)

    assert outputs.keys() == {"sum", "full"}
    assert outputs["sum"].tolist() == totals.sum(1)[:count].tolist()
    assert program.inputs["total"].tolist() == program.outputs["next"].tolist() == totals[count - 1].tolist()


def test_arrays_that_c_would_overrun_are_refused():
    batches = {"rows": np.ones((3, 4, 2)), "scale": np.ones(3)}
    program = started("native", batches, 0.0)
    for runs, wrong in (range(4), {}), (range(3), {"rows": np.ones((3, 4, 1))}):
        with pytest.raises(ValueError, match="rows has the shape"):
            program.repeat(batches | wrong, runs)
    with pytest.raises(ValueError, match="cannot be carried"):
        program.repeat(batches, range(3), {"total": "sum"})
