"""Recurrent replay, against whole episodes in lists and torch's own GRU cell."""

from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from support.batches import unstacked
from torch import nn

from steadyrl.algorithms.dqn import DQN
from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.experience import Rollout
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import nest
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.observations import HISTORY, TARGET_HISTORY, ObservationSettings, Preprocessor

SPACES = Spaces.of(gym.Box(-np.inf, np.inf, (2,), np.float32), gym.Discrete(3))
WIDTH, SCALE, GAMMA = 4, 1024, 0.5


class Replay:
    """A DQN and its feed, with all episodes in lists beside them. An observation's first component is its number.

    The stored states are random, so that one taken from the wrong row shows.
    """

    def __init__(self, *, length, burn_in=0, stack=1, sequences=64, **keys):
        torch.manual_seed(0)
        model = DQN.Model(hidden=(5,), memory="gru", memory_size=WIDTH, sequence_length=length, burn_in=burn_in)
        keys = {"name": "dqn", "learning_starts": 0, "gamma": GAMMA, "batch_size": sequences * length, **keys}
        self.settings, self.length, self.burn_in, self.stack = DQN.Settings(**keys), length, burn_in, stack
        self.dqn = DQN(SPACES, Preprocessor(SPACES, ObservationSettings(frame_stack=stack)), model, self.settings)
        for parameter in self.dqn.targets.parameters():
            parameter.normal_(0, 0.5)
        self.cell = nn.GRUCell(5, WIDTH)
        self.live = dict(self.settings.live_settings()) | {"replay.importance_exponent": 1.0}
        self.generator, self.turns, self.open, self.steps = np.random.default_rng(0), {}, {}, 0
        self.feed = self.dqn.feed(FeedContext(self.generator, 2, 1, None))

    def play(self, *ends_by_slot):
        rows = []
        for slot, ends in enumerate(ends_by_slot):
            own = [self.open[slot][-1]] if slot in self.open else []
            for end in ends:
                own += [] if slot in self.open else [self.new_turn(slot, ONGOING)]
                own.append(self.new_turn(slot, end))
            rows += [it | {"slot": slot, "acted": it["end"] == ONGOING and it is not own[-1]} for it in own]
        column = {key: np.array([row[key] for row in rows]) for key in rows[0] if key != "episode"}
        memory = {"recurrent": column["state"], "previous_action": column["previous"]}
        obs, action = {"obs": column["obs"]}, {"discrete": column["action"][:, None]}
        return self.draw(Rollout(column["slot"], column["acted"], column["end"], obs, memory, action, {}, column["r"]))

    def draw(self, rollout=None):
        self.steps += 1
        (batch,) = unstacked(self.feed.batches(rollout, range(self.steps - 1, self.steps), self.live))
        return batch

    def resume(self):
        state, self.feed = self.feed.state(), self.dqn.feed(FeedContext(self.generator, 2, 1, None))
        assert self.feed.restore(state) == []

    def new_turn(self, slot, end):
        episode, number, random = self.open.setdefault(slot, []), len(self.turns) + 1, self.generator
        turn = {"number": number, "episode": episode, "time": len(episode), "end": end, "r": float(random.integers(9))}
        turn |= {"obs": np.float32([number / SCALE, random.normal()]), "action": random.integers(3)}
        turn["state"] = np.float32(random.normal(size=WIDTH))
        turn["previous"] = np.float32(np.arange(3) == (episode[-1]["action"] if episode else -1))
        episode.append(turn)
        self.turns[number] = turn
        if end:
            del self.open[slot]
        return turn

    def is_held(self, episode, time):
        oldest = len(self.turns) - self.settings.replay.capacity + 1
        return time >= 0 and episode[max(0, time - self.stack + 1)]["number"] >= oldest

    def output(self, network, episode, start, time):
        """At a time in the sequence that begins at `start`, one turn after another."""
        cell, own = self.cell, network.recurrent
        cell.weight_ih, cell.bias_ih = own.from_input.weight, own.from_input.bias
        cell.weight_hh, cell.bias_hh = own.from_state.weight, own.from_state.bias
        first = min(it for it in range(start - self.burn_in, start + 1) if self.is_held(episode, it))
        state = torch.tensor(episode[first]["state"])
        for now in range(first, time + 1):
            frames = [episode[it]["obs"] if it >= 0 else np.zeros(2) for it in range(now - self.stack + 1, now + 1)]
            seen = network.body.dense(torch.tensor(np.concatenate([*frames, episode[now]["previous"]])).float())
            state = cell(seen, state.detach() if now == start else state)
        return torch.cat([seen, state])


