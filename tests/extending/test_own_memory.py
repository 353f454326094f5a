"""A memory that the user writes."""

import pytest
import torch
from support import PROJECT, events, small
from support.probes import RememberTheBit
from torch import nn

import steadyrl as rl

ATTENTION = {"memory": f"{PROJECT}/examples/attention.py:Attention", "memory_config": {"width": 8, "span": 3}}


def test_acting_and_unrolling_give_what_the_module_gives_turn_by_turn():
    memory = rl.Config(small(RememberTheBit, model=ATTENTION)).model.build_memory(3)
    inputs, continues = torch.randn(6, 3), torch.tensor([False, True, True, True, False, True])
    expected, acted, stored = [], [], []
    for now, goes_on in zip(inputs[:, None], continues):
        if not goes_on:
            own, state = {"turns": torch.zeros(1, 3, 8), "is_filled": torch.zeros(1, 3)}, torch.zeros(1, 43)
        stored.append(state)
        (output, own), (ours, state) = memory.network(now, own), memory(now, state)
        expected.append(output)
        acted.append(ours)
    unrolled = memory.unroll(inputs, torch.cat(stored).detach(), continues, 6)
    torch.testing.assert_close([torch.cat(acted), unrolled], [torch.cat(expected)] * 2)
    weights = list(memory.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), weights) for it in (unrolled, torch.cat(expected))))


class Notes(nn.Module):
    """Its layer reaches the output only in later turns, and it writes to its memory in place."""

    def __init__(self, input_size, spec=None, returns=None):
        super().__init__()
        self.memory_spec, self.write, self.returns = spec or {"sum": 3}, nn.Linear(input_size, 3), returns
        nn.init.constant_(self.write.bias, 0.25)

    def forward(self, inputs, memory):
        output = torch.cat([inputs, memory["sum"]], -1)
        memory["sum"] += self.write(inputs)
        mistakes = {
            "only the output": output,
            "another shape": (output, {"sum": output}),
            "mixed rows": (output - output.mean(0), memory),
        }
        return mistakes.get(self.returns, (output, memory))


def test_its_first_weights_are_kept_and_a_layer_that_only_writes_is_not_taken_for_dead(tmp_path):
    with rl.Trainer(small(RememberTheBit, model={"memory": Notes}), out=tmp_path) as trainer:
        assert trainer.weights()["model.recurrent.network.write.bias"].tolist() == [0.25] * 3
        trainer.run()
    assert trainer.weights()["model.recurrent.network.write.bias"].tolist() != [0.25] * 3
    assert [event for event in events(tmp_path) if "write" in str(event)] == []


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"memory": "rnn"}, "must be lstm, gru, or a module of your own"),
        ({"memory": "gru", "memory_config": {"a": 1}}, "no effect, since model.memory is built in"),
        ({"memory": Notes, "memory_size": 8}, "no effect, since your own memory takes model.memory_config"),
        ({"memory": nn.Identity}, "has no memory_spec"),
        ({"memory": Notes, "memory_config": {"width": 3}}, "It is given model.memory_config"),
        ({"memory": Notes, "memory_config": {"spec": {"sum": -3}}}, "Give the shape of each tensor"),
        ({"memory": Notes, "memory_config": {"spec": {"sum": 4}}}, r"fails in forward\(inputs, memory\)"),
        ({"memory": Notes, "memory_config": {"returns": "only the output"}}, "the next memory, a dict of sum"),
        ({"memory": Notes, "memory_config": {"returns": "another shape"}}, r"gives sum of shape \[7, 19\]"),
        ({"memory": Notes, "memory_config": {"returns": "mixed rows"}}, "mixes the rows"),
    ],
)
def test_a_mistake_is_explained(model, said, tmp_path):
    with pytest.raises(rl.InputError, match=said):
        rl.Trainer(small(RememberTheBit, model=model), out=tmp_path)
