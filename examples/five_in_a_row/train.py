"""Black and white take turns at learning: whoever wins 95% of its games rests until the other does.

python examples/five_in_a_row/train.py runs/five-in-a-row
"""

import sys
from pathlib import Path

import steadyrl as rl

CONFIG = Path(__file__).with_name("config.yaml")


def take_turns(trainer, turns=2, enough=0.95):
    """Yields the learner's name and the report, up to the end of the last turn."""
    rate = trainer.config.algorithm.lr
    learning, resting = "white", "black"
    for _ in range(turns):
        trainer.set(lr=rate, policy=learning)
        trainer.set(lr=0.0, policy=resting)
        won = 0.0
        while won < enough:
            if trainer.done:
                return
            row = trainer.train()
            won = row["policies"][learning].get("win_rate", 0.0)
            yield learning, row
        learning, resting = resting, learning


if __name__ == "__main__":
    with rl.Trainer(CONFIG, out=sys.argv[1] if sys.argv[1:] else None) as trainer:
        for _, row in take_turns(trainer):
            players = (f"{name}: lr {it['lr']:<6g} wins {it['win_rate']:4.0%}" for name, it in row["policies"].items())
            print(f"step {row['steps']:>7,}", *players, sep="   ")
