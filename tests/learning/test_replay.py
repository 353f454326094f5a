from collections import Counter
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
from gymnasium import spaces as gym
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import unstacked

from steadyrl.buffers.replay import ReplayBuffer, example_row
from steadyrl.buffers.replay_feed import ReplayFeed
from steadyrl.buffers.samplers import SumTree
from steadyrl.buffers.settings import FeedSettings
from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.experience import Rollout
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import Storage
from steadyrl.runs.checkpoints import Checkpoints

SPACES = Spaces.of(gym.Box(0, 10**6, (1,), np.int32), gym.Discrete(3), mask_in_info=True)


@dataclass
class Step:
    """An observation, whose `number` is also its value, and what was done there."""

    number: int
    end: int = ONGOING
    reward: float = 0.0
    q: float = 0.0
    best_q: float = 0.0

    @property
    def mask(self):
        return [bool(self.number >> bit & 1) for bit in range(3)]


def rollout_of(by_slot):
    rows = [(slot, step, i + 1 < len(own)) for slot, own in by_slot.items() for i, step in enumerate(own)]
    steps = [step for _, step, _ in rows]
    acted = np.array([followed and step.end == ONGOING for _, step, followed in rows])
    numbers = np.array([[step.number] for step in steps])

    def if_acted(name):
        return np.where(acted, [getattr(step, name) for step in steps], np.nan).astype(np.float32)

    return Rollout(
        slot=np.array([slot for slot, _, _ in rows]),
        acted=acted,
        end=np.array([step.end for step in steps], np.int8),
        obs={"obs": numbers.astype(np.int32), MASK: np.array([step.mask for step in steps])},
        memory={"state": np.float32(-numbers * [1, 2])},
        action={"discrete": np.where(acted[:, None], numbers % 3, -1)},
        extras={"q": if_acted("q"), "best_q": if_acted("best_q")},
        reward=if_acted("reward").astype(float),
    )


class Feed:
    def __init__(self, *, slots=1, stack=1, spaces=SPACES, actor_priorities=False, columns=None, **keys):
        keys = {"name": "test", "learning_starts": 0, "gamma": 0.5, "batch_size": 512, **keys}
        self.settings, self.generator, self.steps = FeedSettings(**keys), np.random.default_rng(0), 0
        context = FeedContext(self.generator, slots, 1, None)
        self.replay = ReplayFeed(
            spaces, stack, self.settings, context, columns=columns, actor_priorities=actor_priorities
        )
        self.live = dict(self.settings.live_settings()) | {"replay.importance_exponent": 0.4}

    def iterate(self, by_slot=None, steps=1):
        self.steps += steps
        rollout = rollout_of(by_slot) if by_slot else None
        return unstacked(self.replay.batches(rollout, range(self.steps - steps, self.steps), self.live))

    def set_errors(self, by_number):
        """Through a batch, as an update would."""
        numbers = starts(self.iterate()[0])
        assert set(numbers) == set(by_number)
        self.replay.feedback({"finite": [True], "priority": np.array([[by_number[n] for n in numbers]], np.float32)})

    def resumed(self, checkpoints, **keys):
        other = Feed(**keys)
        lost = other.replay.restore(checkpoints.latest()[1])
        other.steps, other.generator.bit_generator.state = self.steps, self.generator.bit_generator.state
        return other, lost


def starts(batch):
    return batch["obs/obs"].reshape(len(batch["reward"]), -1)[:, -1].tolist()


def shares(batch):
    return {number: count / len(batch["reward"]) for number, count in Counter(starts(batch)).items()}


def transitions_in(batch):
    def row(i):
        columns = (
            "obs/obs",
            "next_obs/obs",
            f"obs/{MASK}",
            f"next_obs/{MASK}",
            "action/discrete",
            "reward",
            "discount",
        )
        return tuple(tuple(np.ravel(batch[key][i]).tolist()) for key in columns)

    return {row(i) for i in np.unique(starts(batch), return_index=True)[1]}


