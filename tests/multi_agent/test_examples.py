"""The manual's page and the examples, run as they are written."""

import re
import runpy

import pytest
import torch
from support import PROJECT, rows, same_bits, train

import steadyrl as rl

FIVE_IN_A_ROW = PROJECT / "examples" / "five_in_a_row"
MANUAL = (PROJECT / "docs" / "multi-agent.md").read_text()
CONFIGS = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
CONFIGS += [
    (PROJECT / "examples" / f"{name}.yaml").read_text()
    for name in ("self-play-tictactoe", "self-play-connect-four", "ppo-simple-spread")
]


@pytest.mark.parametrize("text", CONFIGS, ids=range(len(CONFIGS)))
def test_each_config_trains(text, tmp_path):
    (tmp_path / "players.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    (tmp_path / "config.yaml").write_text(text)
    short = {"num_envs": 2, "collect_steps": 32, "stop.steps": 32, "numerics.compile": False}
    short |= {"algorithm.minibatch_size": 16, "algorithm.epochs": 1}
    policies = train(rl.Config(tmp_path / "config.yaml", short), tmp_path / "run")["policies"]
    assert next(iter(policies.values()))["updates"] > 0


@pytest.mark.parametrize("move", [lambda it: it.rot90(1, (1, 2)), lambda it: it.flip(1)], ids=["turned", "mirrored"])
def test_the_logits_move_with_the_board_and_the_value_stays(move):
    network = runpy.run_path(FIVE_IN_A_ROW / "network.py")["SymmetricNetwork"]((7, 7, 2))
    board = torch.randint(2, (3, 7, 7, 2), generator=torch.Generator().manual_seed(0)).float()
    before, after = network(board), network(move(board))
    torch.testing.assert_close(after["logits"].view(3, 7, 7), move(before["logits"].view(3, 7, 7)))
    torch.testing.assert_close(after["value"], before["value"])


def test_a_player_whose_rate_is_zero_keeps_its_bits_while_the_other_learns_to_win(tmp_path):
    example = runpy.run_path(FIVE_IN_A_ROW / "train.py")
    with rl.Trainer(
        rl.Config(example["CONFIG"], {"stop.steps": 150_000, "numerics.threads": 1}), out=tmp_path
    ) as trainer:
        weights, won = {name: trainer.weights(name) for name in ("black", "white")}, {}
        for learning, row in example["take_turns"](trainer, enough=0.9):
            for name, before in weights.items():
                weights[name] = trainer.weights(name)
                assert same_bits(weights[name], before) == (name != learning)
                assert (row["policies"][name]["lr"] == 0) == (name != learning)
            won[learning] = row["policies"][learning]["win_rate"]
    assert list(won) == ["white", "black"]
    assert min(won.values()) >= 0.9
    assert rows(tmp_path)[-1]["policies"]["white"]["lr"] == 0
