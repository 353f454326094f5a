"""Self-play, and evaluation against an opponent."""

from collections import Counter
from copy import deepcopy

import pytest
from support import rows, small, train
from support.crowds import OneRound, RockPaperScissors, Shifts
from typer.testing import CliRunner

import steadyrl as rl
from steadyrl.cli import app
from steadyrl.loop import Run
from steadyrl.nets.weights import sha256


class Higher(RockPaperScissors):
    """The higher number wins."""

    def pay(self, left, right):
        won = (left > right) - (left < right)
        return {"left": won, "right": -won}


class LeftWins(OneRound):
    action_space = RockPaperScissors.action_space

    def pay(self, left, right):
        return {"left": 1, "right": -1}


@pytest.fixture
def history(monkeypatch):
    """The requests and episodes of a run, as the hooks have left them."""
    requests, episodes, notify = [], [], Run.notify

    def noting(self, event, *details, **options):
        notify(self, event, *details, **options)
        requests.extend(deepcopy(details) if event == "on_request" else [])
        episodes.extend(details[0].episodes if event == "on_result" else [])

    monkeypatch.setattr(Run, "notify", noting)
    return requests, episodes


def seats_of_the_learner(episode):
    return tuple(episode.players[agent] == "default" for agent in episode.returns)


@pytest.mark.parametrize("latest", [0, 0.25, 1])
def test_seats_are_swapped_and_the_latest_self_has_its_share(tmp_path, history, latest):
    config = small(LeftWins, self_play={"latest": latest}, num_envs=64, collect_steps=1024, episode_window=500)
    train(config | {"algorithm": {"epochs": 1}}, tmp_path)
    seats = Counter(map(seats_of_the_learner, history[1]))
    shares = [seats[it] / 1024 for it in ((True, True), (True, False), (False, True))]
    assert shares == pytest.approx([latest, (1 - latest) / 2, (1 - latest) / 2], abs=0.04)
    report = rows(tmp_path)[-1]["self_play"]
    assert report["seat_win_rates"] == {"left": 1, "right": 0}
    assert report["win_rate"] == (None if latest == 1 else pytest.approx(0.5, abs=0.06))


@pytest.mark.parametrize("lag", [0, 2])
def test_an_opponent_is_a_recent_snapshot_and_stays_for_whole_episodes(tmp_path, history, lag):
    config = small(Shifts, env_config={"spread": 12}, self_play={"every": 16, "pool": 3, "latest": 0}, policy_lag=lag)
    train(config | {"collect_steps": 16, "stop": {"steps": 480}, "algorithm": {"epochs": 1}}, tmp_path)
    requests, episodes = history
    own, met = [sha256(request.weights["default"]) for request in requests], set()
    for episode in episodes:
        (past,) = set(episode.players.values()) - {"default"}
        first, last = (episode.step - 4 * (episode.length - 1)) // 16, episode.step // 16
        (weights,) = {sha256(request.weights[past]) for request in requests[first : last + 1]}
        assert weights in own[: first + 1]
        met.add(own.index(weights))
    assert len(met) >= 4
    assert max(met) >= 15
    assert rows(tmp_path)[-1]["self_play"]["snapshots"] == 3


def test_the_rating_is_the_one_that_the_score_against_the_first_snapshot_implies(tmp_path):
    """Always playing 2 against a uniform player scores 5/6, which is 400 log10(5) = 280 points."""
    config = small(Higher, self_play={"latest": 0, "every": 1e6}, algorithm={"lr": 0.05, "minibatch_size": 256})
    config |= {"num_envs": 64, "collect_steps": 256, "stop": {"steps": 4096}, "episode_window": 1000}
    train(config, tmp_path)
    report = rows(tmp_path)[-1]["self_play"]
    assert report["rating"] == pytest.approx(280, abs=50)
    assert [report[f"{it}_rate"] for it in ("win", "draw", "loss")] == pytest.approx([2 / 3, 1 / 3, 0], abs=0.05)