def chain(first, last, end=ONGOING):
    return [Step(n, end if n == last else ONGOING, reward=1) for n in range(first, last + 1)]


class Reference:
    """Whole episodes in lists. Observations are numbered from 1 as they are stored."""

    def __init__(self):
        self.episodes, self.open, self.count = [], {}, 0

    def play(self, slot, moves):
        """The slot's rows of a rollout."""
        rows = [self.open[slot][-1] if slot in self.open else self._start(slot)]
        for reward, end in moves:
            if slot not in self.open:
                rows.append(self._start(slot))
            rows[-1].reward = reward
            rows.append(self._add(self.open[slot], end))
            if end:
                del self.open[slot]
        return rows

    def transitions(self, capacity, stack, n_step, gamma=0.5):
        found = set()
        for episode in self.episodes:
            numbers = [0] * (stack - 1) + [step.number for step in episode]
            for t, step in enumerate(episode[:-1]):
                if episode[max(0, t - stack + 1)].number <= self.count - capacity:
                    continue
                m = min(n_step, len(episode) - 1 - t)
                reward = sum(gamma**k * episode[t + k].reward for k in range(m))
                discount = 0.0 if episode[t + m].end == TERMINATED else gamma**m
                frames = numbers[t : t + stack], numbers[t + m : t + m + stack]
                columns = *frames, step.mask, episode[t + m].mask, [step.number % 3], [reward], [discount]
                found.add(tuple(map(tuple, columns)))
        return found

    def _start(self, slot):
        self.open[slot] = []
        self.episodes.append(self.open[slot])
        return self._add(self.open[slot], ONGOING)

    def _add(self, episode, end):
        self.count += 1
        episode.append(Step(self.count, end))
        return episode[-1]


moves = st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([ONGOING] * 5 + [TERMINATED, TRUNCATED])), max_size=6)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    iterations=st.lists(st.tuples(st.dictionaries(st.integers(0, 2), moves, min_size=1), st.booleans()), max_size=12),
    capacity=st.integers(2, 30),
    stack=st.integers(1, 4),
    n_step=st.integers(1, 4),
    prioritized=st.booleans(),
)
def test_replay_holds_what_a_list_of_episodes_holds_through_wraps_and_resumes(
    iterations, capacity, stack, n_step, prioritized
):
    keys = {"slots": 3, "stack": stack, "n_step": n_step, "replay": {"capacity": capacity, "prioritized": prioritized}}
    feed, reference = Feed(**keys), Reference()
    for by_slot, resume in iterations:
        batches = feed.iterate({slot: reference.play(slot, by_slot[slot]) for slot in sorted(by_slot)})
        assert (transitions_in(batches[0]) if batches else set()) == reference.transitions(capacity, stack, n_step)
        if resume:
            state, feed = feed.replay.state(), Feed(**keys)
            assert feed.replay.restore(state) == []


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    iterations=st.lists(st.dictionaries(st.integers(0, 2), moves, min_size=1), max_size=12),
    capacity=st.integers(2, 40),
    unasked=st.integers(0, 6),
)
def test_moving_through_an_episode_finds_what_its_list_holds(iterations, capacity, unasked):
    buffer, reference = ReplayBuffer(example_row(SPACES), capacity, 3, 1, Storage()), Reference()
    for iteration, by_slot in enumerate(iterations):
        buffer.add(rollout_of({slot: reference.play(slot, by_slot[slot]) for slot in sorted(by_slot)}))
        for episode in reference.episodes if iteration >= unasked else ():
            held = np.array([it.number - 1 for it in episode if it.number > reference.count - capacity], int) % capacity
            order = np.arange(len(held))
            assert buffer.steps_before(held).tolist() == buffer.steps_left(held).tolist()[::-1] == order.tolist()
            assert (buffer.moved(held[:, None], order - order[:, None]) == held).all()