def numbers(batch):
    return np.rint(batch["obs/obs"].reshape(len(batch["reward"]), -1, 2)[:, -1, 0] * SCALE).astype(int)


def tensors(batch):
    return nest({path: torch.tensor(it) for path, it in batch.items()})


@pytest.mark.parametrize(
    ("length", "burn_in", "n_step", "stack", "prioritized"),
    [(3, 2, 1, 1, False), (4, 3, 3, 1, True), (2, 4, 2, 3, False), (1, 0, 2, 1, False)],
)
def test_outputs_targets_and_gradients_are_those_of_whole_episodes(length, burn_in, n_step, stack, prioritized):
    """Through episodes' ends, the newest rows, the overwritten oldest ones, interleaved envs and resumes."""
    keys = {"n_step": n_step, "replay": {"capacity": 17, "prioritized": prioritized}}
    replay, cases = Replay(length=length, burn_in=burn_in, stack=stack, sequences=3, **keys), set()
    online, target = replay.dqn.history_encoder, replay.dqn.targets["history_encoder"]
    for _ in range(10):
        batch = replay.play(*replay.generator.choice([ONGOING] * 14 + [TERMINATED, TRUNCATED], (2, 4)))
        unrolled, turns = replay.dqn.unroll(tensors(batch)), [replay.turns[it] for it in numbers(batch)]
        expected = {name: [] for name in ("now", "next", "target", "reward", "discount", "action")}
        for row, turn in enumerate(turns):
            episode, time, sequence = turn["episode"], turn["time"], turns[row % 3 :: 3]
            times = sorted({it["time"] for it in sequence})
            assert all(it["episode"] is episode for it in sequence) and replay.is_held(episode, times[0])
            assert times == list(range(times[0], times[-1] + 1))
            assert len(times) == length or not replay.is_held(episode, times[0] - 1) or times[-1] == len(episode) - 2
            after = min(time + n_step, len(episode) - 1)
            expected["now"].append(replay.output(online, episode, times[0], time))
            expected["next"].append(replay.output(online, episode, times[0], after))
            expected["target"].append(replay.output(target, episode, times[0], after))
            expected["reward"].append(sum(GAMMA**k * it["r"] for k, it in enumerate(episode[time:after])))
            expected["discount"].append((episode[after]["end"] != TERMINATED) * GAMMA ** (after - time))
            expected["action"].append([turn["action"]])
            cases |= {episode[after]["end"], "start" if time == 0 else None}
            cases |= {"overwritten"} if any(not replay.is_held(episode, it) for it in range(time)[-burn_in:]) else set()

        now = torch.stack(expected["now"])
        torch.testing.assert_close(unrolled["obs"][HISTORY], now)
        torch.testing.assert_close(unrolled["next_obs"][HISTORY], torch.stack(expected["next"]))
        torch.testing.assert_close(unrolled["next_obs"][TARGET_HISTORY], torch.stack(expected["target"]))
        assert [batch[key].tolist() for key in ("reward", "discount")] == [expected["reward"], expected["discount"]]
        assert batch["action/discrete"].tolist() == expected["action"]
        gradients = [torch.autograd.grad(it.sum(), [*online.parameters()]) for it in (unrolled["obs"][HISTORY], now)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
        replay.resume()
    assert cases >= {TERMINATED, TRUNCATED, "start", "overwritten"}


def test_every_transition_counts_alike_wherever_it_lies_in_its_episode():
    replay = Replay(length=4, sequences=20_000)
    batch = replay.play([ONGOING] * 8 + [TERMINATED, TRUNCATED], [ONGOING, TERMINATED, ONGOING, ONGOING, ONGOING])
    assert batch["weight"] == pytest.approx(1 / 80_000)
    assert [count / 80_000 for count in Counter(numbers(batch)).values()] == pytest.approx([1 / 15] * 15, rel=0.05)


def test_a_sequence_has_one_priority_and_importance_weights_undo_it():
    replay = Replay(length=2, sequences=10_000, replay={"prioritized": True, "priority_exponent": 1})
    first = numbers(replay.play([TERMINATED], [TERMINATED])) == 1
    errors = np.where(first, np.repeat([2.0, 22.0], 10_000), 7.0)  # 0.9 × 22 + 0.1 × 12 = 21, against 7
    replay.feed.feedback({"finite": [True], "priority": errors[None]})
    batch = replay.draw()
    first = numbers(batch) == 1
    assert first.mean() == pytest.approx(0.75, abs=0.001)
    assert batch["weight"][first].sum() == pytest.approx(batch["weight"][~first].sum(), rel=0.01)