def test_each_team_meets_the_past_of_the_other(tmp_path, history):
    shifts = dict.fromkeys(["red_0", "red_1", "blue_0", "blue_1"], (0, 1))
    train(small(Shifts, env_config={"shifts": shifts}, teams=["red_*", "blue_*"], self_play={"latest": 0}), tmp_path)
    seats = set(map(seats_of_the_learner, history[1]))
    assert seats == {(True, True, False, False), (False, False, True, True)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`strong` has learnt to play 2. In `mixed`, `high` has too, and `low` has learnt to play 0."""
    folder = tmp_path_factory.mktemp("runs")
    config = small(Higher, algorithm={"lr": 0.05}, checkpoint={"every": 128})
    train(config | {"evaluation": {"every": 256, "episodes": 300, "opponent": "random"}}, folder / "strong")

    class Lopsided(Higher):
        def pay(self, left, right):
            return {"left": left, "right": -right}

    train(config | {"env": Lopsided, "policy_map": {"left": "high", "right": "low"}}, folder / "mixed")
    return folder


def rates(result):
    return [result[f"{outcome}_rate"] for outcome in ("win", "draw", "loss")]


def test_an_evaluation_in_training_scores_the_policy_and_not_its_opponent(runs):
    evaluation = rows(runs / "strong")[-1]["evaluation"]
    assert rates(evaluation) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.07)
    assert evaluation["return_mean"] == evaluation["win_rate"]
    assert rl.evaluate(runs / "strong", {"env": Higher}) == evaluation


@pytest.mark.parametrize(
    ("run", "against", "policy", "expected"),
    [
        ("strong", "best", None, [0, 1, 0]),
        ("strong", 128, None, [0, 1, 0]),
        ("strong", "mixed", None, [0.5, 0.5, 0]),
        ("strong", "mixed@128", None, [0.5, 0.5, 0]),
        ("strong", "zero", None, [1, 0, 0]),
        ("mixed", "strong/policy", None, [0, 0.5, 0.5]),
        ("mixed", "strong", "low", [0, 0, 1]),
        ("mixed", "low", None, [1, 0, 0]),
        ("mixed", "low", "low", [0, 1, 0]),
    ],
)
def test_an_opponent_may_be_a_checkpoint_a_run_a_script_or_a_policy(runs, monkeypatch, run, against, policy, expected):
    monkeypatch.chdir(runs)
    overrides = {"env": Higher, "scripted.zero": lambda obs: 0}
    assert rates(rl.evaluate(run, overrides, against=against, policy=policy, episodes=6)) == expected


def test_an_opponents_path_holds_when_the_run_goes_on(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs)
    config = small(Higher, self_play=True, evaluation={"every": 64, "episodes": 2, "opponent": "mixed"})
    for steps in (64, 128):
        train(rl.Config(config, {"stop.steps": steps, "self_play.pool": 2}), tmp_path, resume=True)
    assert rl.Trainer.resume(tmp_path, {"stop.steps": 192, "evaluation.opponent": "strong"}, env=Higher).run()["exact"]
    assert [row["evaluation"]["steps"] for row in rows(tmp_path)] == [64, 128, 192]
    assert rows(tmp_path)[-1]["evaluation"]["win_rate"] == 0


def test_each_seat_gets_half_of_the_games(runs):
    assert rates(rl.evaluate(runs / "strong", {"env": LeftWins}, against="random", episodes=14)) == [0.5, 0, 0.5]


def test_the_command_plays_one_run_against_another(tmp_path, runs):
    train(small("steadyrl.tasks:FiveInARow", env_config={"size": 3, "line": 3}, stop={"steps": 64}), tmp_path)
    arguments = ["eval", str(tmp_path), "--episodes", "4", "--against"]
    won, drew, lost = rates(rl.evaluate(tmp_path, against="last", episodes=4))
    assert won == lost
    assert f"won {won:.1%}, drew {drew:.1%}" in CliRunner().invoke(app, [*arguments, str(tmp_path)]).output
    with pytest.raises(rl.InputError, match="cannot play black: it was trained on other spaces"):
        rl.evaluate(tmp_path, against=runs / "strong")
    with pytest.raises(rl.InputError, match=r"evaluation\.opponent cannot be loaded.* no best policy"):
        rl.evaluate(tmp_path, against="best")