def test_a_batch_has_the_extras_of_its_action_and_the_memory_that_decided_it():
    columns = {"extras/q": np.zeros(1, np.float32), "memory/state": np.zeros((1, 2), np.float32)}
    feed, steps = Feed(n_step=2, columns=columns), [Step(n, q=10 * n) for n in range(1, 7)]
    feed.iterate({0: steps[:3]})
    state, feed, plain = feed.replay.state(), Feed(n_step=2, columns=columns), Feed()
    assert feed.replay.restore(state) == plain.replay.restore(state) == []
    (batch,) = feed.iterate({0: steps[2:]})
    drawn = set(zip(starts(batch), batch["extras/q"], *batch["memory/state"].T))
    assert drawn == {(n, 10 * n, -n, -2 * n) for n in range(1, 6)}
    assert "other settings" in Feed(columns=columns).replay.restore(plain.replay.state())[0]


@pytest.mark.parametrize(
    ("end", "keys", "targets"),
    [
        (TERMINATED, {}, [2.75, 3.5, 3]),
        (TRUNCATED, {}, [3.75, 5.5, 7]),
        (ONGOING, {}, [3.75, 5.5, 7]),
        (TERMINATED, {"bootstrap_terminations": True}, [3.75, 5.5, 7]),
        (TERMINATED, {"reward_clip": 2}, [2.5, 3, 2]),
    ],
)
def test_n_step_targets(end, keys, targets):
    steps = [Step(1, reward=1), Step(2, reward=2), Step(3, reward=3), Step(4, end)]
    (batch,) = Feed(n_step=3, **keys).iterate({0: steps})
    assert dict(zip(starts(batch), batch["reward"] + 8 * batch["discount"])) == dict(enumerate(targets, 1))


def test_no_transition_or_stack_bridges_rollouts_that_went_unseen():
    feed = Feed(stack=2, n_step=3)
    feed.iterate({0: chain(1, 2)})
    feed.replay.skip()
    (batch,) = feed.iterate({0: chain(7, 9)})
    assert {row[:2] for row in transitions_in(batch)} == {((0, 1), (1, 2)), ((7, 8), (8, 9))}


def test_an_episode_cut_between_rollouts_does_not_run_into_the_next():
    feed = Feed(n_step=3)
    feed.iterate({0: chain(1, 2)})
    (batch,) = feed.iterate({0: [Step(2, TRUNCATED), *chain(5, 6)]})
    assert {row[:2] for row in transitions_in(batch)} == {((1,), (2,)), ((5,), (6,))}


def test_a_new_transition_enters_at_the_greatest_priority():
    feed = Feed(batch_size=1300, replay={"prioritized": True, "priority_exponent": 1})
    feed.iterate({0: chain(1, 3)})
    feed.set_errors({1: 1, 2: 6})
    assert shares(feed.iterate({0: chain(3, 4)})[0]) == pytest.approx({1: 1 / 13, 2: 6 / 13, 3: 6 / 13}, abs=2e-3)


def test_chances_and_importance_weights_follow_the_formula():
    feed = Feed(batch_size=2000, replay={"prioritized": True})
    feed.iterate({0: chain(1, 5)})
    feed.set_errors({1: 1, 2: 2, 3: 3, 4: 4})
    (batch,) = feed.iterate()
    assert shares(batch) == pytest.approx({1: 0.148, 2: 0.225, 3: 0.287, 4: 0.341}, abs=2e-3)
    weights = dict(zip(starts(batch), batch["weight"] * 2000))
    assert weights == pytest.approx({1: 1, 2: 0.847, 3: 0.768, 4: 0.717}, abs=1e-3)


def test_a_skipped_update_demotes_only_the_transitions_that_spoilt_it():
    feed = Feed(replay={"prioritized": True})
    (batch,) = feed.iterate({0: chain(1, 4)})
    feed.replay.feedback({"finite": [False], "priority": np.array([9, 1, np.nan])[np.array([starts(batch)]) - 1]})
    assert shares(feed.iterate()[0]) == pytest.approx({1: 0.5, 2: 0.5}, abs=3e-3)


