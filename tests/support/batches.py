from steadyrl.nets.columns import fetch


def unstacked(stacks):
    """A feed's batches, one by one and as arrays."""
    return [dict(zip(stack, batch)) for stack in map(fetch, stacks) for batch in zip(*stack.values())]
