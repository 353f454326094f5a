"""A hook's state is found again by its key, and its failure loses no training."""

import pytest
from support import events, small, summary, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.hooks.records import Records
from steadyrl.loop import Hook


class Counts:
    step, count = 1, 0

    def on_report(self, run, row):
        self.count += self.step
        return {type(self).__name__: self.count}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountsTens(Counts):
    step = 10


@pytest.mark.parametrize("given", [lambda it: it, lambda it: it()], ids=["classes", "objects"])
def test_a_callback_gets_its_own_state_wherever_it_stands(tmp_path, given):
    train(small(Walk, callbacks=[given(Counts)], stop={"steps": 128}), tmp_path)
    overrides = {"stop.steps": 192, "callbacks": [given(CountsTens), given(Counts)]}
    custom = rl.Trainer.resume(tmp_path, overrides).train()["custom"]
    assert (custom["Counts"], custom["CountsTens"]) == (3, 10)


def test_state_that_nothing_claims_is_named(tmp_path):
    train(small(Walk, callbacks=[Counts], evaluation={"every": 64, "episodes": 1}, stop={"steps": 64}), tmp_path)
    rl.Trainer.resume(tmp_path, {"stop.steps": 128, "callbacks": [], "evaluation.every": None}).run()
    assert {event["key"] for event in events(tmp_path, "state_unclaimed")} == {"Counts", "Evaluation"}


def test_an_exception_in_a_hook_ends_the_run_with_that_iteration_saved(tmp_path, monkeypatch):
    whole = train(small(Walk), tmp_path / "whole")
    with monkeypatch.context() as broken:
        broken.setattr(Records, "on_result", lambda self, run, result: 1 / (run.steps - 128))
        with pytest.raises(ZeroDivisionError):
            train(small(Walk), tmp_path / "broken")
    assert summary(tmp_path / "broken")["status"] == "failed"
    with rl.Trainer.resume(tmp_path / "broken") as trainer:
        assert trainer.steps == 128
        assert trainer.run()["policies"] == whole["policies"]


class CountsEpisodes:
    def __init__(self):
        self.episodes = 0

    def on_episode_end(self, env, episode):
        self.episodes += 1


def test_state_that_a_copy_of_a_callback_would_keep_to_itself_is_refused(tmp_path):
    own = CountsEpisodes()
    assert train(small(Walk, callbacks=[own]), tmp_path / "shared")["episodes"] == own.episodes > 0
    for workers, callback in ((0, CountsEpisodes), (1, own)):
        with pytest.raises(rl.InputError, match="on_episode_end changes its attributes"):
            train(small(Walk, callbacks=[callback]), tmp_path / str(workers), workers=workers)


def test_a_hook_is_called_only_when_it_is_due(tmp_path):
    called = []

    class Every100(Hook):
        def on_iteration(self, run):
            called.append(run.steps)
            self.due_steps = run.next_multiple(100)

    with rl.Trainer(small(Walk, collect_steps=32, report_every=64, stop={"steps": 352}), out=tmp_path) as trainer:
        run = trainer._session.run
        run.use_hooks([*run.hooks, Every100()])
        trainer.run()
    assert called == [32, 128, 224, 320]