@pytest.mark.parametrize("steps_at_once", [1, 2, 4])
def test_first_priorities_are_the_n_step_errors_of_the_values_acted_on(steps_at_once):
    steps = [Step(n, reward=n, q=q, best_q=4 * n) for n, q in zip((1, 2, 3, 4), (4, 5.5, 2, 8))]
    steps.append(Step(5, TERMINATED))
    replay = {"prioritized": True, "priority_exponent": 1}
    feed = Feed(batch_size=2000, n_step=2, actor_priorities=True, replay=replay)
    for start in range(0, 4, steps_at_once):
        (batch,) = feed.iterate({0: steps[start : start + steps_at_once + 1]})
    # The targets are 1 + 1 + 12/4, 2 + 1.5 + 16/4, 3 + 2 and 4.
    assert shares(batch) == pytest.approx({1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4}, abs=2e-3)


@pytest.mark.parametrize("size", [3, 1024, 1025, 16_400, 300_001])
def test_the_sum_tree_finds_what_a_running_sum_finds(size):
    generator, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for count in (size, 5, 2000):
        leaves = generator.permutation(size)[:count]
        weights[leaves] = generator.integers(0, 3, len(leaves)) + (leaves == 1)
        tree.set(leaves, weights[leaves])
        asked = generator.random(500)
        assert (tree.find(asked) == weights.cumsum().searchsorted(asked * weights.sum(), "right")).all()
        assert tree.find(np.array([0.0, 1.0])).tolist() == weights.nonzero()[0][[0, -1]].tolist()


@pytest.mark.parametrize("iteration", [1, 7, 10, 250])
@pytest.mark.parametrize("ratio", [0.1, 1 / 3, 2])
def test_updates_are_owed_by_the_step_whatever_the_iteration(iteration, ratio):
    feed = Feed(batch_size=1, updates_per_step=ratio, learning_starts=250)
    updates = len(feed.iterate({0: chain(1, 2)}, iteration))
    while feed.steps < 1750:
        updates += len(feed.iterate(steps=iteration))
    assert updates == round(1500 * ratio)


@pytest.mark.parametrize("iteration", [10, 1002])
def test_target_syncs_fall_on_the_same_updates_whatever_the_iteration(iteration):
    feed = Feed(batch_size=1, updates_per_step=0.5, target_sync_every=501, tau=1)
    batches = feed.iterate({0: chain(1, 2)}, iteration)
    while feed.steps < 5010:
        batches += feed.iterate(steps=iteration)
    synced = [2 * update for update, batch in enumerate(batches, 1) if batch["target_mix"]]
    assert synced == [501 * k + k % 2 for k in range(1, 11)]


def test_syncs_that_fall_between_two_updates_add_up():
    feed = Feed(updates_per_step=0.25, target_sync_every=2, tau=0.5)
    assert [batch["target_mix"] for batch in feed.iterate({0: chain(1, 2)}, 8)] == [0.75, 0.75]


def test_memory_is_taken_as_replay_fills_and_each_frame_is_stored_once():
    spaces = Spaces.of(gym.Box(0, 255, (84, 84), np.uint8), gym.Discrete(3))
    before = psutil.Process().memory_info().rss
    feed = Feed(spaces=spaces, stack=4, batch_size=1, replay={"capacity": 200_000, "prioritized": True})
    rollout = rollout_of({0: chain(1, 101)})
    rollout.obs = {"obs": np.ones((101, 84, 84), np.uint8)}
    for _ in range(100):
        (batch,) = unstacked(feed.replay.batches(rollout, range(1), feed.live))
    assert batch["obs/obs"].dtype == np.uint8
    assert 0.5 < (psutil.Process().memory_info().rss - before) / (10_000 * 84 * 84) < 1.5


def saved_three_times(folder, **keys):
    feed, checkpoints = Feed(**keys), Checkpoints(folder)
    for first in (1, 11, 21):
        feed.iterate({0: chain(first, first + 10)}, 10)
        checkpoints.save(feed.steps, feed.replay.state(), keep=1)
        yield feed, checkpoints


def test_a_save_writes_only_new_rows_and_drops_overwritten_ones(tmp_path):
    seen = [set((tmp_path / "segments").iterdir()) for _ in saved_three_times(tmp_path, replay={"capacity": 15})]
    assert seen[0] < seen[1] and len(seen[1] - seen[0]) == len(seen[2] - seen[1]) == 1
    assert seen[1] & seen[2] == seen[1] - seen[0]


def test_a_resumed_replay_draws_the_same_batches(tmp_path):
    keys = {"stack": 2, "n_step": 2, "replay": {"capacity": 15, "prioritized": True}}
    *_, (feed, checkpoints) = saved_three_times(tmp_path, **keys)
    feed.set_errors({n: n for n in range(18, 31)})
    checkpoints.save(feed.steps, feed.replay.state(), keep=1)
    other, lost = feed.resumed(checkpoints, **keys)
    assert lost == []
    np.testing.assert_equal(other.iterate({0: chain(31, 35)}), feed.iterate({0: chain(31, 35)}))


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_damaged_segment_is_reported_and_replay_refills_before_learning(tmp_path, prioritized):
    keys = {"learning_starts": 5, "replay": {"prioritized": prioritized}}
    saves = saved_three_times(tmp_path, **keys)
    next(saves)
    first = set(tmp_path.glob("segments/*/arrays-*"))
    next(saves)
    (second,) = set(tmp_path.glob("segments/*/arrays-*")) - first
    feed, checkpoints = next(saves)
    second.write_bytes(second.read_bytes()[:-1] + b"\xff")

    other, (lost,) = feed.resumed(checkpoints, **keys)
    assert "oldest 21 rows" in lost and "checksum" in lost and "refills for 5 steps" in lost
    assert other.iterate({0: chain(31, 36)}, 5) == []
    assert set(starts(other.iterate()[0])) == set(range(22, 36))
    checkpoints.save(other.steps, other.replay.state(), keep=1)
    assert other.resumed(checkpoints, **keys)[1] == []


def test_replay_that_was_left_out_is_reported_and_refilled(tmp_path):
    keys = {"learning_starts": 5, "replay": {"save": False, "prioritized": True}}
    *_, (feed, checkpoints) = saved_three_times(tmp_path, **keys)
    assert not list(tmp_path.glob("segments/*"))
    other, (lost,) = feed.resumed(checkpoints, **keys)
    assert "left out" in lost
    assert other.iterate({0: chain(31, 36)}, 5) == []
    assert set(starts(other.iterate()[0])) == set(range(32, 36))


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"replay": {"capacity": 6}}, range(26, 31)),
        ({"replay": {"capacity": 100, "prioritized": True}, "slots": 4}, range(17, 31)),
    ],
)
def test_a_resume_may_change_capacity_priorities_and_slots(tmp_path, keys, kept):
    *_, (feed, checkpoints) = saved_three_times(tmp_path, replay={"capacity": 15})
    other, lost = feed.resumed(checkpoints, **keys)
    assert lost == []
    assert set(starts(other.iterate()[0])) == set(kept)


def test_stored_priorities_follow_a_changed_exponent(tmp_path):
    feed, checkpoints = Feed(replay={"prioritized": True, "priority_exponent": 0.5}), Checkpoints(tmp_path)
    feed.iterate({0: chain(1, 3)})
    feed.set_errors({1: 1, 2: 3})
    checkpoints.save(1, feed.replay.state(), keep=1)
    other, _ = feed.resumed(checkpoints, replay={"prioritized": True, "priority_exponent": 1})
    assert shares(other.iterate()[0]) == pytest.approx({1: 0.25, 2: 0.75}, abs=3e-3)
